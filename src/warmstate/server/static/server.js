// This talks to the server, and turns its failures into plain sentences.

import {byId} from "./dom.js";

const UNREACHABLE = "The server cannot be reached. It may have been stopped.";
const BROKEN = "The connection to the server broke before the reply ended.";

export class ServerError extends Error {
  constructor(message, {status, code} = {}) {
    super(message);
    Object.assign(this, {status, code});
  }
}

export class Server {
  #headers = {};

  // `onKey` is called when the user has entered a key.
  constructor(onKey) {
    byId("key-form").addEventListener("submit", event => {
      event.preventDefault();
      // Unlike a bearer token, a password may hold any character.
      const password = new TextEncoder().encode(`:${byId("key").value.trim()}`);
      this.#headers = {authorization: `Basic ${btoa(String.fromCharCode(...password))}`};
      onKey();
    });
  }

  async status(query) {
    return (await this.#ask(`v1/cache?${new URLSearchParams(query)}`)).json();
  }

  // Yields the chunks of a streamed chat completion.
  async *chat(body, signal) {
    const response = await this.#ask("v1/chat/completions", {
      method: "POST",
      headers: {"content-type": "application/json"},
      body: JSON.stringify({...body, stream: true, return_progress: true, timings_per_token: true}),
      signal,
    });
    const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
    let unfinished = "";
    for (;;) {
      const {value, done} = await reader.read().catch(() => ({done: true}));
      if (done) throw new ServerError(BROKEN);
      const lines = (unfinished + value).split("\n");
      unfinished = lines.pop();
      for (const line of lines.filter(each => each.startsWith("data: "))) {
        if (line === "data: [DONE]") return;
        const chunk = JSON.parse(line.slice("data: ".length));
        if (chunk.error) throw new ServerError(`The server stopped the reply: ${chunk.error.message}.`);
        yield chunk;
      }
    }
  }

  async #ask(path, options = {}) {
    // A relative URL would inherit the page's password, which `fetch` refuses.
    const url = new URL(path, location.origin + location.pathname);
    const response = await fetch(url, {...options, headers: {...options.headers, ...this.#headers}}).catch(() => {
      throw new ServerError(UNREACHABLE);
    });
    const {ok, status} = response;
    byId("key-form").hidden = status !== 401;
    if (ok) return response;
    const answer = await response.json().catch(() => null); // A proxy's error is HTML.
    throw new ServerError(this.#inWords(status, answer), {status, code: answer?.error?.code});
  }

  #inWords(status, answer) {
    if (status === 401) return this.#headers.authorization ? "That API key is wrong." : "The server needs an API key.";
    if (!answer?.error) return UNREACHABLE;
    if (answer.status === "loading") return `The server is starting: ${answer.stage}.`;
    return `The server ${status < 500 ? "refused" : "failed"}: ${answer.error.message}.`;
  }
}
