"""Simulated servers that speak OpenAI's API and not Ollama's: a plain one, and llama.cpp's."""

from ssl import SSLContext
from typing import Any

from aiohttp import web

from simulator.dialects.native import Result
from simulator.dialects.openai import OpenAIChat, OpenAICompletion
from simulator.language import tokenize
from simulator.server import SimulatedOllama
from simulator.wire import data, json_reply, read_json


class _RawCompletion(OpenAICompletion):
    """Unlike Ollama, these servers put no template round the prompt."""

    def prompt(self) -> str | None:
        return str(self.body["prompt"])


class _TimedChat(OpenAIChat):
    """llama.cpp's last chunk has its counts, although nobody asked for them."""

    def closing(self, result: Result) -> bytes:
        if (self.body.get("stream_options") or {}).get("include_usage"):
            return super().closing(result)
        counts = self._counts(result)
        usage, timings = counts["usage"], counts["timings"]
        timings["prompt_n"] = usage["prompt_tokens"] - timings["cache_n"]
        timings["predicted_n"] = usage["completion_tokens"]
        last, _, rest = super().closing(result).partition(b"\n\n")
        return data(read_json(last.removeprefix(b"data: ")) | {"timings": timings}) + rest


class _TimedCompletion(_TimedChat, _RawCompletion):
    pass


class SimulatedOpenAI(SimulatedOllama):
    """As vLLM. It borrows the simulated Ollama's machine, models and `/v1` replies."""

    routes: tuple[str, ...] = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")

    async def start(self, tls: SSLContext | None = None) -> None:
        await super().start(tls)
        self.inference.dialects["/v1/completions"] = _RawCompletion
        self.inference.never_cuts = True

    async def route(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            listed = {"max_model_len": self.spec.context}
            return json_reply({"data": [listed | {"id": name} for name in self.library.models]})
        if request.path in self.routes:
            return await super().route(request)
        return self._not_found()

    def _not_found(self) -> web.Response:
        return json_reply({"detail": "Not Found"}, 404)


class SimulatedLlamaCpp(SimulatedOpenAI):
    """Started with `--slot-save-path`. It has one model."""

    routes = (*SimulatedOpenAI.routes, "/v1/messages", "/v1/responses")
    _starts = 0

    async def start(self, tls: SSLContext | None = None) -> None:
        self._starts += 1
        await super().start(tls)
        timed = {"/v1/chat/completions": _TimedChat, "/v1/completions": _TimedCompletion}
        self.inference.dialects |= timed

    async def route(self, request: web.BaseRequest) -> web.StreamResponse:
        (model,), path = self.library.models, request.path
        if path == "/props":
            return json_reply(self._props(model))
        if path == "/v1/embeddings" and "embed" not in model:
            return _error(501, "This server does not support embeddings")
        if request.method != "POST":
            return await super().route(request)
        body = read_json(await request.read())
        if path == "/apply-template":
            return json_reply({"prompt": OpenAIChat(body, self.spec).prompt()})
        if path == "/tokenize":
            return json_reply({"tokens": [*range(len(tokenize(body["content"])))]})
        if not body and not request.query:
            return _error(400, "the request is empty")
        if path.startswith("/slots/"):
            return json_reply({"n_saved": self.inference.tokens_in_slot.get(int(path[7:]), 0)})
        return await super().route(request)

    def _props(self, model: str) -> dict[str, Any]:
        return {
            "total_slots": self.spec.slots,
            "model_path": f"/models/{self.library.models[model]['digest']}.gguf",
            "build_info": "b9222",
            "media_marker": f"<start {self._starts}>",
            "chat_template_caps": {"supports_tools": True},
            "default_generation_settings": {"n_ctx": self.spec.context},
        }

    def _not_found(self) -> web.Response:
        return _error(404, "File Not Found")


def _error(status: int, message: str) -> web.Response:
    return json_reply({"error": {"code": status, "message": message}}, status)
