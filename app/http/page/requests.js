import { element, folded, keyed, panel } from "./dom.js";
import { ago, who } from "./format.js";

export function failures({ failures }) {
  const list = (shown) => element("ul", "lines rolling", shown.map(failure));
  return failures.length
    ? [element("h2", "", "Recent failures"), element("div", "panel", folded("failures", failures, 3, list))]
    : [];
}

function failure(request) {
  const status = request.outcome === "cancelled" ? "Gave up" : request.status === 200 ? "Cut" : request.status;
  const facts = [ago(request.seconds_ago), request.asked_model, request.path, request.backend, who(request)];
  const repeats = request.count > 1 && element("strong", "", ` (${request.count} times)`);
  const attempts = request.faults.map((each, index) => element("p", "", `Attempt ${index + 1}: ${each}`));
  const line = element(
    "li",
    "",
    element("p", "", element("strong", "bad", status), " ", request.reason, repeats),
    element("div", "", attempts.length > 1 || !request.reason.includes(request.faults[0]) ? attempts : []),
    element("p", "dim", `${facts.filter(Boolean).join(" · ")} · ID `, element("code", "", request.id)),
  );
  return keyed(request.id, line);
}

export function recent({ recent }) {
  const columns = ["Model", "Ended", "Backend", "Chosen as", "Outcome", "Queued", "Took", "Tokens", "Client"];
  const rows = recent.map((request) => ({
    key: request.id,
    cells: [
      request.model || request.asked_model || request.path,
      ago(request.seconds_ago),
      request.backend,
      request.why + (request.attempts > 1 ? `, attempt ${request.attempts}` : ""),
      element("span", request.outcome === "ok" ? "" : "bad", request.outcome),
      `${request.queue_seconds.toFixed(2)} s`,
      `${request.seconds.toFixed(2)} s`,
      request.answer_tokens,
      who(request),
    ],
  }));
  return [element("h2", "", "Recent requests"), panel("recent", columns, rows, 5, "No requests yet", "rolling")];
}
