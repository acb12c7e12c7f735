"""A registry that lives for one copy. It pipes each pushed layer to the targets, and stores none.

No route of Ollama's reads a blob, but a server will push to any registry. This one never answers
401, since the server would then sign a request for a token with its own key.
"""

import json
import re
from collections.abc import Callable, Iterator
from hashlib import sha256
from hmac import compare_digest
from itertools import permutations
from secrets import token_hex

from aiohttp.web import Request, Response

from app.fleet.blobs import Blobs, Upload
from app.protocol.errors import ApiError
from app.protocol.names import TEMPORARY
from app.scheduling.state import Backend

_PATH = re.compile(
    r"/v2/([\w-]+)/model/(blobs/uploads/|manifests/latest|blobs/(sha256:[0-9a-f]{64}))", re.ASCII
)
_MAX_MANIFEST = 2**20


class Registry:
    def __init__(self, blobs: Blobs, targets: list[Backend], digest: str):
        self._blobs = blobs
        self._digest = digest
        self._secret = TEMPORARY + token_hex(16)
        self._layer: tuple[str, list[Backend]] | None = None
        """The one that was last asked about, and the targets that lack it."""
        self._upload: Upload | None = None
        self._manifest = b""
        self.targets = [*targets]
        """Those that have not failed."""
        self.failures: dict[Backend, ApiError] = {}
        self.on_contact: Callable[[], None] | None = None

    @property
    def keeps_digest(self) -> bool:
        return sha256(self._manifest).hexdigest() == self._digest

    def model_name(self, authority: str) -> str:
        return f"{authority}/{self._secret}/model:latest"

    async def aclose(self) -> None:
        upload, self._upload = self._upload, None
        if upload:
            await upload.aclose()

    async def handle(self, request: Request) -> Response:
        found = _PATH.fullmatch(request.path)
        if found and compare_digest(found[1], self._secret):
            if self.on_contact:
                self.on_contact()
            try:
                return await self._answer(request, found[2], found[3])
            except ApiError as error:  # a target has stopped reading
                self._note(dict.fromkeys(self.targets, error))
            except ConnectionError:  # the source sends that part again
                pass
        return Response(status=404)

    async def _answer(self, request: Request, resource: str, digest: str | None) -> Response:
        location = str(request.url.with_query(None))
        accepted = Response(status=202, headers={"location": location})
        size = int(request.headers.get("content-length", 2**62))
        match request.method, resource:
            case "HEAD", _ if digest:
                found = await self._blobs.who_has(f"/api/blobs/{digest}", self.targets)
                self._note(found)
                self._layer = digest, [backend for backend, has in found.items() if has is False]
                return Response(status=404 if self._layer[1] else 200)
            case "POST", "blobs/uploads/" if self._layer:
                await self.aclose()
                layer, lacking = self._layer
                self._upload = self._blobs.begin_upload(f"/api/blobs/{layer}", lacking)
                return accepted
            case "PATCH", "blobs/uploads/" if self._upload:
                await self._pipe(request, self._upload)
                return accepted
            case "PUT", "blobs/uploads/" if self._upload:
                self._note(await self._upload.finish())
                return Response(status=201)
            case "PUT", "manifests/latest" if size < _MAX_MANIFEST:
                self._manifest = _as_stored(await request.read(), self._digest)
                return Response(status=201)
            case "GET", "manifests/latest" if self._manifest:
                return Response(body=self._manifest, content_type="application/json")
        return Response(status=404)

    async def _pipe(self, request: Request, upload: Upload) -> None:
        """A part that failed is sent again, and what has already been piped is then passed over."""
        position = int(request.headers.get("content-range", "0").partition("-")[0])
        async for chunk in request.content.iter_any():
            if upload.has_ended:
                self._note(await upload.finish())
            seen, position = max(upload.size - position, 0), position + len(chunk)
            await upload.feed(chunk[seen:])

    def _note(self, results: dict[Backend, bool | ApiError]) -> None:
        self.failures |= {
            each: error for each, error in results.items() if isinstance(error, ApiError)
        }
        self.targets = [each for each in self.targets if each not in self.failures]


def _as_stored(pushed: bytes, digest: str) -> bytes:
    """A model's digest is that of its manifest's bytes, which a push writes anew."""
    return next((each for each in _spellings(pushed) if sha256(each).hexdigest() == digest), pushed)


def _spellings(pushed: bytes) -> Iterator[bytes]:
    yield from (pushed, pushed + b"\n")  # as Ollama's registry and `ollama create` write it
    try:
        manifest = json.loads(pushed)
        for keys in permutations(("mediaType", "digest", "size")):  # as other registries do
            config, *layers = (
                {key: each[key] for key in keys}
                for each in (manifest["config"], *manifest["layers"])
            )
            for style in ({"separators": (",", ":")}, {}, {"indent": 2}, {"indent": 3}):
                text = json.dumps(manifest | {"config": config, "layers": layers}, **style).encode()
                yield from (text, text + b"\n")
    except (ValueError, LookupError, TypeError):
        return
