import { Card } from "./cards.js";
import { element, fillTable } from "./dom.js";

const part = (selector) => document.querySelector(selector);
const cards = new Map();

async function ask(method, path) {
  const key = sessionStorage.getItem("key");
  const response = await fetch(path, {
    method,
    headers: key ? { "x-api-key": key } : {},
    signal: AbortSignal.timeout(5000),
  }).catch(() => Promise.reject(new Error("Corral is not answering. What is shown may be old.")));
  if (response.status === 401) {
    part("#key-form").hidden = false;
    part("main").hidden = true;
    throw new Error(key ? "That key is not known." : "This Corral needs a key.");
  }
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function showProblem(error) {
  part("#problem").hidden = !error;
  part("#problem").textContent = error?.message ?? "";
}

async function refresh() {
  try {
    show(await ask("GET", "status"));
    showProblem(null);
  } catch (error) {
    showProblem(error);
  }
}

function setDraining(name, isDraining) {
  const path = `backends/${encodeURIComponent(name)}/${isDraining ? "drain" : "undrain"}`;
  ask("POST", path).then(refresh, showProblem);
}

function show(status) {
  part("main").hidden = false;
  part("#summary").textContent = `${status.version} · ${status.strategy}`;
  part("#warnings").replaceChildren(...status.warnings.map((text) => element("li", "", text)));
  showBackends(status);
  showTotals(status);
  showModels(status);
  showRecent(status.recent);
}

// Cards are kept between refreshes, so that a click on one is never lost to a redraw.
function showBackends({ backends, admin }) {
  for (const [name, card] of cards) {
    if (backends.some((backend) => backend.name === name)) continue;
    card.node.remove();
    cards.delete(name);
  }
  for (const backend of backends) {
    if (!cards.has(backend.name)) {
      cards.set(backend.name, new Card(setDraining));
      part("#backends").append(cards.get(backend.name).node);
    }
    cards.get(backend.name).update(backend, admin);
  }
  const highest = Math.max(1, ...[...cards.values()].map((card) => Math.max(...card.rates)));
  cards.forEach((card) => card.draw(highest));
}

function showTotals({ backends, queued, longest_wait_seconds: wait }) {
  const sum = (items, count) => items.reduce((total, item) => total + count(item), 0);
  const totals = {
    "Backends up": `${sum(backends, (each) => each.state === "up")} of ${backends.length}`,
    "In flight": sum(backends, (each) => each.in_flight),
    [queued ? `Queued, up to ${wait.toFixed(1)} s` : "Queued"]: queued,
    "Tokens a second": Math.round(sum([...cards.values()], (card) => card.rate)),
  };
  const tile = ([name, value]) => element("div", "", element("dt", "", name), element("dd", "", value));
  part("#totals").replaceChildren(...Object.entries(totals).map(tile));
}

function showModels({ backends, queued_by_model: queued }) {
  const places = new Map();
  for (const backend of backends) {
    for (const model of backend.models) {
      const name = model.name.toLowerCase();
      const state = backend.state !== "up" || model.avoided ? "out" : model.loaded ? "loaded" : "";
      const chip = element("span", `chip ${state}`, backend.name + (state === "loaded" ? " ●" : ""));
      places.set(name, [...(places.get(name) ?? []), chip]);
    }
  }
  const rows = [...places.keys()]
    .sort()
    .map((name) => [
      name + (queued[name] ? ` (${queued[name]} queued)` : ""),
      element("div", "chips", ...places.get(name)),
    ]);
  fillTable(part("#models"), ["Model", "Installed on (● loaded)"], rows, "No models yet");
}

function showRecent(requests) {
  const columns = ["Ago", "Model", "Backend", "Why", "Outcome", "Queued", "Took", "Tokens", "Client"];
  const rows = requests.slice(0, 15).map((request) => [
    `${Math.round(request.seconds_ago)} s`,
    request.model || request.path,
    request.backend,
    request.why + (request.attempts > 1 ? `, attempt ${request.attempts}` : ""),
    element("span", request.outcome === "ok" ? "" : "bad", request.outcome),
    `${request.queue_seconds.toFixed(2)} s`,
    `${request.seconds.toFixed(2)} s`,
    request.answer_tokens,
    request.client,
  ]);
  fillTable(part("#recent"), columns, rows, "No requests yet");
}

part("#change-key").onclick = () => part("#key-form").toggleAttribute("hidden");
part("#key-form").onsubmit = (event) => {
  event.preventDefault();
  sessionStorage.setItem("key", part("#key").value.trim());
  part("#key-form").hidden = true;
  refresh();
};

for (;;) {
  await refresh();
  await new Promise((resolve) => setTimeout(resolve, 1000));
}
