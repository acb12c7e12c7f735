"""The driver for llama.cpp's server, which has one model, and can save a slot's cache to disk."""

import asyncio
from collections.abc import Sequence
from typing import Any

from app.protocol import routes
from app.protocol.inventory import Listing, ModelInfo
from app.protocol.replies import InvalidReply, read_line
from app.protocol.requests import Request, as_native, native_request
from app.protocol.resume_prompts import NotResumable, Rendered, images_in
from app.protocol.servers import ServerInfo, ServerKind
from app.protocol.translation import models, requests, rerank
from app.protocol.translation.requests import Abilities, Unsupported
from app.upstream.driver import MAX_LINE, MAX_LISTING, body_of
from app.upstream.errors import OtherKind, Silent
from app.upstream.openai import OpenAIDriver

_TAKE_A_SLOT = ("/api/chat", "/api/generate", "/v1/chat/completions", "/v1/completions")
"""On the other routes the server ignores `id_slot`, and chooses for itself."""


class LlamaCppDriver(OpenAIDriver):
    kind = ServerKind.LLAMA_CPP
    _started_as: object = None
    _info: ModelInfo
    _saves_slots = False

    async def describe(self) -> ServerInfo:
        try:
            props = models.read_as(models.Props, await self._get("/props", timeouts=1))
        except InvalidReply:
            raise OtherKind("does not answer as llama.cpp's server does with one model") from None
        started_as = (props.media_marker, props.model_path, self._backend.health.up_since)
        if started_as != self._started_as:
            await self._inspect(props)
            self._started_as = started_as
        return ServerInfo(
            self.kind,
            props.build_info[:64],
            max(props.total_slots, 1),
            self._saves_slots,
            self._info.digest,
            f"{props.media_marker} {props.is_sleeping}",  # it empties its slots to sleep
        )

    async def installed_models(self) -> Listing | None:
        return self._if_changed(self._info, lambda: self._listing([self._info]))

    async def render_prompt(self, request: Request) -> Rendered | None:
        if (info := self._model_of(request)) is None:
            return None
        fields = {**request.json().as_sent} | {"_debug_render_only": False}
        try:
            is_chat = request.route is routes.CHAT
            _, body = requests.generation(fields, is_chat, self._abilities(info))
        except Unsupported as reason:
            raise NotResumable(f"{self._backend.name} {reason}") from None
        rendering = self._post("/apply-template", body, request, info)
        reply = read_line(await body_of(rendering, 2 * request.size + MAX_LISTING))
        return Rendered(str(reply["prompt"])) if "prompt" in reply else None

    async def count_tokens(self, request: Request) -> int | None:
        native = native_request(as_native(request, self._backend.server), request)
        if images_in({**native.json()}) or not (rendered := await self.render_prompt(native)):
            return None
        body = {"content": rendered.prompt, "add_special": True}
        counting = self._post("/tokenize", body, info=self._model_of(request))
        return len(read_line(await body_of(counting, 10 * request.size + MAX_LISTING))["tokens"])

    @staticmethod
    def can_choose_slot(request: Request) -> bool:
        return request.route.path in _TAKE_A_SLOT

    async def save_slot(self, slot: int, file: str) -> object:
        """Returns how many tokens it held."""
        return (await self._act_on_slot(slot, "save", filename=file)).get("n_saved")

    async def restore_slot(self, slot: int, file: str) -> object:
        """Returns how many tokens it holds."""
        return (await self._act_on_slot(slot, "restore", filename=file)).get("n_restored")

    async def erase_slot(self, slot: int) -> object:
        """Returns how many tokens it held."""
        return (await self._act_on_slot(slot, "erase")).get("n_erased")

    async def empties_idle_slots(self) -> bool:
        """By default it does, at each new request. No route says so, so this tries two slots."""
        for slot in (1, 0):
            trial = {"prompt": "1", "n_predict": 1, "id_slot": slot}
            await body_of(self._post("/completion", trial), MAX_LISTING)
        return await self.erase_slot(1) == 0

    def _abilities(self, info: ModelInfo) -> Abilities:
        lacks = frozenset({"tools", "vision"}.difference(info.capabilities))
        return Abilities(requests.LLAMA_CPP, info.context_length, lacks)

    def _known_purposes(self, info: ModelInfo) -> Sequence[str]:
        return info.capabilities

    def _prepared(self, request: Request) -> Request:
        """It needs no asking for counts, since its last chunk always has `timings`."""
        additions = self._additions(request)
        return request.overriding(additions) if additions else request

    def _additions(self, request: Request) -> dict[str, object]:
        return {} if request.slot is None else {"id_slot": request.slot}

    async def _act_on_slot(self, slot: int, action: str, **body: str) -> dict[str, Any]:
        acting = self._post(f"/slots/{slot}?action={action}", body)
        return read_line(await body_of(acting, MAX_LINE))

    async def _inspect(self, props: models.Props) -> None:
        if not (listed := await self._list()):
            raise OtherKind("lists no model")
        self._saves_slots, purpose = await self._has("/slots/0"), ""
        if await self._has("/v1/embeddings"):
            purpose = "rerank" if await self._has(rerank.PATH) else "embedding"
        self._info = models.llama_cpp_model(listed[0], props, purpose)

    async def _has(self, path: str) -> bool:
        """No route lists its flags. An empty request gets 400 if it is served, and else 501."""
        timeout = self._settings.current.health.timeout
        try:
            async with asyncio.timeout(timeout):
                with await self._post(path, {}) as response:
                    return response.status == 400
        except TimeoutError:
            raise Silent(f"did not answer within {timeout:g}s") from None
