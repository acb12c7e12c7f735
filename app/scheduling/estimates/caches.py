"""Which conversations a runner is believed to hold in its prompt caches."""

from typing import NamedTuple

from app.protocol.prompts import Prompt

LIVE_FOR = 600.0
WORTH_KEEPING = 1000
"""Characters. A shorter first message is cheap to read again, and seldom has a sequel."""
_IN_RAM_AT_FIRST, _MOST_IN_RAM = 32, 256


class CacheEntry(NamedTuple):
    prefix_hashes: tuple[int, ...]
    size: int
    reuse_probability: float
    used: float


class PromptCaches:
    """One prompt for each slot and, from Ollama 0.30, as many displaced ones as fit in RAM."""

    __slots__ = ("_by_hash", "_entries", "_in_ram", "on_disk")

    def __init__(self) -> None:
        self._entries: list[CacheEntry] = []
        """Oldest first."""
        self._by_hash: dict[int, CacheEntry] = {}
        self._in_ram = 0
        self.on_disk: frozenset[int] = frozenset()
        """The prefixes that llama.cpp has in files, which outlast a restart."""

    def expect_ram_cache(self, has_one: bool) -> None:
        self._in_ram = _IN_RAM_AT_FIRST * has_one

    def cached_size(self, prompt: Prompt) -> int:
        """How many characters of the prompt need not be read again."""
        size = self._match(prompt)[0] if self._entries else 0
        if self.on_disk and (saved := prompt.prefixes.keys() & self.on_disk):
            return max(size, *map(prompt.prefixes.__getitem__, saved))
        return size

    def displaced(self, now: float) -> CacheEntry | None:
        """The live conversation that an unrelated request would overwrite.

        With no RAM cache, Ollama takes the used slot with the longest common prefix before an empty
        one, and a template's first tokens always match. So an empty slot protects nothing.
        """
        has_room = len(self._entries) <= self._in_ram
        return None if has_room or now - self._entries[0].used > LIVE_FOR else self._entries[0]

    def holds(self, prefix_hash: int) -> bool:
        return prefix_hash in self._by_hash

    def take(self, prompt: Prompt) -> tuple[int, int]:
        """Occupies a slot. Returns the cached size, and how many were cached since its entry."""
        if not self._entries:
            return 0, 0
        size, entry = self._match(prompt)
        index = self._entries.index(entry) if entry else 0
        newer = len(self._entries) - 1 - index
        if entry or not self._in_ram:
            self._remove(index)
        return size, newer

    def leave(self, prompt: Prompt, slots: int, now: float) -> None:
        probability = _reuse_probability(prompt)
        if prompt.prefix_hashes and (probability or not self._in_ram):
            entry = CacheEntry(prompt.prefix_hashes, prompt.size, probability, now)
            self._entries.append(entry)
            self._by_hash |= dict.fromkeys(entry.prefix_hashes, entry)
            self._trim(slots)

    def correct(self, expected: int, newer: int, found: int, size: int, slots: int) -> None:
        """From a reply that says how much was cached. All sizes are in characters."""
        if expected >= WORTH_KEEPING and found < expected / 2:  # it has room for fewer than that
            self._in_ram = min(self._in_ram, max(newer - slots, 0))
            self._trim(slots)
        elif not expected and found >= max(WORTH_KEEPING, 0.8 * size):
            self._in_ram = min(2 * self._in_ram + 1, _MOST_IN_RAM)

    def clear(self) -> None:
        self._entries.clear()
        self._by_hash.clear()

    def _trim(self, slots: int) -> None:
        while len(self._entries) > slots + self._in_ram:
            self._remove(0)

    def _remove(self, index: int) -> None:
        entry = self._entries.pop(index)
        for prefix_hash in entry.prefix_hashes:
            if self._by_hash.get(prefix_hash) is entry:
                del self._by_hash[prefix_hash]

    def _match(self, prompt: Prompt) -> tuple[int, CacheEntry | None]:
        # The same short question, asked again, is no conversation and should take its turn.
        is_worth_finding = prompt.is_dialogue or prompt.size >= WORTH_KEEPING
        if is_worth_finding and (shared := prompt.prefixes.keys() & self._by_hash.keys()):
            longest = max(shared, key=prompt.prefixes.__getitem__)
            return prompt.prefixes[longest], self._by_hash[longest]
        return 0, None


def _reuse_probability(prompt: Prompt) -> float:
    if prompt.is_dialogue:
        return 1
    return 0 if prompt.size < WORTH_KEEPING else 0.5 if prompt.is_streamed else 0.25
