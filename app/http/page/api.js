const PATIENCE = 5000;

export class Unanswered extends Error {
  message = "Corral is not answering.";
}

export class Unauthorized extends Error {}

export const storedKey = () => sessionStorage.getItem("key");

export async function ask(method, path, body) {
  return (await send(method, path, body, AbortSignal.timeout(PATIENCE)))[0];
}

// For the routes that answer with a line of JSON at a time, of which the last may be an error.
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
  if (!response.ok) throw typeof error === "string" ? new Error(error) : new Unanswered();
  return lines;
}

// A header takes only bytes, and no control characters. A pasted key may have anything in it.
function asHeader(text) {
  return String.fromCharCode(...new TextEncoder().encode(text.replace(/\p{Cc}/gu, "?")));
}

// One report, read again and again. A slow reply never replaces that to a later question.
export class Report {
  value = null;
  error = "";
  #path = "";
  #asked = 0;
  #shown = 0;

  get path() {
    return this.#path;
  }

  async read(path) {
    if (path !== this.#path) this.clear(path);
    const turn = ++this.#asked;
    const outcome = await ask("GET", path).then((value) => [value, ""], (error) => [this.value, error.message]);
    if (turn > this.#shown) [this.#shown, this.value, this.error] = [turn, ...outcome];
  }

  clear(path = "") {
    [this.#path, this.#shown, this.value, this.error] = [path, this.#asked, null, ""];
  }
}
