"""One try at a call, on one backend."""

import asyncio
from time import monotonic

from app.errors import REPEATED_ITSELF, ApiError
from app.ollama import continuation
from app.ollama.continuation import Continuation
from app.ollama.faults import Fault
from app.ollama.frames import STREAM_TYPES, FrameSplitter
from app.ollama.replies import InvalidReply, ReportedError, Usage, error_text, usage_of
from app.ollama.requests import Request
from app.ollama.transcript import Transcript
from app.relay.buffers import UNCOUNTED, Buffers
from app.relay.delivery import Delivery
from app.relay.outcomes import Failure, Reply, relayed_headers
from app.relay.watchdog import Progress
from app.scheduling.scheduler import Scheduler
from app.telemetry.results import AttemptResult
from app.upstream.client import Response
from app.upstream.errors import ErrorReply, Silent, Unreachable, UpstreamError
from app.upstream.ollama import OllamaDriver

MAX_FRAME = 16 * 2**20
MAX_REPLY = 256 * 2**20
_FRESH_READ = 2048
"""A larger read is a backlog, from a backend that may have moved on to another request."""


class Attempt:
    def __init__(
        self,
        progress: Progress,
        delivery: Delivery,
        driver: OllamaDriver,
        scheduler: Scheduler,
        buffers: Buffers,
    ):
        self.progress = progress
        self._lease = progress.lease
        self._delivery = delivery
        self._driver = driver
        self._scheduler = scheduler
        self._reservation = buffers.reserve()
        self.usage: Usage | None = None
        """What the backend said that its work cost, once it has answered in full."""
        self._tokens = (0, 0)
        """The prompt and answer tokens that this attempt adds to the request's."""
        self._fault: Fault | None = None

    async def run(self, request: Request) -> Reply:
        """Relays all but the last frames, which it returns. Raises Failure."""
        try:
            with self.progress.scope, self._reservation:
                if self._delivery.has_begun:
                    return await self._continue(request)
                return await self._start(request)
        except (Failure, UpstreamError, InvalidReply, ReportedError) as error:
            failure = self._as_failure(error)
            self._fault = failure.fault
            if failure is error:
                raise
            raise failure from error

    def result(self) -> AttemptResult:
        lease, fault = self._lease, self._fault
        return AttemptResult(
            lease.backend.name,
            lease.demand.constraints.model or "",
            lease.granted,
            monotonic(),
            *self._tokens,
            fault.value if fault and fault is not Fault.CLIENT else "",
        )

    async def _start(self, request: Request) -> Reply:
        with await self._send(request) as response:
            if response.status == 200 and response.content_type in STREAM_TYPES:
                self._delivery.transcript = Transcript(request.route.codec())
                # In a task of its own, each token resumes one coroutine and not all its callers.
                return await asyncio.create_task(self._stream(response))
            self._scheduler.reply_began(self._lease, monotonic())
            reply = await self._read_whole(response)
        if reply.status == 200:
            is_json = response.content_type == "application/json"
            usage = self.usage = usage_of(reply.body) if is_json else Usage()
            self._tokens = usage.prompt_tokens, usage.answer_tokens
        return reply

    async def _continue(self, request: Request) -> Reply:
        leg = Continuation(request, self._delivery.transcript)
        prompt = leg.raw_prompt()
        if prompt is None:
            prompt = await self._driver.render_prompt(leg.render_request())
        if prompt is None:
            cause = "is too old to continue an answer (it needs Ollama 0.11.5)"
            raise Failure(Fault.MISSING, cause)
        max_tokens = request.max_tokens or await self._driver.token_limit(request.model)
        with await self._send(leg.generate_request(prompt, max_tokens)) as response:
            if response.status != 200 or response.content_type not in STREAM_TYPES:
                await self._read_whole(response)
                raise Failure(Fault.UNEXPLAINED, "did not continue the answer")
            return await self._stream(response, leg)

    async def _stream(self, response: Response, leg: Continuation | None = None) -> Reply:
        delivery, lease, progress = self._delivery, self._lease, self.progress
        transcript, write = delivery.transcript, delivery.sink.write
        splitter, tokens_before = FrameSplitter(response.content_type), transcript.tokens
        chunk_received, is_routine = self._scheduler.chunk_received, False
        try:
            while True:
                chunk = await response.read()
                progress.steps += 1
                if is_routine and transcript.defer(chunk):
                    frames, error = chunk, None
                else:
                    self._scheduler.reply_began(lease, monotonic())
                    frames, error = self._valid_frames(splitter, chunk, leg)
                    if frames and not delivery.has_begun:
                        await delivery.begin(relayed_headers(response.headers), lease.granted)
                    if transcript.finished:
                        self.usage = leg.usage if leg else transcript.usage_so_far()
                        return Reply(200, [], frames)
                    is_routine = delivery.has_begun and not leg and not splitter.unfinished

                if frames:
                    if len(chunk) < _FRESH_READ:
                        chunk_received(lease, monotonic())
                    progress.is_writing = True
                    await write(frames)
                    progress.is_writing = False
                    progress.steps += 1
                if error:
                    raise error
        finally:
            transcript.flush()
            usage = transcript.usage_so_far()
            self._tokens = usage.prompt_tokens, max(usage.answer_tokens - tokens_before, 0)

    def _valid_frames(
        self, splitter: FrameSplitter, chunk: bytes, leg: Continuation | None
    ) -> tuple[bytes, Exception | None]:
        """The whole frames that may go out, and then what went wrong, if anything did."""
        delivery, valid = self._delivery, []
        try:
            for frame in splitter.feed(chunk) if chunk else splitter.finish():
                if leg:
                    valid.append(leg.translate(frame, monotonic() - delivery.first_sent_at))
                else:
                    delivery.transcript.read(frame)
                    valid.append(frame)
            if len(splitter.unfinished) > MAX_FRAME:
                raise UpstreamError(f"sent a line of over {MAX_FRAME >> 20} MiB")
            self._reservation.grow_to(len(splitter.unfinished) - UNCOUNTED)
        except (ReportedError, InvalidReply, UpstreamError) as error:
            return b"".join(valid), error
        return b"".join(valid), None if chunk else _ended_early(delivery.transcript)

    async def _read_whole(self, response: Response) -> Reply:
        """Held until complete, so that it can be run again if it breaks."""
        chunks, size = [], 0
        while chunk := await response.read():
            self.progress.steps += 1
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_REPLY:  # the request may well have asked for it
                message = f"the reply is over {MAX_REPLY >> 20} MiB; ask for less at once"
                raise ApiError(502, message)
            self._reservation.grow_to(size - UNCOUNTED)
        reply = Reply(response.status, relayed_headers(response.headers), b"".join(chunks))
        if reply.status >= 400:
            message = error_text(reply.body)
            fault = self._driver.classify(reply.status, message)
            raise Failure(fault, f"answered with status {reply.status}", message, reply)
        return reply

    async def _send(self, request: Request) -> Response:
        response = await self._driver.send(request)
        self._scheduler.backend_responded(self._lease.backend, monotonic())
        return response

    def _as_failure(self, error: Exception) -> Failure:
        match error:
            case Failure():
                return error
            case ErrorReply(status=status, message=message):
                return Failure(self._driver.classify(status, message), str(error), message)
            case Unreachable() | Silent():
                return Failure(Fault.UNREACHABLE, str(error))
            case InvalidReply():
                return Failure(Fault.BROKEN, "sent something that is not valid JSON")
            case ReportedError():
                fault = self._driver.classify(500, str(error))
                return Failure(fault, "reported an error", str(error))
        return Failure(Fault.BROKEN, str(error))


def _ended_early(transcript: Transcript) -> Exception:
    transcript.flush()
    if continuation.hit_repeat_guard(transcript):
        return ApiError(502, REPEATED_ITSELF)
    # On the /v1 routes this is how a runner's death looks, so it is no proof of a bad machine.
    return Failure(Fault.CRASH, "ended the stream before its final frame")
