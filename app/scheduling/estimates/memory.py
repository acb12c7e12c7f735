"""Which models a backend has loaded, and at which options.

`/api/ps` is seconds old and omits a model while it loads, so the scheduler's own requests are
believed first and the listing corrects them.
"""

from collections import Counter
from collections.abc import Collection, KeysView
from dataclasses import dataclass
from math import inf

from app.protocol.inventory import Listing
from app.protocol.requests import BRIEF_KEEP_ALIVE, LoadOptions


@dataclass(slots=True)
class _LoadedModel:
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


class LoadedModels:
    def __init__(self, copies: Counter[str]):
        self.copies = copies
        """How many backends have each model loaded. The whole fleet shares this counter."""
        self._models: dict[str, _LoadedModel] = {}
        """Least recently used first."""
        self._size = 0
        self.max_resident_bytes = 0
        """The most bytes of models ever seen loaded together. No API tells the free memory."""
        self.min_overflow_bytes: int | None = None
        """The fewest bytes of models that have been seen not to fit together."""
        self.last_load = 0.0
        """Not counting reloads, by which one model could keep its turn for ever."""
        self._finished: dict[str, float] = {}
        """When each model last answered, until a listing shows that it has gone."""
        self.leaving: set[str] = set()
        """Those that were asked to go, or to reload. Their absence is no sign of an eviction."""

    @property
    def models(self) -> KeysView[str]:
        return self._models.keys()

    def holds(self, model: str, options: LoadOptions) -> bool:
        loaded = self._models.get(model)
        return loaded is not None and loaded.suits(options)

    def last_used(self, model: str) -> float | None:
        """None if it is not loaded."""
        loaded = self._models.get(model)
        return loaded.used if loaded else None

    def victim(self, model: str, size: int) -> str | None:
        """The model that would probably have to go for this one to load."""
        if model in self._models or self._size + size <= self.max_resident_bytes:
            return None
        return next(iter(self._models), None)

    def is_known_to_overflow(self, size: int) -> bool:
        return self._size + size >= (self.min_overflow_bytes or inf)

    def use(
        self, model: str, size: int, options: LoadOptions, now: float, evicts: bool = True
    ) -> bool:
        """Returns whether the model has to be loaded first. A busy model is not yet evicted."""
        loaded = self._models.get(model)
        if loaded and loaded.suits(options):
            loaded.used, loaded.options = now, loaded.options or options
            self._models[model] = self._models.pop(model)
            return False
        if loaded:
            self.leaving.add(model)
        else:
            self.last_load = now
        if replaced := model if loaded else evicts and self.victim(model, size):
            self._remove(replaced)
        self._add(model, _LoadedModel(size, now, options))
        return True

    def answered(self, model: str, now: float, options: LoadOptions | None = None) -> None:
        """`options` if it was the last in flight, since the server may have changed their order."""
        self._finished[model] = now
        if options is not None and model in self._models:
            self._models[model].options = options

    def options_of(self, model: str) -> LoadOptions:
        """With any others, a request would reload it."""
        loaded = self._models.get(model)
        return (loaded and loaded.options) or LoadOptions()

    def correct(
        self,
        listing: Listing,
        installed: Listing,
        busy: Collection[str],
        is_loading: bool,
        asked: float,
    ) -> None:
        """Take in an `/api/ps` that was asked for at `asked`."""
        sizes = {model: installed.get(model, info).size for model, info in listing.items()}
        self.max_resident_bytes = max(self.max_resident_bytes, sum(sizes.values()))
        if self.min_overflow_bytes and self.max_resident_bytes >= self.min_overflow_bytes:
            self.min_overflow_bytes = None  # so a model had been unloaded for some other reason
        if is_loading:
            return  # the listing still shows what is about to be replaced
        for model, loaded in list(self._models.items()):
            if model not in listing and model not in busy and loaded.used < asked:
                self._remove(model)
                self._finished.pop(model, None)
                self.leaving.discard(model)
        for model, info in listing.items():
            loaded = self._models.get(model) or self._add(model, _LoadedModel(sizes[model], -1e9))
            if loaded.context_length not in (None, info.context_length):
                loaded.options = None
            loaded.context_length = info.context_length
        self._models = dict(sorted(self._models.items(), key=lambda item: item[1].used))

    def clear(self) -> None:
        self._finished.clear()
        for model in list(self._models):
            self._remove(model)

    def note_evictions(
        self, listed: Listing, installed: Listing, loading: Collection[str], asked: float
    ) -> None:
        """A model that has just answered, and has made way for another, did not fit beside it."""
        for model, finished in list(self._finished.items()):
            others = {*listed, *loading} - {model}
            if others and model not in listed and finished < asked:
                del self._finished[model]
                total = sum(installed[each].size for each in (model, *others) if each in installed)
                is_early = asked - finished < BRIEF_KEEP_ALIVE and model not in self.leaving
                if is_early and total > self.max_resident_bytes:
                    self.min_overflow_bytes = min(total, self.min_overflow_bytes or total)

    def _add(self, model: str, loaded: _LoadedModel) -> _LoadedModel:
        self._models[model] = loaded
        self._size += loaded.size
        self.copies[model] += 1
        return loaded

    def _remove(self, model: str) -> None:
        self._size -= self._models.pop(model).size
        self.copies[model] -= 1
        if not self.copies[model]:
            del self.copies[model]
