"""How each generation route reads its request and writes its reply."""

from typing import Any

from simulator.dialects.anthropic import Anthropic
from simulator.dialects.native import Chat, Generate
from simulator.dialects.openai import OpenAIChat, OpenAICompletion
from simulator.dialects.responses import Responses

BY_PATH: dict[str, type[Chat]] = {
    "/api/chat": Chat,
    "/api/generate": Generate,
    "/v1/chat/completions": OpenAIChat,
    "/v1/completions": OpenAICompletion,
    "/v1/responses": Responses,
    "/v1/messages": Anthropic,
}


def error_body(path: str, status: int, message: str) -> dict[str, Any]:
    kind = {400: "invalid_request_error", 404: "not_found_error"}.get(status, "api_error")
    if path == "/v1/messages":
        return {"type": "error", "error": {"type": kind, "message": message}, "request_id": "req_1"}
    if path.startswith("/v1/"):
        return {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return {"error": message}
