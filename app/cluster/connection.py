"""The connection to the store."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.resources import files

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.commands.core import AsyncScript
from redis.exceptions import RedisError

from app.settings import SettingsError

FORMAT = 1
TIMEOUT = 1.0
"""A store that is slower than this counts as down."""
STORED_DATA_TIMEOUT = 5.0
FAILURES = (RedisError, OSError, TimeoutError)


def connect(url: str) -> Redis:
    """With no timeout, since the library's own uses `wait_for`, which can lose a cancellation."""
    try:
        # No retries: a command that may have been carried out must not be sent twice.
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=32,
            timeout=None,
            socket_timeout=None,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
    except ValueError:
        raise SettingsError("cluster.url: expected a URL such as redis://valkey:6379") from None
    return Redis.from_pool(pool)


@asynccontextmanager
async def talking_to(redis: Redis, error: Callable[[str], Exception]) -> AsyncIterator[None]:
    """Limits the time of a command on stored data, and raises `error` for any failure."""
    try:
        async with asyncio.timeout(STORED_DATA_TIMEOUT):
            yield
    except FAILURES as failure:
        # The other connections are dead too, and each would fail one more request.
        await redis.connection_pool.disconnect(inuse_connections=False)
        raise error(f"the cluster's store failed ({describe(failure)})") from None


def script(redis: Redis, name: str) -> AsyncScript:
    return redis.register_script((files(__package__) / name).read_text())


def describe(error: Exception) -> str:
    return str(error) or "it did not answer in time"
