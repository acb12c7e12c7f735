"""The end of the chain: one object takes a call through its attempts, to an answer or an error."""

import asyncio
from dataclasses import dataclass, field, replace
from time import monotonic

from app.fleet.catalog import Catalog, Plan
from app.fleet.health_checker import log_down
from app.fleet.monitor import Monitor
from app.protocol.continuation import is_sure_to_continue
from app.protocol.errors import ApiError
from app.protocol.faults import Fault
from app.protocol.overflow import plainly_fits, unforeseen_tokens
from app.protocol.requests import Request
from app.relay.attempt import Attempt
from app.relay.buffers import UNCOUNTED, Buffers
from app.relay.call import Call, ClientGone, Collector, Sink
from app.relay.delivery import Delivery
from app.relay.outcomes import Failure, Outcome, Reply, Why, Yielded
from app.relay.retries import RetryPolicy, TargetState
from app.relay.waiting import LeaseQueue, Waiter
from app.relay.watchdog import Activity, Watchdog, log_ejection
from app.runtime.budget import Budget
from app.scheduling.demand import Demand
from app.scheduling.health.blame import PendingFailure
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Backend, Lease, Runner
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.telemetry.metrics import Metrics
from app.telemetry.results import TRUNCATED
from app.telemetry.trace import Trace
from app.upstream.drivers import Drivers


@dataclass(kw_only=True)
class Relay:
    """What all calls share."""

    catalog: Catalog
    queue: LeaseQueue
    scheduler: Scheduler
    watchdog: Watchdog
    monitor: Monitor
    drivers: Drivers
    buffers: Buffers
    metrics: Metrics
    settings: SettingsRef
    retry_budget: Budget = field(default_factory=lambda: Budget(0.2, most=100, per_second=10))

    async def run(self, call: Call, sink: Sink) -> None:
        """Gives the sink a complete answer, or raises ApiError, perhaps in mid-stream."""
        plan = await self.catalog.plan(call.request, call.labels, call.backend)
        if self.catalog.knows(model := plan.targets[0].constraints.model):
            call.trace.model_resolved(model or "")
        self.retry_budget.earn()
        delivery = Delivery(call.trace, sink)
        reply = await CallRun(self, call, plan, delivery).until_answered()
        with self.buffers.reserve() as reservation:  # a slow client keeps a reply in memory
            if not delivery.has_begun:
                reservation.grow_to(len(reply.body) - UNCOUNTED)
            await delivery.finish(reply)


class CallRun:
    """It owns the call's leases. It has two attempts at once only while it is hedged."""

    _request: Request
    _target: TargetState

    def __init__(self, relay: Relay, call: Call, plan: Plan, delivery: Delivery):
        self._relay = relay
        self._scheduler = relay.scheduler
        self._call = call
        self._delivery = delivery
        self._retries = RetryPolicy(call, plan, delivery, relay.catalog, relay.retry_budget)
        self._attempts: dict[Lease, Attempt] = {}
        """Those that are running, the first before its hedge."""
        self._hedge: tuple[Attempt, asyncio.Task[Outcome | None]] | None = None
        self._pending: list[PendingFailure] = []

    async def until_answered(self) -> Reply:
        retries, winner = self._retries, None
        try:
            while lease := await self._wait_for_slot():
                lease, outcome = await self._attempt(lease)
                if isinstance(outcome, Reply):
                    winner = lease
                    return outcome
                if not self._delivery.has_begun:
                    self._call.trace.not_degraded(TRUNCATED)
                if isinstance(outcome, Failure):
                    if outcome.fault is Fault.TOO_LONG:  # the listing now shows its context
                        await self._relay.monitor.await_loaded(lease.backend)
                    settings = self._relay.settings.current.retries
                    retries.after_failure(self._target, lease, outcome, settings, monotonic())
                else:
                    self._note_yield(lease, outcome.why)
                    retries.after_yield(self._target, lease, outcome, monotonic())
        finally:
            judge, pending = self._scheduler.health.call_ended, self._pending
            for backend in judge(pending, winner, monotonic()) if pending else ():
                log_ejection(backend, monotonic())
        return retries.final_reply()

    def can_stop(self, lease: Lease) -> bool:
        if not self._delivery.has_begun:
            return True
        request, transcript, server = self._request, self._delivery.transcript, lease.backend.server
        may_resume = self._relay.settings.current.retries.resume and server.can_render
        # Frames that are being written are in the transcript, but not yet the client's.
        if not (may_resume and lease.runner) or self._attempts[lease].activity.is_writing:
            return False
        room = lease.runner.certain_context(request.options) - transcript.tokens
        return is_sure_to_continue(request, transcript, server) and plainly_fits(request, room)

    def stop(self, lease: Lease, faster: Runner | None = None) -> None:
        if lease.is_hedge and self._hedge:
            self._drop_hedge()
        else:
            why = Why.PAUSED if lease.backend.is_paused else Why.PREEMPTED
            yielded = Yielded(Why.TOO_SLOW, faster.backend.name) if faster else Yielded(why)
            self._attempts[lease].activity.scope.interrupt(yielded)

    def hedge(self, lease: Lease) -> None:
        attempt = self._new_attempt(lease, Delivery(Trace(self._call.trace.context), Collector()))
        self._hedge = attempt, asyncio.create_task(self._run_hedge(attempt))
        self._hedge[1].add_done_callback(lambda _: self._end(attempt))  # even if it never starts

    async def _wait_for_slot(self) -> Lease | None:
        call, retries, began = self._call, self._retries, monotonic()
        queue, demands = self._relay.queue, retries.demands()

        def before_waiting() -> None:
            call.request.release()
            if call.check_key and not retries.attempts:
                call.check_key()

        try:
            with Waiter(queue, before_waiting, call.is_admitted or bool(retries.why)) as waiter:
                lease = await waiter.acquire([*demands], retries.fallback_after)
                # A newcomer joins those who are already waiting out an outage.
                retries.may_wait_out_outage |= waiter.has_waited or len(queue.waiters) > 1
                if not lease:
                    lease, demands = await self._wait_for_absent(waiter)
        finally:
            call.trace.waited(waited := monotonic() - began)
            retries.waited += waited
        if lease:
            self._target = demands[lease.demand]
        return lease

    async def _wait_for_absent(
        self, waiter: Waiter
    ) -> tuple[Lease | None, dict[Demand, TargetState]]:
        """No backend can take it now. One may be woken, or be about to come back."""
        retries, woken, waker = self._retries, set[Backend](), self._relay.catalog.waker
        is_new = not (waiter.has_waited or self._call.is_admitted or retries.attempts)
        if is_new and any(waker.wakeable(each.constraints) for each in retries.targets):
            self._relay.queue.refuse_if_full()
        grace = self._relay.settings.current.queue.outage_grace
        while True:
            began, wanted = monotonic(), [each.constraints for each in retries.targets]
            wakes_by = waker.wake_for(wanted, woken)
            if (until := wakes_by or retries.outage_ends(grace)) <= began:
                if any(map(waker.failure, woken)) or not retries.seek_room_again(began):
                    return None, {}
                until = 0
            demands = retries.demands(waits_until=until)
            for demand in demands if wakes_by else ():
                demand.keep_place(since=waiter.began)
            try:
                if lease := await waiter.acquire([*demands], fallback_after=0):
                    return lease, demands
            finally:
                if wakes_by:
                    up = [e.health.up_since for e in woken if e.health.up_since >= began]
                    self._call.trace.waited_for_wake(min(up, default=monotonic()) - began)

    async def _attempt(self, lease: Lease) -> tuple[Lease, Outcome]:
        """Returns its hedge's lease and outcome instead, if that won or outlived it."""
        call, attempt = self._call, self._new_attempt(lease, self._delivery)
        try:
            self._begin(attempt)
            outcome = await self._run(attempt)
            is_final = isinstance(outcome, Reply) or self._delivery.has_begun
            if self._hedge and not is_final:
                hedge, task = self._hedge
                if isinstance(outcome, Yielded) and outcome.why is Why.HEDGE_WON:
                    self._scheduler.estimates.was_too_slow(lease, monotonic(), hedge.usage)
                self._scheduler.hedge_promoted(hedge.lease)
                self._end(attempt)
                if isinstance(second := await task, Reply | Yielded):
                    call.trace.routed(hedge.lease.backend.name, "hedge", self._target.as_fallback)
                    return hedge.lease, second
            return lease, outcome
        finally:
            self._drop_hedge()
            self._end(attempt)

    def _new_attempt(self, lease: Lease, delivery: Delivery) -> Attempt:
        relay, call = self._relay, self._call
        activity = Activity(
            lease, call.request.is_lookup, self._retries.targets, call.attempt_timeout
        )
        activity.may_go_silent = call.request.has_tools
        driver = relay.drivers.of(lease.backend)
        self._attempts[lease] = Attempt(activity, delivery, driver, relay.scheduler, relay.buffers)
        return self._attempts[lease]

    def _begin(self, attempt: Attempt) -> None:
        call, retries, target, lease = self._call, self._retries, self._target, attempt.lease
        metrics, activity = self._relay.metrics, attempt.activity
        model = target.constraints.model or ""
        call.trace.model_resolved(model)
        call.trace.routed(lease.backend.name, retries.why or lease.why, target.as_fallback)
        if target.is_fallback and not target.failures and not retries.why:
            metrics.fallbacks(model).inc()
        if retries.attempts and not retries.why:
            (metrics.continuations if self._delivery.has_begun else metrics.retries)(model).inc()
        if retries.fallback_after:
            activity.fallbacks, activity.fallback_due = retries.fallbacks_after(target, lease)
        # Either may have run out during the wait. Work that Corral itself stopped goes on.
        if call.check_key and not (self._delivery.has_begun or retries.why):
            call.check_key()
        if call.check_quota and not retries.attempts:
            call.check_quota()
        retries.attempts += 1
        request = call.choose_request(lease) if call.choose_request else call.request
        self._request = request.for_model(target.model)
        call.trace.fields_ignored(attempt.driver.ignored(request))
        if target.may_cut:
            self._request = replace(self._request, may_be_cut=True)
            call.trace.degraded(TRUNCATED)

    async def _run(self, attempt: Attempt) -> Outcome:
        lease = attempt.lease
        self._scheduler.attempt_began(lease, self, monotonic())
        self._relay.watchdog.watch(attempt.activity)
        try:
            outcome = await attempt.run(self._request, self._call.choose_slot)
        except asyncio.CancelledError:
            if not lease.is_hedge:
                self._scheduler.health.caller_gave_up(lease, monotonic())
                attempt.has_caller_left = True
            raise
        if isinstance(outcome, Failure):
            self._report_failure(lease, outcome)
        elif lease.runner and attempt.usage and not lease.demand.is_partial:
            added = unforeseen_tokens(self._request, attempt.usage.prompt_tokens)
            self._scheduler.estimates.template_measured(lease.runner, added)
        return outcome

    async def _run_hedge(self, attempt: Attempt) -> Outcome | None:
        confirm = self._relay.queue.confirm
        try:
            is_ours = not confirm or await confirm(attempt.lease)
            outcome = await self._run(attempt) if is_ours else None
        except (ApiError, ClientGone):
            return None
        if attempt.delivery.has_begun or self._delivery.has_begun:  # a stream that nobody asked for
            attempt.usage = None
            return None
        self._end(attempt)
        for first in self._attempts.values() if isinstance(outcome, Reply) else ():
            first.activity.scope.interrupt(Yielded(Why.HEDGE_WON))
        return outcome

    def _drop_hedge(self) -> None:
        hedge, self._hedge = self._hedge, None
        if hedge:
            hedge[1].cancel()

    def _end(self, attempt: Attempt) -> None:
        lease, trace = attempt.lease, self._call.trace
        if self._attempts.pop(lease, None):
            self._relay.watchdog.unwatch(attempt.activity)
            self._scheduler.release(lease, monotonic(), attempt.usage)
            trace.attempt_ended(attempt.result())
            if lease.why == "hedge":
                self._relay.metrics.hedges(trace.model, "won" if attempt.usage else "lost").inc()
            if lease.is_cold:  # to learn what had to make room for it
                self._relay.monitor.list_loaded_now(lease.backend)

    def _note_yield(self, lease: Lease, why: Why) -> None:
        model = lease.demand.constraints.model or ""
        if why is Why.FALLBACK_DUE:
            self._scheduler.estimates.abandoned_upstream(lease)
            self._call.trace.waited(monotonic() - lease.granted)
        elif why is Why.TOO_SLOW:
            self._scheduler.estimates.was_too_slow(lease, monotonic())
            self._relay.metrics.hedges(model, "moved").inc()
        elif why is Why.PREEMPTED:
            self._relay.metrics.preemptions(model).inc()

    def _report_failure(self, lease: Lease, failure: Failure) -> None:
        backend, health, now = lease.backend, self._scheduler.health, monotonic()
        if failure.lacks_route:
            health.route_was_missing(backend, self._call.request.route.path)
        self._scheduler.estimates.attempt_failed(lease, failure.fault, now)
        if failure.fault is Fault.CLIENT or failure.was_not_tried:
            return
        self._relay.metrics.failures(backend.name, failure.fault.value).inc()
        log.debug(
            "request %s: backend %s %s", self._call.trace.context.id, backend.name, failure.cause
        )
        if failure.was_refused:
            if health.went_down(backend, failure.cause, now):
                log_down(backend)
        elif failure.fault in (Fault.UNREACHABLE, Fault.BROKEN, Fault.MISSING):
            self._relay.monitor.probe_now(backend)
        self._pending += health.attempt_failed(lease, failure.fault, failure.cause, now)
