"""The two ways to carry on a cut stream. Each turns a new leg's frames into the client's."""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from os.path import commonprefix

from app.protocol.codecs.base import TextCodec
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import REPEATED_ITSELF, ApiError
from app.protocol.garbage import REPEAT_GUARD
from app.protocol.replies import Usage
from app.protocol.requests import Request, as_native, native_request
from app.protocol.resume_prompts import Body, NotResumable, Rendered, images_in, resume
from app.protocol.servers import ServerInfo
from app.protocol.transcript import Transcript
from app.protocol.v1_fields import for_ollama, untranslated

_CHEAP_TO_READ = 2**20

Render = Callable[[Request], Awaitable[Rendered]]


def not_resumable_reason(request: Request, transcript: Transcript, server: ServerInfo) -> str:
    """Why no backend could safely continue this stream; empty if one may."""
    codec = transcript.codec
    if not isinstance(codec, TextCodec):
        return f"streams on {request.route.path} cannot be continued"
    if transcript.finished:
        return "the answer was stopped just as it ended"
    if transcript.repeats() >= REPEAT_GUARD:
        return REPEATED_ITSELF
    if transcript.not_resumable_reason:
        return f"an answer that has {transcript.not_resumable_reason} cannot be continued"
    heeded = [] if server.is_ollama else untranslated(request)
    if heeded and (transcript.pieces or "n" in heeded):
        return f"an answer with `{heeded[0][:40]}` cannot be continued once it has begun"
    if not transcript.pieces:
        return ""
    body = codec.native_request(for_ollama(request, server).json())
    if body.get("format"):  # its grammar would start again at the first new token
        return "an answer with format cannot be continued once it has begun"
    if body.get("logprobs") and not request.route.is_native:
        return "an answer with logprobs cannot be continued once it has begun"
    if request.uses_cloud:
        return "an answer with web search cannot be continued once it has begun"
    return ""


class Rerun:
    """While the client has only thought, the request runs again and its stream is appended."""

    def __init__(self, request: Request, transcript: Transcript):
        assert isinstance(transcript.codec, TextCodec)
        self._codec = transcript.codec.answering(request.json())
        self._transcript = transcript
        self._has_begun = False
        transcript.start_again()

    @property
    def usage(self) -> Usage:
        return self._transcript.usage_so_far()

    def translate(self, frame: bytes, elapsed: float) -> bytes:
        """Adds a frame to the transcript. If it raises, the client has missed nothing."""
        frames = b""
        if not self._has_begun:
            type(self._codec)().decode(frame)  # an error must not close the thought unseen
            frames, self._has_begun = self._codec.start_again(self._transcript.has_thought), True
        self._transcript.read(frame := self._codec.splice(frame))
        return frames + frame


class Continuation:
    """Once the client has text, a model is asked to go on from it."""

    def __init__(self, request: Request, transcript: Transcript, server: ServerInfo):
        assert isinstance(transcript.codec, TextCodec)
        fields = request.json()
        self._request = request
        self._transcript = transcript
        self._codec = transcript.codec.answering(fields)
        self._body: Body = as_native(for_ollama(request, server), server) | {"stream": True}
        if not server.is_ollama and request.route.path == "/v1/completions":
            self._body["raw"] = True  # only Ollama puts such a prompt in a chat's template
        self._tokens_before = transcript.tokens
        self._is_exhausted = self._has_text = False
        self._overlap = ""
        self._decoder = NativeCodec()
        self.usage = Usage()
        """Of this leg alone, once it has ended."""

    @property
    def has_own_limit(self) -> bool:
        """If not, the Modelfile's applies. `-1` counts: it lifts that limit."""
        return "num_predict" in self._body["options"]

    async def next_request(self, render: Render, max_tokens: int | None) -> Request:
        """Raises NotResumable."""

        def render_body(body: Body) -> Awaitable[Rendered]:
            options = body["options"] | {"num_predict": 1}  # an old server will answer instead
            asked = body | {"_debug_render_only": True, "stream": False, "options": options}
            return render(native_request(asked, self._request))

        thought, text = "".join(self._transcript.thoughts), "".join(self._transcript.pieces)
        body, self._overlap = await resume(self._body, thought, text, render_body)
        if max_tokens:
            # Zero would mean no limit. One token, which is dropped, still brings a final frame.
            self._is_exhausted = max_tokens <= self._tokens_before
            body["options"]["num_predict"] = max(max_tokens - self._tokens_before, 1)
        return native_request(body, self._request)

    def translate(self, frame: bytes, elapsed: float) -> bytes:
        """Adds a frame to the transcript. `elapsed` is the time since the first leg began."""
        event = self._decoder.decode(frame)
        if self._is_exhausted:
            event.text = event.thinking = ""
        if event.thinking and not self._has_text:
            raise NotResumable("the server takes the rest of the answer for thought")
        if event.text and self._overlap:
            repeated = len(commonprefix([event.text, self._overlap]))  # noqa: RUF071
            event.text = event.text[repeated:]
            self._overlap = "" if event.text else self._overlap[repeated:]
        self._has_text |= bool(event.text)
        if not (event.text or event.thinking or event.tool_calls or event.is_last):
            return b""
        if event.usage:
            self.usage, event.usage = event.usage, self._totals(event.usage, elapsed)
        self._transcript.add(event)
        return self._codec.encode(event)

    def _totals(self, leg: Usage, elapsed: float) -> Usage:
        before = self._tokens_before
        answer_tokens = before + (0 if self._is_exhausted else leg.answer_tokens)
        prompt_tokens = max(leg.prompt_tokens - before, 0)  # it read the answer so far
        # The first leg's timings died with it. Scaling keeps tokens per second true.
        answer_seconds = leg.answer_seconds * answer_tokens / max(leg.answer_tokens, 1)
        return replace(
            leg,
            prompt_tokens=prompt_tokens,
            cached_tokens=leg.cached_tokens and min(leg.cached_tokens, prompt_tokens),
            answer_tokens=answer_tokens,
            answer_seconds=min(answer_seconds, elapsed),
            total_seconds=elapsed,
        )


Leg = Rerun | Continuation


def is_sure_to_continue(request: Request, transcript: Transcript, server: ServerInfo) -> bool:
    """Whether Corral may cut it on purpose: no template can refuse it, and no reader would tell."""
    transcript.flush()
    if request.has_tools or transcript.has_thought or not transcript.pieces:
        return False
    if not isinstance(transcript.codec, TextCodec) or request.size > _CHEAP_TO_READ:
        return False
    try:
        body = transcript.codec.native_request(request.json())
        # Any other prompt's stream ends with its `context`, or leaves out a thought.
        would_differ = not ("messages" in body or body.get("raw")) or images_in(body)
        return not (would_differ or not_resumable_reason(request, transcript, server))
    except ApiError:
        return False
