"""Runs one step, a model call or a service call, and reports it."""

import asyncio
import json
from collections.abc import Awaitable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from app.features.pipelines.answer import Answer
from app.features.pipelines.services import call_service
from app.protocol import routes
from app.protocol.chats import Chat
from app.protocol.codecs.base import Message
from app.protocol.errors import REPEATED_ITSELF, ApiError
from app.protocol.replies import error_text, read_line
from app.protocol.requests import Request, read_request
from app.relay.buffers import Buffers
from app.relay.call import Call, Collector, Handler
from app.settings import SettingsRef
from app.settings.pipelines import StepSettings
from app.telemetry.reporter import Reporter
from app.telemetry.results import Outcome
from app.telemetry.trace import Trace
from app.upstream.client import Client

T = TypeVar("T")
Values = Mapping[str, object]

_WISHES = ("think", "keep_alive", "logprobs", "top_logprobs")


@dataclass(slots=True)
class Context:
    """What the steps of one run share."""

    call: Call
    chat: Chat
    messages: list[Message]
    question: Message
    """The last user message, which templates know as `input`."""
    has_had_a_turn: bool = False
    """From then on its calls go ahead of pipelines that have not begun."""
    _waited_until: float = 0

    def count_wait(self, step: Trace) -> None:
        """Steps that wait at the same time make the request wait only once."""
        began = max(step.context.started, self._waited_until)
        self._waited_until = max(step.context.started + step.queue_seconds, began)
        self.call.trace.waited(self._waited_until - began)


class Steps:
    def __init__(
        self,
        relay: Handler,
        client: Client,
        reporter: Reporter,
        buffers: Buffers,
        settings: SettingsRef,
    ):
        self._relay = relay
        self._client = client
        self._reporter = reporter
        self.buffers = buffers
        self._settings = settings

    async def run(
        self, step: StepSettings, context: Context, values: Values, answer: Answer | None = None
    ) -> Any:
        """Given `answer`, a model step streams into it."""
        trace, status, problem = context.call.trace.for_step(step.name), 0, ""
        try:
            if step.url:
                body: object = {"input": values["input"]}
                if step.body is not None:
                    body = await within_timeout(step, self.fill(step.body, values))
                connect = self._settings.current.timeouts.connect
                result = await call_service(self._client, step, body, trace, connect)
            else:
                trace.accepted_as_inference()
                result = await self._ask_model(step, context, values, trace, answer)
            status = 200
            return result
        except ApiError as error:
            status, problem = error.status, error.loggable
            raise
        finally:
            outcome = Outcome.of(status) if status else Outcome.CANCELLED
            self._reporter.report(trace.finish(status, outcome, problem))

    def report_skip(self, step: StepSettings, context: Context) -> None:
        self._reporter.report(context.call.trace.for_step(step.name).finish(0, Outcome.SKIPPED))

    async def fill(self, template: Any, values: Values, as_text: bool = False) -> Any:
        """`template` may be a structure with templates in it."""
        if isinstance(template, dict):
            return {key: await self.fill(item, values) for key, item in template.items()}
        if isinstance(template, list):
            return [await self.fill(item, values) for item in template]
        if not hasattr(template, "variables"):
            return template
        try:
            return await (template.text if as_text else template.value)(values)
        except ValueError as error:
            raise ApiError(502, "a template could not be filled in", detail=str(error)) from None

    async def _ask_model(
        self,
        step: StepSettings,
        context: Context,
        values: Values,
        trace: Trace,
        answer: Answer | None,
    ) -> Any:
        caller = context.call
        making = self._model_body(step, context, values, is_last=answer is not None)
        body = await within_timeout(step, making)
        if step.backend and caller.backend not in (None, step.backend):
            raise ApiError(400, f"it runs on {step.backend}, which X-Corral-Backend rules out")
        # The items of a long list take their turns, and spend their quota, like anyone's backlog.
        is_under_way = context.has_had_a_turn and not step.for_each
        call = Call(
            read_request(Request.of(routes.CHAT, body, {"x-request-id": trace.context.id})),
            trace,
            caller.client,
            caller.priority,
            step.labels | caller.labels,
            step.backend or caller.backend,
            user=caller.user,
            overflow=caller.overflow,
            choose_slot=caller.choose_slot,
            check_key=caller.check_key,
            check_quota=None if is_under_way else caller.check_quota,
            attempts=None if step.retries is None else step.retries + 1,
            attempt_timeout=step.timeout if step.retries else None,
            first_queued_at=caller.trace.context.started if is_under_way else None,
        )
        if answer:
            answer.source = trace
        with self.buffers.reserve() as reservation:
            reservation.resize(call.request.size)
            asking = self._relay.run(call, answer or (collected := Collector()))
            await within_timeout(step, asking, call.attempts or 1)
        context.has_had_a_turn = True
        context.count_wait(trace)
        if answer:
            return None
        caller.trace.degraded(*trace.degradations)
        return _result(step, collected, caller.trace)

    async def _model_body(
        self, step: StepSettings, context: Context, values: Values, is_last: bool
    ) -> dict[str, object]:
        messages = context.messages
        if step.prompt:
            prompt = await self.fill(step.prompt, values, as_text=True)
            messages = [{"role": "user", "content": prompt}]
            if "input" in step.prompt.variables and (images := context.question.get("images")):
                messages[0]["images"] = images
        if step.system:
            system = await self.fill(step.system, values, as_text=True)
            messages = [{"role": "system", "content": system}, *messages]
        body: dict[str, object] = {"model": step.model, "messages": messages, "stream": False}
        body["options"] = step.options
        if "truncate" in context.chat.fields:
            body["truncate"] = context.chat.fields["truncate"]
        if is_last:  # the client's wishes are about the answer that it sees
            chat = context.chat
            options = {name: value for name, value in chat.options.items() if value is not None}
            body |= {"stream": chat.streams, "options": step.options | options}
            fields = {name: chat.fields[name] for name in chat.fields if name != "messages"}
            fields |= chat.codec.native_request(fields)
            body |= {name: fields[name] for name in _WISHES if name in fields}
            body |= {"format": chat.format} if chat.format else {}
        return body | ({"format": step.format} if step.format else {})


async def within_timeout(step: StepSettings, work: Awaitable[T], attempts: int = 1) -> T:
    try:
        async with asyncio.timeout(step.timeout and step.timeout * attempts):
            return await work
    except TimeoutError:
        raise ApiError(504, f"no answer within its timeout of {step.timeout:g}s") from None


def _result(step: StepSettings, reply: Collector, trace: Trace) -> Any:
    if reply.status != 200:
        raise ApiError(reply.status, "the backend refused it", detail=error_text(reply.body))
    line = read_line(reply.body)
    if not line.get("done"):
        raise ApiError(502, REPEATED_ITSELF)
    text = line["message"]["content"]
    # A step's own limit is meant to cut, unless thinking has left no answer at all.
    limit = step.options.get("num_predict")
    is_as_asked = text and isinstance(limit, int | float) and 0 < limit <= line.get("eval_count", 0)
    if line.get("done_reason") == "length" and not is_as_asked:
        trace.degraded(f"cut={step.name}")
    try:
        return json.loads(text) if step.format else text
    except (ValueError, RecursionError):
        raise ApiError(502, "the model's answer is not valid JSON; was it cut short?") from None
