"""The last link of the chain: plan, wait for a slot, attempt, and on failure go round again."""

import asyncio
from functools import partial
from time import monotonic

from app.fleet.catalog import Catalog
from app.fleet.monitor import Monitor
from app.ollama.faults import Fault
from app.relay.attempt import Attempt
from app.relay.buffers import UNCOUNTED, Buffers
from app.relay.call import Call, Collector, Sink
from app.relay.delivery import Delivery
from app.relay.holder import AttemptHolder, Copy
from app.relay.outcomes import Displaced, Failure, FallbackDue, Overtaken, Reply
from app.relay.retries import RetryBudget, RetryState, TargetState
from app.relay.waiting import LeaseQueue
from app.relay.watchdog import Progress, Watchdog, log_ejection
from app.scheduling.attribution import PendingFailure
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.telemetry.metrics import Metrics
from app.telemetry.trace import Trace
from app.upstream.drivers import Drivers
from app.upstream.errors import Unreachable


class Relay:
    def __init__(
        self,
        *,
        catalog: Catalog,
        queue: LeaseQueue,
        scheduler: Scheduler,
        watchdog: Watchdog,
        monitor: Monitor,
        drivers: Drivers,
        buffers: Buffers,
        metrics: Metrics,
        settings: SettingsRef,
    ):
        self._catalog = catalog
        self._queue = queue
        self._scheduler = scheduler
        self._watchdog = watchdog
        self._monitor = monitor
        self._drivers = drivers
        self._buffers = buffers
        self._metrics = metrics
        self._settings = settings
        self._budget = RetryBudget()
        self._waiting = 0
        """Calls that want a slot. The queue is empty for an instant when an outage begins."""

    async def run(self, call: Call, sink: Sink) -> None:
        """Gives the sink a complete answer, or raises ApiError, perhaps in mid-stream."""
        plan = await self._catalog.plan(call.request, call.labels, call.backend)
        if self._catalog.knows(model := plan.targets[0].constraints.model):
            call.trace.model_resolved(model or "")
        self._budget.earn()
        delivery = Delivery(call.trace, sink)
        retries = RetryState(call, plan, delivery, self._catalog, self._budget)
        reply = await self._attempt_until_answered(call, retries, delivery)
        with self._buffers.reserve() as reservation:  # a slow client keeps a reply in memory
            if not delivery.has_begun:
                reservation.grow_to(len(reply.body) - UNCOUNTED)
            await delivery.finish(reply)

    async def _attempt_until_answered(
        self, call: Call, retries: RetryState, delivery: Delivery
    ) -> Reply:
        scheduler, winner = self._scheduler, None
        pending: list[PendingFailure] = []
        try:
            while found := await self._wait_for_slot(call, retries):
                target, lease = found
                try:
                    reply, winner = await self._attempt(
                        call, retries, delivery, target, lease, pending
                    )
                    return reply
                except FallbackDue:
                    call.trace.waited(waited := monotonic() - lease.granted)
                    retries.prefer_fallbacks(target, waited)
                except Displaced as displaced:
                    self._count_displacement(lease, displaced)
                    retries.displaced(target, lease, displaced.is_too_slow)
                except Failure as failure:
                    retries.attempt_failed(target, lease, failure, self._settings.current)
        finally:
            for backend in scheduler.call_ended(pending, winner, monotonic()) if pending else ():
                log_ejection(backend, monotonic())
        return retries.final_reply()

    async def _wait_for_slot(
        self, call: Call, retries: RetryState
    ) -> tuple[TargetState, Lease] | None:
        demands, began = retries.demands(), monotonic()
        self._waiting += 1

        def before_waiting() -> None:
            call.request.release()
            if call.check_key and not retries.attempts:
                call.check_key()

        acquire = partial(self._queue.acquire, before_waiting=before_waiting)
        try:
            lease, was_queued = await acquire([*demands], retries.plan.fallback_after)
            # A newcomer joins those who are already waiting out an outage.
            retries.is_accepted |= was_queued or self._waiting > 1
            grace = self._settings.current.queue.outage_grace
            while not lease and (until := retries.outage_ends(grace)) > monotonic():
                demands = retries.demands(waits_until=until)
                lease, _ = await acquire([*demands], fallback_after=0, since=began)
        finally:
            self._waiting -= 1
            call.trace.waited(waited := monotonic() - began)
            retries.waited += waited
        return (demands[lease.demand], lease) if lease else None

    async def _attempt(
        self,
        call: Call,
        retries: RetryState,
        delivery: Delivery,
        target: TargetState,
        lease: Lease,
        pending: list[PendingFailure],
    ) -> tuple[Reply, Lease]:
        """Releases the lease however it ends. Returns the reply, and the lease that gave it."""
        scheduler, holder = self._scheduler, None
        self._note_routing(call, retries, delivery, target, lease)
        progress = Progress(lease, call.request.is_lookup, retries.targets, call.attempt_timeout)
        progress.may_go_silent = call.request.has_tools
        if retries.plan.fallback_after:
            progress.fallbacks, progress.fallback_due = retries.fallbacks_after(target, lease)
        attempt = self._new_attempt(progress, delivery)
        try:
            if call.check_key and not delivery.has_begun:
                call.check_key()
            if call.check_quota and retries.attempts == 1:  # it may have been spent during the wait
                call.check_quota()
            request = call.choose_request(lease) if call.choose_request else call.request
            request = request.for_model(target.model)
            may_resume = self._settings.current.retries.resume
            holder = AttemptHolder(attempt, request, delivery, may_resume, self._start_copy)
            scheduler.attempt_began(lease, holder)
            self._watchdog.watch(progress)
            if request.received is None and request.size > UNCOUNTED:
                attempt.holds_copy_of_body(request.size)
            return await attempt.run(request, call.choose_slot), lease
        except Overtaken as first:
            scheduler.overtaken(lease, first.usage, monotonic())
            call.trace.routed(first.lease.backend.name, "hedge", target.as_fallback)
            return first.reply, first.lease
        except FallbackDue:
            scheduler.abandoned_while_ahead(lease)
            raise
        except Failure as failure:
            pending += self._report_failure(call, lease, failure)
            raise
        except asyncio.CancelledError:
            scheduler.caller_gave_up(lease, monotonic())
            attempt.caller_left()
            raise
        finally:
            if holder and holder.copy:
                holder.copy.give_way()
            self._watchdog.unwatch(progress)
            scheduler.release(lease, monotonic(), attempt.usage)
            call.trace.attempt_ended(attempt.result())
            if lease.is_cold:  # to learn what had to make room for it
                self._monitor.list_loaded_now(lease.backend)

    def _new_attempt(self, progress: Progress, delivery: Delivery) -> Attempt:
        driver = self._drivers.of(progress.lease.backend)
        return Attempt(progress, delivery, driver, self._scheduler, self._buffers)

    def _start_copy(self, original: AttemptHolder, lease: Lease) -> Copy:
        trace = original.delivery.trace
        unseen = Delivery(Trace(trace.context), Collector())
        attempt = self._new_attempt(Progress(lease, is_lookup=False, targets=()), unseen)

        def release() -> None:
            self._scheduler.release(lease, monotonic(), attempt.usage)
            trace.attempt_ended(attempt.result())
            self._metrics.hedges(trace.model, "won" if attempt.usage else "lost").inc()

        copy = Copy(original, attempt, self._queue.confirm, release)
        self._scheduler.attempt_began(lease, copy)
        return copy

    def _note_routing(
        self, call: Call, retries: RetryState, delivery: Delivery, target: TargetState, lease: Lease
    ) -> None:
        model = target.constraints.model or ""
        call.trace.model_resolved(model)
        call.trace.routed(lease.backend.name, retries.why or lease.why, target.as_fallback)
        if target.is_fallback and not target.failures and not retries.why:
            self._metrics.fallbacks(model).inc()
        if retries.attempts and not retries.why:
            counter = self._metrics.continuations if delivery.has_begun else self._metrics.retries
            counter(model).inc()
        retries.attempts += 1

    def _count_displacement(self, lease: Lease, displaced: Displaced) -> None:
        model = lease.demand.constraints.model or ""
        if displaced.is_too_slow:
            self._metrics.hedges(model, "moved").inc()
        else:
            self._metrics.preemptions(model).inc()

    def _report_failure(self, call: Call, lease: Lease, failure: Failure) -> list[PendingFailure]:
        """Returns it if only the call's end can tell whose fault it was."""
        backend, now = lease.backend, monotonic()
        if failure.lacks_route:
            self._scheduler.route_was_missing(backend, call.request.route.path)
        if failure.fault is Fault.CLIENT or failure.was_not_tried:
            return []
        self._metrics.failures(backend.name, failure.fault.value).inc()
        log.debug("request %s: backend %s %s", call.trace.context.id, backend.name, failure.cause)
        if isinstance(failure.__cause__, Unreachable):
            if self._scheduler.connection_failed(backend, failure.cause, now):
                log.warning("backend %s is down: it %s", backend.name, failure.cause)
        elif failure.fault in (Fault.UNREACHABLE, Fault.BROKEN, Fault.MISSING):
            self._monitor.probe_now(backend)
        pending = self._scheduler.attempt_failed(lease, failure.fault, failure.cause, now)
        return [pending] if pending else []
