"""A client that times its answers, and accepts nothing but whole ones."""

import json
from time import monotonic
from typing import Any, NamedTuple

import aiohttp

Message = dict[str, str]


class Timed(NamedTuple):
    first_token: float
    seconds: float
    body: bytes

    @property
    def text(self) -> str:
        return "".join(json.loads(line)["message"]["content"] for line in self.body.splitlines())

    @property
    def prompt_seconds(self) -> float:
        """As the server reports it."""
        return float(json.loads(self.body.splitlines()[-1])["prompt_eval_duration"]) / 1e9


def client(url: str, source: str = "127.0.0.1") -> aiohttp.ClientSession:
    connector = aiohttp.TCPConnector(limit=0, local_addr=(source, 0))
    return aiohttp.ClientSession(url, connector=connector, timeout=aiohttp.ClientTimeout(total=900))


def said(text: str, role: str = "user") -> Message:
    return {"role": role, "content": text}


async def post(
    session: aiohttp.ClientSession, path: str, body: dict[str, Any], **more: Any
) -> Timed:
    began = monotonic()
    async with session.post(path, json=body, **more) as response:
        first, first_token = await response.content.readany(), monotonic() - began
        whole = first + await response.read()
    is_cut = path == "/api/chat" and b'"done":true' not in whole
    if response.status != 200 or is_cut:
        raise RuntimeError(f"{path} failed with status {response.status}: {whole[-300:]!r}")
    return Timed(first_token, monotonic() - began, whole)


async def chat(
    session: aiohttp.ClientSession,
    messages: list[Message],
    tokens: int,
    model: str = "m",
    stream: bool = True,
    priority: str = "normal",
) -> Timed:
    body = {
        "model": model,
        "messages": messages,
        "stream": stream,
        "options": {"num_predict": tokens, "temperature": 0},
    }
    return await post(session, "/api/chat", body, headers={"X-Corral-Priority": priority})
