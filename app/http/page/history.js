// The timeline, the requests of a chosen stretch, and where one request's time went.
import { ask, Report } from "./api.js";
import { button, disclosure, element, folded, isOpen, keyed, toggle } from "./dom.js";
import { duration, moment, number, who } from "./format.js";
import { render } from "./render.js";
import { describe, draw, timeAt } from "./timeline.js";

const PARTS = ["queue", "wake", "load", "reading", "writing", "retry"];
const LISTED = 50;

const part = (selector) => document.querySelector(selector);
const [timeline, found] = [new Report(), new Report()];
const causes = new Map(); // those that say what a request waited behind, which a list leaves out
let chosenAt = null; // the start of the chosen stretch, which stays as the timeline moves on
let typing;
let drawn = { value: null, state: "" };

export function clear() {
  for (const each of [timeline, found, causes]) each.clear();
  [chosenAt, drawn] = [null, {}];
}

export async function read(show) {
  await timeline.read(`timeline?span=${part("#history-choices").span.value}`);
  show();
  await find(show);
}

export function choose(index, show) {
  if (!timeline.value) return;
  chosenAt = index === null ? null : timeAt(timeline.value, index);
  const { order } = part("#search");
  if (order.value !== "failed") order.value = index === null ? "" : "slowest";
  find(show);
  show();
}

export async function explain(name) {
  toggle(name);
  const request = found.value?.requests.find((each) => nameOf(each) === name);
  if (!request || !isOpen(name)) return;
  const { requests = [] } = await ask("GET", `requests?id=${encodeURIComponent(request.id)}`).catch(() => ({}));
  for (const each of requests) causes.set(nameOf(each), each.cause);
}

export function listen(show) {
  part("#history-choices").onchange = () => {
    chosenAt = null;
    read(show);
  };
  part("#search").oninput = () => {
    clearTimeout(typing); // each search scans the whole history
    typing = setTimeout(find, 300, show);
  };
  part("#search").onsubmit = (event) => event.preventDefault();
  part("#step").oninput = (event) => choose(event.target.valueAsNumber, show);
  part("#timeline").onclick = (event) => {
    const box = event.target.closest("svg")?.getBoundingClientRect();
    const steps = timeline.value?.requests.length;
    if (box) choose(Math.min(Math.floor(((event.clientX - box.left) / box.width) * steps), steps - 1), show);
  };
}

export function show() {
  const { value, error } = timeline;
  const index = chosenIndex();
  const state = `${index} ${isOpen("lanes")} ${error}`;
  if (value !== drawn.value || state !== drawn.state) {
    render("#timeline", error && element("p", "bad", error), value ? draw(value, index) : []);
    drawn = { value, state }; // it has thousands of shapes, and seldom changes
  }
  const last = (value?.requests.length ?? 1) - 1;
  const text = index === null ? "Choose a stretch, to see its requests" : describe(value, index);
  Object.assign(part("#step"), { max: last, value: index ?? last, ariaValueText: text });
  render("#stretch", element("span", "", text), " ", index !== null && button("Whole period", "wholeSpan"));
  render("#past", found.error && element("p", "bad", found.error), found.value ? list(found.value) : []);
}

function chosenIndex() {
  if (chosenAt === null || !timeline.value) return null;
  const index = (chosenAt / 1000 - timeline.value.start) / timeline.value.step_seconds;
  return index >= 0 ? index : null;
}

async function find(show) {
  if (!timeline.value) return;
  const { order, request } = part("#search").elements;
  const [index, id] = [chosenIndex(), request.value.trim()];
  const at = (step) => new Date(timeAt(timeline.value, step)).toISOString();
  const whole = timeline.value.step_seconds * timeline.value.requests.length;
  const span = index === null ? { since: `${whole}s` } : { since: at(index), until: at(index + 1) };
  const query = id ? { id } : { ...span, ...(order.value && { [order.value]: true }) };
  await found.read(`requests?${new URLSearchParams({ ...query, limit: LISTED })}`);
  show();
}

const nameOf = ({ id, time, step }) => `request ${id} ${time} ${step}`;

function list({ requests }) {
  // Each search has a list of its own, or a row that is in use would stay among another's results.
  const lines = (shown) => keyed(found.path, element("ul", "lines rolling", shown.map(line)));
  return requests.length ? folded("requests", requests, 4, lines) : [element("p", "dim", "No request matches")];
}

function line(request) {
  const name = nameOf(request);
  const cause = causes.get(name) ?? request.cause;
  const facts = [moment(request.time, { second: "2-digit" }), request.model, request.step, who(request)];
  const isBad = !["ok", "skipped"].includes(request.outcome) || request.truncated;
  const summary = [
    element("strong", isBad ? "bad" : "", duration(request.seconds)),
    ` ${cause}`,
    element("small", "dim", facts.filter(Boolean).join(" · ")),
  ];
  return keyed(name, element("li", "", disclosure(name, summary, "explain"), isOpen(name) && breakdown(request)));
}

function breakdown(request) {
  const parts = PARTS.map((name) => [name, request[`${name}_seconds`]]).filter(([, seconds]) => seconds);
  const share = ([name, seconds]) => {
    const bar = element("progress", { max: request.seconds, value: seconds, "aria-label": `Share of ${name}` });
    return element("li", "", element("span", "", name), bar, element("span", "", duration(seconds)));
  };
  const attempt = ({ backend, seconds, cause }, index) =>
    element("p", cause ? "bad" : "", `Attempt ${index + 1}, ${duration(seconds)}: ${backend} ${cause ?? ""}`);
  const context = request.context ? `, in a context of ${number(request.context)}` : "";
  return element(
    "div",
    "breakdown",
    element("ul", "slots", parts.map(share)),
    request.attempts.map(attempt),
    request.error && element("p", "bad", request.error),
    element("p", "", `${number(request.prompt_tokens)} tokens read, ${number(request.answer_tokens)} written${context}`),
    element("p", "dim", `Status ${request.status} · ${request.path} · ID `, element("code", "", request.id)),
  );
}
