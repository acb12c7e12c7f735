// What an admin can do. Each throws if it fails, and may return a notice to show.
import { ask, askForLines } from "./api.js";
import { element } from "./dom.js";
import { count, sum } from "./format.js";

export async function drain(name) {
  await ask("POST", `backends/${encodeURIComponent(name)}/drain`);
}

export async function undrain(name) {
  await ask("POST", `backends/${encodeURIComponent(name)}/undrain`);
}

export async function sync(name) {
  const copies = (await askForLines("sync", { to: [name], dry_run: true })).filter((line) => line.size);
  const size = `${(sum(copies, (copy) => copy.size) / 1e9).toFixed(1)} GB`;
  const question = `Copy ${count(copies.length, "model")}, up to ${size}, to ${name}? Keep this page open meanwhile.`;
  if (copies.length && confirm([question, ...copies.map((copy) => copy.model)].join("\n"))) {
    await askForLines("sync", { to: [name] });
  }
}

export async function revoke(name) {
  if (confirm(`Revoke the key of ${name}?`)) await ask("DELETE", `keys/${encodeURIComponent(name)}`);
}

export async function add(name, fields) {
  const { key, warning = "" } = await ask("POST", "keys", fields);
  return [`The key of ${name} is shown only this once: `, element("code", "", key), ` ${warning}`];
}
