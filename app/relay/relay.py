"""The last link of the chain: plan, wait for a slot, attempt, and on failure go round again."""

from time import monotonic

from app.fleet.catalog import Catalog
from app.fleet.monitor import Monitor
from app.ollama.faults import Fault
from app.relay.attempt import Attempt
from app.relay.buffers import UNCOUNTED, Buffers
from app.relay.call import Call, Sink
from app.relay.delivery import Delivery
from app.relay.outcomes import Failure, FallbackDue, Reply
from app.relay.retries import RetryBudget, RetryState, TargetState
from app.relay.waiting import LeaseQueue
from app.relay.watchdog import Progress, Watchdog, log_ejection
from app.scheduling.attribution import PendingFailure
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease
from app.settings import SettingsRef
from app.telemetry.logs import log
from app.telemetry.metrics import Metrics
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
                attempt = self._begin_attempt(call, retries, delivery, target, lease)
                try:
                    reply = await attempt.run(call.request.for_model(target.model))
                    winner = lease
                    return reply
                except FallbackDue:
                    scheduler.abandoned_while_ahead(lease)
                    call.trace.waited(waited := monotonic() - lease.granted)
                    retries.prefer_fallbacks(target, waited)
                    continue
                except Failure as error:
                    failure = error
                    pending += self._report_failure(call, lease, failure)
                finally:
                    self._watchdog.unwatch(attempt.progress)
                    scheduler.release(lease, monotonic(), attempt.usage)
                    call.trace.attempt_ended(attempt.result())
                retries.attempt_failed(target, lease, failure, self._settings.current.retries)
        finally:
            for backend in scheduler.call_ended(pending, winner, monotonic()) if pending else ():
                log_ejection(backend, monotonic())
        return retries.final_reply()

    async def _wait_for_slot(
        self, call: Call, retries: RetryState
    ) -> tuple[TargetState, Lease] | None:
        demands, began = retries.demands(), monotonic()
        try:
            lease = await self._queue.acquire([*demands], retries.plan.fallback_after)
        finally:
            call.trace.waited(waited := monotonic() - began)
            retries.waited += waited
        return (demands[lease.demand], lease) if lease else None

    def _begin_attempt(
        self, call: Call, retries: RetryState, delivery: Delivery, target: TargetState, lease: Lease
    ) -> Attempt:
        model = target.constraints.model or ""
        call.trace.model_resolved(model)
        call.trace.routed(lease.backend.name, lease.why, target.model * target.is_fallback)
        if target.is_fallback and not target.failures:
            self._metrics.fallbacks.labels(model).inc()
        if retries.attempts:
            counter = self._metrics.continuations if delivery.has_begun else self._metrics.retries
            counter.labels(model).inc()
        retries.attempts += 1

        progress = Progress(lease, call.request.is_lookup, retries.targets, call.attempt_timeout)
        progress.may_go_silent = call.request.has_tools
        if retries.plan.fallback_after:
            progress.fallbacks, progress.fallback_due = retries.fallbacks_after(target, lease)
        self._watchdog.watch(progress)
        driver = self._drivers.of(lease.backend)
        return Attempt(progress, delivery, driver, self._scheduler, self._buffers)

    def _report_failure(self, call: Call, lease: Lease, failure: Failure) -> list[PendingFailure]:
        """Returns it if only the call's end can tell whose fault it was."""
        backend, now = lease.backend, monotonic()
        if failure.lacks_route:
            self._scheduler.route_was_missing(backend, call.request.route.path)
        if failure.fault is Fault.CLIENT or failure.lacks_route:
            return []
        self._metrics.failures.labels(backend.name, failure.fault.value).inc()
        log.debug("request %s: backend %s %s", call.trace.context.id, backend.name, failure.cause)
        if isinstance(failure.__cause__, Unreachable):
            if self._scheduler.connection_failed(backend, failure.cause, now):
                log.warning("backend %s is down: it %s", backend.name, failure.cause)
        elif failure.fault in (Fault.UNREACHABLE, Fault.BROKEN, Fault.MISSING):
            self._monitor.probe_now(backend)
        pending = self._scheduler.attempt_failed(lease, failure.fault, failure.cause, now)
        return [pending] if pending else []
