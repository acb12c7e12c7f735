"""The route that reports usage."""

import time
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Response

from app.api.admin import KnownCaller, period
from app.errors import ApiError
from app.ollama.wire import encode
from app.state.store import COUNTS, DIMENSIONS, Counts, Group, StateStore
from app.usage.ledger import Ledger


def usage_routes(store: StateStore, ledger: Ledger) -> APIRouter:
    router = APIRouter(prefix="/corral", tags=["Usage"])

    @router.get("/usage")
    async def usage(caller: KnownCaller, since: str = "7d", by: str = "client,user") -> Response:
        """Requests and tokens: a client's own, or for an admin everyone's.

        `by` is any of client, user, model, backend and day. `since` counts in whole hours.
        """
        dimensions = list(dict.fromkeys(by.replace(",", " ").split()))
        if not dimensions or set(dimensions) - set(DIMENSIONS):
            raise ApiError(400, f"by takes one or more of {', '.join(DIMENSIONS)}")
        await ledger.save()
        whose = None if caller.is_admin else caller.name or "anonymous"
        totals = await store.usage(_first_hour(since), dimensions, whose)
        groups = (group for group in sorted(totals) if any(totals[group]))
        rows = [_row(dimensions, group, totals[group]) for group in groups]
        return Response(encode({"usage": rows}), media_type="application/json")

    @router.get("/quotas")
    async def quotas(caller: KnownCaller) -> dict[str, Any]:
        """Today's tokens against each quota: a client's own, or for an admin everyone's."""
        rows = []
        for client in ledger.clients_with_quotas():
            if caller.is_admin or caller.name == client.name:
                users = sorted(ledger.spenders_today(client.name))
                for user, limits in (("", client), *((each, client.per_user) for each in users)):
                    if quota := limits.tokens_per_day:
                        spent = ledger.spent_today(client.name, user)
                        row = {"client": client.name, "user": user or None, "tokens": spent}
                        rows.append(row | {"tokens_per_day": quota})
        return {"quotas": rows}

    return router


def _first_hour(since: str) -> int:
    seconds = period("since", since)
    return max(int((time.time() - seconds) // 3600), 0)


def _row(dimensions: list[str], group: Group, counts: Counts) -> dict[str, object]:
    row: dict[str, Any] = dict(zip((*dimensions, *COUNTS), (*group, *counts), strict=True))
    if "day" in row:
        row["day"] = datetime.fromtimestamp(row["day"] * 86400, UTC).date().isoformat()
    if not row["estimated_tokens"]:
        del row["estimated_tokens"]
    return {key: None if value == "" else value for key, value in row.items()}
