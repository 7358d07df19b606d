// This is the chat box. A request changes the chat only once its reply has begun, so a failure loses nothing.

import {button, byId, setChildren} from "./dom.js";
import {count} from "./format.js";
import {load, save} from "./storage.js";
import {Turn, submitOnEnter} from "./turn.js";

const NEAR_END = 40; // The view follows the reply while it is within this many pixels of the end.
const MAX_CHARS = 1_000_000; // A browser stores only a few times as much for a tab.
const TOO_LONG = `That text is too long: a message may have ${count(MAX_CHARS)} characters.`;
const EMPTY = {turns: [], skipped: 0};

export class Chat {
  #chat = EMPTY; // The model does not get the first `skipped` turns. This is replaced, and never changed.
  #earlier = null; // Undo brings this chat back.
  #attempt = null; // This has the running request's AbortController, and the chat that it would make.
  #settings = byId("settings-form");
  #box = byId("message");

  // `onRequest` gets a reply's id as it begins and ends, and `onShow` gets it when its button is pressed.
  constructor(server, {onRequest, onShow}) {
    this.server = server;
    this.onRequest = onRequest;
    this.handlers = {onShow, ask: (turn, question) => this.#ask(question, turn)};
    submitOnEnter(this.#box);
    byId("composer").addEventListener("submit", event => {
      event.preventDefault();
      this.#send();
    });
    byId("chat").addEventListener("paste", event => {
      if (event.clipboardData.getData("text").length <= MAX_CHARS) return;
      event.preventDefault(); // A browser takes long to lay so much text out.
      notify(TOO_LONG);
    });
    byId("stop").addEventListener("click", () => this.#attempt?.request.abort());
    byId("clear").addEventListener("click", () => this.#replace(EMPTY));
    byId("undo").addEventListener("click", ({detail: clicks}) => clicks < 2 && this.#replace(this.#earlier));
    this.#settings.addEventListener("submit", event => event.preventDefault());
    this.#settings.addEventListener("change", () => this.#draw());
    document.addEventListener("keydown", event => {
      if (event.key === "Escape" && !event.isComposing) this.#attempt?.request.abort();
    });
    addEventListener("pagehide", () => this.#store());
    this.#restore();
  }

  #send(skipped) {
    if (this.#box.value.trim() && !this.#attempt) this.#ask(this.#box.value, null, skipped);
  }

  // The question takes the place of the turn `replaced` and those after it, or else comes from the box.
  async #ask(question, replaced, skipped = this.#chat.skipped) {
    byId("settings").open ||= !this.#settings.checkValidity();
    if (!this.#settings.reportValidity()) return;
    if (question.length > MAX_CHARS) return notify(TOO_LONG);
    this.#abandon();
    const {turns} = this.#chat;
    const before = replaced ? turns.slice(0, turns.indexOf(replaced)) : turns;
    const turn = new Turn({question, isRunning: true}, this.handlers);
    const chat = {turns: [...before, turn], skipped: Math.min(skipped, before.length)};
    const attempt = this.#attempt = {request: new AbortController(), chat, turn, replaced};
    if (!replaced) this.#box.value = "";
    notify("");
    this.#draw();
    this.#box.focus({preventScroll: true});
    byId("turns").scrollTop = byId("turns").scrollHeight;

    const error = await this.#stream(attempt);
    if (this.#attempt !== attempt) return; // It was abandoned.
    const isStopped = attempt.request.signal.aborted;
    if (!error) this.#accept(attempt);
    following(() => this.#end(isStopped ? {isStopped} : {error: error?.message}));
    if (turn.data.id) this.onRequest(turn.data.id);
    if (this.#chat === chat) return;
    if (error.code === "context_length_exceeded" && chat.skipped < before.length) {
      this.#offerToSkip(attempt, skipped > this.#chat.skipped);
    } else {
      const cause = isStopped ? "Stopped before the reply began." : error.message;
      notify(`${cause} ${replaced ? "The chat is unchanged." : "Your message is back in the box."}`);
    }
  }

  // Returns the error that ended the reply, if one did.
  async #stream(attempt) {
    const {chat, turn, request} = attempt;
    try {
      for await (const chunk of this.server.chat(this.#body(chat), request.signal)) {
        request.signal.throwIfAborted();
        if (!turn.data.id) this.onRequest(chunk.id);
        following(() => turn.read(chunk));
        if (turn.hasReply) this.#accept(attempt);
      }
    } catch (error) {
      return error;
    }
  }

  #accept({chat, replaced}) {
    if (this.#chat === chat) return;
    this.#earlier = replaced ? this.#chat : null;
    this.#chat = chat;
    this.#draw();
  }

  // Ends the attempt. If its reply never began, the question goes back to where it came from.
  #end(ending) {
    const {chat, turn, replaced} = this.#attempt;
    const {question} = turn.data;
    this.#attempt = null;
    turn.end(ending);
    this.#draw();
    if (this.#chat === chat) {
      replaced?.showQuestion();
    } else if (replaced) {
      if (question !== replaced.data.question) replaced.edit(question);
    } else {
      this.#box.value = joined(question, this.#box.value);
      if (this.#box.value === question) this.#box.select(); // Typing then replaces it.
    }
    this.#store();
  }

  #abandon() {
    if (!this.#attempt) return;
    this.#attempt.request.abort();
    this.#end({isStopped: true});
  }

  // Each try leaves out half of the earlier turns that the last one had.
  #offerToSkip({chat, turn, replaced}, isAgreed) {
    const skipped = Math.ceil((chat.skipped + chat.turns.length - 1) / 2);
    const retry = () => (replaced ? this.#ask(turn.data.question, replaced, skipped) : this.#send(skipped));
    if (isAgreed) return retry();
    notify("With this message, the chat is too long for the model. ", button("Leave out the oldest messages", retry));
  }

  #replace(chat) {
    this.#abandon();
    if (chat !== this.#chat) {
      this.#earlier = this.#chat.turns.length ? this.#chat : null;
      this.#chat = chat;
    }
    notify("");
    this.#draw();
    this.#store();
    this.#box.focus({preventScroll: true});
  }

  get #opening() {
    const {value: content} = this.#settings.elements.system;
    return content.trim() ? [{role: "system", content}] : [];
  }

  #body({turns, skipped}) {
    const {temperature, max_tokens: maxTokens, thinking} = Object.fromEntries(new FormData(this.#settings));
    return {
      model: byId("models").value || null,
      messages: [...this.#opening, ...turns.slice(skipped).flatMap(turn => turn.messages)],
      temperature: temperature ? Number(temperature) : null,
      max_tokens: maxTokens ? Number(maxTokens) : null,
      enable_thinking: thinking ? thinking === "on" : null,
    };
  }

  // Each message shows its place in the request, which is the number that the explanation of a miss gives.
  #draw() {
    const {turns, skipped} = this.#attempt?.chat ?? this.#chat;
    const first = this.#opening.length;
    turns.forEach((turn, place) => turn.setNumber(place < skipped ? null : first + 2 * (place - skipped)));
    setChildren(byId("turns"), turns.map(turn => turn.element));
    if (!this.#attempt && document.activeElement === byId("stop")) this.#box.focus();
    byId("send").disabled = Boolean(this.#attempt);
    byId("stop").disabled = !this.#attempt;
    byId("undo").hidden = !this.#earlier;
  }

  #store() {
    const {chat, turn, replaced} = this.#attempt ?? {};
    const unsent = turn && !replaced && chat !== this.#chat ? turn.data.question : "";
    const isWhole = save({
      turns: this.#chat.turns.map(({data}) => ({...data, isStopped: data.isStopped || data.isRunning, isRunning: false})),
      skipped: this.#chat.skipped,
      settings: Object.fromEntries(new FormData(this.#settings)),
      draft: joined(unsent, this.#box.value),
    });
    if (!isWhole) notify("The browser cannot store this chat, so a reload would lose its latest part.");
  }

  #restore() {
    const {turns = [], skipped = 0, settings = {}, draft = ""} = load();
    for (const [name, value] of Object.entries(settings)) this.#settings.elements[name].value = value;
    this.#chat = {turns: turns.map(data => new Turn(data, this.handlers)), skipped};
    this.#box.value = draft;
    this.#draw();
    byId("turns").scrollTop = byId("turns").scrollHeight;
  }
}

const notify = (...content) => byId("notice").replaceChildren(...content);

const joined = (...texts) => texts.filter(Boolean).join("\n\n");

function following(change) {
  const view = byId("turns");
  const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END;
  change();
  if (isAtEnd) view.scrollTop = view.scrollHeight;
}
