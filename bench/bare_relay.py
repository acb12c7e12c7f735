"""The least that an ASGI and aiohttp proxy can do: the floor for Corral's own cost."""

import sys
from itertools import cycle

import aiohttp
import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send


async def main(port: int, urls: list[str]) -> None:
    backends = cycle(urls)
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )

    async def relay(scope: Scope, receive: Receive, send: Send) -> None:
        body, has_more = b"", True
        while has_more:
            message = await receive()
            body, has_more = body + message.get("body", b""), message.get("more_body", False)
        url = next(backends) + scope["path"]
        async with session.request(scope["method"], url, data=body) as response:
            headers = [(b"content-type", response.headers["content-type"].encode())]
            await send(
                {"type": "http.response.start", "status": response.status, "headers": headers}
            )
            async for chunk in response.content.iter_any():
                await send({"type": "http.response.body", "body": chunk, "more_body": True})
            await send({"type": "http.response.body", "body": b""})

    config = uvicorn.Config(
        relay, port=port, lifespan="off", log_level="error", proxy_headers=False, backlog=4096
    )
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    uvloop.run(main(int(sys.argv[1]), sys.argv[2:]))
