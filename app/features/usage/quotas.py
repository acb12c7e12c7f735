"""The link of the chain that refuses a client or a user who has spent the day's tokens."""

import time
from collections.abc import Awaitable
from datetime import UTC, datetime
from functools import partial

from app.access.limits import Subject
from app.features.usage.ledger import Ledger, today
from app.protocol.errors import ApiError, ErrorCode
from app.relay.call import Call, Link, Sink
from app.settings.schema import ClientSettings


class Quotas(Link):
    def __init__(self, ledger: Ledger):
        self._ledger = ledger

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        client = call.inbound.caller.client if call.inbound else None
        has_quota = client and (client.tokens_per_day or client.per_user.tokens_per_day)
        if client and has_quota and not call.request.is_lookup:
            call.check_quota = partial(self._check, client, call.trace.context.user)
            call.check_quota()
        return self.next.run(call, sink)

    def _check(self, client: ClientSettings, user: str) -> None:
        own = [Subject(client.name, user, client.per_user)] if user else []
        for subject in (Subject(client.name, "", client), *own):
            quota = subject.limits.tokens_per_day
            if quota and self._ledger.spent_today(subject.client, subject.user) >= quota:
                raise _spent(subject, quota)


def _spent(subject: Subject, quota: int) -> ApiError:
    midnight = (today() + 1) * 86400
    when = datetime.fromtimestamp(midnight, UTC).strftime("%Y-%m-%d 00:00 UTC")
    problem = f"{subject} has used its {quota:,} tokens for today (tokens_per_day)"
    message, wait = f"{problem}; that resets at {when}", int(midnight - time.time()) + 1
    return ApiError(429, message, code=ErrorCode.QUOTA_SPENT, retry_after=wait)
