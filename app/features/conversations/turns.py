"""The link of the chain that runs a stored conversation's turn: wait, load, ask, store."""

import asyncio
from collections.abc import AsyncIterator, Awaitable
from contextlib import asynccontextmanager
from dataclasses import replace
from weakref import WeakValueDictionary

from msgspec import structs

from app.features.conversations import history
from app.features.conversations.expiry import Expiry, microseconds
from app.features.conversations.recorder import Recorder
from app.features.conversations.snapshots import Snapshots
from app.features.conversations.store import ConversationKey, Head, Store, Turn, encode
from app.features.transcoding import TranscodingSink
from app.protocol import routes
from app.protocol.chats import CHAT_PATHS, CHAT_ROUTES, Chat
from app.protocol.codecs.base import Message
from app.protocol.errors import ApiError
from app.protocol.requests import read_request
from app.protocol.routes import Kind
from app.relay.buffers import Buffers
from app.relay.call import Call, Link, Sink
from app.relay.waiting import LeaseQueue
from app.settings import SettingsRef

MAX_ID = 256


class Conversations(Link):
    def __init__(
        self,
        store: Store,
        expiry: Expiry,
        snapshots: Snapshots,
        queue: LeaseQueue,
        buffers: Buffers,
        settings: SettingsRef,
    ):
        self._store = store
        self._expiry = expiry
        self._snapshots = snapshots
        self._queue = queue
        self._buffers = buffers
        self._settings = settings
        self._locks: WeakValueDictionary[ConversationKey, asyncio.Lock] = WeakValueDictionary()

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        request = call.request
        call.choose_slot = self._snapshots.chooser()  # any request may displace a conversation
        if not (call.conversation and call.inbound and request.route.kind is Kind.GENERATE):
            return self.next.run(call, sink)
        return self._take_turn(call.inbound.caller.name or "", call, sink)

    async def _take_turn(self, owner: str, call: Call, sink: Sink) -> None:
        request = call.request
        if len(call.conversation) > MAX_ID:
            raise ApiError(400, f"X-Corral-Conversation has a limit of {MAX_ID} characters")
        if request.route not in CHAT_ROUTES:
            raise ApiError(400, f"X-Corral-Conversation works only on {CHAT_PATHS}")
        body = request.json().as_sent
        chat, model = Chat.read(request.route, body), body.text("model")
        key = ConversationKey(owner, call.conversation)
        if key in self._locks and self._locks[key].locked():
            self._queue.refuse_if_full()
        async with self._queue.holding(self._turn(key), "the turn before it did not end"):
            await self._run_turn(key, chat, model, call, sink)

    @asynccontextmanager
    async def _turn(self, key: ConversationKey) -> AsyncIterator[None]:
        async with self._locks.setdefault(key, asyncio.Lock()), self._store.hold(key):
            yield

    async def _run_turn(
        self, key: ConversationKey, chat: Chat, model: str, call: Call, sink: Sink
    ) -> None:
        head, earlier = await self._load(key)
        turn = history.new_turn(chat)
        self._check_size(head, turn)
        if not (model := model or head.model):
            raise ApiError(400, "model is required, since this conversation is new")
        request = call.request.overriding(history.additions(chat, model, [*earlier, turn]))
        if request.route is routes.OPENAI_CHAT and chat.fields.get("n", 1) != 1:
            request = request.overriding({"n": 1})  # a turn has one answer
            call.trace.degraded("ignored=n")

        async def store(answer: Message) -> None:
            turn.messages.append(answer)
            await self._append(head, turn, call)

        if chat.messages:  # otherwise it is only a load or an unload
            if request.route is routes.GENERATE:
                request = replace(request, route=routes.CHAT)
                sink = TranscodingSink(sink, chat.codec().answering(chat.fields))
            sink = Recorder(sink, chat.codec(), store)
        with self._buffers.reserve() as reservation:
            reservation.grow_to(request.size - call.request.size)
            choose_slot = self._snapshots.chooser(head if chat.messages else None)
            call = replace(call, request=read_request(request), choose_slot=choose_slot)
            # Even a short first turn will have a sequel, so its cache is worth protecting.
            request.prompt = structs.replace(request.prompt, is_dialogue=bool(chat.messages))
            try:
                await self.next.run(call, sink)
            except ApiError:
                if not chat.streams:  # an answer that could not be stored is not given
                    call.trace.work_discarded()
                raise

    async def _load(self, key: ConversationKey) -> tuple[Head, list[Turn]]:
        now, stored = microseconds(), await self._store.load(key)
        if stored and await self._expiry.has_expired(stored[0]):
            await self._store.delete(key)
            self._snapshots.some_were_deleted()
            stored = None
        return stored or (Head(*key, created=now, updated=now), [])

    def _check_size(self, head: Head, turn: Turn) -> None:
        limit = self._settings.current.conversations.max_size
        if head.size + len(encode(turn)) > limit:
            advice = "it can still be read; start another"
            problem = f"the conversation would pass {limit:,} bytes (conversations.max_size)"
            raise ApiError(413, f"{problem}; {advice}")

    async def _append(self, head: Head, turn: Turn, call: Call) -> None:
        head = structs.replace(
            head,
            updated=microseconds(),
            model=call.request.model,
            turns=head.turns + 1,
            size=head.size + len(encode(turn)),
            backend=call.trace.backend,
            mark=call.request.prompt.prefix_hashes[-1] if call.request.prompt.prefix_hashes else 0,
        )
        if not await self._store.append(head, [turn]):
            raise ApiError(409, "the conversation was deleted or changed while this turn ran")
