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

export function moment(time, more = {}) {
  return new Date(time).toLocaleString([], { weekday: "short", hour: "2-digit", minute: "2-digit", ...more });
}
