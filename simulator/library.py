"""The simulated machine's installed models, and the routes that list and change them."""

import asyncio
import json
from hashlib import sha256
from typing import Any

import aiohttp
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
        self.blobs: dict[str, bytes] = {}
        """Only the small ones keep their content."""
        self.registry: dict[str, str] = {}
        """What makes a pull of each name differ from earlier ones. Machines may share it."""
        self._manifests: dict[str, bytes] = {}
        for name in spec.models:
            self.add(name)

    def add(self, name: str, recipe: str = "", manifest: bytes = b"", **extra: object) -> None:
        name = full_name(name)
        if not manifest:
            weights = (name + self._spec.weights + recipe).encode()
            self.blobs[layer := f"sha256:{sha256(weights).hexdigest()}"] = weights
            manifest = dump({"layers": [{"digest": layer}]}) + b"\n"
        self._manifests[name] = manifest
        self.models[name] = {
            "name": name,
            "model": name,
            "modified_at": "2026-01-01T00:00:00.123456789Z",
            "size": 100_000_000,
            "digest": sha256(manifest).hexdigest(),
            "details": _DETAILS,
            **extra,
        }
        if self._spec.uses_llama_server:
            details = _DETAILS | {"context_length": 131072}
            self.models[name] |= {"capabilities": _capabilities(name), "details": details} | extra

    def find(self, name: str) -> str:
        if full_name(name) not in self.models:
            raise Refusal(404, f"model '{name}' not found")
        return full_name(name)

    def show(self, name: str) -> dict[str, Any]:
        model = self.find(full_name(name) if self._spec.uses_llama_server else name)
        return {
            "modelfile": "# A simulated model",
            "parameters": f"num_predict {limit}" if (limit := self._spec.num_predict) else "",
            "template": self._template(model),
            "details": _DETAILS,
            "model_info": {"general.architecture": "simulated"},
            "capabilities": _capabilities(model),
            "modified_at": self.models[model]["modified_at"],
        }

    def signature(self, model: str) -> str:
        """Six hexadecimal digits that stand for its build: its version, then the server's."""
        return f"{self.models[model]['digest'][:5]}{self._spec.generation}"

    def _template(self, model: str) -> str:
        if "jinja" not in model:
            return "{{ range .Messages }}<|{{ .Role }}|>{{ .Content }}{{ end }}"
        return "{% for message in messages %}" if self._spec.uses_llama_server else "{{ .Prompt }}"

    async def change(self, request: web.BaseRequest, body: dict[str, Any]) -> web.StreamResponse:
        name = body.get("model") or body.get("name") or ""
        if request.path == "/api/delete":
            del self.models[self.find(name)]
            return web.Response()
        if self._spec.is_windows and ":" in (host := _host_of(body.get("destination", name))):
            problem = "The filename, directory name, or volume label syntax is incorrect."
            raise Refusal(500, rf"mkdir C:\Users\me\.ollama\models\manifests\{host}: {problem}")
        if request.path == "/api/copy":
            self.add(body["destination"], manifest=self._manifests[self.find(body["source"])])
            return web.Response()

        if "/corral-sync-" in name and _host_of(name):
            return await self._transfer(request, name)

        lines: list[dict[str, Any]] = [{"status": "pulling manifest"}]
        if request.path == "/api/pull":
            layer = {"status": "pulling aaaaaaaaaaaa", "digest": _LAYER, "total": 1000}
            lines += [layer | {"completed": done} for done in range(0, 1001, 250)]
        if set(body.get("files", {}).values()) - self.blobs.keys():
            lines.append({"error": "open blobs: no such file or directory"})
        else:
            lines += [{"status": "writing manifest"}, {"status": "success"}]
        recipe = self.registry.get(full_name(name), "")
        if request.path == "/api/create":
            base = self.models.get(full_name(body.get("from", "")), {})
            recipe = base.get("digest", "") + body.get("system", "")

        response = None
        if body.get("stream") is not False:
            response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
            await response.prepare(request)
        for line in lines:
            await asyncio.sleep(self._spec.load_seconds / len(lines))
            if line.get("status") == "success":
                self.add(name, recipe)
            if response is not None:
                await response.write(dump(line) + b"\n")
        if response is None:
            return json_reply(lines[-1], 500 if "error" in lines[-1] else 200)
        return response

    async def _transfer(self, request: web.BaseRequest, name: str) -> web.Response:
        """Pushes to the registry in the name, or pulls a manifest whose layers are already here."""
        host, _, path = name.removesuffix(":latest").partition("/")
        base, lines = f"http://{host}/v2/{path}", list[dict[str, object]]()
        try:
            async with aiohttp.ClientSession(raise_for_status=True) as registry:
                if request.path == "/api/pull":
                    async with registry.get(f"{base}/manifests/latest") as found:
                        self.add(name, manifest=await found.read())
                else:
                    manifest = self._manifests[self.find(name)]
                    for layer in json.loads(manifest)["layers"]:
                        await _push(registry, base, layer["digest"], self.blobs[layer["digest"]])
                        lines.append({"status": "pushing", "total": 9, "completed": 9} | layer)
                    await asyncio.sleep(self._spec.load_seconds)
                    (await registry.put(f"{base}/manifests/latest", data=manifest.strip())).close()
            lines.append({"status": "success"})
        except aiohttp.ClientError as error:
            lines.append({"error": str(error)})
        return web.Response(
            body=b"".join(dump(line) + b"\n" for line in lines), content_type="application/x-ndjson"
        )

    async def blob(self, request: web.BaseRequest) -> web.Response:
        digest = request.path.rpartition("/")[2]
        if digest in self.blobs or request.method == "HEAD":
            return web.Response(status=200 if digest in self.blobs else 404)
        hasher, chunk = sha256(), b""
        async for chunk in request.content.iter_any():
            hasher.update(chunk)
        if digest != f"sha256:{hasher.hexdigest()}":
            raise Refusal(400, f'digest mismatch, expected "{digest}"')
        self.blobs[digest] = chunk if request.content.total_bytes == len(chunk) else b""
        return web.Response(status=201)


async def _push(registry: aiohttp.ClientSession, base: str, digest: str, content: bytes) -> None:
    async with registry.head(f"{base}/blobs/{digest}", raise_for_status=False) as found:
        if found.status == 200:
            return
    async with registry.post(f"{base}/blobs/uploads/") as begun:
        location = begun.headers["Location"]
    for part in (content[:3], content):  # as if the first try had broken off
        (
            await registry.patch(
                location, data=part, headers={"Content-Range": f"0-{len(part) - 1}"}
            )
        ).close()
    (await registry.put(location)).close()


def _host_of(name: str) -> str:
    return name.partition("/")[0] if name.count("/") == 2 else ""


def _capabilities(model: str) -> list[str]:
    return ["embedding"] if "embed" in model else ["completion", *["thinking"] * ("think" in model)]
