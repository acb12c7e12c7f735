"""One run of a pipeline: which step goes when, and what happens if it fails."""

import asyncio
import json
from collections.abc import Coroutine, Iterable
from typing import Any

from app.features.pipelines.answer import Answer
from app.features.pipelines.steps import Context, Steps, within_timeout
from app.protocol.chats import Chat, convert
from app.protocol.codecs.base import Message
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.translation.requests import as_ollama_reads
from app.relay.call import Call
from app.runtime.tasks import task_group
from app.settings.pipelines import PipelineSettings, StepSettings

MAX_ITEMS = 1000
ITEMS_AT_ONCE = 64
_SHARE_OF_BUFFERS = 0.25
_FALSE = ("", "false", "no", "0")


class Run:
    def __init__(self, steps: Steps, name: str, pipeline: PipelineSettings, call: Call, chat: Chat):
        self._steps = steps
        self._pipeline = pipeline
        self._name = name
        self._trace = call.trace
        sent = [*map(as_ollama_reads, chat.messages)]
        messages = convert(sent, chat.codec.dialect, NativeCodec)
        self._context = Context(call, chat, messages, _question(sent, chat.codec.dialect))
        self._results: dict[str, Any] = {}
        self._values = {"input": self._context.question.get("content", ""), "messages": messages}
        self._values["steps"] = self._results
        self._done = {step.name: asyncio.Event() for step in pipeline.steps}
        self._running: list[str] = []

    async def answer(self, answer: Answer) -> None:
        *earlier, last = self._pipeline.steps
        wish = self._context.chat.format
        if wish and (last.url or last.for_each or last.format not in (None, wish)):
            self._trace.degraded("ignored=format")
        try:
            async with asyncio.timeout(self._pipeline.timeout):
                await _together(map(self._run_when_ready, earlier))
                result = await self._run(last, answer)
        except TimeoutError:
            late = f"ran past its timeout of {self._pipeline.timeout:g}s"
            where = ", ".join(self._running)
            raise ApiError(504, f"pipeline {self._name} {late}, in step {where}") from None
        if not answer.has_begun:
            await answer.say(
                result if isinstance(result, str) else json.dumps(result, ensure_ascii=False)
            )

    async def _run_when_ready(self, step: StepSettings) -> None:
        for name in step.needs:
            await self._done[name].wait()
        self._results[step.name] = await self._run(step)
        self._done[step.name].set()

    async def _run(self, step: StepSettings, answer: Answer | None = None) -> Any:
        self._running.append(step.name)
        try:
            result = await self._result_of(step, answer)
        except ApiError as error:
            if step.default is None or (answer and answer.has_begun):
                # A 404 would tell the client that the pipeline itself does not exist.
                status = 502 if error.status == 404 else error.status
                place = f"pipeline {self._name}, step {step.name}"
                raise error.within(place, status) from None
            self._trace.degraded(f"default={step.name}")
            result = step.default
        self._running.remove(step.name)
        return result

    async def _result_of(self, step: StepSettings, answer: Answer | None) -> Any:
        steps, context, values = self._steps, self._context, self._values
        if step.when and not _is_true(await within_timeout(step, steps.fill(step.when, values))):
            steps.report_skip(step, context)
            return "" if step.default is None else step.default
        if step.for_each is None:
            return await steps.run(step, context, values, answer)

        # A skipped step gives an empty text.
        items = await within_timeout(step, steps.fill(step.for_each, values)) or []
        if not isinstance(items, list):
            raise ApiError(502, f"for_each needs a list, and got a {type(items).__name__}")
        if len(items) > MAX_ITEMS:
            raise ApiError(413, f"for_each got {len(items):,} items; the limit is {MAX_ITEMS:,}")
        results, pending = [None] * len(items), enumerate(items)

        async def work_through() -> None:
            for index, item in pending:
                own = values | {"item": item, "index": index}
                results[index] = await steps.run(step, context, own)

        # Each item's request may hold a copy of all that the client sent, such as an image.
        fitting = int(steps.buffers.limit * _SHARE_OF_BUFFERS) // context.call.request.size
        await _together(work_through() for _ in items[: min(ITEMS_AT_ONCE, fitting or 1)])
        return results


def _question(sent: list[Message], dialect: str) -> Message:
    """Converting splits a message that has text between its images, so this joins it again."""
    parts = convert([each for each in sent if each["role"] == "user"][-1:], dialect, NativeCodec)
    if len(parts) == 1:
        return parts[0]
    return {
        "content": "\n\n".join(each["content"] for each in parts if each["content"]),
        "images": [image for each in parts for image in each.get("images", ())],
    }


async def _together(jobs: Iterable[Coroutine[Any, Any, None]]) -> None:
    async with task_group() as group:
        for job in jobs:
            group.create_task(job)


def _is_true(value: object) -> bool:
    """A model that is asked a question says no in words."""
    return value.strip(" \n.").lower() not in _FALSE if isinstance(value, str) else bool(value)
