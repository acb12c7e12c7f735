"""One try at a call, on one backend."""

import asyncio
from dataclasses import replace
from io import BytesIO
from math import ceil, inf
from time import monotonic

from app.protocol import garbage
from app.protocol.continuation import Continuation, Leg, Rerun
from app.protocol.errors import ApiError
from app.protocol.faults import NOBODYS_FAULT, Fault, in_words
from app.protocol.frames import STREAM_TYPES
from app.protocol.replies import InvalidReply, ReportedError, Usage, error_text, unwrapped, usage_of
from app.protocol.requests import Request
from app.protocol.resume_prompts import NotResumable, Rendered
from app.protocol.routes import Kind
from app.protocol.transcript import Transcript
from app.protocol.translation.requests import Unsupported
from app.protocol.wire import encode
from app.relay.buffers import UNCOUNTED, Buffers
from app.relay.call import ChooseSlot
from app.relay.delivery import Delivery
from app.relay.outcomes import KEPT_REPEATING, Failure, Outcome, Reply, Yielded, relayed_headers
from app.relay.phases import phases_of
from app.relay.stream import Stream
from app.relay.watchdog import Activity
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Runner
from app.telemetry.results import AttemptResult, Bill
from app.upstream.driver import Driver
from app.upstream.errors import ErrorReply, Silent, Unreachable, UpstreamError
from app.upstream.responses import MAX_REPLY, Response

_CHARACTERS_A_TOKEN = 4
_MOST_GUESSED = 4096


class Attempt:
    def __init__(
        self,
        activity: Activity,
        delivery: Delivery,
        driver: Driver,
        scheduler: Scheduler,
        buffers: Buffers,
    ):
        self.activity = activity
        self.lease = activity.lease
        self.delivery = delivery
        self.driver = driver
        self._scheduler = scheduler
        self._reservation = buffers.reserve()
        self.usage: Usage | None = None
        """What the backend said that its work cost, once it has answered in full."""
        self._tokens = (0, 0)
        """The prompt and answer tokens that this attempt adds to the request's."""
        self._failure: tuple[Fault, str] | None = None
        self.has_caller_left = self._may_cut = False
        self._slot: int | None = None

    async def run(self, request: Request, choose_slot: ChooseSlot | None = None) -> Outcome:
        """Relays all but the last frames, which it returns. Raises what ends the whole call."""
        answer = self._continue if self.delivery.has_begun else self._start
        self._may_cut = request.may_be_cut
        try:
            with self.activity.scope, self._reservation:
                if request.received is None and request.size > UNCOUNTED:  # it is written anew
                    self._reservation.resize(request.size)
                if choose_slot is None:
                    return await answer(request)
                async with choose_slot(self.lease, request, lambda: self.usage) as self._slot:
                    return await answer(request)
        except NotResumable as reason:
            raise ApiError(502, f"the answer was cut, and cannot be continued: {reason}") from None
        except Yielded as yielded:
            return yielded.with_traceback(None)
        except (Failure, UpstreamError, InvalidReply, ReportedError, Unsupported) as error:
            failure = self._as_failure(error).with_traceback(None)
            self._failure = failure.fault, failure.cause
            failure.was_refused = isinstance(error, Unreachable)
            return failure

    def result(self) -> AttemptResult:
        lease, now, (fault, cause) = self.lease, monotonic(), self._failure or (None, "")
        return AttemptResult(
            lease.backend.name,
            lease.demand.constraints.model or "",
            lease.granted,
            now,
            *self._tokens,
            fault.value if fault and fault not in NOBODYS_FAULT else "",
            lease.why,
            self._bill(),
            phases_of(lease, self.usage, self._useful_until(now), now),
            self._context(lease.runner, now) if lease.runner else 0,
            fault and (fault.value, cause),
        )

    @property
    def _has_delivered(self) -> bool:
        """A hedge's stream goes to nobody."""
        return (
            bool(self.lease.first_byte_at) and self.delivery.has_begun and self.lease.why != "hedge"
        )

    def _useful_until(self, now: float) -> float:
        if self.usage or self.has_caller_left:
            return now
        if not self._has_delivered:
            return 0
        return max(self.activity.moved_at, self.lease.first_byte_at) if self._failure else now

    def _context(self, runner: Runner, now: float) -> int:
        """Ollama lowers a `num_ctx` to the model's limit. Before a cut, its listing was read."""
        asked = runner.context_for(self.lease.demand.constraints.options, now) or 0
        listed = runner.backend.loaded.get(runner.model) if self._may_cut else None
        return min(asked, (listed and listed.context_length) or asked)

    def _bill(self) -> Bill:
        """Work that the client did not get is free, unless the client itself stopped it."""
        lease, (prompt, answer) = self.lease, self._tokens
        was_stopped = self.has_caller_left and not lease.queued_upstream
        if not (self.usage or (lease.runner and (was_stopped or self._has_delivered))):
            return Bill()
        if self.usage and prompt:
            return Bill(prompt, answer)
        demand = lease.demand
        if lease.runner and demand.generates and not (demand.streams or lease.first_byte_at):
            per_token = lease.runner.speed.per_token.value or inf
            guess = (monotonic() - lease.started) / per_token
            answer = int(min(guess, demand.max_tokens or _MOST_GUESSED))
        prompt = prompt or ceil(demand.prompt.size / _CHARACTERS_A_TOKEN)
        return Bill(prompt, answer, prompt + answer)

    async def _start(self, request: Request) -> Reply:
        with await self._send(request) as response:
            if response.status == 200 and response.content_type in STREAM_TYPES:
                self.delivery.transcript = Transcript(request.route.codec())
                return await self._stream(response)
            self._scheduler.reply_began(self.lease, monotonic(), response.status == 200)
            if response.status == 200 and response.content_type.startswith("audio/"):
                return await self._stream_sound(request, response)
            reply = await self._read_whole(request, response)
        if reply.status == 200:
            usage = usage_of(reply.body) if response.content_type == "application/json" else Usage()
            self._tokens = usage.prompt_tokens, usage.answer_tokens
            _refuse_garbage(request, reply, usage)
            self.usage = usage
        return reply

    async def _continue(self, request: Request) -> Reply:
        transcript = self.delivery.transcript
        leg: Leg
        if transcript.pieces:
            leg = Continuation(request, transcript, self.lease.backend.server)
            limit = request.max_tokens
            if not leg.has_own_limit:
                limit = await self.driver.token_limit(request.model)
            request = await leg.next_request(self._render, limit)
            if self.lease.runner and self.lease.runner.steady_build != self.lease.build:
                raise Failure(Fault.MISSING, "is getting another version of the model")
        else:
            leg = Rerun(request, transcript)
        with await self._send(request) as response:
            if response.status != 200 or response.content_type not in STREAM_TYPES:
                await self._read_whole(request, response)
                raise Failure(Fault.UNEXPLAINED, "did not continue the answer")
            self.delivery.trace.work_repeated(keeps_answer=isinstance(leg, Continuation))
            return await self._stream(response, leg)

    async def _render(self, request: Request) -> Rendered:
        if (rendered := await self.driver.render_prompt(request)) is None:
            cause = "is too old to continue an answer (it needs Ollama 0.11.5)"
            raise Failure(Fault.MISSING, cause)
        return rendered

    async def _stream(self, response: Response, leg: Leg | None = None) -> Reply:
        stream = Stream(
            response, self.activity, self.delivery, self._scheduler, self._reservation, leg
        )
        try:
            # In a task of its own, each token resumes one coroutine and not all its callers.
            reply = await asyncio.create_task(stream.relay())
        finally:
            self._tokens = stream.tokens_added()
        self.usage = leg.usage if leg else self.delivery.transcript.usage_so_far()
        return reply

    async def _stream_sound(self, request: Request, response: Response) -> Reply:
        """It has no frames, so bytes go out as they come."""
        activity, delivery = self.activity, self.delivery
        delivery.transcript = Transcript(request.route.codec())
        await delivery.begin(relayed_headers(response.headers), self.lease.granted)
        while chunk := await response.read():
            activity.steps, activity.is_writing = activity.steps + 1, True
            await delivery.sink.write(chunk)
            activity.steps, activity.is_writing = activity.steps + 1, False
        self.usage = Usage()
        return Reply(200, [], b"")

    async def _read_whole(self, request: Request, response: Response) -> Reply:
        """Held until complete, so that it can be run again if it breaks."""
        body = BytesIO()
        while chunk := await response.read():
            self.activity.steps += 1
            body.write(chunk)
            if (size := body.tell()) > MAX_REPLY:  # the request may well have asked for it
                message = f"the reply is over {MAX_REPLY >> 20} MiB; ask for less at once"
                raise ApiError(502, message)
            self._reservation.grow_to(size - UNCOUNTED)
        reply = Reply(response.status, relayed_headers(response.headers), body.getvalue())
        if reply.status >= 400:
            status, message = unwrapped(reply.status, said := error_text(reply.body))
            if message != said:
                status = 400 if self.driver.classify(status, message) is Fault.CLIENT else status
                error = ApiError(status, message)
                plain = request.route.codec.error(error, self.delivery.trace.context.id)
                reply = Reply(status, reply.headers, encode(plain))
            raise self._reported(message, status, reply)
        return reply

    async def _send(self, request: Request) -> Response:
        if self._slot is not None:
            request = replace(request, slot=self._slot)
        response = await self.driver.send(request)
        self._scheduler.health.responded(self.lease.backend, monotonic())
        return response

    def _reported(self, message: str, status: int = 0, reply: Reply | None = None) -> Failure:
        """It has no status if it came in the middle of a reply."""
        fault = self.driver.classify(status or 500, message)
        cause = in_words(fault, message) + (f" (status {status})" if status else "")
        return Failure(fault, KEPT_REPEATING if fault is Fault.GARBAGE else cause, message, reply)

    def _as_failure(self, error: Exception) -> Failure:
        match error:
            case Failure():
                return error
            case ErrorReply(status=status, message=message):
                return self._reported(message, status)
            case Unsupported():
                return Failure(Fault.UNSUPPORTED, str(error))
            case Unreachable() | Silent():
                return Failure(Fault.UNREACHABLE, str(error))
            case InvalidReply():
                return Failure(Fault.BROKEN, "sent something that is not valid JSON")
            case ReportedError():
                return self._reported(str(error))
        return Failure(Fault.BROKEN, str(error))


def _refuse_garbage(request: Request, reply: Reply, usage: Usage) -> None:
    if request.route.kind is Kind.EMBED and garbage.has_empty_vector(reply.body):
        raise Failure(Fault.GARBAGE, "gave vectors of zeros")
    if request.route.answers_in_tokens and garbage.is_one_token_repeated(reply.body, usage):
        raise Failure(Fault.GARBAGE, KEPT_REPEATING)
    if request.route.answers_in_tokens and garbage.was_given_up(reply.body, request.route.codec):
        raise Failure(Fault.UNEXPLAINED, "gave up on the answer")
