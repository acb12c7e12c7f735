export const DAY = 86_400_000;

export const number = (value) => value.toLocaleString("en");
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (items, read) => items.reduce((total, item) => total + read(item), 0);
export const gigabytes = (bytes) => `${(bytes / 1e9).toFixed(1)} GB`;

export function duration(seconds) {
  if (seconds < 120) return `${seconds.toFixed(seconds < 10 ? 1 : 0)} s`;
  return seconds < 7200 ? `${Math.round(seconds / 60)} min` : `${Math.round(seconds / 3600)} h`;
}

export const ago = (seconds) => `${duration(Math.round(seconds)).replace(".0", "")} ago`;
export const who = ({ client, user }) => (user ? `${user} (${client})` : client);

// A weekday alone would be taken for the nearest such day.
export function moment(time, more = {}) {
  const isNear = Math.abs(new Date(time) - Date.now()) < 6 * DAY;
  const day = isNear ? { weekday: "short" } : { year: "numeric", month: "short", day: "numeric" };
  return new Date(time).toLocaleString([], { ...day, hour: "2-digit", minute: "2-digit", ...more });
}

export function localDate(time) {
  const date = new Date(time);
  return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 10);
}
