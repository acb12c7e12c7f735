"""How much of the answer the client has, which outlasts any one attempt."""

from time import monotonic

from app.ollama.transcript import Transcript
from app.relay.call import Call, Headers, Sink
from app.relay.outcomes import Reply


class Delivery:
    transcript: Transcript
    """Of the stream, if there is one."""

    def __init__(self, call: Call, sink: Sink):
        self.record = call.record
        self.sink = sink
        self.has_begun = False
        """Until then, a failed attempt can start afresh."""

    async def begin(self, headers: Headers) -> None:
        self.has_begun = True
        self.record.first_token_seconds = monotonic() - self.record.started
        await self.sink.begin(headers)

    async def finish(self, reply: Reply) -> None:
        record = self.record
        if reply.usage:
            record.prompt_tokens = reply.usage.prompt_tokens
            record.answer_tokens = reply.usage.answer_tokens
            record.first_token_seconds = record.first_token_seconds or monotonic() - record.started
        if self.has_begun:
            await self.sink.end(reply.body)
        else:
            await self.sink.reply(reply.status, reply.headers, reply.body)
