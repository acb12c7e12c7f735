"""The routes that change the fleet's models."""

import re

from app.features.sync.fleet_changes import FleetChanges
from app.fleet.blobs import Blobs
from app.fleet.catalog import cloud_refusal
from app.fleet.monitor import Monitor
from app.fleet.placement import Placement, among_reachable, select, skipping_lines, why_skipped
from app.fleet.progress import Line
from app.http import headers
from app.http.exchange import Exchange
from app.protocol.changes import read_change
from app.protocol.codecs.native import NativeCodec
from app.protocol.errors import ApiError
from app.protocol.frames import NDJSON
from app.protocol.routes import Route
from app.relay.buffers import Buffers
from app.relay.call import Headers
from app.scheduling.pool import BackendPool
from app.scheduling.state import Backend
from app.telemetry.logs import log

_BLOB_PATH = re.compile(r"/api/blobs/sha256[:-][0-9a-fA-F]{64}")


class Models:
    def __init__(
        self,
        pool: BackendPool,
        monitor: Monitor,
        changes: FleetChanges,
        blobs: Blobs,
        buffers: Buffers,
    ):
        self._pool = pool
        self._monitor = monitor
        self._changes = changes
        self._blobs = blobs
        self._buffers = buffers

    async def handle(self, exchange: Exchange, route: Route) -> None:
        exchange.caller.require_admin()
        await self._monitor.settle()
        given = exchange.headers
        backends = select(
            self._pool.backends.values(),
            headers.asked_labels(given),
            headers.asked_backend(given),
        )
        if route.path == "/api/blobs/*":
            await self._handle_blob(exchange, backends)
        else:
            await self._handle_change(exchange, route, backends)

    async def _handle_change(
        self, exchange: Exchange, route: Route, backends: list[Backend]
    ) -> None:
        with self._buffers.reserve() as reservation:
            change = read_change(route.path, await exchange.read_body(reservation))
        exchange.trace.model_asked_for(change.model)
        for model in filter(None, (change.model, change.source)):
            exchange.caller.require_model(model)
            if model in exchange.settings.pipelines_by_key:
                raise ApiError(400, f"'{model}' is a pipeline; change it in Corral's settings")
        if change.uses_cloud and not exchange.settings.allow_cloud:
            raise cloud_refusal()
        streams, skipped = change.reports_progress and change.streams, dict[str, str]()

        async def report(lines: list[Line]) -> None:
            if lines and streams:
                await exchange.write(b"".join(map(NativeCodec.frame, lines)))

        async def begin(placement: Placement) -> None:
            left_out = (
                b for b in backends if b in placement.down or not b.can_change(change.model)
            )
            skipped.update(why_skipped(left_out, change.model))
            exchange.trace.routed(",".join(backend.name for backend in placement.targets))
            if streams:
                await exchange.begin(
                    [(b"content-type", NDJSON.encode()), *_skipped_header(skipped)]
                )
            await report(skipping_lines(skipped))

        unreached = await self._changes.apply(change, backends, begin, report)
        await report(skipping_lines(unreached))
        skipped = unreached | skipped
        _announce(exchange, skipped)

        success = {"status": "success"} | ({"skipped": skipped} if skipped else {})
        if streams:
            await exchange.end(NativeCodec.frame(success))
        elif change.reports_progress or skipped:
            await exchange.reply_json(success)
        else:
            await exchange.reply(200, [], b"")

    async def _handle_blob(self, exchange: Exchange, backends: list[Backend]) -> None:
        if not _BLOB_PATH.fullmatch(exchange.path):
            raise ApiError(400, "invalid digest format")
        if not (ollamas := [backend for backend in backends if backend.server.is_ollama]):
            raise ApiError(400, "models can be created only on Ollama servers, and there is none")
        placement = among_reachable(ollamas, [])
        exchange.trace.routed(",".join(backend.name for backend in placement.targets))
        _announce(exchange, why_skipped(backends))
        if exchange.method == "HEAD":
            status = 200 if await self._blobs.exists(exchange.path, placement.targets) else 404
        else:
            body = exchange.stream_body()
            is_new = await self._blobs.upload(exchange.path, placement.targets, body)
            status = 201 if is_new else 200
        await exchange.reply(status, [], b"")


def _announce(exchange: Exchange, skipped: dict[str, str]) -> None:
    exchange.extra_headers += _skipped_header(skipped)
    for name, why in skipped.items():
        log.warning("%s skips backend %s, which %s", exchange.path, name, why)


def _skipped_header(skipped: dict[str, str]) -> Headers:
    return [(b"x-corral-skipped", ",".join(skipped).encode())] if skipped else []
