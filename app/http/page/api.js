const PATIENCE = 5000;

export class Unanswered extends Error {
  message = "Corral is not answering.";
}

export class Unauthorized extends Error {}

export const storedKey = () => sessionStorage.getItem("key");

export async function ask(method, path, body) {
  return (await send(method, path, body, AbortSignal.timeout(PATIENCE)))[0];
}

// For the routes that answer with a line of JSON at a time, for as long as they take.
export async function askForLines(path, body) {
  return send("POST", path, body);
}

async function send(method, path, body, signal) {
  const headers = storedKey() ? { "x-api-key": asHeader(storedKey()) } : {};
  let response, lines;
  try {
    response = await fetch(path, { method, headers, body: JSON.stringify(body), signal });
    lines = (await response.text()).trim().split("\n").map((line) => JSON.parse(line));
  } catch {
    throw new Unanswered(); // or a proxy answered in its place, with HTML
  }
  const { error } = lines.at(-1);
  if (response.status === 401) throw new Unauthorized(error);
  if (typeof error === "string") throw new Error(error);
  if (!response.ok) throw new Unanswered();
  return lines;
}

// A header takes only bytes, and no control characters. A pasted key may have anything in it.
function asHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text.replace(/\p{Cc}/gu, "?")));
}
