// The page polls the server, and highlights the chosen request in every view.

import {Chat} from "./chat.js";
import {showDifference} from "./difference.js";
import {byId, setText} from "./dom.js";
import {showFigures} from "./figures.js";
import {RequestLists, isSame} from "./requests.js";
import {Server} from "./server.js";
import {Tree} from "./tree.js";

const IDLE_POLL_MS = 2000;
const BUSY_POLL_MS = 700;
const KEYLESS_POLL_MS = 30_000; // The server logs every poll that it refuses.
const SLOW_ANSWER_MS = 10_000;

class Page {
  #chosen = null; // This holds a request's id and choice.
  #revealed = null; // The window scrolls to this choice, once the server has described it.
  #timer = null;
  #isAsking = false;
  #asksAgain = false;
  #answeredAt = null;
  #server = new Server(() => this.#refresh());
  #tree = new Tree();
  #lists = new RequestLists(({id, choice}) => this.#reveal(isSame(this.#chosen, {id, choice}) ? null : {id, choice}));

  constructor() {
    new Chat(this.#server, {
      onRequest: id => this.#choose({id, choice: 0}),
      onShow: id => this.#reveal({id, choice: 0}),
    });
    byId("models").addEventListener("change", () => this.#choose(null));
    document.addEventListener("visibilitychange", () => this.#refresh());
    this.#refresh();
  }

  #reveal(request) {
    this.#revealed = request;
    this.#choose(request);
  }

  #choose(request) {
    this.#chosen = request;
    this.#refresh();
  }

  // Only one poll runs at a time, since the server answers only between steps.
  async #refresh() {
    this.#asksAgain = this.#isAsking;
    if (this.#isAsking) return;
    clearTimeout(this.#timer);
    if (document.hidden) return;
    this.#isAsking = true;
    const chosen = this.#chosen;
    const model = byId("models").value;
    const slow = setTimeout(() => this.#showProblem("The server is slow to answer."), SLOW_ANSWER_MS);
    let delay = IDLE_POLL_MS;
    try {
      const query = {...(chosen && {request: chosen.id, choice: chosen.choice}), ...(model && {model})};
      const status = await this.#server.status(query);
      this.#answeredAt = new Date();
      this.#showProblem("");
      this.#show(status, chosen);
      if (status.active.length) delay = BUSY_POLL_MS;
    } catch (error) {
      if (error.status === 401) delay = KEYLESS_POLL_MS;
      if (error.status === 404) byId("models").replaceChildren(); // The server came back with other models.
      this.#showProblem(error.message);
    }
    clearTimeout(slow);
    this.#isAsking = false;
    this.#timer = setTimeout(() => this.#refresh(), this.#asksAgain ? 0 : delay);
  }

  #showProblem(problem) {
    const age = this.#answeredAt ? ` The figures are stale: they are from ${this.#answeredAt.toLocaleTimeString()}.` : "";
    setText(byId("problem"), problem && problem + age);
    byId("cache").classList.toggle("stale", Boolean(problem));
  }

  #show(status, chosen) {
    showModels(status);
    showFigures(status);
    this.#lists.show(status, chosen);
    this.#tree.show(status, chosen);
    showDifference(status.request);
    if (chosen && chosen === this.#revealed) {
      this.#revealed = null;
      this.#tree.scrollToPath();
      byId("tree-section").scrollIntoView({block: "nearest"});
    }
  }
}

// The chat and the views of the cache both follow the model that is selected.
function showModels({model, models}) {
  const select = byId("models");
  if (String([...select.options].map(({value}) => value)) !== String(models.map(({name}) => name))) {
    select.replaceChildren(...models.map(({name}) => new Option(name, name, false, name === model)));
    select.hidden = models.length < 2;
  }
  const isLoaded = models.find(({name}) => name === model).loaded;
  setText(byId("model"), [select.hidden && model, !isLoaded && "(not loaded)"].filter(Boolean).join(" "));
}

new Page();
