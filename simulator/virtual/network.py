"""TCP in memory: connections with latency and back-pressure, between hosts that can fail."""

import asyncio
import errno
from collections.abc import Callable, Iterable
from contextvars import ContextVar, copy_context
from itertools import count
from typing import Any, cast

LATENCY = 0.0002
_WINDOW = 2**18
"""What the kernels hold between a writer and a reader that has paused."""

Address = tuple[str, int]
ProtocolFactory = Callable[[], asyncio.BaseProtocol]

process: ContextVar[object] = ContextVar("process", default=None)
"""Whose code is running. A task passes it on to the tasks and connections that it makes."""


class Listener(asyncio.AbstractServer):
    """It serves as its own socket, too."""

    def __init__(self, network: "Network", address: Address):
        self._network = network
        self._address = address
        self.sockets = [self]
        self.factory: ProtocolFactory | None = None
        self.context = copy_context()

    def getsockname(self) -> Address:
        return self._address

    def close(self) -> None:
        if self._network.listeners.get(self._address) is self:
            del self._network.listeners[self._address]

    async def wait_closed(self) -> None:
        pass

    def get_loop(self) -> asyncio.AbstractEventLoop:
        return self._network.loop

    def is_serving(self) -> bool:
        return self._network.listeners.get(self._address) is self

    async def start_serving(self) -> None:
        pass

    async def serve_forever(self) -> None:
        await asyncio.Event().wait()


class Endpoint(asyncio.Transport):
    """One end of a connection."""

    peer: "Endpoint"

    def __init__(self, network: "Network", own: Address, other: Address, factory: ProtocolFactory):
        super().__init__({"sockname": own, "peername": other})
        self._network, self._loop = network, network.loop
        self._context = copy_context()
        self._protocol = cast(asyncio.Protocol, factory())
        self._inbox = bytearray()
        self._is_due = self._is_paused = self._is_blocked = self._is_closed = False
        self.host = own[0]
        self.process = process.get()
        network.endpoints[self] = None

    def get_protocol(self) -> asyncio.BaseProtocol:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = cast(asyncio.Protocol, protocol)

    def is_closing(self) -> bool:
        return self._is_closed

    def is_reading(self) -> bool:
        return not (self._is_paused or self._is_closed)

    def pause_reading(self) -> None:
        self._is_paused = True

    def resume_reading(self) -> None:
        if self._is_paused:
            self._is_paused = False
            self.deliver_soon()

    def get_write_buffer_size(self) -> int:
        return max(len(self.peer._inbox) - _WINDOW, 0)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        peer = self.peer
        if data and not self._is_closed and not peer._is_closed:
            peer._inbox += data
            peer.deliver_soon()
            if len(peer._inbox) > _WINDOW and not self._is_blocked:
                self._is_blocked = True
                self._protocol.pause_writing()

    def writelines(self, list_of_data: Iterable[bytes | bytearray | memoryview]) -> None:
        self.write(b"".join(list_of_data))

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            del self._network.endpoints[self]
            self._loop.call_soon(self._protocol.connection_lost, None, context=self._context)
            self.peer.deliver_soon()

    def abort(self) -> None:
        del self.peer._inbox[_WINDOW:]
        self.close()

    def deliver_soon(self) -> None:
        if not self._is_due:
            self._is_due = True
            self._loop.call_later(LATENCY, self._deliver, context=self._context)

    def _deliver(self) -> None:
        self._is_due, peer, silent = False, self.peer, self._network.silent
        if self._is_closed or self.host in silent or peer.host in silent:
            return
        if self._inbox and not self._is_paused:
            data = bytes(self._inbox[:_WINDOW])
            del self._inbox[:_WINDOW]
            self._protocol.data_received(data)
            if peer._is_blocked and len(self._inbox) <= _WINDOW and not peer._is_closed:
                peer._is_blocked = False
                self._loop.call_soon(peer._protocol.resume_writing, context=peer._context)
            if self._inbox or peer._is_closed:
                self.deliver_soon()
        elif peer._is_closed and (self._is_blocked or not self._is_paused):
            self._protocol.eof_received()
            self.close()


class Network:
    def __init__(self, loop: asyncio.AbstractEventLoop):
        self.loop = loop
        self.listeners: dict[Address, Listener] = {}
        self.endpoints: dict[Endpoint, None] = {}
        self.silent: dict[str, bool] = {}
        """Hosts that pass no data, and whether each still accepts connections."""
        self.dialling = asyncio.Event()
        """Is set whenever a handshake begins."""
        self._killed: set[object] = set()
        self._ports = count(40_000)

    def bind(self, host: str, port: int = 0) -> Listener:
        return Listener(self, (host, port or next(self._ports)))

    def listen(self, listener: Listener, factory: ProtocolFactory) -> Listener:
        if listener.getsockname() in self.listeners:
            raise OSError(errno.EADDRINUSE, "Address already in use")
        listener.factory, listener.context = factory, copy_context()
        self.listeners[listener.getsockname()] = listener
        return listener

    async def reach(self, address: Address) -> None:
        """The handshake."""
        self.dialling.set()
        await asyncio.sleep(2 * LATENCY)
        while not self.silent.get(address[0], True):  # noqa: ASYNC110
            await asyncio.sleep(1)  # the first packet is sent again
        self._listener_at(address)

    def connect(self, source: str, address: Address, factory: ProtocolFactory) -> Endpoint:
        listener, own = self._listener_at(address), (source, next(self._ports))
        assert listener.factory
        client = Endpoint(self, own, address, factory)
        server = listener.context.run(Endpoint, self, address, own, listener.factory)
        client.peer, server.peer = server, client
        listener.context.run(server.get_protocol().connection_made, server)
        client.get_protocol().connection_made(client)
        return client

    def freeze(self, host: str) -> None:
        """As SIGSTOP does: connections are accepted, and nothing is read or written."""
        self.silent[host] = True

    def unplug(self, host: str) -> None:
        self.silent[host] = False

    def restore(self, host: str) -> None:
        self.silent.pop(host, None)
        for endpoint in self.endpoints:
            endpoint.deliver_soon()

    def kill(self, victim: Any) -> None:
        """Cuts a process off for good, so that its clean-up cannot be seen from outside."""
        self._killed.add(victim)
        for listener in [*self.listeners.values()]:
            if listener.context.get(process) is victim:
                listener.close()
        for endpoint in [each for each in self.endpoints if each.process is victim]:
            endpoint.abort()

    def _listener_at(self, address: Address) -> Listener:
        listener = self.listeners.get(address) or self.listeners.get(("0.0.0.0", address[1]))
        if listener is None or process.get() in self._killed:
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
        return listener
