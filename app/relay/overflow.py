"""Finds a runner whose context holds a call's prompt, and says what happens if none does."""

from math import inf

from app.fleet.catalog import Catalog
from app.protocol.errors import ApiError
from app.protocol.overflow import Overflow
from app.protocol.requests import LoadOptions
from app.relay.call import Call
from app.scheduling.demand import Constraints
from app.scheduling.estimates import forecast
from app.scheduling.state import Runner


class ContextSearch:
    """It exists from the first time that a server calls the prompt too long."""

    def __init__(self, call: Call, catalog: Catalog):
        self._call = call
        self._pool = catalog.pool
        self._waker = catalog.waker
        self._too_small: dict[Runner, int] = {}
        """Those that said so, with their contexts, or zero."""
        self._guesses: set[Runner] = set()
        """Those that are being tried without a reason to think that they are larger."""
        self._tokens = 0
        self.may_cut = self._is_too_long_to_cut = False

    def was_too_long(self, runner: Runner, options: LoadOptions, message: str, now: float) -> None:
        said = Overflow.read(message)
        loaded = runner.backend.loaded.get(runner.model) if runner.is_loaded_for(options) else None
        context = said.context or (loaded and loaded.context_length)
        self._too_small[runner] = context or runner.context_for(options, now) or 0
        self._tokens = said.tokens or self._tokens
        self._is_too_long_to_cut |= self.may_cut

    def is_guess(self, runner: Runner | None) -> bool:
        return runner in self._guesses

    def next(self, wanted: Constraints, is_cut_allowed: bool, now: float) -> Constraints | None:
        """Where to try now. None if it fits nowhere, and may not be cut."""
        wanted = wanted._replace(only=None, min_context=0)
        model, options = wanted.model or "", wanted.options
        runners = [each.runners[model] for each in self._pool.holding(wanted, True)]
        untried = {e: e.context_for(options, now) for e in runners if e not in self._too_small}
        larger = {each for each, context in untried.items() if (context or 0) > self._largest}
        chosen = [each for each, context in untried.items() if each in larger or not context]
        chosen = chosen or [  # a length that is only remembered is no ground for a refusal
            e for e in untried if not (e.context.is_confirmed or e.heeds(options).num_ctx)
        ]
        self._guesses = set(chosen) - larger
        chosen = chosen or self._larger_asleep(wanted)
        is_cut_allowed &= self._call.overflow == "warn" and not self._is_too_long_to_cut
        self.may_cut = is_cut_allowed and not chosen
        if self.may_cut:
            chosen = self._largest_that_cut(runners, wanted, now)
            # One that refused it may have gone down since, and is worth a wait.
            chosen = chosen or self._largest_that_cut([*self._too_small], wanted, now)
        return wanted._replace(only=frozenset(e.backend.name for e in chosen)) if chosen else None

    def refusal(self) -> ApiError | None:
        """None if the server's own words are better, as when the request itself said not to cut."""
        if self._call.overflow == "pass" or not self._largest:
            return None
        guess = forecast.prompt_tokens(next(iter(self._too_small)), self._call.request.prompt.size)
        return Overflow(self._tokens or max(guess, self._largest + 1), self._largest).refusal()

    @property
    def _largest(self) -> int:
        return max(self._too_small.values())

    def _larger_asleep(self, wanted: Constraints) -> list[Runner]:
        asleep = (each.runners[wanted.model or ""] for each in self._waker.wakeable(wanted))
        return [
            each
            for each in asleep
            if each not in self._too_small
            and (each.heeds(wanted.options).num_ctx or each.context.default or inf) > self._largest
        ]

    def _largest_that_cut(
        self, runners: list[Runner], wanted: Constraints, now: float
    ) -> list[Runner]:
        """Only Ollama cuts. Of those that were not asked, one whose context has grown would not."""
        contexts = {
            each: self._too_small.get(each) or each.context_for(wanted.options, now) or 0
            for each in runners
            if each.backend.server.is_ollama
        }
        most = max(contexts.values(), default=0)
        largest = [each for each, context in contexts.items() if context == most]
        return [e for e in largest if e in self._too_small or e.context.is_certain] or largest
