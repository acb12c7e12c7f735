"""Passes one backend's stream on to the client."""

from time import monotonic

from app.protocol import garbage
from app.protocol.continuation import Leg
from app.protocol.faults import Fault
from app.protocol.frames import MAX_FRAME, FrameSplitter
from app.protocol.replies import InvalidReply, ReportedError
from app.protocol.resume_prompts import NotResumable
from app.relay.buffers import UNCOUNTED, Reservation
from app.relay.delivery import Delivery
from app.relay.outcomes import KEPT_REPEATING, Failure, Reply, relayed_headers
from app.relay.watchdog import Activity
from app.scheduling.scheduler import Scheduler
from app.upstream.errors import UpstreamError
from app.upstream.responses import Response

_FRESH_READ = 2**15
"""A larger read is a backlog, from a backend that may have moved on to another request.

Smaller ones are usual for a token with `logprobs`, or for a few tokens on a busy CPU.
"""


class Stream:
    def __init__(
        self,
        response: Response,
        activity: Activity,
        delivery: Delivery,
        scheduler: Scheduler,
        reservation: Reservation,
        leg: Leg | None = None,
    ):
        self._response = response
        self._activity = activity
        self._delivery = delivery
        self._scheduler = scheduler
        self._reservation = reservation
        self._leg = leg
        self._transcript = delivery.transcript
        self._tokens_before = delivery.transcript.tokens
        self._splitter = FrameSplitter(response.content_type)
        self._held = b""

    def tokens_added(self) -> tuple[int, int]:
        """The prompt and answer tokens that it adds to the request's, however it ended."""
        self._transcript.flush()
        usage = self._transcript.usage_so_far()
        return usage.prompt_tokens, max(usage.answer_tokens - self._tokens_before, 0)

    async def relay(self) -> Reply:
        """Returns the last frames, unsent."""
        activity, lease, transcript = self._activity, self._activity.lease, self._transcript
        read, write = self._response.read, self._delivery.sink.write
        chunk_received, is_routine = self._scheduler.chunk_received, False
        while True:
            chunk = await read()
            activity.steps += 1
            if is_routine and transcript.defer(chunk):
                frames, error = chunk, None
            else:
                self._scheduler.reply_began(lease, monotonic())
                frames, error = self._valid_frames(chunk)
                if not self._delivery.has_begun:
                    frames = await self._begin(frames)
                if transcript.finished:
                    return Reply(200, [], frames)
                is_unaltered = self._delivery.has_begun and not self._leg
                is_routine = is_unaltered and not self._splitter.unfinished

            if frames:
                activity.is_writing = True  # first, or this very token could have it pre-empted
                if len(chunk) < _FRESH_READ:
                    chunk_received(lease, monotonic())
                await write(frames)
                activity.is_writing = False
                activity.steps += 1
            if error:
                raise Failure(Fault.GARBAGE, KEPT_REPEATING) if self._is_looping() else error

    async def _begin(self, frames: bytes) -> bytes:
        """Garbage that the client has not seen can still be replaced by a real answer."""
        lease, frames, self._held = self._activity.lease, self._held + frames, b""
        is_suspect = lease.runner is not None and lease.runner.penalties.gave_garbage
        if garbage.may_be_garbage(self._transcript, is_suspect):
            self._held = frames
            return b""
        if frames or self._transcript.finished:
            self._activity.is_writing = True
            await self._delivery.begin(relayed_headers(self._response.headers), lease.granted)
            self._activity.is_writing = False
        return frames

    def _valid_frames(self, chunk: bytes) -> tuple[bytes, Exception | None]:
        """The whole frames that may go out, and then what went wrong, if anything did."""
        splitter, leg, valid = self._splitter, self._leg, []
        try:
            for frame in splitter.feed(chunk) if chunk else splitter.finish():
                if leg:
                    valid.append(leg.translate(frame, monotonic() - self._delivery.first_sent_at))
                else:
                    self._transcript.read(frame)
                    valid.append(frame)
            has_stopped_short = not (chunk or self._transcript.finished)
            if has_stopped_short and (end := self._transcript.codec.missing_end()):
                self._transcript.read(end)
                valid.append(end)
            if len(splitter.unfinished) > MAX_FRAME:
                raise UpstreamError(f"sent a line of over {MAX_FRAME >> 20} MiB")
            self._reservation.grow_to(len(splitter.unfinished) - UNCOUNTED)
        except (ReportedError, InvalidReply, NotResumable, UpstreamError) as error:
            return b"".join(valid), error
        return b"".join(valid), None if chunk else self._body_ended()

    def _is_looping(self) -> bool:
        """Most routes do not say that this is why Ollama stopped."""
        telling = garbage.FEW_REPEATS if self._held else garbage.REPEAT_GUARD
        return self._transcript.repeats() >= telling

    def _body_ended(self) -> Failure | None:
        transcript = self._transcript
        transcript.flush()
        transcript.finished |= not transcript.codec.has_last_frame
        if transcript.finished:
            return None
        # On the /v1 routes this is how a runner's death looks, so it is no proof of a bad machine.
        return Failure(Fault.CRASH, "ended the stream before its final frame")
