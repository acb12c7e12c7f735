import { isReady } from "./backends.js";
import { element, keyed, panel } from "./dom.js";
import { count, gigabytes, number, sum } from "./format.js";
import { rateOf } from "./rates.js";

const MOST_CHIPS = 6;

export function totals({ backends, queued, longest_wait_seconds: wait }) {
  const tiles = {
    "Backends ready": `${sum(backends, isReady)} of ${backends.length}`,
    "In flight": sum(backends, (each) => each.in_flight),
    [queued ? `Queued, up to ${wait.toFixed(1)} s` : "Queued"]: number(queued),
    "Tokens a second": number(Math.round(sum(backends, rateOf))),
  };
  return Object.entries(tiles).map(([name, value]) =>
    element("div", "", element("dt", "", name), element("dd", "", value)),
  );
}

export function models({ backends, queued_by_model: queued, unavailable_models: unavailable }) {
  const copies = backends.flatMap((backend) => backend.models.map((model) => ({ ...model, backend })));
  const rows = [...Map.groupBy(copies, (copy) => copy.name.toLowerCase())].map(([name, held]) => {
    const [running, waiting] = [sum(held, (each) => each.in_flight), queued[name] ?? 0];
    const now = [running && `${running} running`, waiting && `${waiting} queued`, name in unavailable && "unavailable"];
    const rank = running + waiting ? 0 : name in unavailable ? 1 : held.some((each) => each.loaded) ? 2 : 3;
    return { key: name, rank, cells: [name, now.filter(Boolean).join(", "), places(held, backends)] };
  });
  rows.sort((a, b) => a.rank - b.rank || a.key.localeCompare(b.key));
  const few = Math.max(6, sum(rows, (row) => !row.rank));
  const columns = ["Model", "Now", "Installed on (● loaded)"];
  return [element("h2", "", "Models"), panel("models", columns, rows, few, "No models yet", "rolling")];
}

function places(held, backends) {
  const isWidespread = held.length > MOST_CHIPS;
  const summary = `${held.length} of ${backends.length} backends, loaded on ${sum(held, (each) => each.loaded)}`;
  const named = isWidespread ? held.filter((each) => each.in_flight) : held;
  return element("div", "chips", named.map(chip), isWidespread && element("span", "", summary));
}

function chip({ backend, loaded, avoided, in_flight: busy }) {
  const state = !(isReady(backend) || backend.asleep || busy) || avoided ? "out" : loaded ? "loaded" : "";
  const text = backend.name + (state === "loaded" ? " ●" : "") + (busy ? ` × ${busy}` : "");
  return keyed(backend.name, element("span", `chip ${state}`, text));
}

export function syncs({ syncs }) {
  const line = (each) => {
    const models = `${each.models_done} of ${count(each.models, "model")}`;
    const text = `To ${each.to.join(", ")}: ${each.state}, ${models}, ${gigabytes(each.bytes_done)} of ${gigabytes(each.bytes)}`;
    const bar = element("progress", { max: each.bytes || 1, value: each.bytes_done, "aria-label": "Copied" });
    const why = each.error && element("p", "bad", each.error);
    return keyed(each.id, element("li", "", text, " ", each.state === "copying" && bar, why));
  };
  return syncs.length ? [element("h2", "", "Copies"), element("ul", "panel lines", syncs.toReversed().map(line))] : [];
}
