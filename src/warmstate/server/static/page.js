// The page polls the server, and highlights the chosen request in every view.

import {Chat} from "./chat.js";
import {bar, byId, make, route, setText} from "./dom.js";
import {count, size} from "./format.js";
import {RequestList} from "./requests.js";
import {Tree} from "./tree.js";

const IDLE_POLL_MS = 2000;
const BUSY_POLL_MS = 700;
const SHOWN_REQUESTS = 50;

class Page {
  #chosen = null; // This holds a request's id and choice.
  #timer = null;
  #isAsking = false;
  #isStale = false;
  #tree = new Tree();
  #running = new RequestList(byId("running"), request => this.#toggle(request));
  #recent = new RequestList(byId("recent"), request => this.#toggle(request));

  constructor() {
    new Chat({
      onRequest: id => this.#choose({id, choice: 0}),
      onShow: id => {
        this.#choose({id, choice: 0});
        byId("tree").scrollIntoView({block: "nearest"});
      },
    });
    byId("models").addEventListener("change", () => this.#choose(null));
    document.addEventListener("visibilitychange", () => this.#refresh());
    this.#refresh();
  }

  #toggle({id, choice}) {
    const isChosen = this.#chosen?.id === id && this.#chosen.choice === choice;
    this.#choose(isChosen ? null : {id, choice});
  }

  #choose(request) {
    this.#chosen = request;
    this.#refresh();
  }

  // Only one poll runs at a time, since the server answers only between steps.
  async #refresh() {
    clearTimeout(this.#timer);
    this.#isStale = this.#isAsking;
    if (this.#isAsking || document.hidden) return;
    this.#isAsking = true;
    const chosen = this.#chosen;
    let isBusy = false;
    try {
      const query = new URLSearchParams(chosen ? {request: chosen.id, choice: chosen.choice} : {});
      if (byId("models").value) query.set("model", byId("models").value);
      const response = await fetch(route(`v1/cache?${query}`));
      const status = await response.json();
      if (!response.ok) throw new Error(status.error.message);
      this.#show(status, chosen);
      isBusy = status.active.length > 0;
      setText(byId("problem"), "");
    } catch (error) {
      setText(byId("problem"), `The server does not answer: ${error.message}`);
    }
    this.#isAsking = false;
    const delay = isBusy ? BUSY_POLL_MS : IDLE_POLL_MS;
    this.#timer = setTimeout(() => this.#refresh(), this.#isStale ? 0 : delay);
  }

  #show(status, chosen) {
    const figures = {
      "hit rate": `${(100 * status.hit_rate).toFixed(1)}%`,
      [`of ${size(status.budget_bytes)}`]: size(status.used_bytes),
      "checkpoints": count(status.checkpoints),
      "cached tokens": count(status.evictable_tokens + status.protected_tokens),
    };
    if (status.disk_limit_bytes) figures["on disk"] = size(status.disk_bytes);
    this.#showModels(status);
    byId("figures").replaceChildren(
      ...Object.entries(figures).map(([name, value]) => make("div", {}, make("b", {}, value), name)));
    const memory = {kv: status.kv_bytes, saved: status.checkpoint_bytes, live: status.live_state_bytes};
    byId("memory").replaceChildren(bar(memory, status.budget_bytes));

    const ended = [...status.recent, ...status.unfinished].sort((one, other) => other.time - one.time);
    this.#running.show(status.active.slice(0, SHOWN_REQUESTS), chosen);
    this.#recent.show(ended.slice(0, SHOWN_REQUESTS), chosen);
    this.#tree.show(status.tree, chosen, status.path_tokens);
  }

  // The chat and the views of the cache both follow the model that is selected.
  #showModels({model, models}) {
    const select = byId("models");
    if (!select.options.length) {
      select.append(...models.map(({name}) => new Option(name, name, false, name === model)));
      select.hidden = models.length < 2;
    }
    const isLoaded = models.find(({name}) => name === model).loaded;
    setText(byId("model"), [select.hidden && model, !isLoaded && "(not loaded)"].filter(Boolean).join(" "));
  }
}

new Page();
