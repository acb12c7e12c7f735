import { button, element, panel } from "./dom.js";
import { number, sum, who } from "./format.js";

const DAY = 86_400_000;

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;

export function usage(rows, dayCount) {
  const date = (daysAgo) => new Date(Date.now() - daysAgo * DAY).toISOString().slice(0, 10);
  const days = Array.from({ length: dayCount }, (_, i) => date(dayCount - 1 - i));
  const shown = rows.filter((row) => days.includes(row.day));
  const highest = Math.max(1, ...shown.map(tokensOf));
  const groups = [...Map.groupBy(shown, (row) => ("model" in row ? (row.model ?? "none") : who(row)))];
  groups.sort((a, b) => sum(b[1], tokensOf) - sum(a[1], tokensOf));
  const lines = groups.map(([name, own]) => [
    name,
    number(sum(own, (row) => row.requests)),
    number(sum(own, tokensOf)),
    bars(own, days, highest),
  ]);
  return panel("usage", ["Name", "Requests", "Tokens", "By day (UTC)"], lines, 5, "No usage yet");
}

function bars(rows, days, highest) {
  const bar = (row) => {
    const height = Math.max((20 * tokensOf(row)) / highest, 1);
    const place = { x: days.indexOf(row.day) + 0.1, y: 20 - height, width: 0.8, height };
    return element("rect", place, element("title", "", `${row.day}: ${number(tokensOf(row))} tokens`));
  };
  const frame = { class: "bars", viewBox: `0 0 ${days.length} 20`, preserveAspectRatio: "none" };
  return element("svg", { ...frame, role: "img", "aria-label": "Tokens by day" }, rows.map(bar));
}

export function quotas(quotas) {
  const share = (quota) => quota.tokens / quota.tokens_per_day;
  const rows = quotas
    .toSorted((a, b) => share(b) - share(a))
    .map((quota) => [
      who(quota),
      element("span", share(quota) < 1 ? "" : "bad", `${number(quota.tokens)} of ${number(quota.tokens_per_day)}`),
      element("progress", { value: share(quota) }),
    ]);
  return rows.length ? [element("h2", "", "Quotas today"), panel("quotas", ["Name", "Tokens", ""], rows, 5)] : [];
}

export function keys(keys) {
  const day = (time) => time?.slice(0, 10) ?? "never";
  const rows = keys.map((key) => [
    key.name + (key.admin ? " (admin)" : ""),
    key.tokens_per_day ? number(key.tokens_per_day) : "no limit",
    day(key.expires),
    day(key.last_used),
    button("Revoke", "revoke", key.name),
  ]);
  const columns = ["Name", "Tokens a day", "Expires", "Last used", ""];
  return panel("keys", columns, rows, 5, "No stored keys");
}
