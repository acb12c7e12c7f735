"""A client of Corral, or of an Ollama, over real sockets."""

import asyncio
import io
import json
from dataclasses import dataclass
from functools import cached_property

import aiohttp
from prometheus_client.parser import text_string_to_metric_families
from yarl import URL

from simulator.answers import Answer, body_for


@dataclass
class Reply:
    status: int
    headers: object
    body: bytes

    @cached_property
    def json(self):
        return json.loads(self.body)

    @cached_property
    def answer(self):
        return Answer(self.body)

    @property
    def backend(self):
        return self.headers.get("x-corral-backend")


class Client:
    def __init__(self, url):
        self.url = url
        self.session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=120)
        )

    async def close(self):
        await self.session.close()

    async def request(self, method, path, body=None, headers=None):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        data = io.BytesIO(data) if isinstance(data, bytes) and len(data) > 2**20 else data
        url = URL(self.url + path, encoded=True)
        async with self.session.request(
            method, url, data=data, headers=headers, allow_redirects=False
        ) as response:
            return Reply(response.status, response.headers, await response.read())

    async def get(self, path, headers=None):
        return await self.request("GET", path, headers=headers)

    async def post(self, path, body=None, headers=None):
        return await self.request("POST", path, body, headers)

    async def chat(self, text="hi", path="/api/chat", headers=None, **fields):
        return await self.post(path, body_for(path, text, **fields), headers)

    async def chats(self, count, **fields):
        return await asyncio.gather(*(self.chat(f"number {n}", **fields) for n in range(count)))

    def stream(self, text="hi", path="/api/chat", headers=None, **fields):
        body = body_for(path, text, **fields)
        return self.session.post(self.url + path, json=body, headers=headers)

    async def send_raw(self, data):
        url = URL(self.url)
        reader, writer = await asyncio.open_connection(url.host, url.port)
        writer.write(data)
        return reader, writer

    async def start_raw(self, path="/api/chat", **fields):
        body = json.dumps(body_for(path, **fields)).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n"
        return await self.send_raw(head.encode() + body)

    async def status(self, headers=None):
        return (await self.get("/corral/status", headers)).json

    async def states(self):
        return {backend["name"]: backend["state"] for backend in (await self.status())["backends"]}

    async def has_states(self, **states):
        return states.items() <= (await self.states()).items()

    async def is_idle(self):
        status = await self.status()
        return not status["queued"] and not any(each["in_flight"] for each in status["backends"])

    async def model_names(self, path="/api/tags", headers=None):
        return sorted(model["name"] for model in (await self.get(path, headers)).json["models"])

    async def samples(self):
        families = text_string_to_metric_families((await self.get("/metrics")).body.decode())
        return [sample for family in families for sample in family.samples]

    async def metric(self, name, **labels):
        samples = await self.samples()
        return sum(
            s.value for s in samples if s.name == name and labels.items() <= s.labels.items()
        )
