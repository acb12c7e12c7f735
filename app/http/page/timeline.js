// Draws requests, waiting and each backend's state over time, on one axis.
import { element, folded, keyed } from "./dom.js";
import { count, duration, moment, number, sum } from "./format.js";

const STATES = ["busy", "loading", "down", "paused", "asleep"];
const FEW_LANES = 6;

export const timeAt = ({ start, step_seconds: step }, index) => (start + index * step) * 1000;

export function draw(timeline, chosen) {
  const { requests, failed, longest_wait_seconds: waits } = timeline;
  const [most, longest] = [Math.max(1, ...requests), Math.max(1, ...waits)];
  const strip = (label, className, shapes) => {
    const marker = chosen !== null && element("rect", { class: "chosen", x: chosen, width: 1, height: 1 });
    const frame = { class: className, viewBox: `0 0 ${requests.length} 1`, preserveAspectRatio: "none" };
    const picture = element("svg", { ...frame, "aria-hidden": true }, element("g", "", shapes), marker);
    return keyed(label, element("div", "strip", element("span", "", label), picture));
  };
  const lane = ([name, steps]) => strip(name, "lane", steps.flatMap((each, x) => stack(timeline, each, x)));
  // What is out of the ordinary comes first, since a large fleet's lanes are folded.
  const unusual = ([, steps]) => sum(steps, (each) => seconds(timeline, each, "down") + seconds(timeline, each, "loading"));
  const lanes = Object.entries(timeline.backends).sort((a, b) => a[0].localeCompare(b[0], "en", { numeric: true }));
  if (lanes.length > FEW_LANES) lanes.sort((a, b) => unusual(b) - unusual(a));
  const ticks = [0, requests.length / 2, requests.length].map((index) => moment(timeAt(timeline, index)));
  return [
    strip(`Requests, up to ${number(most)}`, "tall", [...bars(requests, most, "busy"), ...bars(failed, most, "down")]),
    strip(`Longest wait, up to ${duration(longest)}`, "tall", bars(waits, longest, "loading")),
    ...folded("lanes", lanes, FEW_LANES, (shown) => keyed("lanes", element("div", "", shown.map(lane)))),
    element("p", "legend", STATES.map((state) => element("span", state, state))),
    element("p", "ticks", ticks.map((each) => element("span", "", each))),
  ];
}

// The same facts as the pictures show, for one step.
export function describe(timeline, index) {
  const [from, to] = [index, index + 1].map((each) => moment(timeAt(timeline, each)));
  const traffic = [
    count(timeline.requests[index], "request"),
    timeline.failed[index] && `${number(timeline.failed[index])} failed`,
    timeline.longest_wait_seconds[index] >= 0.1 && `waits of up to ${duration(timeline.longest_wait_seconds[index])}`,
  ];
  const lanes = Object.entries(timeline.backends);
  const states = STATES.map((state) => {
    const names = lanes.filter(([, steps]) => seconds(timeline, steps[index], state)).map(([name]) => name);
    return names.length && `${state}: ${names.length > 4 ? count(names.length, "backend") : names.join(", ")}`;
  });
  const isSeen = lanes.some(([, steps]) => seconds(timeline, steps[index], "seen"));
  const facts = [traffic.filter(Boolean).join(", "), ...states, !isSeen && "nothing was recorded"];
  return `${from} to ${to}: ${facts.filter(Boolean).join("; ")}`;
}

const seconds = (timeline, step, state) => step[timeline.states.indexOf(state)];

function bars(values, highest, className) {
  const bar = (value, x) => {
    const height = Math.max(value / highest, 0.04);
    return value > 0 && element("rect", { class: className, x: x + 0.08, y: 1 - height, width: 0.84, height });
  };
  return values.map(bar).filter(Boolean);
}

// A state that was brief still gets a visible share of the lane's height.
function stack(timeline, step, x) {
  const seen = seconds(timeline, step, "seen");
  const shares = STATES.map((state) => seconds(timeline, step, state) && Math.max(seconds(timeline, step, state) / seen, 0.2));
  const scale = Math.max(1, sum(shares, Number));
  let y = 1;
  const layer = (state, index) => {
    const height = shares[index] / scale;
    return height && element("rect", { class: state, x, y: (y -= height), width: 1, height });
  };
  return seen ? [element("rect", { class: "idle", x, width: 1, height: 1 }), ...STATES.map(layer).filter(Boolean)] : [];
}
