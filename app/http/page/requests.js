import { element, folded, panel } from "./dom.js";
import { ago, who } from "./format.js";

export function failures({ failures }) {
  const list = (shown) => element("ul", "", shown.map(failure));
  return failures.length
    ? [element("h2", "", "Recent failures"), element("div", "panel", folded("failures", failures, 3, list))]
    : [];
}

function failure(request) {
  const status = request.status === 200 ? "Cut" : request.status; // the answer had begun
  const facts = [ago(request.seconds_ago), request.asked_model, request.path, request.backend, who(request)];
  return element(
    "li",
    "",
    element("p", "", element("strong", "bad", status), " ", request.reason),
    element("p", "dim", `${facts.filter(Boolean).join(" · ")} · ID `, element("code", "", request.id)),
  );
}

export function recent({ recent }) {
  const columns = ["Model", "Ended", "Backend", "Chosen as", "Outcome", "Queued", "Took", "Tokens", "Client"];
  const rows = recent.map((request) => [
    request.model || request.asked_model || request.path,
    ago(request.seconds_ago),
    request.backend,
    request.why + (request.attempts > 1 ? `, attempt ${request.attempts}` : ""),
    element("span", request.outcome === "ok" ? "" : "bad", request.outcome),
    `${request.queue_seconds.toFixed(2)} s`,
    `${request.seconds.toFixed(2)} s`,
    request.answer_tokens,
    who(request),
  ]);
  return [element("h2", "", "Recent requests"), panel("recent", columns, rows, 5, "No requests yet")];
}
