"""The connection to the store."""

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
FAILURES = (RedisError, OSError, TimeoutError)


def connect(url: str, timeout: float | None) -> Redis:
    try:
        # No retries: a command that may have been carried out must not be sent twice.
        pool = BlockingConnectionPool.from_url(
            url,
            max_connections=32,
            timeout=timeout,
            socket_timeout=timeout,
            socket_connect_timeout=TIMEOUT,
            retry=Retry(NoBackoff(), 0),
            protocol=2,
        )
    except ValueError:
        raise SettingsError("cluster.url: expected a URL such as redis://valkey:6379") from None
    return Redis.from_pool(pool)


async def check_store(url: str) -> str | None:
    """Why the store cannot be used, if it cannot."""
    try:
        async with connect(url, TIMEOUT) as redis:
            await redis.ping()
    except FAILURES as error:
        return describe(error)
    return None


def script(redis: Redis, name: str) -> AsyncScript:
    return redis.register_script((files(__package__) / name).read_text())


def describe(error: Exception) -> str:
    return str(error) or "it did not answer in time"
