"""A step's JSON call to an HTTP service."""

import asyncio
import json
from time import monotonic
from typing import Any

from app.protocol.errors import ApiError
from app.protocol.wire import encode
from app.settings import BackendSettings
from app.settings.pipelines import StepSettings
from app.telemetry.results import AttemptResult
from app.telemetry.trace import Trace
from app.upstream.client import Client
from app.upstream.errors import UpstreamError

DEFAULT_TIMEOUT = 60.0
MAX_REPLY = 16 * 2**20
_FIRST_PAUSE = 0.05


class _Final(ApiError):
    """Asking again would not help."""


async def call_service(
    client: Client, step: StepSettings, body: object, trace: Trace, connect_timeout: float
) -> Any:
    assert step.url
    address, target = step.url
    service = BackendSettings.model_construct(url=address, name="", headers=step.headers)
    headers = {"content-type": "application/json", "x-request-id": trace.context.id}
    timeout = step.timeout or DEFAULT_TIMEOUT
    trace.routed(address.authority)

    async def attempt() -> Any:
        try:
            async with asyncio.timeout(timeout):
                asking = client.request(
                    service, "POST", target, headers, encode(body), connect_timeout
                )
                with await asking as response:
                    reply = await response.read_up_to(MAX_REPLY)
        except TimeoutError:
            raise ApiError(504, f"no answer within its timeout of {timeout:g}s") from None
        except UpstreamError as error:
            raise ApiError(502, f"the service {str(error).partition(';')[0]}") from None
        return _read(response.status, response.content_type, reply)

    failures = 0
    while True:
        began = monotonic()
        try:
            return await attempt()
        except ApiError as error:
            if isinstance(error, _Final) or failures >= (step.retries or 0):
                raise
        finally:
            trace.attempt_ended(AttemptResult(address.authority, "", began, monotonic()))
        await asyncio.sleep(_FIRST_PAUSE * 2 ** min(failures, 5))
        failures += 1


def _read(status: int, content_type: str, reply: bytes) -> Any:
    text = reply.decode("utf-8-sig", errors="replace")
    if not 200 <= status < 300:
        kind = ApiError if status >= 500 or status in (408, 429) else _Final
        raise kind(502, f"the service answered with status {status}", detail=text[:200])
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        if text and "json" in content_type:
            raise ApiError(502, "the service's reply is not valid JSON") from None
        return text
