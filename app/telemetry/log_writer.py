"""Writes the log from a thread, so that a reader that pauses cannot stop the proxy."""

import os
import time
from contextlib import suppress
from logging import LogRecord
from logging.handlers import QueueHandler, QueueListener
from queue import SimpleQueue

_MAX_WAITING = 4 * 2**20
_WAIT_AT_EXIT = 1.0
_STANDARD_ERROR = 2  # not sys.stderr, whose lock a blocked write would hold at exit


class _Writer(QueueListener):
    """The counts are of characters, and each has one thread that writes it."""

    offered = written = lines_dropped = 0

    def handle(self, record: LogRecord) -> None:
        rest = f"{record.msg}\n".encode(errors="backslashreplace")
        with suppress(OSError):  # the reader has gone
            while rest:
                rest = rest[os.write(_STANDARD_ERROR, rest) :]
        self.written += len(record.msg) + 1


writer = _Writer(SimpleQueue())


class BackgroundHandler(QueueHandler):
    def __init__(self) -> None:
        super().__init__(writer.queue)

    def enqueue(self, record: LogRecord) -> None:
        if writer.offered - writer.written > _MAX_WAITING:
            writer.lines_dropped += record.msg.count("\n") + 1
            return
        if not writer.offered:
            writer.start()
        writer.offered += len(record.msg) + 1
        super().enqueue(record)

    def flush(self) -> None:
        """The logging module calls this at exit. The listener's `stop` could wait for ever."""
        deadline = time.monotonic() + _WAIT_AT_EXIT
        while writer.written < writer.offered and time.monotonic() < deadline:
            time.sleep(0.005)
