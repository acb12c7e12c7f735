"""One try at a call, on one backend."""

import asyncio
from collections.abc import Callable
from time import monotonic

from app.errors import REPEATED_ITSELF, ApiError
from app.ollama import continuation
from app.ollama.continuation import Continuation
from app.ollama.faults import Fault, classify
from app.ollama.frames import STREAM_TYPES, FrameSplitter
from app.ollama.replies import InvalidReply, ReportedError, Usage, error_text, usage_of
from app.ollama.requests import Request
from app.ollama.transcript import Transcript
from app.relay.buffers import UNCOUNTED, Reservation
from app.relay.cancel_scope import CancelScope
from app.relay.delivery import Delivery
from app.relay.means import Means
from app.relay.outcomes import Failure, Reply, relayed_headers
from app.scheduling.runner import Lease
from app.upstream.client import Response
from app.upstream.errors import Silent, Unreachable, UpstreamError

MAX_FRAME = 16 * 2**20
MAX_REPLY = 256 * 2**20
_FRESH_READ = 2048
"""A larger read is a backlog, from a backend that may have moved on to another request."""

Translate = Callable[[bytes], bytes]


class Attempt:
    def __init__(self, means: Means, request: Request, lease: Lease, delivery: Delivery):
        self._means = means
        self._delivery = delivery
        self.request = request
        self.lease = lease
        # The watchdog reads these, so that no clock or timer is touched for each token.
        self.scope = CancelScope()
        self.steps = 0
        self.is_writing = False

    async def run(self) -> Reply:
        """Relays all but the last frames, which it returns. Raises Failure."""
        try:
            with self.scope, self._means.buffers.reserve() as reservation:
                if self._delivery.has_begun:
                    return await self._continue(reservation)
                return await self._start(reservation)
        except (Unreachable, Silent) as error:
            raise Failure(Fault.UNREACHABLE, str(error)) from error
        except UpstreamError as error:
            raise Failure(Fault.BROKEN, str(error)) from error
        except InvalidReply:
            raise Failure(Fault.BROKEN, "sent something that is not valid JSON") from None
        except ReportedError as error:
            raise Failure(classify(500, str(error)), "reported an error", str(error)) from None

    async def _start(self, reservation: Reservation) -> Reply:
        with await self._ask(self.request) as response:
            if response.status == 200 and response.content_type in STREAM_TYPES:
                self._delivery.transcript = Transcript(self.request.route.codec())
                # In a task of its own, each token resumes one coroutine and not all its callers.
                return await asyncio.create_task(self._stream(response, reservation))
            self.lease.first_byte_at = monotonic()
            reply = await self._whole(response, reservation)
        if reply.status != 200:
            return reply
        is_json = response.content_type == "application/json"
        return reply._replace(usage=usage_of(reply.body) if is_json else Usage())

    async def _continue(self, reservation: Reservation) -> Reply:
        leg = Continuation(self.request, self._delivery.transcript)
        prompt = leg.raw_prompt()
        if prompt is None:
            prompt = continuation.rendered_prompt(
                await self._fetch(leg.render_request(), reservation)
            )
        if prompt is None:
            raise Failure(
                Fault.MISSING, "is too old to continue an answer (it needs Ollama 0.11.5)"
            )
        max_tokens = self.request.max_tokens or await self._model_token_limit(leg, reservation)

        began = self._delivery.record.started + self._delivery.record.queue_seconds
        with await self._ask(leg.generate_request(prompt, max_tokens)) as response:
            if response.status != 200 or response.content_type not in STREAM_TYPES:
                await self._whole(response, reservation)
                raise Failure(Fault.UNEXPLAINED, "did not continue the answer")
            return await self._stream(
                response, reservation, lambda frame: leg.translate(frame, monotonic() - began)
            )

    async def _stream(
        self,
        response: Response,
        reservation: Reservation,
        translate: Translate | None = None,
    ) -> Reply:
        delivery, lease = self._delivery, self.lease
        transcript, write = delivery.transcript, delivery.sink.write
        splitter = FrameSplitter(response.content_type)
        is_routine = False
        try:
            while True:
                chunk = await response.read()
                self.steps += 1
                if is_routine and transcript.defer(chunk):
                    valid, error = chunk, None
                else:
                    lease.first_byte_at = lease.first_byte_at or monotonic()
                    valid, error = self._valid_frames(splitter, chunk, reservation, translate)
                    if valid and not delivery.has_begun:
                        await delivery.begin(relayed_headers(response.headers))
                    if transcript.finished:
                        return Reply(200, [], valid, transcript.final_usage())
                    is_routine = delivery.has_begun and not translate and not splitter.unfinished

                if valid:
                    if len(chunk) < _FRESH_READ:
                        lease.chunks_received += 1
                        if lease.is_ahead:
                            self._means.scheduler.heard(lease, monotonic())
                    self.is_writing = True
                    await write(valid)
                    self.is_writing = False
                    self.steps += 1
                if error:
                    raise error
        finally:
            transcript.flush()

    def _valid_frames(
        self,
        splitter: FrameSplitter,
        chunk: bytes,
        reservation: Reservation,
        translate: Translate | None,
    ) -> tuple[bytes, Exception | None]:
        """The whole frames that may go out, and then what went wrong, if anything did."""
        transcript, valid = self._delivery.transcript, []
        frames = splitter.feed(chunk) if chunk else splitter.finish()
        try:
            for frame in frames:
                if translate:
                    valid.append(translate(frame))
                else:
                    transcript.read(frame)
                    valid.append(frame)
            if len(splitter.unfinished) > MAX_FRAME:
                raise UpstreamError(f"sent a line of over {MAX_FRAME >> 20} MiB")
            reservation.grow_to(len(splitter.unfinished) - UNCOUNTED)
        except (ReportedError, InvalidReply, UpstreamError) as error:
            return b"".join(valid), error
        return b"".join(valid), None if chunk else _ended_early(transcript)

    async def _whole(self, response: Response, reservation: Reservation) -> Reply:
        """Held until complete, so that it can be run again if it breaks."""
        chunks, size = [], 0
        while chunk := await response.read():
            self.steps += 1
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_REPLY:  # the request may well have asked for it
                raise ApiError(
                    502, f"the reply is over {MAX_REPLY >> 20} MiB; ask for less at once"
                )
            reservation.grow_to(size - UNCOUNTED)
        reply = Reply(response.status, relayed_headers(response.headers), b"".join(chunks))
        if reply.status >= 400:
            message = error_text(reply.body)
            fault = classify(reply.status, message)
            raise Failure(fault, f"answered with status {reply.status}", message, reply)
        return reply

    async def _model_token_limit(self, leg: Continuation, reservation: Reservation) -> int | None:
        try:
            return continuation.model_token_limit(
                await self._fetch(leg.show_request(), reservation)
            )
        except Failure:
            return None

    async def _fetch(self, request: Request, reservation: Reservation) -> bytes:
        with await self._ask(request) as response:
            return (await self._whole(response, reservation)).body

    async def _ask(self, request: Request) -> Response:
        backend = self.lease.backend
        response = await self._means.client.request(
            backend.settings,
            request.route.methods[0],
            request.target,
            request.headers,
            request.body,
            self._means.settings.current.timeouts.connect,
        )
        backend.last_response_at = monotonic()
        return response


def _ended_early(transcript: Transcript) -> Exception:
    transcript.flush()
    if continuation.hit_repeat_guard(transcript):
        return ApiError(502, REPEATED_ITSELF)
    # On the /v1 routes this is how a runner's death looks, so it is no proof of a bad machine.
    return Failure(Fault.CRASH, "ended the stream before its final frame")
