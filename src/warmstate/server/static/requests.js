// This lists running or recent requests. Each row is a button that chooses its request.

import {bar, button, make} from "./dom.js";
import {count, prefill, speeds, work} from "./format.js";

const ENDINGS = {length: "cut at its limit", tool_calls: "called a tool"};

export class RequestList {
  #rows = new Map();

  constructor(list, onChoose) {
    this.list = list;
    this.onChoose = onChoose;
  }

  // Rows stay in place from one poll to the next, and so keep the keyboard's focus.
  show(requests, chosen) {
    const rows = new Map();
    for (const request of requests) {
      const key = `${request.time} ${request.id} ${request.choice}`;
      const row = this.#rows.get(key) ?? make("li", {}, button("", () => this.onChoose(request)));
      if (!this.#rows.has(key) || !request.outcome) row.firstChild.replaceChildren(...describe(request));
      row.firstChild.setAttribute("aria-pressed", chosen?.id === request.id && chosen.choice === request.choice);
      rows.set(key, row);
    }
    for (const [key, row] of this.#rows) {
      if (!rows.has(key)) row.remove();
    }
    [...rows.values()].forEach((row, place) => {
      if (this.list.children[place] !== row) this.list.insertBefore(row, this.list.children[place] ?? null);
    });
    this.#rows = rows;
  }
}

const line = (text, kind = "") => make("span", {class: kind}, text);

function describe(request) {
  const time = new Date(1000 * request.time).toLocaleTimeString();
  const name = request.choice ? `${request.id}, choice ${request.choice}` : request.id;
  const ending = request.outcome === "finished" ? ENDINGS[request.finish_reason] : request.outcome;
  const head = make("span", {class: "head"}, ...[time, name, request.user, ending].filter(Boolean).map(each => line(each)));
  const lines = request.outcome ? result(request) : progress(request);
  return [head, ...lines, ...(request.error ? [line(request.error, "error")] : [])];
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
  const {prompt_tokens: total, restored_tokens: restored, first_token_seconds: wait} = request;
  const redone = Math.max(0, request.matched_tokens - restored);
  const fresh = total - restored - redone;
  const reused = request.tier === "disk" ? "reused from disk" : "reused";
  const parts = [[restored, reused], [redone, "recomputed"], [fresh, "new"]].filter(([tokens]) => tokens);
  const start = wait !== null && `First token after ${wait.toFixed(2)} s`;
  return [
    bar({restored, redone, new: fresh}, total),
    line(`${parts.map(([tokens, kind]) => `${count(tokens)} ${kind}`).join(", ")}: ${request.explanation}`),
    line([start, speeds(request.timings)].filter(Boolean).join("; "), "note"),
  ];
}
