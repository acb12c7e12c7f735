"""The link that describes a sleeping backend's models from memory: a look-up wakes nothing."""

from collections.abc import Awaitable

from app.fleet.catalog import Catalog
from app.fleet.memory import ModelMemory
from app.protocol import routes
from app.protocol.wire import encode
from app.relay.call import JSON, Call, Link, Sink


class SleepingModels(Link):
    def __init__(self, catalog: Catalog, memory: ModelMemory):
        self._catalog = catalog
        self._memory = memory

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        is_description = call.request.route in (routes.SHOW, routes.OPENAI_MODEL)
        if is_description and any(e.settings.wake for e in self._catalog.pool.backends.values()):
            return self._describe(call, sink)
        return self.next.run(call, sink)

    async def _describe(self, call: Call, sink: Sink) -> None:
        plan = await self._catalog.plan(call.request, call.labels, call.backend)
        wanted = plan.targets[0].constraints
        for runner in self._catalog.only_asleep(wanted):
            listed = runner.info.as_openai() | {"id": call.request.model}
            shown = self._memory.shown(runner) if call.request.route is routes.SHOW else listed
            if shown is not None:
                call.trace.model_resolved(runner.model)
                await sink.reply(200, [JSON], encode(shown))
                return
        await self.next.run(call, sink)
