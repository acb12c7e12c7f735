"""Whether, and where, a call is tried again. It does no I/O, and is told the time."""

from dataclasses import dataclass
from itertools import chain
from math import inf

from app.fleet.catalog import Catalog, Plan
from app.protocol import continuation
from app.protocol.errors import REPEATED_ITSELF, ApiError
from app.protocol.faults import Fault
from app.protocol.requests import has_grammar
from app.protocol.servers import ServerKind
from app.protocol.translation import rerank
from app.relay.call import Call
from app.relay.delivery import Delivery
from app.relay.outcomes import Failure, Reply, Why, Yielded
from app.relay.overflow import ContextSearch
from app.runtime.budget import Budget
from app.scheduling.demand import Constraints, Demand
from app.scheduling.state import Lease
from app.settings.schema import RetrySettings

_SAME_AGAIN = (
    Fault.MISSING,
    Fault.BUSY,
    Fault.LOAD,
    Fault.UNEXPLAINED,
    Fault.UNREACHABLE,
    Fault.GARBAGE,
)
"""Asking the same backend again at once would give the same result."""
_DEAD_BACKEND = (Fault.UNREACHABLE, Fault.BROKEN, Fault.FROZEN)
_PASSED_ON = (Fault.CLIENT, Fault.MISSING, Fault.UNSUPPORTED, Fault.TOO_LONG, Fault.BUSY)
"""If no backend does better, the client is best told in the backend's own words."""
_DECLINED = (Fault.BUSY, Fault.LOAD, Fault.MISSING, Fault.UNEXPLAINED)
_MOST_REFUSALS = 10
_SAME_OUTAGE_WITHIN = 1.0
_MOST_PREEMPTIONS = 3
_MOST_CRASHES = 2
"""A request that crashes two runners, or gets garbage from both, is probably the cause."""


@dataclass(slots=True, eq=False)
class TargetState:
    """One model that may answer a call, and what has failed with it so far."""

    model: str
    constraints: Constraints
    is_fallback: bool
    failures: int = 0
    crashes: int = 0
    search: ContextSearch | None = None

    @property
    def may_cut(self) -> bool:
        return self.search is not None and self.search.may_cut

    @property
    def as_fallback(self) -> str:
        """Its name, or nothing if it is the model that was asked for."""
        return self.model if self.is_fallback else ""

    def avoid(self, backend: str) -> None:
        self.constraints = self.constraints._replace(tried=self.constraints.tried | {backend})

    def bar(self, backend: str) -> None:
        self.constraints = self.constraints._replace(barred=self.constraints.barred | {backend})

    def is_spent(self, attempts: int) -> bool:
        return self.failures >= attempts or self.crashes >= _MOST_CRASHES


class RetryPolicy:
    """One call's progress through its attempts."""

    def __init__(
        self, call: Call, plan: Plan, delivery: Delivery, catalog: Catalog, budget: Budget
    ):
        self._call = call
        self._delivery = delivery
        self._catalog = catalog
        self._budget = budget
        self.plan = plan
        self.targets = [TargetState(*each, index > 0) for index, each in enumerate(plan.targets)]
        """The models that are still worth an attempt, the preferred one first."""
        self.fallback_after = plan.fallback_after
        self.attempts = 0
        self.waited = 0.0
        self.may_wait_out_outage = False
        """It has been queued, or a backend died under it. Only such a call waits out an outage."""
        self.why = ""
        """Set while the scheduler, and not a failure, is the reason for another attempt."""
        self._preemptions = self._refusals = 0
        if call.build:
            del self.targets[1:]
            self.targets[0].constraints = self.targets[0].constraints._replace(build=call.build)
        self._is_retry_unbudgeted = True
        self._was_interrupted = self._was_crowded = self._is_out_of_attempts = False
        self._failure: Failure | None = None
        self._too_long: Failure | None = None
        self._failed_on = ""
        self._broke_at = -inf

    def demands(self, waits_until: float = 0) -> dict[Demand, TargetState]:
        call, request = self._call, self._call.request
        retried_since = call.trace.context.started if self.attempts else None
        return {
            Demand(
                target.constraints,
                call.client,
                call.priority,
                request.prompt,
                request.max_tokens,
                request.route.answers_in_tokens,
                call.first_queued_at or retried_since,
                call.user,
                request.streams,
                self._preemptions < _MOST_PREEMPTIONS,
                request.keeps_briefly,
                target.may_cut or self._delivery.has_begun,
                self._was_crowded,
                waits_until,
            ): target
            for target in self.targets
        }

    def outage_ends(self, grace: float) -> float:
        """Until when to wait for a holder that is down or draining. Zero if there is none."""
        holding = self._catalog.pool.holding
        absent = [*chain(*(holding(t.constraints, is_available=False) for t in self.targets))]
        self.may_wait_out_outage |= any(
            each.leases and not each.health.is_reachable for each in absent
        )
        if not self.may_wait_out_outage or self._call.request.is_lookup:
            return 0
        return max((backend.out_since + grace for backend in absent), default=0)

    def seek_room_again(self, now: float) -> bool:
        """The contexts that it was sent to have gone, so it is as if they had never been."""
        for target in (each for each in self.targets if not self._delivery.has_begun):
            wanted = target.constraints
            is_gone = not self._catalog.is_available(wanted._replace(barred=frozenset()))
            if target.search and is_gone:
                self._seek_room(target.search, target, now)
                return bool(self.targets) and target.constraints != wanted
        return False

    def after_yield(self, target: TargetState, lease: Lease, yielded: Yielded, now: float) -> None:
        why = yielded.why
        turn = self.targets.index(target) + (why is Why.FALLBACK_DUE)
        self.targets = self.targets[turn:] + self.targets[:turn]  # in case the first of them fail
        if why is Why.FALLBACK_DUE:
            self.waited += now - lease.granted
            return
        self._was_interrupted = True
        self.may_wait_out_outage, self.why = True, "resumed" if why is Why.PREEMPTED else "moved"
        if not lease.queued_upstream:  # it had its slot, and so will not settle for a fallback
            self._preemptions, self.fallback_after = self._preemptions + 1, None
        target.constraints = target.constraints._replace(
            preempted_on=lease.backend.name, moving_to=yielded.faster
        )
        if self._delivery.has_begun:
            self._keep_to_build(target, lease)

    def fallbacks_after(self, target: TargetState, lease: Lease) -> tuple[list[TargetState], float]:
        """The targets that follow this one, and when the first of them is due."""
        turn = self.targets.index(target) + 1
        patience = turn * (self.fallback_after or 0) - self.waited
        return self.targets[turn:], lease.granted + patience

    def after_failure(
        self,
        target: TargetState,
        lease: Lease,
        failure: Failure,
        settings: RetrySettings,
        now: float,
    ) -> None:
        """Raises ApiError if the call must end although a backend could still be asked."""
        self._failure, self._failed_on, self.why = failure, lease.backend.name, ""
        is_refused, self.fallback_after = failure.was_refused, self.plan.fallback_after
        self._was_interrupted |= failure.fault in (Fault.BROKEN, Fault.FROZEN)
        self.may_wait_out_outage |= failure.fault in (Fault.BROKEN, Fault.FROZEN, Fault.CRASH)
        self.may_wait_out_outage |= is_refused and bool(lease.backend.leases)  # it just died
        if failure.fault is Fault.CLIENT:
            self.targets = []
            return
        if self._delivery.has_begun:
            self._prepare_to_continue(target, lease, settings)
        if failure.fault is Fault.TOO_LONG and lease.runner:
            search = target.search = target.search or ContextSearch(self._call, self._catalog)
            search.was_too_long(lease.runner, target.constraints.options, failure.detail, now)
            self._too_long = failure
            self._seek_room(search, target, now)
            return
        if failure.fault is Fault.CROWDED and self._refusals < _MOST_REFUSALS:
            self._refusals, self._was_crowded = self._refusals + 1, True
            return
        if failure.was_not_tried or self._was_a_bad_guess(target, lease, failure):
            target.bar(lease.backend.name)
            if target.search and not self._catalog.can_be_served(target.constraints):
                self._seek_room(target.search, target, now)  # that context was of no use to it
            self.targets = [
                each for each in self.targets if self._catalog.can_be_served(each.constraints)
            ]
            return
        if is_refused and self._refusals < _MOST_REFUSALS:  # nothing was sent, and it is now down
            self._refusals += 1
            return
        may_retry_same, backend = self._call.attempts is not None, lease.backend.name
        if self._declined_to_take_over(lease, failure, may_retry_same):
            self._refusals += 1
            target.bar(backend)
        else:
            target.failures += not self._is_same_outage(target, lease, failure, now)
            is_barred = failure.fault in _SAME_AGAIN and not may_retry_same
            (target.bar if is_barred else target.avoid)(backend)
        if failure.fault is Fault.BROKEN:
            self._broke_at = now
        if not self._delivery.has_begun:
            # A schema can kill Ollama itself, and would go on to kill every other.
            has_killed = failure.fault is Fault.BROKEN and has_grammar(self._call.request)
            target.crashes += has_killed or failure.fault in (Fault.CRASH, Fault.GARBAGE)
        limit = self._call.attempts or settings.attempts
        self._is_out_of_attempts = target.failures >= limit and not may_retry_same
        self.targets = [each for each in self.targets if not each.is_spent(limit)]
        if not any(self._catalog.is_available(each.constraints) for each in self.targets):
            return  # it waits if a holder may come back, and otherwise ends
        if self._is_retry_unbudgeted and failure.fault in _DEAD_BACKEND:
            self._is_retry_unbudgeted = False
        elif not self._budget.spend(now):
            raise self._gave_up("too many requests are failing for this one to be retried")

    def final_reply(self) -> Reply:
        """Once no target is left: a backend's own error, or else it raises Corral's."""
        catalog, plan, failure = self._catalog, self.plan, self._failure
        if failure is None or (self.why and not self._delivery.has_begun):
            raise catalog.explain(self._call.request, plan)
        if failure.fault is Fault.CLIENT and (self._delivery.has_begun or not failure.reply):
            raise ApiError(500, f"backend {self._failed_on} {failure.cause}", detail=failure.detail)
        if self._delivery.has_begun:
            within = " within retries.attempts" * self._is_out_of_attempts
            raise self._gave_up(f"the answer was cut and no backend could continue it{within}")
        is_wrong_place = failure.fault in (Fault.MISSING, Fault.UNSUPPORTED)
        if is_wrong_place and (unavailable := catalog.holders_out(plan)):
            raise unavailable
        if is_wrong_place and self._call.request.route.reranks:
            raise ApiError(400, f"no backend can rerank with this model; {rerank.ADVICE}")
        if failure.reply and failure.fault in _PASSED_ON:
            return failure.reply
        if failure.fault is Fault.UNSUPPORTED:
            raise ApiError(400, f"backend {self._failed_on} {failure.cause}", detail=failure.detail)
        is_any_left = any(catalog.is_available(target.constraints) for target in plan.targets)
        if failure.fault in _DEAD_BACKEND and not is_any_left:
            raise catalog.explain(self._call.request, plan)
        raise self._gave_up(f"gave up at attempt {self.attempts}")

    def _seek_room(self, search: ContextSearch, target: TargetState, now: float) -> None:
        """A prompt that is too long costs no attempt, and is no reason for a fallback."""
        has_begun, self._was_interrupted = self._delivery.has_begun, True
        self._failure = self._too_long
        others = [each for each in self.targets if each is not target and target.is_fallback]
        has_others = any(self._catalog.is_available(each.constraints) for each in others)
        if wanted := search.next(target.constraints, not (has_begun or has_others), now):
            target.constraints, self.targets = wanted, self.targets if has_others else [target]
            self.why = "largest-context" if search.may_cut else "fits"
        elif has_others and not has_begun:
            self.targets, self.why = others, "fits"
        elif has_begun:
            raise self._gave_up("the answer was cut, and no backend's context can hold it")
        elif refusal := search.refusal():
            raise refusal
        else:
            self.targets = []

    def _was_a_bad_guess(self, target: TargetState, lease: Lease, failure: Failure) -> bool:
        """It was tried only in case its context was larger, so its failure is not the call's."""
        return (
            target.search is not None
            and target.search.is_guess(lease.runner)
            and failure.fault in (*_DECLINED, Fault.UNREACHABLE)
            and not self._delivery.has_begun
        )

    def _is_same_outage(
        self, target: TargetState, lease: Lease, failure: Failure, now: float
    ) -> bool:
        """If several machines fail at once under a stream, that counts as one attempt.

        A request that has had no answer yet gets no such credit: it may be what brings them down.
        """
        return (
            self._delivery.has_begun
            and failure.fault is Fault.BROKEN
            and now - self._broke_at < _SAME_OUTAGE_WITHIN
            and lease.backend.name not in target.constraints.tried
        )

    def _declined_to_take_over(self, lease: Lease, failure: Failure, may_retry_same: bool) -> bool:
        """That costs no attempt, or a death or a move would lose a call that another can answer."""
        return (
            (self._delivery.has_begun or (self._was_interrupted and not may_retry_same))
            and failure.fault in _DECLINED
            and not lease.chunks_received
            and self._refusals < _MOST_REFUSALS
        )

    def _prepare_to_continue(
        self, target: TargetState, lease: Lease, settings: RetrySettings
    ) -> None:
        if not settings.resume:
            raise self._gave_up("cut answers are not continued (retries.resume)")
        if lease.runner is None:
            raise self._gave_up("a cloud model's answer cannot be continued")
        request, transcript = self._call.request, self._delivery.transcript
        if reason := continuation.not_resumable_reason(request, transcript, lease.backend.server):
            raise self._gave_up(reason)
        if transcript.pieces and lease.backend.server.kind is ServerKind.OPENAI:
            raise self._gave_up("an OpenAI-compatible server's answer cannot be continued")
        if self._failure and self._failure.fault is Fault.GARBAGE:
            raise self._gave_up(REPEATED_ITSELF)
        self._keep_to_build(target, lease)

    def _keep_to_build(self, target: TargetState, lease: Lease) -> None:
        """A thought alone can start again on any build of the model."""
        if lease.runner and self._delivery.transcript.pieces:
            target.constraints = target.constraints._replace(build=lease.build)
        self.targets = [target]

    def _gave_up(self, why: str) -> ApiError:
        failure = self._failure
        assert failure
        message = f"{why}; backend {self._failed_on} {failure.cause}"
        return ApiError(504 if failure.fault is Fault.LATE else 502, message, detail=failure.detail)
