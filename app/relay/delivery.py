"""How much of the answer the client has, which outlasts any one attempt."""

from collections.abc import Awaitable

from app.protocol.transcript import Transcript
from app.relay.call import Headers, Sink
from app.relay.outcomes import Reply
from app.telemetry.trace import Trace


class Delivery:
    transcript: Transcript
    """Of the stream, if there is one."""

    def __init__(self, trace: Trace, sink: Sink):
        self.trace = trace
        self.sink = sink
        self.has_begun = False
        """Until then, a failed attempt can start afresh."""
        self.first_sent_at = 0.0
        """When the request was sent whose stream the client has."""

    async def begin(self, headers: Headers, sent_at: float) -> None:
        self.has_begun, self.first_sent_at = True, sent_at
        self.trace.answer_began()
        await self.sink.begin(headers)

    def finish(self, reply: Reply) -> Awaitable[None]:
        if self.has_begun:
            return self.sink.end(reply.body)
        if reply.status == 200:
            self.trace.answer_began()
        return self.sink.reply(reply.status, reply.headers, reply.body)
