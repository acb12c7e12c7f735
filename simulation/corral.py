"""The real proxy, as a process that can be started, reloaded, stopped and killed."""

import asyncio
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import copy_context
from pathlib import Path
from time import monotonic
from typing import Any

from app.boot.proxy import Proxy
from app.settings import Settings
from simulation.history import History
from simulator.virtual.loop import running_loop
from simulator.virtual.network import process

ADDRESS = ("127.0.0.1", 11435)


class Corral:
    def __init__(self, settings: dict[str, Any], folder: Path):
        self.settings = settings
        self._folder = folder / "0"
        self._killed: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._stop, is_serving, context = asyncio.Event(), asyncio.Event(), copy_context()
        self._proxy = Proxy(self._load(), self._load)
        context.run(process.set, self._proxy)
        serving = self._serve(self._proxy, is_serving, self._stop)
        self._task = asyncio.create_task(serving, context=context)
        await is_serving.wait()
        await asyncio.sleep(0.01)

    async def stop(self) -> None:
        self._stop.set()
        await asyncio.gather(self._task, *self._killed)

    def kill(self) -> None:
        """The next one starts from the files as they are now, whatever this one then writes."""
        running_loop().network.kill(self._proxy)
        former, self._folder = self._folder, self._folder.with_name(f"{len(self._killed) + 1}")
        if former.exists():
            shutil.copytree(former, self._folder)
        self._proxy.force_stop.set()
        self._stop.set()
        self._killed.append(self._task)

    @contextmanager
    def logging_to(self, history: History) -> Iterator[None]:
        def emit(record: logging.LogRecord) -> None:
            if process.get() in (None, self._proxy):
                text = f"{record.getMessage()} {getattr(record, 'requests', '')}"
                history.log.append((monotonic(), text))
                if record.exc_info:
                    history.bugs.append(handler.format(record))

        handler, root, own = logging.Handler(), logging.getLogger(), logging.getLogger("corral")
        handler.emit = emit  # type: ignore[method-assign]
        former, root.handlers = (root.handlers, own.level), [handler]
        own.setLevel(logging.INFO)
        try:
            yield
        finally:
            root.handlers, own.level = former

    def _load(self) -> Settings:
        files = {name: {"path": self._folder / f"{name}.db"} for name in ("state", "conversations")}
        return Settings.model_validate(self.settings | files)

    @staticmethod
    async def _serve(proxy: Proxy, is_serving: asyncio.Event, stop: asyncio.Event) -> None:
        listener: Any = running_loop().network.bind(*ADDRESS)
        async with proxy.serving(listener):
            is_serving.set()
            await stop.wait()
