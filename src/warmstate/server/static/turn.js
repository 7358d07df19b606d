// A turn shows one question and its reply.

import {button, make, setText} from "./dom.js";
import {count, prefill, speeds} from "./format.js";
import {markdownView, showMarkdown} from "./markdown.js";

const FOLDED_CHARS = 800;
const FOLDED_LINES = 12;

export function submitOnEnter(box) {
  box.addEventListener("keydown", event => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      box.form.requestSubmit();
    }
  });
}

export class Turn {
  #labels = [make("h3", {}), make("h3", {})];
  #question = make("div", {class: "question"});
  #reasoning = make("div", {class: "text"}, "");
  #thinking = make("details", {class: "reasoning"}, make("summary", {}, "Thinking"), this.#reasoning);
  #answer = markdownView({class: "answer"});
  #reply = foldable(this.#answer);
  #error = make("p", {class: "error"});
  #note = make("p", {class: "note"});
  #actions = make("div", {class: "actions"});
  #renderAt = 0;

  // `data` is plain, so that it can be stored. `ask` starts this turn again with a question.
  constructor(data, {ask, onShow}) {
    this.data = {answer: "", reasoning: "", ...data};
    this.ask = ask;
    this.showButton = button("Show in tree", () => onShow(this.data.id));
    const again = button("Regenerate", () => ask(this, this.data.question), {class: "regenerate"});
    this.#actions.append(again, this.showButton);
    const [asker, replier] = this.#labels;
    this.element = make("article", {class: "turn"},
      asker, this.#question, replier, this.#thinking, this.#reply, this.#error, this.#note, this.#actions);
    this.#reasoning.firstChild.appendData(this.data.reasoning);
    this.showQuestion();
    this.#update();
  }

  get hasReply() {
    return Boolean(this.data.answer || this.data.reasoning);
  }

  // Even an empty reply is sent, since some templates want the roles to alternate.
  get messages() {
    const {question, answer, reasoning, isRunning} = this.data;
    const reply = {role: "assistant", content: answer, ...(reasoning && {reasoning_content: reasoning})};
    return [{role: "user", content: question}, ...(isRunning ? [] : [reply])];
  }

  // A turn that the model does not get has no number.
  setNumber(number) {
    this.element.classList.toggle("skipped", number === null);
    ["You", "Reply"].forEach((who, place) =>
      setText(this.#labels[place], number === null ? `${who}, left out` : `${who}, message ${number + place}`));
  }

  read(chunk) {
    const data = this.data;
    const {delta, finish_reason: finishReason} = chunk.choices[0];
    data.id = chunk.id;
    data.progress = chunk.prompt_progress ?? data.progress;
    data.timings = chunk.timings ?? data.timings;
    data.explanation = chunk.warmstate?.explanation ?? data.explanation;
    data.isCut ||= finishReason === "length";
    data.reasoning += delta.reasoning_content ?? "";
    data.answer += delta.content ?? "";
    this.#reasoning.firstChild.appendData(delta.reasoning_content ?? "");
    this.#update();
  }

  end(ending) {
    Object.assign(this.data, ending, {isRunning: false});
    this.#update();
  }

  #update() {
    const {answer, reasoning, error, id, isRunning} = this.data;
    const started = performance.now();
    if (!isRunning || started >= this.#renderAt) {
      showMarkdown(this.#answer, answer);
      this.#renderAt = started + 10 * (performance.now() - started); // A long reply takes a tenth of the time.
    }
    this.#reply.classList.toggle("long", isLong(answer));
    this.#thinking.hidden = !reasoning;
    this.#actions.hidden = Boolean(isRunning);
    this.showButton.hidden = !id;
    this.element.setAttribute("aria-busy", Boolean(isRunning));
    setText(this.#error, error ?? "");
    setText(this.#note, note(this.data));
  }

  showQuestion() {
    const edit = button("Edit", () => this.edit(this.data.question), {class: "edit"});
    const text = foldable(make("div", {class: "text"}, this.data.question));
    text.classList.toggle("long", isLong(this.data.question));
    this.#question.replaceChildren(text, edit);
    return edit;
  }

  edit(question) {
    const box = make("textarea", {rows: 3, "aria-label": "Edited message"});
    const cancel = () => this.showQuestion().focus();
    const warning = make("span", {class: "note"}, "This replaces what follows.");
    const form = make("form", {}, box,
      make("div", {class: "actions"}, make("button", {class: "primary"}, "Save"), button("Cancel", cancel), warning));
    form.addEventListener("submit", event => {
      event.preventDefault();
      if (box.value.trim()) this.ask(this, box.value);
    });
    form.addEventListener("keydown", event => {
      if (event.key === "Escape" && !event.isComposing) {
        event.stopPropagation(); // Elsewhere, Escape stops the reply.
        cancel();
      }
    });
    submitOnEnter(box);
    box.value = question;
    this.#question.replaceChildren(form);
    box.focus();
  }
}

const isLong = text => text.length > FOLDED_CHARS || text.split("\n", FOLDED_LINES + 1).length > FOLDED_LINES;

// The style sheet folds the content while the result has the class `long`, unless it is the last reply.
function foldable(content) {
  const toggle = button("Show all", () => {
    const isOpen = toggle.parentElement.classList.toggle("open");
    toggle.setAttribute("aria-expanded", isOpen);
    setText(toggle, isOpen ? "Show less" : "Show all");
  }, {class: "unfold", "aria-expanded": false});
  return make("div", {class: "foldable"}, content, toggle);
}

function note({progress, timings, explanation, isRunning, isStopped, isCut}) {
  if (isRunning && !timings) return progress ? prefill(progress) : "Waiting";
  const parts = [];
  if (progress) {
    const why = explanation ? ` (${explanation})` : "";
    const reused = progress.cache ? `Reused ${count(progress.cache)} of ` : "";
    parts.push(`${reused}${count(progress.total)} prompt tokens${why}`);
  }
  if (timings) parts.push(speeds(timings));
  const ending = isStopped ? "Stopped. " : isCut ? "Cut at its limit. " : "";
  return ending + parts.filter(Boolean).join("; ");
}
