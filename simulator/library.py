"""The simulated machine's installed models, and the routes that list and change them."""

import asyncio
from hashlib import sha256
from typing import Any

from aiohttp import web

from simulator.spec import Spec
from simulator.wire import Refusal, dump, full_name, json_reply

_DETAILS = {
    "parent_model": "",
    "format": "gguf",
    "family": "simulated",
    "families": ["simulated"],
    "parameter_size": "0",
    "quantization_level": "Q8_0",
}
_LAYER = "sha256:" + "a" * 64


class Library:
    def __init__(self, spec: Spec):
        self._spec = spec
        self.models: dict[str, dict[str, Any]] = {}
        self.blobs: set[str] = set()
        for name in spec.models:
            self.add(name)

    def add(self, name: str, **extra: object) -> None:
        name = full_name(name)
        self.models[name] = {
            "name": name,
            "model": name,
            "modified_at": "2026-01-01T00:00:00.123456789Z",
            "size": 100_000_000,
            "digest": sha256((name + self._spec.weights).encode()).hexdigest(),
            "details": _DETAILS,
            **extra,
        }
        if self._spec.is_new:
            details = _DETAILS | {"context_length": 131072}
            self.models[name] |= {"capabilities": _capabilities(name), "details": details} | extra

    def find(self, name: str) -> str:
        if full_name(name) not in self.models:
            raise Refusal(404, f"model '{name}' not found")
        return full_name(name)

    def show(self, name: str) -> dict[str, Any]:
        model = self.find(name)
        return {
            "modelfile": "# A simulated model",
            "parameters": f"num_predict {limit}" if (limit := self._spec.num_predict) else "",
            "template": "{{ .Prompt }}",
            "details": _DETAILS,
            "model_info": {"general.architecture": "simulated"},
            "capabilities": _capabilities(model),
            "modified_at": self.models[model]["modified_at"],
        }

    async def change(self, request: web.BaseRequest, body: dict[str, Any]) -> web.StreamResponse:
        name = body.get("model") or body.get("name") or ""
        if request.path == "/api/delete":
            del self.models[self.find(name)]
            return web.Response()
        if request.path == "/api/copy":
            self.add(body["destination"], digest=self.models[self.find(body["source"])]["digest"])
            return web.Response()

        lines: list[dict[str, Any]] = [{"status": "pulling manifest"}]
        if request.path == "/api/pull":
            layer = {"status": "pulling aaaaaaaaaaaa", "digest": _LAYER, "total": 1000}
            lines += [layer | {"completed": done} for done in range(0, 1001, 250)]
        if set(body.get("files", {}).values()) - self.blobs:
            lines.append({"error": "open blobs: no such file or directory"})
        else:
            lines += [{"status": "writing manifest"}, {"status": "success"}]
            self.add(name)
        if body.get("stream") is False:
            return json_reply(lines[-1], 500 if "error" in lines[-1] else 200)
        response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
        await response.prepare(request)
        for line in lines:
            await response.write(dump(line) + b"\n")
            await asyncio.sleep(self._spec.load_seconds / len(lines))
        return response

    async def blob(self, request: web.BaseRequest) -> web.Response:
        digest = request.path.rpartition("/")[2]
        if digest in self.blobs or request.method == "HEAD":
            return web.Response(status=200 if digest in self.blobs else 404)
        hasher = sha256()
        async for chunk in request.content.iter_any():
            hasher.update(chunk)
        if digest != f"sha256:{hasher.hexdigest()}":
            raise Refusal(400, f'digest mismatch, expected "{digest}"')
        self.blobs.add(digest)
        return web.Response(status=201)


def _capabilities(model: str) -> list[str]:
    return ["embedding"] if "embed" in model else ["completion", *["thinking"] * ("think" in model)]
