"""The routes that report usage and quotas."""

import time

from fastapi import APIRouter, Response

from app.features.usage.ledger import Ledger
from app.features.usage.reports import quota_rows, usage_rows
from app.http.admin import KnownCaller, period
from app.http.reports import ReportQueue, json_report
from app.protocol.errors import ApiError
from app.storage.state import DIMENSIONS, StateStore


def usage_routes(store: StateStore, ledger: Ledger) -> APIRouter:
    router, reports = APIRouter(prefix="/corral", tags=["Usage"]), ReportQueue()

    @router.get("/usage")
    async def usage(caller: KnownCaller, since: str = "7d", by: str = "client,user") -> Response:
        """Requests and tokens: a client's own, or for an admin everyone's.

        `by` is any of client, user, model, backend, day and hour. `since` counts in whole hours.
        """
        dimensions = list(dict.fromkeys(by.replace(",", " ").split()))
        if not dimensions or set(dimensions) - set(DIMENSIONS):
            raise ApiError(400, f"by takes one or more of {', '.join(DIMENSIONS)}")
        first_hour = max(int((time.time() - period("since", since)) // 3600), 0)
        whose = None if caller.is_admin else caller.name or "anonymous"
        async with reports.turn():
            async with ledger.unsaved() as unsaved:
                rows = await usage_rows(store, unsaved, first_hour, dimensions, whose)
            return await json_report("usage", rows)

    @router.get("/quotas")
    async def quotas(caller: KnownCaller) -> Response:
        """Today's tokens against each quota: a client's own, or for an admin everyone's."""
        is_admin = caller.is_admin
        async with reports.turn():
            clients = [c for c in ledger.clients_with_quotas() if is_admin or c.name == caller.name]
            return await json_report("quotas", quota_rows(clients, ledger.all_spent()))

    return router
