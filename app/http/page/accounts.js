import { element, panel } from "./dom.js";
import { DAY, number, sum, who } from "./format.js";

const tokensOf = (row) => row.prompt_tokens + row.completion_tokens;

export function usage(rows, dayCount) {
  const date = (daysAgo) => new Date(Date.now() - daysAgo * DAY).toISOString().slice(0, 10);
  const days = Array.from({ length: dayCount + 1 }, (_, i) => date(dayCount - i)); // the first and last in part
  const highest = Math.max(1, ...rows.map(tokensOf));
  const groups = [...Map.groupBy(rows, (row) => ("model" in row ? (row.model ?? "none") : who(row)))];
  groups.sort((a, b) => sum(b[1], tokensOf) - sum(a[1], tokensOf));
  const lines = groups.map(([name, own]) => ({
    key: name,
    cells: [name, number(sum(own, (row) => row.requests)), number(sum(own, tokensOf)), bars(own, days, highest)],
  }));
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
    .map((quota) => ({
      key: who(quota),
      cells: [
        who(quota),
        element("span", share(quota) < 1 ? "" : "bad", `${number(quota.tokens)} of ${number(quota.tokens_per_day)}`),
        element("progress", { value: share(quota), "aria-label": "Spent" }),
      ],
    }));
  return rows.length ? [element("h2", "", "Quotas today"), panel("quotas", ["Name", "Tokens", ""], rows, 5)] : [];
}
