// A card for each backend. They keep their places, and their buttons keep theirs.
import { button, disclosure, element, isOpen, keyed } from "./dom.js";
import { count, duration, moment, sum, who } from "./format.js";
import { HISTORY, rateOf, ratesOf } from "./rates.js";

const SMALL_FLEET = 6;

export const isReady = ({ state, draining, paused }) => state === "up" && !draining && !paused;

export function stateOf({ state, draining, paused, asleep, waking, in_flight: busy }) {
  if (paused) return busy ? "pausing" : "paused";
  if (asleep) return waking ? "waking" : "asleep";
  return state === "up" && draining ? (busy ? "draining" : "drained") : state;
}

export function cards({ backends, admin }) {
  const isCompact = backends.length > SMALL_FLEET;
  const highest = Math.max(1, ...backends.flatMap(ratesOf)); // one scale, so that charts compare
  const card = (backend) => {
    const [name, state] = [`backend ${backend.name}`, stateOf(backend)];
    const title = element("h3", "", disclosure(name, backend.name));
    const header = element("header", "", title, element("span", `badge ${state}`, state));
    const body = isCompact && !isOpen(name) ? brief(backend) : [controls(backend, admin), ...details(backend, highest)];
    const parts = [header, body, isOpen(name) && work(backend), lacks(backend, admin, isCompact && !isOpen(name))];
    return keyed(backend.name, element("article", "", parts.flat()));
  };
  return [element("h2", "", "Backends"), element("div", isCompact ? "cards compact" : "cards", backends.map(card))];
}

function controls({ name, draining, paused, asleep, owned }, isAdmin) {
  const mayPause = isAdmin || owned;
  const buttons = {
    drain: isAdmin && (draining ? button("Undrain", "undrain", name) : button("Drain", "drain", name)),
    pause: mayPause && (paused ? button("Resume", "resume", name) : button("Pause", "pause", name)),
    rest: mayPause && button("Pause 2 h", "rest", name),
    wake: mayPause && asleep && !paused && button("Wake", "wake", name),
  };
  const shown = Object.entries(buttons).map(([key, node]) => node && keyed(key, node));
  return mayPause && element("div", "controls", shown);
}

function brief(backend) {
  const busy = backend.models.filter((model) => model.in_flight);
  const names = busy.map((model) => `${model.name} × ${model.in_flight}`).join(", ");
  const loaded = `${sum(backend.models, (model) => model.loaded)} loaded`;
  return element("footer", "", element("span", busy.length ? "busy" : "", names || loaded));
}

function details(backend, highest) {
  const active = backend.models.filter((model) => model.loaded || model.in_flight);
  const idle = backend.state === "up" && element("li", "dim", "Nothing loaded");
  const facts = [backend.server, ...backend.labels].filter(Boolean).join(" · ");
  const rate = `${Math.round(rateOf(backend))} tokens/s`;
  return [
    backend.paused_until && element("p", "dim", `Paused until ${moment(backend.paused_until)}`),
    backend.reason && !backend.asleep && element("p", "warn", `It ${backend.reason}`),
    element("ul", "slots", active.length ? active.toSorted((a, b) => b.in_flight - a.in_flight).map(slots) : idle),
    chart(ratesOf(backend), highest),
    element("footer", "", element("span", "", facts), element("span", "end", rate)),
  ];
}

function work({ running }) {
  const line = (each) => {
    const sender = each.client ? ` for ${who(each)}` : "";
    return element("li", "", `${each.model ?? "A model"}${sender}: ${each.stage}, ${duration(each.seconds)}`);
  };
  return element("ul", "work", running.length ? running.map(line) : element("li", "dim", "No requests now"));
}

function slots({ name, slots, slots_source: source, in_flight: busy }) {
  const text = `${Math.min(busy, slots)}/${slots}${busy > slots ? ` +${busy - slots}` : ""}`;
  const title = `Slots in use, and any request sent ahead. The count is ${source}.`;
  const bar = element("progress", { max: slots, value: busy, "aria-label": "Slots in use" });
  return keyed(name, element("li", "", element("span", "", name), bar, element("span", { title }, text)));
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

function lacks({ name, state, lacks, stale, receiving }, isAdmin, isClosed) {
  const footer = (...children) => keyed("lacks", element("footer", "", ...children));
  if (receiving) {
    const bar = element("progress", { max: receiving.total, value: receiving.completed, "aria-label": "Copied" });
    return footer(element("span", "", `Receiving ${receiving.model} from ${receiving.from}`), bar);
  }
  const wanted = [...lacks, ...stale];
  if (!wanted.length || state === "down" || isClosed) return null;
  const names = wanted.length > 2 ? count(wanted.length, "model") : wanted.join(", ");
  return footer(element("span", { title: wanted.join("\n") }, `Lacks ${names}`), isAdmin && button("Sync", "sync", name));
}
