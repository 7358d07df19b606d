// This is the chat box. Its turns last as long as the browser's tab.

import {byId, route} from "./dom.js";
import {Turn, submitOnEnter} from "./turn.js";

const STORE = "warmstate-chat";
const NEAR_END = 40; // The view follows the reply while it is within this many pixels of the end.

export class Chat {
  #turns = [];
  #request = null; // This AbortController stops the running reply.
  #settings = byId("settings-form");

  // `onRequest` gets a reply's id as it begins and ends, and `onShow` gets it when its button is pressed.
  constructor({onRequest, onShow}) {
    this.onRequest = onRequest;
    this.handlers = {onShow, ask: (turn, question) => this.#ask(this.#turns.indexOf(turn), question)};
    submitOnEnter(byId("message"));
    byId("composer").addEventListener("submit", event => {
      event.preventDefault();
      const question = byId("message").value;
      if (question.trim() && !this.#request && this.#settingsAreValid()) {
        byId("message").value = "";
        this.#ask(this.#turns.length, question);
      }
    });
    byId("stop").addEventListener("click", () => this.#request?.abort());
    byId("clear").addEventListener("click", () => this.#keepOnly(0));
    this.#settings.addEventListener("submit", event => event.preventDefault());
    document.addEventListener("keydown", event => {
      if (event.key === "Escape" && !event.isComposing) this.#request?.abort();
    });
    addEventListener("pagehide", () => this.#store());
    this.#restore();
  }

  async #ask(place, question) {
    if (!this.#settingsAreValid()) return;
    this.#keepOnly(place);
    const turn = this.#add({question, isRunning: true});
    const request = new AbortController();
    this.#setRequest(request);
    const view = byId("turns");
    view.scrollTop = view.scrollHeight;
    const following = change => {
      const isAtEnd = view.scrollHeight - view.scrollTop - view.clientHeight < NEAR_END;
      change();
      if (isAtEnd) view.scrollTop = view.scrollHeight;
    };
    let ending = {};
    try {
      for await (const chunk of streamChat(this.#body(), request.signal)) {
        if (!turn.data.id) this.onRequest(chunk.id);
        following(() => turn.read(chunk));
      }
    } catch (error) {
      ending = request.signal.aborted ? {isStopped: true} : {error: error.message};
    }
    following(() => turn.end(ending));
    if (this.#request !== request) return; // Another request has taken its place.
    this.#setRequest(null);
    if (turn.data.id) this.onRequest(turn.data.id);
  }

  #body() {
    const {system, temperature, max_tokens: maxTokens, thinking} = Object.fromEntries(new FormData(this.#settings));
    const opening = system.trim() ? [{role: "system", content: system}] : [];
    // A question that was refused would have every later one refused too.
    const turns = this.#turns.filter(({data}) => data.answer || !data.error);
    return {
      model: byId("models").value || null,
      messages: [...opening, ...turns.flatMap(turn => turn.messages)],
      temperature: temperature ? Number(temperature) : null,
      max_tokens: maxTokens ? Number(maxTokens) : null,
      enable_thinking: thinking ? thinking === "on" : null,
    };
  }

  #settingsAreValid() {
    byId("settings").open ||= !this.#settings.checkValidity();
    return this.#settings.reportValidity();
  }

  #add(data) {
    const turn = new Turn(data, this.handlers);
    this.#turns.push(turn);
    byId("turns").append(turn.element);
    return turn;
  }

  #keepOnly(count) {
    this.#request?.abort();
    for (const turn of this.#turns.splice(count)) turn.element.remove();
    byId("message").focus({preventScroll: true});
  }

  #setRequest(request) {
    this.#request = request;
    if (document.activeElement === byId("stop")) byId("message").focus();
    byId("send").hidden = Boolean(request);
    byId("stop").hidden = !request;
  }

  #store() {
    const turns = this.#turns.map(({data}) => ({...data, isStopped: data.isStopped || data.isRunning, isRunning: false}));
    const settings = Object.fromEntries(new FormData(this.#settings));
    sessionStorage.setItem(STORE, JSON.stringify({turns, settings, draft: byId("message").value}));
  }

  #restore() {
    let stored = null;
    try {
      stored = JSON.parse(sessionStorage.getItem(STORE));
    } catch {
      // A browser that blocks cookies blocks this too.
    }
    if (!stored) return;
    for (const [name, value] of Object.entries(stored.settings)) this.#settings.elements[name].value = value;
    for (const data of stored.turns) this.#add(data);
    byId("message").value = stored.draft;
    byId("turns").scrollTop = byId("turns").scrollHeight;
  }
}

// Yields the chunks of a streamed chat completion, and throws the server's errors.
async function* streamChat(body, signal) {
  const response = await fetch(route("v1/chat/completions"), {
    method: "POST",
    headers: {"content-type": "application/json"},
    body: JSON.stringify({...body, stream: true, return_progress: true, timings_per_token: true}),
    signal,
  });
  if (!response.ok) {
    const answer = await response.json().catch(() => null); // A proxy's error is HTML.
    throw new Error(answer?.error?.message ?? `status ${response.status}`);
  }
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let read = await reader.read(); !read.done; read = await reader.read()) {
    const lines = (unfinished + read.value).split("\n");
    unfinished = lines.pop();
    for (const line of lines) {
      if (line === "data: [DONE]") return;
      if (!line.startsWith("data: ")) continue;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error("the connection ended before the reply did");
}
