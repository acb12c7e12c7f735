import { element, folded } from "./dom.js";

export function problems({ backends, stopping, warnings }) {
  const usable = backends.filter((each) => each.state === "up" && !each.draining);
  const found = [
    stopping && ["bad", "Corral is stopping, and takes no new requests."],
    !usable.length && ["bad", "No backend is ready for requests."],
    ...byCause(backends.filter((each) => each.state !== "up"), whyOut).map((text) => ["bad", text]),
    ...byCause(backends.filter((each) => each.draining), () => "Drained").map((text) => ["warn", text]),
    ...warnings.map((text) => ["warn", text]),
  ].filter(Boolean);
  const list = (shown) => element("ul", "", shown.map(([level, text]) => element("li", level, withCode(text))));
  return found.length ? folded("problems", found, 6, list) : [];
}

function withCode(text) {
  return text.split("`").map((part, index) => (index % 2 ? element("code", "", part) : part));
}

function whyOut({ state, reason }) {
  return `${state === "down" ? "Down" : "Ejected"}, as it ${reason.replace(/; tried again.*/, "")}`;
}

// Twenty machines behind one dead switch are one line.
function byCause(backends, cause) {
  return [...Map.groupBy(backends, cause)].map(
    ([text, group]) => `${group.map((each) => each.name).join(", ")}: ${text}`,
  );
}
