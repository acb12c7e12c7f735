"""Which prompts a runner is believed to hold in its caches. All sizes are in characters."""

from msgspec import Struct

from app.protocol.prompts import Prompt

WORTH_KEEPING = 1000
"""A shorter first message is cheap to read again, and seldom has a sequel."""
_LIVE_FOR = 600.0
"""A chat that has been silent for longer is probably over."""
_USUAL_RAM = 260_000
"""llama.cpp's 8 GiB, for a model of 8B. Replies correct it."""
_MOST_ENTRIES = 256


class CacheEntry(Struct, frozen=True):
    prefix_hashes: tuple[int, ...]
    system_hash: int
    size: int
    reuse_probability: float
    used: float


class PromptCaches:
    """One prompt for each slot and, from Ollama 0.30, as many displaced ones as fit in RAM."""

    __slots__ = ("_by_hash", "_entries", "_ram", "_size", "on_disk")

    def __init__(self) -> None:
        self._entries: list[CacheEntry] = []
        """Oldest first."""
        self._by_hash: dict[int, CacheEntry] = {}
        self._size = self._ram = 0
        self.on_disk: frozenset[int] = frozenset()
        """The prefixes that llama.cpp has in files, which outlast a restart."""

    def expect_ram_cache(self, has_one: bool) -> None:
        self._ram = _USUAL_RAM * has_one

    def cached_size(self, prompt: Prompt) -> int:
        """How much of the prompt need not be read again."""
        size = self._match(prompt)[0] if self._entries else 0
        if self.on_disk and (saved := prompt.prefixes.keys() & self.on_disk):
            return max(size, *map(prompt.prefixes.__getitem__, saved))
        return size

    def loss(self, prompt: Prompt, slots: int, now: float) -> float:
        """How much of other chats this prompt would overwrite, by the chance that each goes on."""
        if not self._entries:
            return 0
        shared, entry = self._overwritten_by(prompt)
        if entry and not prompt.prefixes.keys().isdisjoint(entry.prefix_hashes):
            return 0
        lost = [entry] if entry else self._entries[: self._excess(slots - 1)]
        return sum(
            e.reuse_probability * (e.size - shared) for e in lost if now < e.used + _LIVE_FOR
        )

    def holds(self, prefix_hash: int) -> bool:
        return prefix_hash in self._by_hash

    def take(self, prompt: Prompt, slots: int) -> tuple[int, int]:
        """Occupies a slot. Returns the cached size, and the RAM that it takes to have kept that."""
        if not self._entries:
            return 0, 0
        size, entry = self._match(prompt)
        since = self._entries[self._entries.index(entry) : -slots] if entry else ()
        if overwritten := self._overwritten_by(prompt)[1]:
            self._remove(overwritten)
        return size, sum(each.size for each in since)

    def leave(self, prompt: Prompt, slots: int, now: float) -> None:
        probability = _reuse_probability(prompt)
        if prompt.prefix_hashes and (probability or not self._ram):
            entry = CacheEntry(
                prompt.prefix_hashes, prompt.system_hash, prompt.size, probability, now
            )
            self._entries.append(entry)
            self._size += entry.size
            self._by_hash |= dict.fromkeys((entry.system_hash, *entry.prefix_hashes), entry)
            for each in self._entries[: self._excess(slots)]:
                self._remove(each)

    def correct(self, expected: int, ram_needed: int, found: int, size: int) -> None:
        if ram_needed and expected >= WORTH_KEEPING and found < expected / 2:
            self._ram = min(self._ram, ram_needed - 1)
        elif not expected and found >= max(WORTH_KEEPING, size / 2):
            self._ram += size

    def clear(self) -> None:
        self._entries.clear()
        self._by_hash.clear()
        self._size = 0

    def _excess(self, slots: int) -> int:
        """How many of the oldest must go, if so many of the newest are in slots."""
        if (displaced := len(self._entries) - slots) <= 0:
            return 0
        over = self._size - self._ram - sum(each.size for each in self._entries[displaced:])
        count = 0
        while count < displaced and (over > 0 or displaced - count > _MOST_ENTRIES):
            over, count = over - self._entries[count].size, count + 1
        return count

    def _overwritten_by(self, prompt: Prompt) -> tuple[int, CacheEntry | None]:
        """llama.cpp saves a slot's prompt only if the next shares less than half of it.

        With no RAM, Ollama takes a used slot before an empty one, since templates begin alike.
        """
        shared, entry = self._match(prompt)
        if not self._ram:
            return shared, entry or self._entries[0]
        return (shared, entry) if entry and shared >= entry.size / 2 else (0, None)

    def _remove(self, entry: CacheEntry) -> None:
        self._entries.remove(entry)
        self._size -= entry.size
        for prefix_hash in (entry.system_hash, *entry.prefix_hashes):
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
    """A first message that nobody watches is often a request for a title."""
    if prompt.is_dialogue:
        return 1
    return 0 if prompt.size < WORTH_KEEPING else 0.5 if prompt.is_streamed else 0.25
