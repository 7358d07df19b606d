// This lists the running and the recent requests. Each row is a button that chooses its request.

import {bar, button, byId, make, setChildren, update} from "./dom.js";
import {count, prefill, speeds, work} from "./format.js";

const SHOWN_REQUESTS = 50;
const ENDINGS = {length: "cut at its limit", tool_calls: "called a tool"};
const FAILURES = {cancelled: "Cancelled", refused: "Refused", failed: "Failed"};

export const isSame = (one, other) => one?.id === other?.id && one?.choice === other?.choice;

export class RequestLists {
  #rows = new Map();

  constructor(onChoose) {
    this.onChoose = onChoose;
  }

  // A request keeps its row from one poll to the next, and with it the focus, even as it moves to Recent.
  show({active, recent, unfinished}, chosen) {
    const focused = document.activeElement;
    const rows = new Map();
    const rowOf = request => {
      const key = `${request.id} ${request.choice}`;
      const row = this.#rows.get(key) ?? make("li", {}, button("", () => this.onChoose(request)));
      update(row.firstChild, describe(request));
      row.firstChild.setAttribute("aria-pressed", isSame(chosen, request));
      rows.set(key, row);
      return row;
    };
    const ended = [...recent, ...unfinished].sort((one, other) => other.end_time - one.end_time);
    setChildren(byId("running"), active.slice(0, SHOWN_REQUESTS).map(rowOf));
    setChildren(byId("recent"), ended.slice(0, SHOWN_REQUESTS).map(rowOf));
    this.#rows = rows;
    if (focused !== document.activeElement) (focused.isConnected ? focused : byId("recent")).focus({preventScroll: true});
  }
}

const line = (text, kind = "") => make("span", {class: kind}, text);

function describe(request) {
  const time = new Date(1000 * request.time).toLocaleTimeString();
  const name = request.choice ? `${request.id}, choice ${request.choice}` : request.id;
  const facts = [time, name, request.route, request.user, ENDINGS[request.finish_reason]];
  const head = make("span", {class: "head"}, ...facts.filter(Boolean).map(each => line(each)));
  const failure = FAILURES[request.outcome];
  const lines = request.outcome ? result(request) : progress(request);
  return [head, ...(failure ? [line(`${failure}: ${request.error}`, "error")] : []), ...lines];
}

function progress({prompt_tokens: total, explanation, timings}) {
  const {cache_n: cache, prompt_n: computed, predicted_n: generated} = timings;
  let text = `Waiting, with ${count(total)} tokens`;
  if (generated) {
    text = `Writing: ${work("generated", generated, timings.predicted_per_second)}`;
  } else if (explanation) {
    text = prefill({total, cache, processed: cache + computed, time_ms: timings.prompt_ms});
  }
  return [bar({restored: cache, new: computed}, total), line(text)];
}

function result(request) {
  if (!request.explanation) return []; // The request never ran.
  const {prompt_tokens: total, restored_tokens: restored, first_token_seconds: wait, timings} = request;
  // A request that ended early did not get to the end of its prompt.
  const reached = request.outcome === "finished" ? total : restored + timings.prompt_n;
  const matched = Math.min(reached, Math.max(restored, request.matched_tokens));
  const seen = Math.min(reached, matched + request.evicted_tokens);
  const parts = {restored, redone: matched - restored, evicted: seen - matched, new: reached - seen};
  const names = {restored: request.tier === "disk" ? "reused from disk" : "reused"};
  const listed = Object.entries({...parts, "not computed": total - reached}).filter(([, tokens]) => tokens)
    .map(([kind, tokens]) => `${count(tokens)} ${names[kind] ?? kind}`);
  const start = wait !== null && `First token after ${wait.toFixed(2)} s`;
  return [
    bar(parts, total),
    line(`${listed.join(", ")}: ${request.explanation}`),
    line([start, speeds(timings)].filter(Boolean).join("; "), "note"),
  ];
}
