import { button, element, panel } from "./dom.js";
import { count, number, sum } from "./format.js";
import { HISTORY, rateOf, ratesOf } from "./rates.js";

const SMALL_FLEET = 6;

export function totals({ backends, queued, longest_wait_seconds: wait }) {
  const ready = sum(backends, (each) => each.state === "up" && !each.draining);
  const tiles = {
    "Backends ready": `${ready} of ${backends.length}`,
    "In flight": sum(backends, (each) => each.in_flight),
    [queued ? `Queued, up to ${wait.toFixed(1)} s` : "Queued"]: number(queued),
    "Tokens a second": number(Math.round(sum(backends, rateOf))),
  };
  return Object.entries(tiles).map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value)),
  );
}

export function backends({ backends, admin }) {
  const isCompact = backends.length > SMALL_FLEET;
  const highest = Math.max(1, ...backends.flatMap(ratesOf)); // one scale, so that charts compare
  const cards = backends.map((backend) =>
    element(
      "article",
      "",
      heading(backend, admin),
      isCompact ? brief(backend) : details(backend, highest),
      lacks(backend, admin, isCompact),
    ),
  );
  return [element("h2", "", "Backends"), element("div", isCompact ? "cards compact" : "cards", cards)];
}

function heading({ name, state, draining }, isAdmin) {
  const shown = state === "up" && draining ? "draining" : state;
  const toggle = draining ? button("Undrain", "undrain", name) : button("Drain", "drain", name);
  return element("header", "", element("h3", "", name), element("span", `badge ${shown}`, shown), isAdmin && toggle);
}

function brief(backend) {
  const loaded = sum(backend.models, (model) => model.loaded);
  const facts = `${backend.in_flight} in flight · ${loaded} loaded · ${Math.round(rateOf(backend))} tokens/s`;
  return backend.state === "up" && element("footer", "", facts);
}

function details(backend, highest) {
  const active = backend.models.filter((model) => model.loaded || model.in_flight);
  const idle = backend.state === "up" && element("li", "dim", "Nothing loaded");
  const facts = [backend.server, ...backend.labels].filter(Boolean).join(" · ");
  const rate = `${Math.round(rateOf(backend))} tokens/s`;
  return [
    backend.reason && element("p", "warn", `It ${backend.reason}`),
    element("ul", "slots", active.length ? active.map(slots) : idle),
    chart(ratesOf(backend), highest),
    element("footer", "", element("span", "", facts), element("span", "end", rate)),
  ];
}

function slots({ name, slots, slots_source: source, in_flight: busy }) {
  const text = `${Math.min(busy, slots)}/${slots}${busy > slots ? ` +${busy - slots}` : ""}`;
  const title = `Slots in use, and any request sent ahead. The count is ${source}.`;
  const bar = element("progress", { max: slots, value: busy });
  return element("li", "", element("span", "", name), bar, element("span", { title }, text));
}

function chart(rates, highest) {
  const step = HISTORY / Math.max(rates.length - 1, 20);
  const left = HISTORY - step * (rates.length - 1);
  const points = rates.map((rate, i) => `${left + i * step},${29 - (27 * rate) / highest}`).join(" ");
  return element(
    "svg",
    { viewBox: `0 0 ${HISTORY} 30`, preserveAspectRatio: "none", role: "img", "aria-label": "Tokens a second" },
    element("polygon", { points: `${left},30 ${points} ${HISTORY},30` }),
    element("polyline", { points }),
  );
}

function lacks({ name, state, lacks, stale, receiving }, isAdmin, isCompact) {
  if (receiving) {
    const bar = element("progress", { max: receiving.total, value: receiving.completed });
    return element("footer", "", element("span", "", `Receiving ${receiving.model} from ${receiving.from}`), bar);
  }
  const wanted = [...lacks, ...stale];
  if (!wanted.length || state === "down") return null;
  const names = isCompact || wanted.length > 2 ? count(wanted.length, "model") : wanted.join(", ");
  const text = element("span", { title: wanted.join("\n") }, `Lacks ${names}`);
  return element("footer", "", text, isAdmin && button("Sync", "sync", name));
}

export function models({ backends, queued_by_model: queued }) {
  const copies = backends.flatMap((backend) => backend.models.map((model) => ({ ...model, backend })));
  const places = [...Map.groupBy(copies, (copy) => copy.name.toLowerCase())];
  const activity = ([name, held]) => (queued[name] ?? 0) + sum(held, (each) => each.loaded);
  places.sort((a, b) => Math.sign(activity(b)) - Math.sign(activity(a)) || a[0].localeCompare(b[0]));
  const rows = places.map(([name, held]) => [
    name + (queued[name] ? ` (${queued[name]} queued)` : ""),
    held.length > SMALL_FLEET ? widespread(held, backends) : element("div", "chips", held.map(chip)),
  ]);
  return [
    element("h2", "", "Models"),
    panel("models", ["Model", "Installed on (● loaded)"], rows, 6, "No models yet"),
  ];
}

function chip({ backend, loaded, avoided }) {
  const state = backend.state !== "up" || avoided ? "out" : loaded ? "loaded" : "";
  return element("span", `chip ${state}`, backend.name + (state === "loaded" ? " ●" : ""));
}

function widespread(held, backends) {
  return `${held.length} of ${backends.length} backends, loaded on ${sum(held, (each) => each.loaded)}`;
}
