import { element } from "./dom.js";

const HISTORY = 120;
const SMOOTHING = 4;

export class Card {
  constructor(setDraining) {
    this.node = document.querySelector("#card").content.firstElementChild.cloneNode(true);
    this.samples = [];
    this.rates = [];
    this.part("button").onclick = () => setDraining(this.backend.name, !this.backend.draining);
  }

  part(selector) {
    return this.node.querySelector(selector);
  }

  get rate() {
    return this.rates.at(-1) ?? 0;
  }

  update(backend, isAdmin) {
    this.backend = backend;
    const state = backend.state === "up" && backend.draining ? "draining" : backend.state;
    this.part("h3").textContent = backend.name;
    this.part(".badge").textContent = this.part(".badge").dataset.state = state;
    this.part("button").textContent = backend.draining ? "Undrain" : "Drain";
    this.part("button").hidden = !isAdmin;
    this.part(".reason").textContent = backend.reason && `It ${backend.reason}`;
    const active = backend.models.filter((model) => model.loaded || model.in_flight);
    const idle = backend.state === "up" ? [element("li", "dim", "Nothing loaded")] : [];
    this.part(".slots").replaceChildren(...(active.length ? active.map(slotsOf) : idle));
    const facts = [backend.version && `Ollama ${backend.version}`, ...backend.labels];
    this.part(".facts").textContent = facts.filter(Boolean).join(" · ");
    this.measure(backend.tokens);
  }

  measure(tokens) {
    const now = performance.now() / 1000;
    this.samples = [...this.samples.slice(-SMOOTHING), { now, tokens }];
    const [first] = this.samples;
    if (this.samples.length < 2) return;
    const rate = Math.max(tokens - first.tokens, 0) / (now - first.now);
    this.rates = [...this.rates.slice(-HISTORY), rate];
    this.part(".rate").textContent = `${Math.round(rate)} tokens/s`;
  }

  // All cards share one scale, so that their charts can be compared.
  draw(highest) {
    const step = HISTORY / Math.max(this.rates.length - 1, 20);
    const left = HISTORY - step * (this.rates.length - 1);
    const points = this.rates.map((rate, i) => `${left + i * step},${29 - (27 * rate) / highest}`);
    this.part("polyline").setAttribute("points", points.join(" "));
    this.part("polygon").setAttribute("points", `${left},30 ${points.join(" ")} ${HISTORY},30`);
  }
}

function slotsOf(model) {
  const bar = element("progress");
  Object.assign(bar, { max: model.slots, value: model.in_flight });
  const ahead = model.in_flight > model.slots ? ` +${model.in_flight - model.slots}` : "";
  const count = element("span", "", `${Math.min(model.in_flight, model.slots)}/${model.slots}${ahead}`);
  count.title = `Slots in use, and any request sent ahead. The count is ${model.slots_source}.`;
  return element("li", "", element("span", "", model.name), bar, count);
}
