"""Which conversations a model's slots are believed to hold in their prompt caches."""

from typing import NamedTuple

from app.ollama.prompts import Prompt

LIVE_FOR = 600.0
_WORTH_KEEPING = 1000
"""Characters. A shorter first message is cheap to read again, and seldom has a sequel."""


class CacheEntry(NamedTuple):
    prefix_hashes: tuple[int, ...]
    size: int
    is_dialogue: bool
    used: float


class PromptCaches:
    """One entry for each idle slot that has been used, oldest first."""

    __slots__ = ("_entries",)

    def __init__(self) -> None:
        self._entries: list[CacheEntry] = []

    def cached_size(self, prompt: Prompt) -> int:
        """How many characters of the prompt need not be read again."""
        return self._match(prompt)[0] if self._entries else 0

    def displaced(self, now: float) -> CacheEntry | None:
        """The live conversation that an unrelated request would overwrite.

        Ollama takes the used slot with the longest common prefix before an empty one, and a
        template's first tokens always match. So an empty slot protects nothing.
        """
        if self._entries and now - self._entries[0].used < LIVE_FOR:
            return self._entries[0]
        return None

    def holds(self, prefix_hash: int) -> bool:
        return any(prefix_hash in entry.prefix_hashes for entry in self._entries)

    def take(self, prompt: Prompt) -> int:
        """Occupy a slot with this prompt. Returns its cached size."""
        if not self._entries:
            return 0
        size, index = self._match(prompt)
        del self._entries[index]
        return size

    def leave(self, prompt: Prompt, slots: int, now: float) -> None:
        if prompt.prefix_hashes:
            self._entries.append(
                CacheEntry(prompt.prefix_hashes, prompt.size, prompt.is_dialogue, now)
            )
            del self._entries[:-slots]

    def clear(self) -> None:
        self._entries.clear()

    def _match(self, prompt: Prompt) -> tuple[int, int]:
        best = (0, 0)
        # The same short question, asked again, is no conversation and should take its turn.
        if prompt.is_dialogue or prompt.size >= _WORTH_KEEPING:
            for index, entry in enumerate(self._entries):
                for prefix_hash in entry.prefix_hashes:
                    best = max(
                        best, (prompt.prefixes.get(prefix_hash, 0), index), key=lambda x: x[0]
                    )
        return best


def reuse_probability(displaced: CacheEntry | None) -> float:
    """The chance that a displaced cache would have been used again."""
    if displaced is None:
        return 0
    return 1 if displaced.is_dialogue else 0.5 if displaced.size >= _WORTH_KEEPING else 0
