"""The path of every call: plan, wait for a slot, attempt, and on failure go round again."""

import asyncio
from dataclasses import replace
from time import monotonic

from app.errors import ApiError
from app.fleet.catalog import Plan
from app.ollama import continuation
from app.ollama.faults import Fault
from app.relay.attempt import Attempt
from app.relay.blame import FailureAttribution
from app.relay.buffers import UNCOUNTED
from app.relay.call import Call, Collector, Sink
from app.relay.delivery import Delivery
from app.relay.means import Means
from app.relay.outcomes import Failure, FallbackDue, Reply
from app.relay.retries import DEAD_BACKEND, TargetState
from app.relay.waiting import wait_for_lease
from app.relay.watchdog import Watchdog
from app.scheduling.backend import Backend
from app.scheduling.demand import Demand
from app.scheduling.runner import Lease
from app.telemetry.logs import log

_UNLOAD_TIMEOUT = 15.0
_PASSED_ON = (Fault.CLIENT, Fault.MISSING, Fault.BUSY)
"""If no backend does better, the client is best told in Ollama's own words."""


class Relay:
    def __init__(self, means: Means):
        self._means = means
        self.watchdog = Watchdog(means.scheduler.pool, means.settings)

    async def run(self, call: Call, sink: Sink) -> None:
        """Gives the sink a complete answer, or raises ApiError, perhaps in mid-stream."""
        means, record = self._means, call.record
        plan = await means.catalog.plan(call.request, call.labels, call.backend)
        if means.catalog.knows(model := plan.targets[0].constraints.model):
            record.model = model or ""
        if call.request.unloads and call.backend is None:
            await self._unload_everywhere(call, plan, sink)
            return
        means.budget.earn()
        delivery = Delivery(call, sink)
        reply = await RetryLoop(means, self.watchdog, call, plan, delivery).run()
        with means.buffers.reserve() as reservation:  # a slow client keeps a large reply in memory
            if not delivery.has_begun:
                reservation.grow_to(len(reply.body) - UNCOUNTED)
            await delivery.finish(reply)

    async def _unload_everywhere(self, call: Call, plan: Plan, sink: Sink) -> None:
        async def unload(backend: Backend) -> Collector | ApiError | None:
            pinned = replace(call, record=replace(call.record), backend=backend.name)
            pinned.attempts, pinned.attempt_timeout = 1, _UNLOAD_TIMEOUT
            try:
                await self.run(pinned, reply := Collector())
            except ApiError as error:  # no matter if it has died, and so has nothing loaded
                return error if backend.health.is_reachable else None
            return reply

        holders = self._means.catalog.holders(plan)
        results = await asyncio.gather(*map(unload, holders))
        call.record.backend = ",".join(backend.name for backend in holders)
        for error in results:
            if isinstance(error, ApiError):
                raise error
        if not (replies := [each for each in results if isinstance(each, Collector)]):
            raise self._means.catalog.explain(call.request, plan)
        worst = min(replies, key=lambda each: (each.status == 404, each.status == 200))
        await sink.reply(worst.status, worst.headers, worst.body)


class RetryLoop:
    """One call's way through its attempts."""

    def __init__(
        self, means: Means, watchdog: Watchdog, call: Call, plan: Plan, delivery: Delivery
    ):
        self._means = means
        self._watchdog = watchdog
        self._call = call
        self._plan = plan
        self._delivery = delivery
        self._targets = TargetState.of(plan.targets)
        self._has_free_move = True

    async def run(self) -> Reply:
        case, failure, winner = FailureAttribution(self._means.monitor), None, None
        try:
            while found := await self._find_slot():
                target, lease = found
                usage = None
                try:
                    reply = await self._attempt(target, lease)
                    winner, usage = lease, reply.usage
                    return reply
                except FallbackDue:
                    self._give_way(target, lease)
                    continue
                except Failure as error:
                    failure = error
                    case.note(lease, failure)
                finally:
                    self._means.scheduler.release(lease, monotonic(), usage)
                self._targets = self._retryable_targets(target, lease, failure)
        finally:
            case.close(winner)
        return self._final_error(failure)

    async def _find_slot(self) -> tuple[TargetState, Lease] | None:
        call, request, record = self._call, self._call.request, self._call.record
        demands = {
            Demand(
                target.constraints,
                call.client,
                call.priority,
                request.prompt,
                request.max_tokens,
                generates=request.route.answers_in_tokens,
                first_queued_at=call.first_queued_at
                or (record.started if record.attempts else None),
            ): target
            for target in self._targets
        }
        began = monotonic()
        try:
            lease = await wait_for_lease(self._means, [*demands], self._plan.fallback_after)
        finally:
            record.queue_seconds += monotonic() - began
        return (demands[lease.demand], lease) if lease else None

    async def _attempt(self, target: TargetState, lease: Lease) -> Reply:
        self._note_attempt(target, lease)
        request = self._call.request
        if target.model != request.model:
            request = request.for_model(target.model)
        attempt = Attempt(self._means, request, lease, self._delivery)
        self._watchdog.watch(attempt, self._targets, self._call.attempt_timeout)
        if fallback_after := self._plan.fallback_after:
            turn = self._targets.index(target) + 1
            due = lease.granted + turn * fallback_after - self._call.record.queue_seconds
            self._watchdog.give_way(attempt, self._targets[turn:], due)
        try:
            return await attempt.run()
        finally:
            self._watchdog.unwatch(attempt)

    def _give_way(self, target: TargetState, lease: Lease) -> None:
        """Its fallbacks go first, and it remains in case they fail."""
        turn = self._targets.index(target) + 1
        self._targets = self._targets[turn:] + self._targets[:turn]
        self._call.record.queue_seconds += monotonic() - lease.granted
        if lease.runner:
            lease.runner.slots.trial_gave_no_sign()

    def _note_attempt(self, target: TargetState, lease: Lease) -> None:
        record, metrics = self._call.record, self._means.metrics
        record.backend, record.why = lease.backend.name, lease.why
        record.model = target.constraints.model or ""
        record.degraded = f"fallback={target.model}" if target.is_fallback else ""
        if target.is_fallback and not target.failures:
            metrics.fallbacks.labels(record.model).inc()
        if record.attempts:
            counter = metrics.continuations if self._delivery.has_begun else metrics.retries
            counter.labels(record.model).inc()
        record.attempts += 1

    def _retryable_targets(
        self, failed: TargetState, lease: Lease, failure: Failure
    ) -> list[TargetState]:
        """The models that are still worth another attempt."""
        if failure.fault is Fault.CLIENT:
            return []
        means, backend, targets = self._means, lease.backend.name, self._targets
        means.metrics.failures.labels(backend, failure.fault.value).inc()
        log.debug("request %s: backend %s %s", self._call.record.id, backend, failure.cause)
        failed.failed_on(backend, failure.fault, insists=self._call.attempts is not None)

        retries = means.settings.current.retries
        if self._delivery.has_begun:
            if not retries.resume:
                raise self._gave_up(failure, "cut answers are not continued (retries.resume)")
            if lease.runner is None:
                raise self._gave_up(failure, "a cloud model's answer cannot be continued")
            if not_resumable_reason := continuation.not_resumable_reason(
                self._call.request, self._delivery.transcript
            ):
                raise self._gave_up(failure, not_resumable_reason)
            failed.constraints = failed.constraints._replace(digest=lease.runner.info.digest)
            targets = [failed]

        targets = [
            each for each in targets if not each.is_spent(self._call.attempts or retries.attempts)
        ]
        if not any(means.catalog.is_available(each.constraints) for each in targets):
            return []
        if self._has_free_move and failure.fault in DEAD_BACKEND:
            self._has_free_move = False
        elif not means.budget.spend(monotonic()):
            raise self._gave_up(failure, "too many requests are failing for this one to be retried")
        return targets

    def _final_error(self, failure: Failure | None) -> Reply:
        catalog, plan = self._means.catalog, self._plan
        if failure is None:
            raise catalog.explain(self._call.request, plan)
        if self._delivery.has_begun:
            raise self._gave_up(failure, "the answer was cut and no backend could continue it")
        if failure.fault is Fault.MISSING and (unavailable := catalog.holders_out(plan)):
            raise unavailable
        if failure.reply and failure.fault in _PASSED_ON:
            return failure.reply
        if failure.fault is Fault.UNREACHABLE and not any(
            catalog.is_available(target.constraints) for target in plan.targets
        ):
            raise catalog.explain(self._call.request, plan)
        raise self._gave_up(failure, f"gave up at attempt {self._call.record.attempts}")

    def _gave_up(self, failure: Failure, why: str) -> ApiError:
        message = f"{why}; backend {self._call.record.backend} {failure.cause}"
        return ApiError(504 if failure.fault is Fault.LATE else 502, message, detail=failure.detail)
