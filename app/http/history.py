"""The routes that tell of past requests."""

import time
from collections import Counter
from contextlib import suppress
from datetime import datetime
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Response
from msgspec import structs

from app.access.callers import Caller
from app.features.history.causes import main_cause
from app.features.history.recorder import HistoryRecorder
from app.features.history.records import Record
from app.features.history.store import STATES, HistoryStore, Search
from app.http.admin import KnownCaller
from app.http.reports import ReportQueue
from app.protocol.errors import ApiError
from app.protocol.names import parse_name
from app.protocol.wire import encode
from app.settings.units import parse_moment

_STEPS = {"hour": (1, 60), "day": (15, 96), "week": (120, 84)}
"""The minutes in each, and their number."""
_EXPLAINED = 3
"""Of the requests with one ID, since finding what each waited behind takes a search."""


def history_routes(store: HistoryStore, recorder: HistoryRecorder) -> APIRouter:
    router, reports = APIRouter(prefix="/corral", tags=["History"]), ReportQueue()

    @router.get("/requests")
    async def requests(
        caller: KnownCaller,
        since: str | None = None,
        until: str | None = None,
        id: str | None = None,
        client: str | None = None,
        user: str | None = None,
        model: str | None = None,
        failed: bool = False,
        slowest: bool = False,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        page: str | None = None,
    ) -> Response:
        """Past requests, newest first: a client's own, or for an admin everyone's.

        `since` and `until` are ages, such as 2h, or times. For more, send `next` back as `page`.
        """
        whose = _whose(caller)
        if whose and client not in (None, whose):
            raise ApiError(403, "only an admin may see another client's requests")
        search = Search(
            _moment("since", since, 0),
            _moment("until", until, float("inf")),
            id,
            whose or client,
            user,
            _spellings(model) if model else None,
            is_failed=failed,
            is_slowest_first=slowest,
            after=_place(page) if page else None,
            limit=limit,
        )
        if search.until < search.since:
            raise ApiError(
                400, "until is before since; a time alone means the last one that passed"
            )
        async with reports.turn():
            await recorder.save()
            records, after = await store.find(search)
            waits = [await store.ahead_of(each) for each in records[: _EXPLAINED if id else 0]]
        rows = [
            _row(record, _as_seen_by(whose, waits[n]) if n < len(waits) else None)
            for n, record in enumerate(records)
        ]
        return _json({"requests": rows, "next": after and f"{after[0]!r}_{after[1]}"})

    @router.get("/timeline")
    async def timeline(
        caller: KnownCaller, span: Literal["hour", "day", "week"] = "day"
    ) -> Response:
        """The caller's requests and waits, step by step, and what each backend was doing."""
        step, count = _STEPS[span]
        first = (int(time.time() // 60) // step + 1 - count) * step
        async with reports.turn():
            await recorder.save()
            traffic = await store.traffic(first, step, _whose(caller))
            states = await store.lanes(first, step)
        names = ("requests", "failed", "wait_seconds", "longest_wait_seconds")
        steps = {name: [0] * count for name in names}
        for index, *values in (each for each in traffic if each[0] < count):
            for name, value in zip(names, values, strict=True):
                steps[name][index] = round(value, 3)
        lanes: dict[str, list[list[int]]] = {}
        for index, backend, *seconds in (each for each in states if each[0] < count):
            lanes.setdefault(backend, [[0] * len(STATES)] * count)[index] = seconds
        frame = {"start": first * 60, "step_seconds": step * 60, "states": STATES}
        return _json(frame | steps | {"backends": lanes})

    return router


def _whose(caller: Caller) -> str | None:
    return None if caller.is_admin else caller.sender


def _as_seen_by(client: str | None, ahead: Counter[str]) -> Counter[str]:
    if client is None:
        return ahead
    return +Counter({client: ahead[client], "other clients": ahead.total() - ahead[client]})


def _moment(name: str, text: str | None, default: float) -> float:
    try:
        return parse_moment(text, time.time()) if text else default
    except ValueError as error:
        raise ApiError(400, f"{name}: {error}") from None


def _spellings(model: str) -> tuple[str, str, str]:
    with suppress(ValueError):
        return model, (key := parse_name(model).key), key.removesuffix(":latest")
    return model, model, model


def _place(page: str) -> tuple[float, int]:
    value, _, number = page.partition("_")
    with suppress(ValueError):
        return float(value), int(number[:18])
    raise ApiError(400, "page must be the `next` of an earlier reply")


def _row(record: Record, ahead: Counter[str] | None) -> dict[str, Any]:
    began = datetime.fromtimestamp(record.time).astimezone().isoformat(timespec="milliseconds")
    return _rounded(record) | {
        "time": began,
        "attempts": [*map(_rounded, record.attempts)],
        "cause": main_cause(record, ahead),
    }


def _rounded(facts: Any) -> dict[str, Any]:
    return {k: round(v, 3) if type(v) is float else v for k, v in structs.asdict(facts).items()}


def _json(value: object) -> Response:
    return Response(encode(value), media_type="application/json")
