// What an admin or an owner can do. Each throws if it fails, and may return a warning to show.
import { ask, askForLines } from "./api.js";
import { count, gigabytes, sum } from "./format.js";
import * as keys from "./keys.js";

const tell = (action, body) => async (name) =>
  (await ask("POST", `backends/${encodeURIComponent(name)}/${action}`, body)).warning;

export const drain = tell("drain");
export const undrain = tell("undrain");
export const pause = tell("pause");
export const rest = tell("pause", { for: "2h" });
export const resume = tell("resume");
export const wake = tell("wake");

export async function sync(name) {
  const lines = await askForLines("sync", { to: [name], dry_run: true });
  const [copies, { error }] = [lines.filter((line) => line.size), lines.at(-1)];
  if (!copies.length) return error;
  const question = `Copy ${count(copies.length, "model")}, up to ${gigabytes(sum(copies, (each) => each.size))}, to ${name}?`;
  const leftOut = error ? [`Left out: ${error}`] : [];
  if (confirm([question, ...copies.map((copy) => copy.model), ...leftOut].join("\n"))) {
    await ask("POST", "sync", { to: [name], background: true });
  }
}

export async function revoke(name) {
  if (!confirm(`Revoke the key of ${name}?`)) return;
  await ask("DELETE", `keys/${encodeURIComponent(name)}`);
  keys.hide(name);
}

export async function add(name, { days, ...fields }, status) {
  const question = "With the first key, every caller will need one: clients that have none are locked out. Go on?";
  if (!status.needs_key && !confirm(question)) return;
  await keys.present(await ask("POST", "keys", { ...fields, expires: days && `${days}d` }));
}
