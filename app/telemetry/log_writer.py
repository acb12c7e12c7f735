"""Writes the log from a thread, so that a reader that pauses cannot stop the proxy."""

import logging
import os
import threading
import time
from contextlib import suppress
from queue import SimpleQueue

_MAX_WAITING = 4 * 2**20
_WAIT_AT_EXIT = 1.0
_STANDARD_ERROR = 2  # not sys.stderr, whose lock a blocked write would hold at exit


class _Writer:
    def __init__(self) -> None:
        self._queue: SimpleQueue[bytes] = SimpleQueue()
        self._queued = self._written = 0
        """In bytes. Each has one thread that writes it."""
        self._thread = threading.Thread(target=self._keep_writing, name="log", daemon=True)
        self.lines_dropped = 0

    def offer(self, lines: bytes) -> None:
        if self._queued - self._written > _MAX_WAITING:
            self.lines_dropped += lines.count(b"\n")
            return
        if not self._queued:
            self._thread.start()
        self._queued += len(lines)
        self._queue.put(lines)

    def wait(self) -> None:
        deadline = time.monotonic() + _WAIT_AT_EXIT
        while self._written < self._queued and time.monotonic() < deadline:
            time.sleep(0.005)

    def _keep_writing(self) -> None:
        while True:
            rest = lines = self._queue.get()
            with suppress(OSError):  # the reader has gone
                while rest:
                    rest = rest[os.write(_STANDARD_ERROR, rest) :]
            self._written += len(lines)


writer = _Writer()


class BackgroundHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        writer.offer(f"{self.format(record)}\n".encode(errors="backslashreplace"))

    def flush(self) -> None:
        """The logging module calls this at exit."""
        writer.wait()
