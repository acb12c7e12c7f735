"""The link of the chain that gets counts for OpenAI streams whose clients did not ask for them."""

import re
from collections.abc import Awaitable

from app.features.usage.ledger import Ledger
from app.protocol.codecs.openai import OpenAICodec
from app.relay.call import Call, Headers, Link, Sink

_COUNTS_ALONE = re.compile(rb'data: ?\{(?=[^\n]*"usage": ?\{)[^\n]*"choices": ?\[\][^\n]*\n\r?\n')
_EMPTY_COUNTS = re.compile(rb', ?"usage": ?(null|\{[^{}]*\})')
"""Each chunk of `/v1/completions` gains these."""


class StreamCounts(Link):
    def __init__(self, ledger: Ledger):
        self._ledger = ledger

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        request = call.request
        is_counted = self._ledger.is_recording or call.check_quota
        if request.streams and is_counted and issubclass(request.route.codec, OpenAICodec):
            wishes = request.json().get("stream_options", {})
            if isinstance(wishes, dict) and not wishes.get("include_usage"):
                request.needs_counts, sink = True, _WithoutCounts(sink)
        return self.next.run(call, sink)


class _WithoutCounts:
    def __init__(self, sink: Sink):
        self._sink = sink

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        await self._sink.reply(status, headers, body)

    async def begin(self, headers: Headers) -> None:
        await self._sink.begin(headers)

    def write(self, frames: bytes) -> Awaitable[None]:
        return self._sink.write(_without_counts(frames) if b'"usage"' in frames else frames)

    async def end(self, frames: bytes) -> None:
        await self._sink.end(_without_counts(frames))


def _without_counts(frames: bytes) -> bytes:
    return _EMPTY_COUNTS.sub(b"", _COUNTS_ALONE.sub(b"", frames))
