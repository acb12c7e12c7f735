"""Simulated servers that speak OpenAI's API and not Ollama's: a plain one, and llama.cpp's."""

import re
from ssl import SSLContext
from typing import Any

from aiohttp import web

from simulator.dialects.native import Result
from simulator.dialects.openai import OpenAIChat, OpenAICompletion
from simulator.language import embed, tokenize
from simulator.server import SimulatedOllama
from simulator.wire import Refusal, cut, data, json_reply, read_json

_NEEDS = {"/v1/embeddings": "embed|rerank", "/v1/rerank": "rerank"}
"""In the name of the model, for llama.cpp to serve the route."""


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
        if request.path == "/v1/rerank":
            return await self._rerank(request)
        if request.path in self.routes:
            return await super().route(request)
        return self._not_found()

    async def _rerank(self, request: web.BaseRequest) -> web.Response:
        """A document's score is the first number of its vector."""
        body = read_json(await request.read())
        with self.watch(request, body | {"input": body["documents"]}):
            if "rerank" not in (model := self.library.find(body["model"])):
                return _error(501, "This server does not support reranking")
            if self.refusal:
                raise Refusal(self.refusal.status, str(self.refusal))
            await self.inference.embed("/v1/embeddings", model, body | {"input": body["documents"]})
        texts = body["documents"]
        results = [{"index": i, "relevance_score": embed(e)[0]} for i, e in enumerate(texts)]
        tokens = sum(len(tokenize(each)) for each in texts)
        return json_reply({"results": results, "usage": {"total_tokens": tokens}})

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
        model, path = next(iter(self.library.models)), request.path
        if path == "/props":
            return json_reply(self._props(model))
        if request.method != "POST":
            return await super().route(request)
        body = read_json(await request.read())
        if not re.search(_NEEDS.get(path, ""), body.get("model", model)):
            return _error(501, "This server does not support that")
        if path == "/completion":
            return json_reply({"content": "2"})
        if path == "/apply-template":
            return json_reply({"prompt": OpenAIChat(body, self.spec).prompt()})
        if path == "/tokenize":
            return json_reply({"tokens": [*range(len(tokenize(body["content"])))]})
        if not body and not request.query:
            return _error(400, "the request is empty")
        if path.startswith("/slots/"):
            tokens = self.inference.tokens_in_slot.get(int(path[7:]), 0)
            return json_reply({"n_saved": tokens, "n_erased": int(not self.spec.shares_context)})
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


class SimulatedRouter(SimulatedLlamaCpp):
    """llama.cpp's router. It evicts the model that was asked longest ago, even in mid-answer."""

    async def start(self, tls: SSLContext | None = None) -> None:
        self._running: dict[str, dict[int, web.BaseRequest]] = {}
        await super().start(tls)

    async def route(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/v1/models":
            return json_reply({"data": [*map(self._listed, self.library.models)]})
        if request.method != "POST" or request.path.startswith("/api/"):
            return await super().route(request)
        model = self.library.find(read_json(await request.read())["model"])
        if request.path == "/models/unload":
            self._unload(model)
            return json_reply({"success": True})
        if model not in self._running and len(self._running) >= self.spec.max_loaded:
            self._unload(next(iter(self._running)))
        requests = self._running[model] = self._running.pop(model, {})
        requests[id(request)] = request
        try:
            return await super().route(request)
        finally:
            del requests[id(request)]

    def _unload(self, model: str) -> None:
        self.inference.machine.runners.pop(model, None)
        for request in self._running.pop(model, {}).values():
            cut(request)

    def _listed(self, model: str) -> dict[str, Any]:
        flags = ["--parallel", str(self.spec.slots), *["--embeddings"] * ("embed" in model)]
        is_loaded = model in self._running
        status = {"value": "loaded" if is_loaded else "unloaded", "args": flags}
        meta = {"meta": {"n_ctx": self.spec.context}} if is_loaded else {}
        return {"id": model, "owned_by": "llamacpp", "status": status} | meta

    def _props(self, model: str) -> dict[str, Any]:
        return {"role": "router", "max_instances": self.spec.max_loaded, "build_info": "b9222"}


def _error(status: int, message: str) -> web.Response:
    return json_reply({"error": {"code": status, "message": message}}, status)
