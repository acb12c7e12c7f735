"""Whether a backend answers probes, and whether its real work, and each model's, succeeds."""

from enum import StrEnum

from app.protocol.requests import LoadOptions
from app.settings.schema import HealthSettings

FAILURES_TO_EJECT = 3
_FIRST_EJECTION = 10.0
_LONGEST_EJECTION = 300.0
_BACKOFF_RESET_AFTER = 600.0
_SLOW_START_END = 8
_FIRST_AVOIDANCE = 15.0
_LONGEST_AVOIDANCE = 300.0


class HealthState(StrEnum):
    UP = "up"
    DOWN = "down"
    EJECTED = "ejected"


class BackendHealth:
    """Methods that may change the state say whether they did."""

    def __init__(self) -> None:
        self.is_reachable = False
        self.was_probed = False
        self.reason = "not probed yet"
        self.up_since = 0.0
        self.ejected_until = 0.0
        self.slow_start_limit: int | None = None
        """After an ejection, how many requests it may have at once."""
        self._contrary_probes = 0
        self._failures = 0
        self._ejections = 0

    def state(self, now: float) -> HealthState:
        if not self.is_reachable:
            return HealthState.DOWN
        return HealthState.EJECTED if now < self.ejected_until else HealthState.UP

    def probe_passed(self, settings: HealthSettings, now: float) -> bool:
        if self.is_reachable:
            self._contrary_probes = 0
            return False
        self._contrary_probes += 1
        if self.was_probed and self._contrary_probes < settings.rise:
            return False
        self.is_reachable = self.was_probed = True
        self.up_since, self.reason, self._contrary_probes, self._failures = now, "", 0, 0
        # Coming back from down ends an ejection, but not the slow start that follows it.
        self.ejected_until = min(self.ejected_until, now)
        return True

    def probe_failed(self, settings: HealthSettings) -> bool:
        """Returns whether it should now be marked down."""
        self._contrary_probes += 1
        return not self.is_reachable or self._contrary_probes >= settings.fall

    def mark_down(self, reason: str) -> bool:
        changed = self.is_reachable or not self.was_probed
        self.is_reachable, self.was_probed = False, True
        self.reason, self._contrary_probes = reason, 0
        return changed

    def record_failure(self, reason: str, began: float, now: float) -> bool:
        """Count a failed attempt, which began at `began`, against the backend."""
        if not self.is_reachable or began < max(self.up_since, self.ejected_until):
            return False  # late failures from the same outage do not lengthen it
        self._failures += 1
        if self._failures < FAILURES_TO_EJECT and self.slow_start_limit is None:
            return False
        if now - self.ejected_until > _BACKOFF_RESET_AFTER:
            self._ejections = 0
        length = min(_FIRST_EJECTION * 2**self._ejections, _LONGEST_EJECTION)
        self._ejections = min(self._ejections + 1, 10)
        self.ejected_until, self.reason = now + length, reason
        self.slow_start_limit, self._failures = 1, 0
        return True

    def succeeded(self, now: float) -> None:
        self._failures = 0
        if self.slow_start_limit is not None and now >= self.ejected_until:
            limit = self.slow_start_limit + 1
            self.slow_start_limit = limit if limit <= _SLOW_START_END else None


class Penalties:
    """The reasons to keep calls off one runner while another can take them."""

    def __init__(self) -> None:
        self.pending_failures = 0
        """Failures here whose calls are still being tried elsewhere."""
        self.gave_garbage = False
        self.is_hung = False
        self.load_failure = ""
        """Why it last could not load with its usual options, until it next answers."""
        self.is_suspect = False
        """Callers keep giving up on it, and a test request has yet to show whether it is hung."""
        self.unanswered_since = 0.0
        self._unanswered = 0
        self.strikes = 0
        """Failures since its last success that were its own fault."""
        self.last_success = -1.0
        self.avoided_until = 0.0
        self._cool_until = 0.0
        self._avoided_options = LoadOptions()
        self._avoidances = 0

    def apply_to(self, options: LoadOptions, now: float) -> bool:
        if self.pending_failures >= FAILURES_TO_EJECT or now < self._cool_until or self.is_suspect:
            return True
        # One client's huge context must not keep everyone else off the model.
        return now < self.avoided_until and self._avoided_options in (options, LoadOptions())

    def went_unanswered(self, asked: float) -> bool:
        """Returns whether that has happened several times in a row."""
        if not self._unanswered:
            self.unanswered_since = asked
        self._unanswered += 1
        return self._unanswered >= FAILURES_TO_EJECT

    def answered(self) -> None:
        self._unanswered, self.is_hung, self.is_suspect = 0, False, False

    def cool_down(self, until: float) -> None:
        """One that refuses at once always looks free, and would use up the retry budget."""
        self._cool_until = until

    def avoid(self, options: LoadOptions, now: float) -> None:
        if now >= self.avoided_until:
            length = min(_FIRST_AVOIDANCE * 2**self._avoidances, _LONGEST_AVOIDANCE)
            self.avoided_until, self._avoided_options = now + length, options
            self._avoidances = min(self._avoidances + 1, 10)

    def succeeded(self, options: LoadOptions, now: float) -> None:
        self.last_success, self.strikes, self.gave_garbage, self.load_failure = now, 0, False, ""
        if self._avoidances and options == self._avoided_options:
            self.avoided_until, self._avoidances = 0, 0
