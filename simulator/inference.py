"""Runs a simulated generation or embedding, taking the time that the spec says."""

import asyncio
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from time import monotonic
from typing import Any

from aiohttp import web

from simulator import language
from simulator.dialects import BY_PATH, CRASH, Chat, Result
from simulator.machine import DEFAULT_CONTEXT, Machine
from simulator.spec import Spec
from simulator.wire import Refusal, cut, json_reply

EMBEDDING_PATHS = ("/api/embed", "/api/embeddings", "/v1/embeddings")


@dataclass
class Sabotage:
    """Makes generations fail in mid-answer."""

    how: str
    """`crash` (the runner dies), `cut` (the server dies), `end` (cleanly) or `stall`."""
    after_tokens: int
    times: int = 1


class Inference:
    def __init__(self, spec: Spec):
        self._spec = spec
        self.machine = Machine(spec)
        self.sabotage: Sabotage | None = None

    async def embed(self, path: str, model: str, body: dict[str, Any]) -> web.Response:
        given = body.get("input") or body.get("prompt") or []
        texts = [given] if isinstance(given, str) else given
        tokens = sum(len(language.tokenize(text)) for text in texts)
        await asyncio.sleep(self._spec.seconds_before_slot)
        async with self.machine.runner(model, DEFAULT_CONTEXT) as runner, runner.slot([]):
            await _spend(tokens, self._spec.prompt_tokens_per_second, monotonic())
        vectors = [language.embed(text) for text in texts]
        if path == "/api/embeddings":
            return json_reply({"embedding": vectors[0] if vectors else []})
        if path == "/api/embed":
            reply = {"model": body["model"], "embeddings": vectors, "prompt_eval_count": tokens}
            return json_reply(reply)
        data = [{"object": "embedding", "embedding": v, "index": i} for i, v in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return json_reply({"object": "list", "data": data, "model": body["model"], "usage": usage})

    async def generate(
        self, request: web.BaseRequest, model: str, body: dict[str, Any]
    ) -> web.StreamResponse:
        dialect, began = BY_PATH[request.path](body), monotonic()
        prompt = dialect.prompt()
        if prompt is None and body.get("keep_alive") in (0, "0s", "0"):
            self.machine.runners.pop(model, None)
            return json_reply(dialect.saying("") | {"done": True, "done_reason": "unload"})
        if "embed" in model:
            raise Refusal(400, f'"{body["model"]}" does not support chat')
        context = (body.get("options") or {}).get("num_ctx", DEFAULT_CONTEXT)
        if not isinstance(context, int):
            raise Refusal(500, 'option "num_ctx" must be of type integer')

        if self._spec.seconds_before_slot:
            await asyncio.sleep(self._spec.seconds_before_slot)
        async with self.machine.runner(model, context) as runner:
            loaded = monotonic()
            if prompt is None:
                return json_reply(dialect.saying("") | {"done": True, "done_reason": "load"})
            if body.get("_debug_render_only") and self._can_render:
                return json_reply({"done": False, "_debug_info": {"rendered_template": prompt}})
            prompt_tokens = language.tokenize(prompt)
            async with runner.slot(prompt_tokens) as slot:
                reading = monotonic()
                unread = len(prompt_tokens) - slot.common_prefix(prompt_tokens)
                await _spend(unread, self._spec.prompt_tokens_per_second, reading)
                slot.cache, answering = prompt_tokens, monotonic()
                length, reason = self._length(prompt, dialect.limit())
                tokens: list[str] = []
                response = await self._speak(
                    request, dialect, language.answer(prompt, length), tokens
                )
                slot.cache, ended = prompt_tokens + [each.strip() for each in tokens], monotonic()

        if isinstance(response, _Sabotaged):
            return response.response
        seconds = {
            "total_duration": ended - began,
            "load_duration": loaded - began,
            "prompt_eval_duration": answering - reading,
            "eval_duration": ended - answering,
        }
        durations = {name: max(round(value * 1e9), 1) for name, value in seconds.items()}
        result = Result("".join(tokens), reason, len(prompt_tokens), len(tokens), durations)
        if response is None:
            return json_reply(dialect.whole(result))
        await response.write(dialect.closing(result))
        return response

    @property
    def _can_render(self) -> bool:
        return [int(part) for part in self._spec.version.split(".")] >= [0, 11, 5]

    def _length(self, prompt: str, limit: int | None) -> tuple[int, str]:
        so_far = len(prompt.rpartition("<|assistant|>")[2].split()) if "<|" in prompt else 0
        if limit and 0 < limit <= self._spec.answer_tokens - so_far:
            return so_far + limit, "length"
        return self._spec.answer_tokens, "stop"

    async def _speak(
        self, request: web.BaseRequest, dialect: Chat, tokens: Iterator[str], spoken: list[str]
    ) -> "web.StreamResponse | _Sabotaged | None":
        """Returns the open stream, or None if the answer is to be sent whole."""
        rate, began, response = self._spec.tokens_per_second, monotonic(), None
        sabotage = self.sabotage if self.sabotage and self.sabotage.times > 0 else None
        if sabotage:
            sabotage.times -= 1
            tokens = islice(tokens, sabotage.after_tokens)

        if not dialect.body.get("stream", dialect.streams_by_default):
            spoken += tokens
            await _spend(len(spoken), rate, began)
        for token in tokens:
            spoken.append(token)
            await _spend(len(spoken), rate, began)
            if response is None:  # no headers come before the first token
                response = await _open(request, dialect)
            await response.write(dialect.token(token))
        if sabotage:
            return await _sabotage(sabotage.how, request, dialect, response)
        if response is None and dialect.body.get("stream", dialect.streams_by_default):
            return await _open(request, dialect)
        return response


async def _open(request: web.BaseRequest, dialect: Chat) -> web.StreamResponse:
    response = web.StreamResponse(headers={"Content-Type": dialect.content_type})
    await response.prepare(request)
    await response.write(dialect.opening())
    return response


@dataclass
class _Sabotaged:
    response: web.StreamResponse


async def _sabotage(
    how: str, request: web.BaseRequest, dialect: Chat, response: web.StreamResponse | None
) -> _Sabotaged:
    if how == "stall":
        await asyncio.Event().wait()
    if how == "cut":
        await asyncio.sleep(0.02)  # lets what was sent be read first
        cut(request)
        return _Sabotaged(response or web.Response())
    if response is None:
        raise Refusal(500, CRASH)
    if how == "crash":
        await response.write(dialect.crash())
    return _Sabotaged(response)


async def _spend(tokens: int, rate: float, since: float) -> None:
    """Measured from one start, so that timers' lateness does not add up."""
    if rate and (remaining := since + tokens / rate - monotonic()) > 0:
        await asyncio.sleep(remaining)
