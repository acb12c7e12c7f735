import * as accounts from "./accounts.js";
import * as actions from "./actions.js";
import { ask, Report, storedKey, Unanswered, Unauthorized } from "./api.js";
import * as backends from "./backends.js";
import { button, closeAll, element, keyed, toggle } from "./dom.js";
import * as fleet from "./fleet.js";
import * as history from "./history.js";
import * as keys from "./keys.js";
import { problems } from "./problems.js";
import { measure } from "./rates.js";
import { keepingStill, render } from "./render.js";
import * as requests from "./requests.js";

const STATUS_EVERY = 1000;
const REPORTS_EVERY = 10_000;
const MOST_NOTICES = 2;

const part = (selector) => document.querySelector(selector);
const valuesOf = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

let status = null;
let answeredAt = null;
let [lastAsked, lastAnswered] = [0, 0];
let trouble = "";
let wantsToSignIn = false;
const reports = { usage: new Report(), quotas: new Report(), keys: new Report() };
const notices = new Map(); // the latest few stay until they are dismissed
const underWay = new Set();

async function readStatus() {
  const [key, turn] = [storedKey(), ++lastAsked];
  const isOutdated = () => key !== storedKey() || turn < lastAnswered; // an action asks between the usual times
  try {
    const latest = await ask("GET", "status");
    if (isOutdated()) return;
    if (!latest.backends) throw new Unanswered();
    if (key && latest.needs_key && !latest.has_key) throw new Unauthorized();
    const isNew = !status;
    [status, answeredAt, trouble] = [latest, new Date(), ""];
    measure(status.backends);
    if (isNew) readReports();
  } catch (error) {
    if (isOutdated()) return;
    if (error instanceof Unauthorized) {
      forget();
      [wantsToSignIn, trouble] = [true, key ? "That key is not known." : "This Corral needs a key."];
    } else {
      trouble = error.message + (status ? ` This is how it was at ${answeredAt.toLocaleTimeString()}.` : "");
    }
  }
  lastAnswered = turn;
  show();
}

function readReports() {
  if (!status) return;
  const { by, days } = valuesOf(part("#usage-choices"));
  const reads = [reports.usage.read(`usage?since=${days}d&by=day,${by}`), reports.quotas.read("quotas")];
  if (status.admin) reads.push(reports.keys.read("keys"));
  for (const read of reads) read.then(show);
  if (status.keeps_history) history.read(show);
}

function show() {
  keepingStill(() => {
    document.body.classList.toggle("stale", Boolean(trouble));
    part("#content").hidden = !status;
    part("#sign-in").hidden = !wantsToSignIn;
    render("#account", account());
    render("#notices", trouble && element("p", "bad", trouble), [...notices].slice(-MOST_NOTICES).map(notice));
    if (status) showFleet();
  });
}

function showFleet() {
  const from = ({ value, error }, draw) => [
    error && element("p", "bad", error),
    ...(value ? [draw(value)].flat() : [!error && element("p", "panel dim", "Loading")]),
  ];
  const days = Number(valuesOf(part("#usage-choices")).days);
  render("#summary", `${status.version} · ${status.strategy}`);
  render("#problems", problems(status));
  render("#totals", fleet.totals(status));
  render("#failures", requests.failures(status));
  render("#backends", backends.cards(status));
  render("#syncs", fleet.syncs(status));
  render("#models", fleet.models(status));
  part("#history").hidden = !status.keeps_history;
  history.show();
  render("#recent", requests.recent(status));
  render("#usage", from(reports.usage, ({ usage }) => accounts.usage(usage, days)));
  render("#quotas", from(reports.quotas, ({ quotas }) => accounts.quotas(quotas)));
  part("#admin").hidden = !status.admin;
  render("#keys", from(reports.keys, (listed) => keys.list(listed.keys)));
  render("#made-keys", keys.made());
}

function account() {
  const name = status?.client ?? (status?.admin ? "this machine" : null);
  return [
    name && element("span", "dim", `Signed in as ${name}${status.admin ? ", an admin" : ""} `),
    storedKey() ? button("Sign out", "signOut") : status?.needs_key && button("Use a key", "signIn"),
  ];
}

function notice([id, text]) {
  return keyed(id, element("p", "bad", element("span", "", text), button("Dismiss", "dismiss", id)));
}

// Nothing that one key could see may stay in the page for the next.
function forget() {
  status = null;
  for (const each of [...Object.values(reports), notices, history, keys]) each.clear();
  closeAll();
  for (const node of document.querySelectorAll("#content [id]:not(form, input, #history, #admin)")) {
    node.replaceChildren();
  }
}

function useKey(key) {
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
  forget();
  [trouble, wantsToSignIn] = ["", false];
  readStatus().then(() => part(status ? "#content" : "#sign-in input").focus({ preventScroll: true }));
}

async function perform(action, subject, fields) {
  const id = `${action} ${subject}`;
  if (underWay.has(id)) return;
  underWay.add(id);
  notices.delete(id);
  try {
    const warning = await actions[action](subject, fields, status);
    if (warning) notices.set(id, warning);
  } catch (error) {
    notices.set(id, `Could not ${id}: ${error.message}`);
  }
  underWay.delete(id);
  await readStatus();
  readReports();
}

const ownActions = {
  toggle,
  dismiss: (id) => notices.delete(id),
  signIn: () => (wantsToSignIn = !wantsToSignIn),
  signOut: () => useKey(null),
  explain: (name) => history.explain(name).then(show),
  wholeSpan: () => history.choose(null, show),
  copy: (id) => keys.copy(id).then(show),
  hideKey: keys.hide,
};

document.onclick = (event) => {
  const { action, subject } = event.target.closest("[data-action]")?.dataset ?? {};
  // The second half of a double click would land on the button that undoes the first.
  if (!action || event.detail > 1) return;
  if (action in ownActions) ownActions[action](subject);
  else perform(action, subject);
  show();
};
part("#usage-choices").onchange = readReports;
part("#made-keys").onchange = (event) => {
  keys.chooseClient(event.target.value);
  show();
};
part("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  useKey(valuesOf(event.target).key.trim());
  event.target.reset();
};
part("#new-key").onsubmit = (event) => {
  event.preventDefault();
  const fields = valuesOf(event.target);
  perform("add", fields.name, fields);
};
history.listen(show);

setInterval(readReports, REPORTS_EVERY);
for (;;) {
  await readStatus();
  await new Promise((resolve) => setTimeout(resolve, STATUS_EVERY));
}
