"""One llama.cpp server's slots, each holding a conversation until a request needs the room.

The server compares a prompt's tokens with the slot's, so a slot that holds anything else only costs
time. A file made with other weights would change the answer, and is never restored.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Collection, Iterator
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass

from msgspec.structs import replace

from app.features.conversations.snapshot_files import Identity, Snapshot, SnapshotFiles
from app.protocol.replies import InvalidReply, ReportedError, Usage
from app.protocol.servers import ServerInfo
from app.scheduling.state import Backend
from app.settings import SettingsRef
from app.storage.state import StateError
from app.telemetry.problems import Problems
from app.upstream.errors import UpstreamError
from app.upstream.llama_cpp import LlamaCppDriver

_EMPTIES_SLOTS = "it empties its idle slots; start it with --no-cache-idle-slots"
_READS_AGAIN = (
    "it reads a restored one again, as it does for hybrid and sliding-window models; try --swa-full"
)
_FAILED_RESTORES = 2
"""In a row. One may just be a spoiled file."""
_TOKENS_UNREAD = 2
"""The slot has not yet read the very end of its own answer."""


@dataclass(slots=True, eq=False)
class _Slot:
    number: int
    is_busy: bool = False
    held: Snapshot | None = None
    is_unsaved: bool = False
    tokens: int | None = None
    """How many it should hold, if its last turn ended well."""

    def clear(self) -> None:
        self.held, self.is_unsaved, self.tokens = None, False, None

    def holds(self, conversation: Identity | None) -> bool:
        return self.held is not None and self.held.conversation == conversation


class SlotPool:
    def __init__(
        self, backend: Backend, driver: LlamaCppDriver, files: SnapshotFiles, settings: SettingsRef
    ):
        self.backend = backend
        self.files = files
        self._driver = driver
        self._settings = settings
        self._slots = [_Slot(number) for number in range(backend.server.slots or 1)]
        self._free = asyncio.Semaphore(len(self._slots))
        self._disk = asyncio.Lock()
        self._server = ServerInfo()
        self._up_since = backend.health.up_since
        self._problems = Problems()
        self._checked: ServerInfo | None = None
        self._failed_restores = 0
        self.obstacle = ""
        """Why choosing slots and saving them would only slow this server, if it would."""

    @property
    def size(self) -> int:
        return len(self._slots)

    def in_slots(self) -> set[Identity]:
        is_current = self._server == self.backend.server and not self._has_been_down
        return {slot.held.conversation for slot in self._slots if slot.held and is_current}

    async def is_of_use(self) -> bool:
        if self._checked != self.backend.server:
            async with self._disk:
                if self._checked != (server := self.backend.server):
                    self._checked, self._failed_restores, self.obstacle = server, 0, ""
                    with self._only_costing_time():
                        if self.size > 1 and await self._driver.empties_idle_slots():
                            self.obstacle = _EMPTIES_SLOTS
        return not self.obstacle

    @asynccontextmanager
    async def holding(
        self, conversation: Identity | None, mark: int, usage: Callable[[], Usage | None]
    ) -> AsyncIterator[int]:
        """The number of a slot that has been made ready for a request."""
        async with self._taking(conversation) as slot:
            restored = None
            with self._only_costing_time():
                restored = await self._prepare(slot, conversation)
            if not slot.holds(conversation):
                slot.clear()
            if conversation:
                slot.held = slot.held or Snapshot(conversation, time.time())
                slot.tokens = None
            yield slot.number
            if conversation and (counts := usage()):
                slot.held = Snapshot(conversation, time.time(), mark, self._server.weights)
                slot.is_unsaved, slot.tokens = True, counts.prompt_tokens + counts.answer_tokens
                if isinstance(restored, int) and counts.cached_tokens is not None:
                    self._judge_restore(has_helped=counts.cached_tokens >= restored / 4)

    def _judge_restore(self, has_helped: bool) -> None:
        self._failed_restores = 0 if has_helped else self._failed_restores + 1
        if self._failed_restores >= _FAILED_RESTORES:
            self.obstacle = _READS_AGAIN

    async def save_all(self) -> None:
        """Empties the idle slots, for a stop, or for a request that may overwrite any of them."""
        for _ in self._slots:
            if idle := [each.held for each in self._slots if each.held and not each.is_busy]:
                async with self._taking(idle[0].conversation) as slot:
                    with self._only_costing_time():
                        await self._prepare(slot, None)
                    slot.clear()

    async def blank(self, deleted: Collection[Identity]) -> None:
        """The server cannot delete a file, but it can save an empty slot over one."""
        for conversation in deleted:
            if any(slot.is_busy and slot.holds(conversation) for slot in self._slots):
                continue  # a first turn is not stored until it ends
            async with self._taking(conversation) as slot:
                if slot.holds(conversation):
                    slot.clear()
                with self._only_costing_time():
                    await self._prepare(slot, None)
                with self._only_costing_time():
                    async with self._disk:
                        await self._blank(slot, self.files.number_of(conversation))

    @property
    def _has_been_down(self) -> bool:
        health = self.backend.health
        return not health.is_reachable or health.up_since != self._up_since

    @asynccontextmanager
    async def _taking(self, conversation: Identity | None) -> AsyncIterator[_Slot]:
        async with self._free:
            slot = min(
                (each for each in self._slots if not each.is_busy),
                key=lambda each: (not each.holds(conversation), each.held.used if each.held else 0),
            )
            slot.is_busy = True
            try:
                yield slot
            finally:
                slot.is_busy = False

    async def _prepare(self, slot: _Slot, conversation: Identity | None) -> object:
        """Returns how many tokens it restored, if any."""
        if not (conversation or slot.held):
            return None
        await self._notice_restart()
        if slot.holds(conversation):
            return None
        async with self._disk:  # or one file could be saved and restored at once
            with self._only_costing_time():
                if slot.held and slot.is_unsaved:
                    await self._save(slot, slot.held)
            slot.clear()
            number = self.files.number_of(conversation) if conversation else None
            if number is not None and self.files.by_number[number].weights == self._server.weights:
                return await self._driver.restore_slot(slot.number, self.files.name(number))
        return None

    async def _notice_restart(self) -> None:
        """Probes may have missed it, and saving an empty slot would spoil a good file."""
        server = await self._driver.describe()
        if server != self._server or self._has_been_down:
            for slot in self._slots:
                slot.clear()
        self._server, self._up_since = server, self.backend.health.up_since

    async def _save(self, slot: _Slot, snapshot: Snapshot) -> None:
        files, most = self.files, self._settings.current.conversations.snapshots
        if not most:
            return
        number = files.number_for(snapshot.conversation, most)
        # Recorded first, so that whatever happens next, deleting it still blanks the file.
        await files.put(number, replace(snapshot, weights=""))
        saved = await self._driver.save_slot(slot.number, files.name(number))
        left = slot.tokens
        is_as_left = left is None or saved in range(left - _TOKENS_UNREAD, left + 1)
        if is_as_left:
            await files.put(number, snapshot)
        else:  # someone has used the server directly, and these are their tokens
            await self._blank(slot, number)

    async def _blank(self, slot: _Slot, number: int | None) -> None:
        slot.clear()
        await self._driver.erase_slot(slot.number)
        if number is not None:
            await self._driver.save_slot(slot.number, self.files.name(number))
            await self.files.remove(number)

    @contextmanager
    def _only_costing_time(self) -> Iterator[None]:
        try:
            yield
        except (UpstreamError, InvalidReply, ReportedError, StateError) as error:
            self._problems.met(f"a cache was not saved or restored on {self.backend.name}: {error}")
