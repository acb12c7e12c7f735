// The stored keys, and those that were just made, each with a client's set-up.
import { ask } from "./api.js";
import { button, element, keyed, panel } from "./dom.js";
import { localDate, number } from "./format.js";

const fresh = new Map();
let client = "ollama";
let copied = "";

export const clear = () => fresh.clear();
export const hide = (name) => fresh.delete(name);
export const chooseClient = (name) => ([client, copied] = [name, ""]);

export function list(keys) {
  const day = (time) => (time ? localDate(time) : "never");
  const hasExpired = ({ expires }) => expires && new Date(expires) < new Date();
  const rows = keys.map((key) => ({
    key: key.name,
    cells: [
      key.name + (key.admin ? " (admin)" : "") + (key.owns.length ? ` (owns ${key.owns.join(", ")})` : ""),
      key.tokens_per_day ? number(key.tokens_per_day) : "no limit",
      hasExpired(key) ? element("strong", "bad", `expired ${day(key.expires)}`) : day(key.expires),
      day(key.last_used),
      button("Revoke", "revoke", key.name),
    ],
  }));
  return panel("keys", ["Name", "Tokens a day", "Expires", "Last used", ""], rows, 5, "No stored keys");
}

export async function present(made) {
  fresh.set(made.name, made);
  copied = ""; // the clipboard may hold an earlier key of this name
  const url = encodeURIComponent(new URL("..", location).href.slice(0, -1));
  made.help = await ask("GET", `setups?url=${url}`).catch((error) => ({ error: error.message }));
}

export function made() {
  return [...fresh.values()].map(({ name, key, help }) => {
    const once = element("p", "", `The key of ${name} is shown only this once:`);
    const content = [once, copyable(`key of ${name}`, "code", key), ...setUp(name, key, help)];
    return keyed(name, element("div", "panel", content, button("Hide", "hideKey", name, `Hide the key of ${name}`)));
  });
}

function setUp(name, key, help) {
  if (!help?.setups) return [help && element("p", "dim", `For a client's set-up: ${help.error}`)];
  const option = (each) => element("option", each === client ? { selected: true } : "", each);
  const { text, usage } = help.setups[client];
  return [
    element("label", "", "Set-up for ", element("select", "", Object.keys(help.setups).map(option))),
    copyable(`set-up for ${name}`, "pre", text.replaceAll(help.key, key)),
    element("p", "dim", usage[0].toUpperCase() + usage.slice(1)),
  ];
}

function copyable(id, tag, text) {
  const copy = button(copied === id ? "Copied" : "Copy", "copy", id);
  return element("div", "copyable", element(tag, { "data-copy": id }, text), copy);
}

// Over plain HTTP there is no navigator.clipboard. If this fails too, the text stays selected.
export async function copy(id) {
  getSelection().selectAllChildren(document.querySelector(`[data-copy="${CSS.escape(id)}"]`));
  copied = document.execCommand("copy") ? id : "";
}
