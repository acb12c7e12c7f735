"""Runs one step, a model call or a service call, and reports it."""

import asyncio
import json
from collections.abc import Mapping
from dataclasses import dataclass
from time import monotonic
from typing import Any

from app.errors import REPEATED_ITSELF, ApiError
from app.ollama import routes
from app.ollama.chats import Chat
from app.ollama.codecs.base import Message
from app.ollama.replies import error_text, read_line
from app.ollama.requests import Request, read_request
from app.ollama.wire import encode
from app.pipelines.answer import Answer
from app.pipelines.services import call_service
from app.relay.call import Call, Collector, Handler
from app.settings import SettingsRef
from app.settings.pipelines import StepSettings
from app.telemetry.record import Outcome, Record
from app.telemetry.reporter import Reporter
from app.upstream.client import Client

Values = Mapping[str, object]


@dataclass(slots=True)
class Context:
    """What the steps of one run share."""

    call: Call
    chat: Chat
    messages: list[Message]
    has_had_a_turn: bool = False
    """From then on its calls go ahead of pipelines that have not begun."""


class Steps:
    def __init__(self, relay: Handler, client: Client, reporter: Reporter, settings: SettingsRef):
        self._relay = relay
        self._client = client
        self._reporter = reporter
        self._settings = settings

    async def run(
        self, step: StepSettings, context: Context, values: Values, answer: Answer | None = None
    ) -> Any:
        """Given `answer`, a model step streams into it."""
        record = context.call.record.for_step(step.name, monotonic())
        record.is_inference = step.url is None
        try:
            if step.url:
                body = (
                    {"input": values["input"]}
                    if step.body is None
                    else self.fill(step.body, values)
                )
                connect = self._settings.current.timeouts.connect
                result = await call_service(self._client, step, body, record, connect)
            else:
                result = await self._ask_model(step, context, values, record, answer)
            record.status = 200
            return result
        except ApiError as error:
            record.status, record.error = error.status, error.loggable
            raise
        finally:
            record.outcome = Outcome.of(record.status) if record.status else Outcome.CANCELLED
            self._reporter.report(record)

    def report_skip(self, step: StepSettings, context: Context) -> None:
        record = context.call.record.for_step(step.name, monotonic())
        record.outcome = Outcome.SKIPPED
        self._reporter.report(record)

    def fill(self, template: Any, values: Values, as_text: bool = False) -> Any:
        """`template` may be a structure with templates in it."""
        if isinstance(template, dict):
            return {key: self.fill(item, values) for key, item in template.items()}
        if isinstance(template, list):
            return [self.fill(item, values) for item in template]
        if not hasattr(template, "variables"):
            return template
        try:
            return template.text(values) if as_text else template.value(values)
        except ValueError as error:
            raise ApiError(502, "a template could not be filled in", detail=str(error)) from None

    async def _ask_model(
        self,
        step: StepSettings,
        context: Context,
        values: Values,
        record: Record,
        answer: Answer | None,
    ) -> Any:
        caller = context.call
        body = encode(self._model_body(step, context, values, is_last=answer is not None))
        if step.backend and caller.backend not in (None, step.backend):
            raise ApiError(400, f"it runs on {step.backend}, which X-Corral-Backend rules out")
        call = Call(
            read_request(Request(routes.CHAT, body, {"x-request-id": record.id})),
            record,
            caller.client,
            caller.priority,
            step.labels | caller.labels,
            step.backend or caller.backend,
            attempts=None if step.retries is None else step.retries + 1,
            attempt_timeout=step.timeout if step.retries else None,
            first_queued_at=caller.record.started if context.has_had_a_turn else None,
        )
        if answer:
            answer.source = record
        try:
            async with asyncio.timeout(step.timeout and step.timeout * (call.attempts or 1)):
                await self._relay.run(call, answer or (collected := Collector()))
        except TimeoutError:
            raise ApiError(504, f"no answer within its timeout of {step.timeout:g}s") from None
        context.has_had_a_turn = True
        caller.record.queue_seconds += record.queue_seconds
        if answer:
            return None
        caller.record.degrade(record.degraded)
        return _result(step, collected)

    def _model_body(
        self, step: StepSettings, context: Context, values: Values, is_last: bool
    ) -> dict[str, object]:
        messages = context.messages
        if step.prompt:
            messages = [{"role": "user", "content": self.fill(step.prompt, values, as_text=True)}]
            if "input" in step.prompt.variables and (images := context.messages[-1].get("images")):
                messages[0]["images"] = images
        if step.system:
            system = {"role": "system", "content": self.fill(step.system, values, as_text=True)}
            messages = [system, *messages]
        body: dict[str, object] = {"model": step.model, "messages": messages, "stream": False}
        body["options"] = step.options
        if is_last:  # the client's wishes are about the answer that it sees
            chat = context.chat
            body |= {"stream": chat.streams, "options": step.options | chat.options}
            body |= {
                name: chat.fields[name] for name in ("think", "keep_alive") if name in chat.fields
            }
            body |= {"format": chat.format} if chat.format else {}
        return body | ({"format": step.format} if step.format else {})


def _result(step: StepSettings, reply: Collector) -> Any:
    if reply.status != 200:
        raise ApiError(reply.status, "the backend refused it", detail=error_text(reply.body))
    line = read_line(reply.body)
    if not line.get("done"):
        raise ApiError(502, REPEATED_ITSELF)
    text = line["message"]["content"]
    try:
        return json.loads(text) if step.format else text
    except (ValueError, RecursionError):
        raise ApiError(502, "the model's answer is not valid JSON; was it cut short?") from None
