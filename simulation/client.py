"""A small HTTP client. It can hang up or stop reading, and costs a tenth of a general one."""

import asyncio
from collections.abc import Mapping
from dataclasses import dataclass, field

import httptools

from simulator.virtual.loop import running_loop
from simulator.virtual.network import Address
from simulator.wire import dump


@dataclass
class Reply:
    ending: str = "cut"
    """Or `whole`, `hung up` or `no connection`."""
    status: int = 0
    headers: dict[str, str] = field(default_factory=dict)
    body: bytes = b""


class _Reader(asyncio.Protocol):
    def __init__(self) -> None:
        self.reply, self.ended = Reply(), running_loop().create_future()
        self._parser = httptools.HttpResponseParser(self)

    def end(self, how: str) -> None:
        if not self.ended.done():
            self.reply.ending = how
            self.ended.set_result(None)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self.end("cut")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.reply.status = self._parser.get_status_code()
        self.reply.headers[name.decode().lower()] = value.decode()

    def on_body(self, body: bytes) -> None:
        self.reply.body += body

    def on_message_complete(self) -> None:
        self.end("whole")


async def request(
    source: str,
    address: Address,
    line: str,
    body: object = None,
    headers: Mapping[str, str] = {},
    gives_up_at: float | None = None,
    reads_after: float = 0,
) -> Reply:
    """`line` is the method and the path."""
    loop, reader = running_loop(), _Reader()
    try:
        connection = loop.network.connect(source, address, lambda: reader)
    except ConnectionRefusedError:
        return Reply("no connection")
    data = b"" if body is None else dump(body)
    fields = {"Host": "localhost", "Content-Length": str(len(data)), **headers}
    head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    connection.write(f"{line} HTTP/1.1\r\n{head}\r\n".encode() + data)
    if reads_after:
        connection.pause_reading()
        loop.call_later(reads_after, connection.resume_reading)
    if gives_up_at:
        loop.call_at(gives_up_at, reader.end, "hung up")
    await reader.ended
    connection.close()
    return reader.reply
