"""The driver for llama.cpp's router, which starts a server for each model when it is asked for."""

import asyncio
from dataclasses import replace

from app.protocol.inventory import Listing, ModelInfo
from app.protocol.replies import InvalidReply
from app.protocol.requests import Request
from app.protocol.resume_prompts import Rendered
from app.protocol.servers import ServerInfo
from app.protocol.translation import models
from app.upstream.driver import MAX_LINE
from app.upstream.errors import OtherKind
from app.upstream.llama_cpp import LlamaCppDriver
from app.upstream.responses import Response

_DEFAULT_SLOTS = 4
_RUNNING = ("loading", "loaded", "sleeping")


class LlamaRouterDriver(LlamaCppDriver):
    async def describe(self) -> ServerInfo:
        try:
            props = models.read_as(models.RouterProps, await self._get("/props", timeouts=1))
        except InvalidReply:
            raise OtherKind("does not answer as llama.cpp's router does") from None
        listed = await self._list()
        self._listed = [e for e in listed if props.models_autoload or e.state.value in _RUNNING]
        return ServerInfo(
            self.kind,
            props.build_info[:64],
            min(map(_slots_of, listed), default=_DEFAULT_SLOTS),
            is_router=True,
            max_models=max(props.max_instances, 0),
        )

    async def installed_models(self) -> Listing | None:
        return self._if_changed(self._listed, lambda: self._listing(map(self._read, self._listed)))

    async def loaded_models(self) -> Listing:
        loaded = (each for each in await self._list() if each.state.value in _RUNNING[1:])
        return models.as_loaded(self._renamed(self._listing(map(self._read, loaded))))

    async def send(self, request: Request) -> Response:
        if not request.is_lookup:
            await self._make_room(request)
        return await super().send(request)

    async def render_prompt(self, request: Request) -> Rendered | None:
        await self._make_room(request)
        return await super().render_prompt(request)

    async def count_tokens(self, request: Request) -> int | None:
        """It has no slot, so it must not cause a load, which could cut another model's answer."""
        runners = self._backend.runners.values()
        runner = next((each for each in runners if each.info is self._model_of(request)), None)
        is_loaded = runner and runner.model in self._backend.loaded
        if not (runner and is_loaded and runner.is_loaded_for(request.options)):
            return None
        return await super().count_tokens(request)

    def _read(self, listed: models.Listed) -> ModelInfo:
        """Each has the size 1, since it is their number that is limited."""
        return replace(models.openai_model(listed, self._backend.settings.url.url), size=1)

    async def _make_room(self, request: Request) -> None:
        """Left to itself it would evict the model that was asked longest ago, even a busy one."""
        most, info = self._backend.server.max_models, self._model_of(request)
        needed = {each.info.served_as for each in self._backend.runners.values() if each.in_flight}
        while most and info and needed - {info.served_as}:
            running = [each.id for each in await self._list() if each.state.value in _RUNNING]
            idle = [each for each in running if each not in needed]
            if info.served_as in running or len({*running, *needed}) <= most or not idle:
                return
            with await self._post("/models/unload", {"model": idle[0]}) as response:
                await response.read_up_to(MAX_LINE)
            await asyncio.sleep(0.05)


def _slots_of(listed: models.Listed) -> int:
    given = listed.state.flag("--parallel", "-np") or ""
    return max(int(given), 1) if given.isdecimal() else _DEFAULT_SLOTS
