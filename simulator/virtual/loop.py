"""The event loop. It never sleeps: when nothing is ready, its clock jumps to the next timer."""

import asyncio
import socket
import sys
import time
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from simulator.virtual.network import Address, Listener, Network

T = TypeVar("T")

EPOCH = 1_800_000_000.0
"""The date at which the clock reads zero."""
_UPTIME = 1000.0
_ONE_PASS = 1e-5
"""Each pass of the loop takes this long, so that no code can spin without time moving."""
_USERS_OF_THE_CLOCK = ("app", "simulator", "simulation", "bench", "tests", "aiohttp", "time")
_real = {"monotonic": time.monotonic, "time": time.time, "time_ns": time.time_ns}


class Deadlock(Exception):
    pass


class VirtualLoop(asyncio.BaseEventLoop):
    """Threads run inline, and no connection leaves the process."""

    def __init__(self) -> None:
        super().__init__()
        self.now = _UPTIME
        self.date_offset = EPOCH
        self.network = Network(self)
        self._selector = self
        self._dialled: dict[socket.socket, Address] = {}

    def time(self) -> float:
        return self.now

    def hold_up(self, seconds: float) -> None:
        """As if the process had been kept off the CPU."""
        self.now += seconds

    def select(self, timeout: float | None) -> list[object]:
        if timeout is None:
            raise Deadlock("every task waits, and no timer is set")
        self.now += timeout or _ONE_PASS
        return []

    def run_forever(self) -> None:
        with _as_the_clock(self):
            super().run_forever()

    def run_in_executor(self, executor: Any, func: Any, *args: Any) -> Any:  # type: ignore[override]
        future = self.create_future()

        def run() -> None:
            if not future.cancelled():
                try:
                    future.set_result(func(*args))
                except Exception as error:
                    future.set_exception(error)

        self.call_soon(run)
        return future

    async def getaddrinfo(self, host: Any, port: Any, **hints: Any) -> Any:
        return socket.getaddrinfo(host, port, **hints | {"flags": socket.AI_NUMERICHOST})

    async def create_server(  # type: ignore[override]
        self, factory: Any, host: str = "", port: int = 0, *, sock: Any = None, **_: Any
    ) -> Listener:
        if not isinstance(sock, Listener):
            sock = self.network.bind(*sock.getsockname() if sock else (host, port))
        return self.network.listen(sock, factory)

    async def sock_connect(self, sock: socket.socket, address: Any) -> None:
        await self.network.reach(address)
        self._dialled[sock] = address

    async def create_connection(  # type: ignore[override]
        self, factory: Any, host: str = "", port: int = 0, *, sock: Any = None, **_: Any
    ) -> Any:
        source, address = "127.0.0.1", (host, port)
        if sock is None:
            await self.network.reach(address)
        else:
            with sock:
                source = sock.getsockname()[0].replace("0.0.0.0", source)
                address = self._dialled.pop(sock)
        endpoint = self.network.connect(source, address, factory)
        return endpoint, endpoint.get_protocol()

    def _process_events(self, events: object) -> None:
        pass

    def _write_to_self(self) -> None:
        pass


def run(main: Coroutine[Any, Any, T]) -> T:
    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        return runner.run(main)


def running_loop() -> VirtualLoop:
    loop = asyncio.get_running_loop()
    assert isinstance(loop, VirtualLoop)
    return loop


@contextmanager
def _as_the_clock(loop: VirtualLoop) -> Iterator[None]:
    """Stands in for the `time` module's clocks, also where they have been imported by name."""
    virtual = {
        "monotonic": lambda: loop.now,
        "time": lambda: loop.now + loop.date_offset,
        "time_ns": lambda: int((loop.now + loop.date_offset) * 1e9),
    }
    _swap(_real, virtual)
    try:
        yield
    finally:
        _swap(virtual, _real)


def _swap(old: dict[str, Any], new: dict[str, Any]) -> None:
    for names, name in _clock_imports(len(sys.modules)):
        if names[name] is old[name]:
            names[name] = new[name]


@lru_cache(maxsize=1)
def _clock_imports(module_count: int) -> list[tuple[dict[str, Any], str]]:
    """Searched for again only after an import, since there are thousands of modules."""
    return [
        (vars(module), name)
        for module_name, module in [*sys.modules.items()]
        if module_name.partition(".")[0] in _USERS_OF_THE_CLOCK
        for name in _real.keys() & vars(module).keys()
    ]
