"""Which models a backend has loaded, and at which options.

`/api/ps` is seconds old and omits a model while it loads, so the scheduler's own grants are
believed first and the listing corrects them.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from app.ollama.inventory import Listed
from app.ollama.requests import LoadOptions


@dataclass(slots=True)
class _Resident:
    size: int
    used: float
    options: LoadOptions | None = None
    """None if someone else loaded it."""
    context_length: int | None = None

    def suits(self, wanted: LoadOptions) -> bool:
        if self.options == wanted:
            return True
        if self.options is not None and self.options.others != wanted.others:
            return False
        if wanted.num_ctx is None:
            return self.options is None
        return wanted.num_ctx == self.context_length


class Memory:
    def __init__(self, copies: Counter[str]):
        self.copies = copies
        """How many backends have each model loaded. The whole fleet shares this counter."""
        self._residents: dict[str, _Resident] = {}
        """Least recently used first."""
        self._size = 0
        self._room = 0
        """The most bytes of models ever seen loaded together. No API tells the free memory."""

    def holds(self, model: str, options: LoadOptions) -> bool:
        resident = self._residents.get(model)
        return resident is not None and resident.suits(options)

    def last_used(self, model: str) -> float | None:
        """None if it is not loaded."""
        resident = self._residents.get(model)
        return resident.used if resident else None

    def victim(self, model: str, size: int) -> str | None:
        """The model that would probably have to go for this one to load."""
        if model in self._residents or self._size + size <= self._room:
            return None
        return next(iter(self._residents), None)

    def use(self, model: str, size: int, options: LoadOptions, now: float) -> bool:
        """Returns whether the model has to be loaded first."""
        resident = self._residents.get(model)
        if resident and resident.suits(options):
            resident.used, resident.options = now, resident.options or options
            self._residents[model] = self._residents.pop(model)
            return False
        if replaced := model if resident else self.victim(model, size):
            self._remove(replaced)
        self._add(model, _Resident(size, now, options))
        return True

    def correct(
        self,
        listing: Mapping[str, Listed],
        installed: Mapping[str, Listed],
        busy: Collection[str],
        is_loading: bool,
        asked: float,
    ) -> None:
        """Take in an `/api/ps` that was asked for at `asked`."""
        sizes = {model: installed.get(model, listed).size for model, listed in listing.items()}
        self._room = max(self._room, sum(sizes.values()))
        if is_loading:
            return  # the listing still shows what is about to be replaced
        for model, resident in list(self._residents.items()):
            if model not in listing and model not in busy and resident.used < asked:
                self._remove(model)
        for model, listed in listing.items():
            resident = self._residents.get(model) or self._add(model, _Resident(sizes[model], -1e9))
            if resident.context_length not in (None, listed.context_length):
                resident.options = None
            resident.context_length = listed.context_length
        self._residents = dict(sorted(self._residents.items(), key=lambda item: item[1].used))

    def clear(self) -> None:
        for model in list(self._residents):
            self._remove(model)

    def _add(self, model: str, resident: _Resident) -> _Resident:
        self._residents[model] = resident
        self._size += resident.size
        self.copies[model] += 1
        return resident

    def _remove(self, model: str) -> None:
        self._size -= self._residents.pop(model).size
        self.copies[model] -= 1
        if not self.copies[model]:
            del self.copies[model]
