"""Runs a simulated generation or embedding, taking the time that the spec says."""

import asyncio
import re
import struct
from base64 import b64encode
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from itertools import chain, islice, repeat
from time import monotonic
from typing import Any
from unicodedata import normalize

from aiohttp import web

from simulator import language
from simulator.dialects import BY_PATH
from simulator.dialects.native import Chat, Result
from simulator.language import Token
from simulator.library import Library
from simulator.machine import Machine
from simulator.spec import USUAL_BATCH, Spec
from simulator.wire import Refusal, cut, json_reply, wrapped_refusal

EMBEDDING_PATHS = ("/api/embed", "/api/embeddings", "/v1/embeddings")

_TOO_LONG = "the input length exceeds the context length"
_LOOPED = "prediction aborted, token repeat limit reached"


@dataclass
class Sabotage:
    """Makes generations fail in mid-answer."""

    how: str
    """`crash` (the runner dies), `cut` (the server dies), `end` (cleanly), `stall`, or `garbage`:
    one token repeated, or vectors of zeros."""
    after_tokens: int
    times: int = 1


class Inference:
    def __init__(self, spec: Spec, library: Library):
        self._spec = spec
        self._library = library
        self.machine = Machine(spec)
        self.sabotage: Sabotage | None = None
        self.dialects = dict(BY_PATH)
        self.tokens_in_slot: dict[int, int] = {}
        """By the `id_slot` of llama.cpp's requests."""
        self.never_cuts = False
        """As servers other than Ollama."""
        self._tokens_in_use = 0

    async def embed(self, path: str, model: str, body: dict[str, Any]) -> web.Response:
        given = body.get("input") or body.get("prompt") or []
        texts = [given] if isinstance(given, str) else given
        if not all(isinstance(text, str) for text in texts):
            raise Refusal(400, "invalid input type")
        if self._spec.uses_llama_server and "embed" not in model and not self.never_cuts:
            raise Refusal(
                501, "This server does not support embeddings. Start it with `--embeddings`"
            )
        if self._spec.uses_llama_server:  # its tokenizer strips accents
            texts = [re.sub("[\u0300-\u036f]", "", normalize("NFD", text)) for text in texts]
        began, digest, context = monotonic(), self._signing_digest(model), self._context(path, body)
        await asyncio.sleep(self._spec.seconds_before_slot)
        async with self.machine.runner(model, context) as runner:
            may_cut = self._may_cut(path, body) and path != "/api/embeddings"
            most = min(context, self._batch(body) or context)
            texts = [self._fitted(text, most, may_cut, keeps_end=False) for text in texts]
            tokens = sum(len(language.tokenize(text)) for text in texts)
            loaded = monotonic()
            async with runner.slot([]):
                await _spend(tokens, self._spec.prompt_tokens_per_second, monotonic())
        vectors = [
            language.embed(text) + ([int(digest[:6], 16)] if digest else []) for text in texts
        ]
        if self.sabotage and self.sabotage.how == "garbage" and self._take_sabotage():
            vectors = [[0] * len(vector) for vector in vectors]
        if path == "/api/embeddings":
            return json_reply({"embedding": vectors[0] if vectors else []})
        if path == "/api/embed":
            reply = {"model": body["model"], "embeddings": vectors, "prompt_eval_count": tokens}
            seconds = {"total_duration": monotonic() - began, "load_duration": loaded - began}
            return json_reply(reply | _in_nanoseconds(seconds))
        packed = map(_in_base64, vectors) if body.get("encoding_format") == "base64" else vectors
        data = [{"object": "embedding", "embedding": v, "index": i} for i, v in enumerate(packed)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_reply({"object": "list", "data": data, "model": body["model"], "usage": usage})

    async def generate(
        self, request: web.BaseRequest, model: str, body: dict[str, Any]
    ) -> web.StreamResponse:
        dialect, began = self.dialects[request.path](body, self._spec), monotonic()
        prompt, digest = dialect.prompt(), self._signing_digest(model)
        unloads = request.path.startswith("/api/") and body.get("keep_alive") in (0, "0s", "0")
        if prompt is None and unloads:
            self.machine.runners.pop(model, None)
            return json_reply(dialect.saying([]) | {"done": True, "done_reason": "unload"})
        if "embed" in model:
            raise Refusal(400, f'"{body["model"]}" does not support chat')
        if body.get("think") and "think" not in body["model"] and request.path == "/api/chat":
            raise Refusal(400, f'"{body["model"]}" does not support thinking')
        context, may_cut = self._context(request.path, body), self._may_cut(request.path, body)
        if prompt and may_cut and len(language.tokenize(prompt)) > context:
            prompt = dialect.prompt_within(context)

        if self._spec.seconds_before_slot:
            await asyncio.sleep(self._spec.seconds_before_slot)
        async with self.machine.runner(model, context) as runner:
            loaded = monotonic()
            if prompt is None:
                return json_reply(dialect.saying([]) | {"done": True, "done_reason": "load"})
            if (
                body.get("_debug_render_only")
                and dialect.can_render
                and self._spec.is_at_least(0, 11, 5)
            ):
                info = {
                    "rendered_template": prompt,
                    "image_count": len(re.findall(r"\[img-", prompt)),
                }
                return json_reply({"done": False, "_debug_info": info})
            prompt = self._fitted(prompt, context, may_cut, keeps_end=True)
            prompt_tokens = language.tokenize(prompt)
            async with runner.slot(prompt_tokens) as slot, self._sharing(len(prompt_tokens)):
                reading, cached = monotonic(), slot.common_prefix(prompt_tokens)
                await _spend(
                    len(prompt_tokens) - cached, self._spec.prompt_tokens_per_second, reading
                )
                slot.cache, answering = prompt_tokens, monotonic()
                result = Result([], "", len(prompt_tokens), cached)
                response = await self._speak(request, dialect, prompt, digest, result)
                slot.cache, ended = prompt_tokens + result.said().split(), monotonic()
        if unloads and not runner.users and self.machine.runners.get(model) is runner:
            del self.machine.runners[model]

        seconds = {
            "total_duration": ended - began,
            "load_duration": loaded - began,
            "prompt_eval_duration": answering - reading,
            "eval_duration": ended - answering,
        }
        if "id_slot" in body:
            self.tokens_in_slot[body["id_slot"]] = result.prompt_tokens + result.answer_tokens
        result.durations = _in_nanoseconds(seconds)
        if response is None:
            return json_reply(dialect.whole(result))
        if result.reason:
            await response.write(dialect.closing(result))
        return response

    async def _speak(
        self, request: web.BaseRequest, dialect: Chat, prompt: str, digest: str, result: Result
    ) -> web.StreamResponse | None:
        """Fills in the result. Returns the open stream, or None if the answer is to go whole."""
        spec, began, response, spoken = self._spec, monotonic(), None, result.tokens
        limit = dialect.limit() or spec.num_predict
        tokens: Iterator[Token] = language.reply(
            prompt, spec.answer_tokens, spec.thought_tokens, dialect.is_raw, digest
        )
        tokens = islice(tokens, limit if limit and limit > 0 else None)
        if sabotage := self._take_sabotage():
            repeats = (101 if spec.is_new else 31) * (sabotage.how == "garbage")
            tokens = chain(
                islice(tokens, sabotage.after_tokens), repeat(Token("text", "G"), repeats)
            )

        if not dialect.streams:
            spoken += tokens
            await _spend(len(spoken), spec.tokens_per_second, began)
        rate, unsent = spec.tokens_per_second, b""
        for token in tokens:
            spoken.append(token)
            await _spend(len(spoken), rate, began)
            if response is None:  # no headers come before the first token
                response = await _open(request, dialect)
            unsent += dialect.token(token)
            # Overdue tokens share a write, or a simulator on a full core would never catch up.
            if not rate or monotonic() < began + (len(spoken) + 1) / rate:
                await response.write(unsent)
                unsent = b""
        if response is not None and unsent:
            await response.write(unsent)
        if sabotage:
            return await self._sabotage(sabotage.how, request, dialect, response)
        result.reason = "length" if len(spoken) == limit else "stop"
        return await _open(request, dialect) if response is None and dialect.streams else response

    def _context(self, path: str, body: dict[str, Any]) -> int:
        options = body.get("options") or {} if path.startswith("/api/") else {}
        if not isinstance(context := options.get("num_ctx", self._spec.context), int):
            raise Refusal(500, 'option "num_ctx" must be of type integer')
        return min(context, self._spec.trained_context or context)

    def _batch(self, body: dict[str, Any]) -> int | None:
        """From 0.30, a text for a vector must fit in one."""
        asked = (body.get("options") or {}).get("num_batch") or USUAL_BATCH
        return asked if self._spec.uses_llama_server and not self.never_cuts else None

    def _may_cut(self, path: str, body: dict[str, Any]) -> bool:
        """The `/v1` routes ignore `truncate`."""
        return not self.never_cuts and not (
            path.startswith("/api/") and body.get("truncate") is False
        )

    def _fitted(self, text: str, context: int, may_cut: bool, keeps_end: bool) -> str:
        if len(tokens := language.tokenize(text)) <= context:
            return text
        if may_cut:
            kept = context // 2 if self._spec.uses_llama_server else context
            return " ".join(tokens[-kept:] if keeps_end else tokens[:context])
        if not (self.never_cuts or (self._spec.uses_llama_server and keeps_end)):
            raise Refusal(400, _TOO_LONG)
        counts = f"({len(tokens)} tokens) exceeds the available context size ({context} tokens)"
        message = f"request {counts}, try increasing it"
        raise Refusal(400, message) if self.never_cuts else wrapped_refusal(message)

    @asynccontextmanager
    async def _sharing(self, tokens: int) -> AsyncIterator[None]:
        if self._spec.shares_context and self._tokens_in_use + tokens > self._spec.context:
            raise Refusal(500, "Context size has been exceeded.")
        self._tokens_in_use += tokens
        try:
            yield
        finally:
            self._tokens_in_use -= tokens

    def _signing_digest(self, model: str) -> str:
        return self._library.signature(model) if self._spec.signs else ""

    def _take_sabotage(self) -> Sabotage | None:
        if self.sabotage is None or self.sabotage.times <= 0:
            return None
        self.sabotage.times -= 1
        return self.sabotage

    async def _sabotage(
        self, how: str, request: web.BaseRequest, dialect: Chat, response: web.StreamResponse | None
    ) -> web.StreamResponse | None:
        if how == "stall":
            await asyncio.Event().wait()
        if how == "cut":
            await asyncio.sleep(0.02)  # lets what was sent be read first
            cut(request)
            return web.Response() if response is None else response
        if how == "garbage" and not self._spec.is_new:
            return response
        message = _LOOPED if how == "garbage" else self._spec.crash_message
        if response is None:
            raise Refusal(500, message)
        if how != "end":
            await response.write(dialect.error(message))
        return response


async def _open(request: web.BaseRequest, dialect: Chat) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": dialect.content_type})
    await response.prepare(request)
    await response.write(dialect.opening())
    return response


def _in_nanoseconds(seconds: dict[str, float]) -> dict[str, int]:
    return {name: max(round(value * 1e9), 1) for name, value in seconds.items()}


def _in_base64(vector: list[float]) -> str:
    return b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


async def _spend(tokens: int, rate: float, since: float) -> None:
    """Measured from one start, so that timers' lateness does not add up."""
    if rate and (remaining := since + tokens / rate - monotonic()) > 0:
        await asyncio.sleep(remaining)
