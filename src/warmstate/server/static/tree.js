// This draws the prefix tree over a token axis. Each leaf has a row, and a branch's first child goes on in its row.

import {byId, draw, setText} from "./dom.js";
import {count, counted} from "./format.js";

const ROW = 20;
const MARGIN = 8;
const BEND = 7;
const AXIS_HEIGHT = 18;
const TICK_SPACING = 64;
const STEPS = {ArrowLeft: -1, ArrowUp: -1, ArrowRight: 1, ArrowDown: 1, Home: -Infinity, End: Infinity};
const KINDS = {
  turn: "where the next turn will resume",
  prewarm: "the end of a prewarmed reply",
  system: "the end of the system message and the tools",
  branch: "where two prompts diverged",
  reply: "the end of a reply",
  resume: "where a request was stopped",
  prompt: "the end of a prompt",
  tool_call: "the start of a tool call",
  recent_message: "the start of a recent message",
  message: "the start of a message",
  interruption: "the end of a tool call",
  paragraph: "the end of a paragraph",
};

export class Tree {
  #branches = [];
  #miss = null; // The chosen request missed the cache from this token on.
  #drawn = "";
  #chosenKey = "";
  #cursor = -1; // The arrow keys have reached the checkpoint with this number.

  constructor() {
    byId("spread").addEventListener("change", () => this.#draw());
    byId("tree").addEventListener("keydown", event => {
      if (!STEPS[event.key]) return;
      event.preventDefault();
      this.#moveCursor(STEPS[event.key])?.scrollIntoView({block: "nearest"});
    });
    new ResizeObserver(() => this.#draw()).observe(byId("tree"));
  }

  show({tree: branches, hidden_branches: hidden, path_tokens: pathTokens, request}, chosen) {
    this.#branches = branches;
    this.#miss = request?.reason && request.reason !== "never_seen" ? request.matched_tokens : null;
    this.#draw();
    const miss = this.#miss === null ? "" : ` It missed at token ${count(this.#miss)}: ${request.explanation}.`;
    setText(byId("caption"), caption(branches, chosen, pathTokens) + miss);
    setText(byId("hidden"), hidden ? `${counted(hidden, "older branch is", "older branches are")} hidden.` : "");
    const key = JSON.stringify(chosen);
    if (key !== this.#chosenKey) this.scrollToPath();
    this.#chosenKey = key;
  }

  scrollToPath() {
    const tree = byId("tree");
    const box = [...tree.querySelectorAll(".path, .miss")].at(-1)?.getBBox();
    if (box) tree.scrollTop = box.y + box.height - tree.clientHeight / 2;
  }

  // The focus stays on the tree itself, whose drawing is replaced at every change.
  #moveCursor(step) {
    const marks = [...byId("tree").querySelectorAll(".checkpoint")];
    this.#cursor = Math.max(0, Math.min(marks.length - 1, this.#cursor + step));
    marks.forEach((mark, number) => mark.classList.toggle("current", number === this.#cursor));
    const mark = marks[this.#cursor];
    setText(byId("reading"), mark ? `${this.#cursor + 1} of ${marks.length}. ${mark.textContent}` : "");
    return mark;
  }

  #draw() {
    const width = byId("tree").clientWidth;
    const isSpread = byId("spread").checked;
    const picture = JSON.stringify([this.#branches, this.#miss, width, isSpread]);
    if (picture === this.#drawn) return; // Redrawing would close a tooltip at each poll.
    this.#drawn = picture;
    if (!this.#branches.length) {
      byId("axis").replaceChildren();
      byId("tree").replaceChildren();
      return;
    }
    const branches = inRows(this.#branches);
    const {x, ticks} = (isSpread ? spreadAxis : evenAxis)(branches, width - 2 * MARGIN);
    const height = ROW * (branches.at(-1).row + 1);
    const labels = ticks.map(tick => {
      const anchor = tick === 0 ? "start" : x(tick) > width - TICK_SPACING / 2 ? "end" : "middle";
      return draw("text", {x: x(tick), y: AXIS_HEIGHT - 5, "text-anchor": anchor}, tick ? count(tick) : "token 0");
    });
    byId("axis").replaceChildren(draw("svg", {width, height: AXIS_HEIGHT, "aria-hidden": true}, ...labels));

    const grid = ticks.map(tick => draw("path", {class: "grid", d: `M${x(tick)} 0V${height}`}));
    const lines = branches.map(branch => draw("path", {class: "branch", d: outline(branch, branch.end, x)},
      draw("title", {}, `tokens ${count(branch.start)} to ${count(branch.end)}`)));
    const path = branches.filter(branch => branch.path_end)
      .map(branch => draw("path", {class: "path", d: outline(branch, branch.path_end, x)}));
    const prewarmed = branches.filter(branch => "prewarmed_from" in branch)
      .map(branch => draw("path", {class: "prewarmed", d: `M${x(branch.prewarmed_from)} ${middle(branch.row)}H${x(branch.end)}`}));
    const marks = branches.flatMap(branch => branch.checkpoints.map(each => diamond(each, x, branch.row)));
    const label = `${height / ROW} cached prefixes, with ${marks.length} checkpoints`;
    byId("tree").replaceChildren(draw("svg", {width, height, role: "img", "aria-label": label},
      ...grid, ...lines, ...prewarmed, ...path, ...marks, ...missMark(branches, this.#miss, x)));
    if (this.#cursor >= 0) this.#moveCursor(0);
  }
}

const middle = row => ROW * (row + 0.5);

// Gives each branch its row. Branches come depth first, and the top-level ones all hang from the first row.
function inRows(branches) {
  const rowAtDepth = [];
  let row = -1;
  return branches.map((branch, index) => {
    const isFirstChild = index > 0 && branch.depth > branches[index - 1].depth;
    if (!isFirstChild) row += 1;
    rowAtDepth[branch.depth] = row;
    return {...branch, row, parentRow: rowAtDepth[branch.depth - 1] ?? 0};
  });
}

function outline({start, row, parentRow}, end, x) {
  const left = x(start);
  const y = middle(row);
  if (row === parentRow) return `M${left} ${y}H${x(end)}`;
  const right = Math.max(x(end), left + 3); // A short branch must still show.
  return `M${left} ${middle(parentRow)}V${y - BEND}Q${left} ${y} ${Math.min(left + BEND, right)} ${y}H${right}`;
}

function diamond({position, kind, opportunistic}, x, row) {
  const reach = opportunistic ? 3.5 : 6;
  const d = `M${x(position)} ${middle(row) - reach}l${reach} ${reach}l${-reach} ${reach}l${-reach} ${-reach}Z`;
  const title = `Checkpoint at token ${count(position)} of row ${row + 1}: ${KINDS[kind] ?? "a guess, in spare memory"}.`;
  return draw("path", {class: opportunistic ? "checkpoint opportunistic" : "checkpoint", d}, draw("title", {}, title));
}

// The ring lies on the last branch of the path that begins by that token, and so on the request's own row.
function missMark(branches, miss, x) {
  const branch = miss === null ? null : branches.findLast(each => each.path_end && each.start <= miss);
  return branch ? [draw("circle", {class: "miss", cx: x(Math.min(miss, branch.end)), cy: middle(branch.row), r: 7})] : [];
}

function evenAxis(branches, width) {
  const longest = Math.max(...branches.map(branch => branch.end));
  const least = Math.max(1, longest * TICK_SPACING / width);
  const power = 10 ** Math.floor(Math.log10(least));
  const step = [1, 2, 5, 10].map(each => each * power).find(each => each >= least);
  return {
    x: position => MARGIN + width * position / longest,
    ticks: Array.from({length: Math.floor(longest / step) + 1}, (_, index) => index * step),
  };
}

// The width between one fork or end and the next grows only with the logarithm of the tokens.
function spreadAxis(branches, width) {
  const stops = [...new Set(branches.flatMap(branch => [branch.start, branch.end]))].sort((a, b) => a - b);
  const offsets = [0];
  stops.slice(1).forEach((stop, index) => offsets.push(offsets[index] + Math.log2(1 + stop - stops[index])));
  function x(position) {
    const next = Math.max(1, stops.findIndex(stop => stop >= position));
    const share = (position - stops[next - 1]) / (stops[next] - stops[next - 1]);
    return MARGIN + width * (offsets[next - 1] + share * (offsets[next] - offsets[next - 1])) / offsets.at(-1);
  }
  const ticks = [0];
  for (const stop of stops) {
    if (x(stop) - x(ticks.at(-1)) >= TICK_SPACING) ticks.push(stop);
  }
  return {x, ticks};
}

function caption(branches, chosen, pathTokens) {
  if (!chosen) return branches.length ? "Choose a request to see its path." : "Nothing is cached yet.";
  if (!pathTokens) return "This request has no path: it never ran, or has been forgotten.";
  const lit = branches.filter(branch => branch.path_end);
  const held = Math.max(0, ...lit.map(branch => branch.path_end));
  const forks = [...new Set(lit.map(branch => branch.start))].filter(Boolean).map(count);
  const text = `${count(held)} of this request's ${count(pathTokens)} tokens are in the tree.`;
  return forks.length ? `${text} Others part from it at ${new Intl.ListFormat("en").format(forks)}.` : text;
}
