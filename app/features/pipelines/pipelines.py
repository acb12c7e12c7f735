"""The link of the chain that takes the calls that name a pipeline."""

from collections.abc import Awaitable

from app.features.pipelines.answer import Answer
from app.features.pipelines.card import card, details
from app.features.pipelines.run import Run
from app.features.pipelines.steps import Steps
from app.protocol import routes, v1_fields
from app.protocol.chats import CHAT_PATHS, CHAT_ROUTES, Chat
from app.protocol.errors import ApiError
from app.protocol.inventory import ModelInfo
from app.protocol.routes import Kind
from app.protocol.wire import encode
from app.relay.call import JSON, Call, Link, Sink
from app.settings import SettingsRef
from app.settings.pipelines import PipelineSettings


class Pipelines(Link):
    def __init__(self, steps: Steps, settings: SettingsRef):
        self._steps = steps
        self._settings = settings

    def listed(self) -> dict[str, ModelInfo]:
        settings = self._settings.current
        keyed = zip(settings.pipelines_by_key, settings.pipelines.items(), strict=True)
        return {key: card(name, pipeline) for key, (name, pipeline) in keyed}

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        pipeline = self._settings.current.pipelines_by_key.get(key := call.request.key or "")
        if pipeline is None:
            return self.next.run(call, sink)
        return self._answer(key, pipeline, call, sink)

    async def _answer(self, key: str, pipeline: PipelineSettings, call: Call, sink: Sink) -> None:
        request = call.request

        call.trace.model_resolved(key)
        if request.route.kind is Kind.SHOW:
            as_openai = self.listed()[key].as_openai() | {"id": request.model}
            shown = details(pipeline) if request.route is routes.SHOW else as_openai
            await sink.reply(200, [JSON], encode(shown))
            return
        if request.route not in CHAT_ROUTES:
            raise ApiError(400, f"the pipeline '{request.model}' answers only on {CHAT_PATHS}")
        chat = Chat.read(request.route, request.json().as_sent)
        if chat.fields.get("tools"):
            raise ApiError(400, f"the pipeline '{request.model}' does not support tools")

        call.trace.fields_ignored(v1_fields.ignored_by_ollama(request))
        answer = Answer(call, chat, sink)
        if chat.messages:
            await Run(self._steps, key, pipeline, call, chat).answer(answer)
        else:
            await answer.acknowledge("unload" if request.unloads else "load")
