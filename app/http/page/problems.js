import { isReady } from "./backends.js";
import { element, folded, keyed } from "./dom.js";
import { count } from "./format.js";

export function problems({ backends, stopping, warnings, unavailable_models: unavailable }) {
  const canServe = (each) => isReady(each) || (each.asleep && !each.paused && !each.draining);
  const isLost = (each) => each.state !== "up" && !each.asleep && !each.paused;
  const found = [
    stopping && ["bad", "Corral is stopping, and takes no new requests."],
    !backends.some(canServe) && ["bad", "No backend is ready for requests."],
    ...byCause(backends.filter(isLost), whyOut).map((text) => ["bad", text]),
    ...byCause(backends.filter((each) => each.draining), drainage).map((text) => ["warn", text]),
    ...(backends.some(canServe) ? lostModels(unavailable) : []).map((text) => ["warn", text]),
    ...warnings.map((text) => ["warn", text]),
  ].filter(Boolean);
  const line = ([level, text]) => keyed(text, element("li", level, withCode(text)));
  return found.length ? folded("problems", found, 4, (shown) => element("ul", "", shown.map(line))) : [];
}

function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
}

function whyOut({ state, reason }) {
  return `${state === "down" ? "Down" : "Ejected"}, as it ${reason.replace(/; tried again.*/, "")}`;
}

function drainage(backend) {
  return backend.in_flight ? `Draining, with ${backend.in_flight} in flight` : "Drained, and safe to switch off";
}

function lostModels(unavailable) {
  return [...Map.groupBy(Object.keys(unavailable), (model) => unavailable[model])].map(
    ([why, models]) => `Unavailable, as ${why}: ${models.length > 3 ? count(models.length, "model") : models.join(", ")}`,
  );
}

// Twenty machines behind one dead switch are one line.
function byCause(backends, cause) {
  return [...Map.groupBy(backends, cause)].map(
    ([text, group]) => `${group.map((each) => each.name).join(", ")}: ${text}`,
  );
}
