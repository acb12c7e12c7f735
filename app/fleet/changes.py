"""Applies a pull, create, copy or delete to several backends as one."""

from collections.abc import Awaitable, Callable
from time import monotonic

from app.errors import ApiError
from app.fleet.fanout import on_each
from app.fleet.monitor import Monitor
from app.fleet.progress import Line, MergedProgress
from app.ollama.changes import Change
from app.ollama.frames import NDJSON, FrameSplitter
from app.ollama.replies import error_text, read_line
from app.scheduling.backend import Backend
from app.settings import SettingsRef
from app.upstream.client import Client, Response
from app.upstream.errors import UpstreamError

MAX_LINE = 2**16

Report = Callable[[list[Line]], Awaitable[None]]


class Changes:
    def __init__(self, client: Client, monitor: Monitor, settings: SettingsRef):
        self._client = client
        self._monitor = monitor
        self._settings = settings

    async def apply(self, change: Change, targets: list[Backend], report: Report) -> None:
        """Returns once the model can be used. Raises ApiError if any target failed."""
        progress = MergedProgress([backend.name for backend in targets])

        async def apply_to(backend: Backend) -> None:
            succeeded = False
            try:
                with await self._send(change, backend) as response:
                    await raise_for_status(response)
                    if change.reports_progress:
                        await _follow(response, backend, progress, report)
                await self._monitor.await_installed(backend)
                succeeded = True
            finally:
                last_lines = progress.end(backend.name, succeeded)
            await report(last_lines)

        await on_each(targets, apply_to)

    async def _send(self, change: Change, backend: Backend) -> Response:
        return await self._client.request(
            backend.settings,
            "DELETE" if change.path == "/api/delete" else "POST",
            change.path,
            {"content-type": "application/json"},
            change.body,
            self._settings.current.timeouts.connect,
            only_once=True,
        )


async def raise_for_status(response: Response) -> None:
    if response.status >= 300:
        message = error_text(await response.read_up_to(MAX_LINE)) or f"status {response.status}"
        raise ApiError(response.status if 400 <= response.status <= 500 else 502, message)


async def _follow(
    response: Response, backend: Backend, progress: MergedProgress, report: Report
) -> None:
    splitter, status = FrameSplitter(NDJSON), None
    while True:
        chunk = await response.read()
        backend.last_response_at = monotonic()
        for frame in splitter.feed(chunk) if chunk else splitter.finish():
            if not frame.strip():
                continue
            line = read_line(frame)
            status = line.get("status")
            await report(progress.take(backend.name, line))
        if len(splitter.unfinished) > MAX_LINE:
            raise UpstreamError("sent a line that does not end")
        if not chunk:
            break
    if status != "success":
        raise UpstreamError("stopped before it had finished")
