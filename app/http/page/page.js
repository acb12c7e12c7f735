import * as accounts from "./accounts.js";
import * as actions from "./actions.js";
import { ask, storedKey, Unanswered, Unauthorized } from "./api.js";
import { button, element, render, toggleFold } from "./dom.js";
import * as fleet from "./fleet.js";
import { problems } from "./problems.js";
import { measure } from "./rates.js";
import * as requests from "./requests.js";

const STATUS_EVERY = 1000;
const REPORTS_EVERY = 10_000;

const part = (selector) => document.querySelector(selector);
const valuesOf = (form) => Object.fromEntries([...new FormData(form)].filter(([, value]) => value));

let status = null;
let answeredAt = null;
let trouble = "";
let reports = null; // usage, quotas and keys, or the error that reading them gave
let wantsToSignIn = false;
const notices = new Map(); // they stay until they are dismissed
const underWay = new Set();

async function readStatus() {
  const key = storedKey();
  try {
    const latest = await ask("GET", "status");
    if (key !== storedKey()) return;
    if (!latest.backends) throw new Unanswered();
    if (key && latest.needs_key && !latest.has_key) throw new Unauthorized();
    const isNew = !status;
    [status, answeredAt, trouble] = [latest, new Date(), ""];
    measure(status.backends);
    if (isNew) readReports();
  } catch (error) {
    if (key !== storedKey()) return;
    if (error instanceof Unauthorized) {
      [status, reports, wantsToSignIn] = [null, null, true];
      trouble = key ? "That key is not known." : "This Corral needs a key.";
    } else {
      trouble = error.message + (status ? ` This is how it was at ${answeredAt.toLocaleTimeString()}.` : "");
    }
  }
  show();
}

async function readReports() {
  if (!status) return;
  const { by, days } = valuesOf(part("#usage-choices"));
  const key = storedKey();
  const replies = await Promise.all([
    ask("GET", `usage?since=${days}d&by=day,${by}`),
    ask("GET", "quotas"),
    status.admin ? ask("GET", "keys") : { keys: [] },
  ]).catch((error) => [{ error: error.message, quotas: [], keys: [] }]);
  if (key === storedKey()) reports = Object.assign({ days: Number(days) }, ...replies);
  show();
}

function show() {
  document.body.classList.toggle("stale", Boolean(trouble));
  part("main").hidden = !status;
  part("#sign-in").hidden = !wantsToSignIn;
  render("#account", account());
  render("#notices", trouble && element("p", "bad", trouble), [...notices].map(notice));
  if (!status) return;
  render("#summary", `${status.version} · ${status.strategy}`);
  render("#problems", problems(status));
  render("#totals", fleet.totals(status));
  render("#failures", requests.failures(status));
  render("#backends", fleet.backends(status));
  render("#models", fleet.models(status));
  render("#recent", requests.recent(status));
  part("#admin").hidden = !status.admin;
  const unread = (!reports || reports.error) && element("p", "panel dim", reports?.error ?? "Loading");
  render("#usage", unread || accounts.usage(reports.usage, reports.days));
  render("#quotas", accounts.quotas(reports?.quotas ?? []));
  render("#keys", unread || accounts.keys(reports.keys));
}

function account() {
  const name = status?.client ?? (status?.admin ? "this machine" : null);
  return [
    name && element("span", "dim", `Signed in as ${name}${status.admin ? ", an admin" : ""} `),
    storedKey() ? button("Sign out", "signOut") : status?.needs_key && button("Use a key", "signIn"),
  ];
}

function notice([id, { level, content }]) {
  const text = element("span", "", content).cloneNode(true);
  return element("p", level, text, button("Dismiss", "dismiss", id));
}

function useKey(key) {
  if (key) sessionStorage.setItem("key", key);
  else sessionStorage.removeItem("key");
  [status, reports, trouble, wantsToSignIn] = [null, null, "", false];
  notices.clear();
  readStatus();
}

async function perform(action, subject, fields) {
  const id = `${action} ${subject}`;
  if (underWay.has(id)) return;
  underWay.add(id);
  try {
    const content = await actions[action](subject, fields);
    if (content) notices.set(`done ${id}`, { level: "", content });
    notices.delete(id);
  } catch (error) {
    notices.set(id, { level: "bad", content: `Could not ${id}: ${error.message}` });
  }
  underWay.delete(id);
  await readStatus();
  await readReports();
}

const ownActions = {
  fold: toggleFold,
  dismiss: (id) => notices.delete(id),
  signIn: () => (wantsToSignIn = !wantsToSignIn),
  signOut: () => useKey(null),
};

document.onclick = (event) => {
  const { action, subject } = event.target.dataset;
  // The second half of a double click would land on the button that undoes the first.
  if (!action || event.detail > 1) return;
  if (action in ownActions) ownActions[action](subject);
  else perform(action, subject);
  show();
};
part("#usage-choices").onchange = readReports;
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

setInterval(readReports, REPORTS_EVERY);
for (;;) {
  await readStatus();
  await new Promise((resolve) => setTimeout(resolve, STATUS_EVERY));
}
