// A turn shows one question and its reply.

import {button, make, setText} from "./dom.js";
import {count, prefill, speeds} from "./format.js";

export function submitOnEnter(box) {
  box.addEventListener("keydown", event => {
    if (event.key === "Enter" && !event.shiftKey && !event.isComposing) {
      event.preventDefault();
      box.form.requestSubmit();
    }
  });
}

export class Turn {
  #question = make("div", {class: "question"});
  #reasoning = make("div", {class: "text"}, "");
  #folded = make("details", {class: "reasoning"}, make("summary", {}, "Thinking"), this.#reasoning);
  #answer = make("div", {class: "text answer"}, "");
  #error = make("p", {class: "error"});
  #note = make("p", {class: "note"});
  #actions = make("div", {class: "actions"});

  // `data` is plain, so that it can be stored. `ask` starts this turn again with a question.
  constructor(data, {ask, onShow}) {
    this.data = {answer: "", reasoning: "", ...data};
    this.ask = ask;
    this.showButton = button("Show in tree", () => onShow(this.data.id));
    const again = button("Regenerate", () => ask(this, this.data.question), {class: "regenerate"});
    this.#actions.append(again, this.showButton);
    this.element = make("article", {class: "turn"},
      this.#question, this.#folded, this.#answer, this.#error, this.#note, this.#actions);
    this.#reasoning.firstChild.appendData(this.data.reasoning);
    this.#answer.firstChild.appendData(this.data.answer);
    this.#showQuestion();
    this.#update();
  }

  get messages() {
    const {question, answer, reasoning} = this.data;
    const reply = {role: "assistant", content: answer, ...(reasoning && {reasoning_content: reasoning})};
    return [{role: "user", content: question}, ...(answer ? [reply] : [])];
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
    this.#answer.firstChild.appendData(delta.content ?? "");
    this.#update();
  }

  end(ending) {
    Object.assign(this.data, ending, {isRunning: false});
    this.#update();
  }

  #update() {
    const {reasoning, error, id, isRunning} = this.data;
    this.#folded.hidden = !reasoning;
    this.#actions.hidden = Boolean(isRunning);
    this.showButton.hidden = !id;
    this.element.setAttribute("aria-busy", Boolean(isRunning));
    setText(this.#error, error ?? "");
    setText(this.#note, note(this.data));
  }

  #showQuestion() {
    const edit = button("Edit", () => this.#edit());
    this.#question.replaceChildren(make("div", {class: "text"}, this.data.question), edit);
    return edit;
  }

  #edit() {
    const box = make("textarea", {rows: 3, "aria-label": "Edited message"});
    const cancel = () => this.#showQuestion().focus();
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
    box.value = this.data.question;
    this.#question.replaceChildren(form);
    box.focus();
  }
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
