"""The link of the chain that shares a large call for vectors between backends."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from dataclasses import replace
from functools import partial
from time import monotonic

from app.features.embeddings.merge import merge
from app.features.embeddings.pieces import Pieces
from app.fleet.catalog import Catalog
from app.protocol.errors import ApiError
from app.protocol.prompts import Prompt
from app.protocol.requests import Request
from app.protocol.routes import Kind
from app.relay.buffers import Buffers, Reservation
from app.relay.call import Call, Collector, Handler, Link, Sink
from app.runtime.tasks import task_group
from app.scheduling.demand import Constraints
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease, Runner
from app.telemetry.metrics import Metrics
from app.telemetry.trace import Trace

_MANY_TEXTS, _MANY_CHARACTERS = 32, 20_000
_WORKERS_A_SLOT = 2
"""One more than the slots, so that a server's work before the slot can overlap."""


class SplitEmbeddings(Link):
    def __init__(
        self,
        catalog: Catalog,
        scheduler: Scheduler,
        buffers: Buffers,
        metrics: Metrics,
    ):
        self._catalog = catalog
        self._scheduler = scheduler
        self._buffers = buffers
        self._metrics = metrics
        self._under_way: Counter[str] = Counter()
        """Large calls, by model."""

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        is_embedding = call.request.route.kind is Kind.EMBED
        is_wanted = is_embedding and self._scheduler.routing.split_embeddings
        if is_wanted and (texts := _texts_if_many(call.request)):
            return self._share(texts, call, sink)
        return self.next.run(call, sink)

    async def _share(self, texts: list[str], call: Call, sink: Sink) -> None:
        plan = await self._catalog.plan(call.request, call.labels, call.backend)
        wanted = plan.targets[0].constraints
        self._under_way[model := wanted.model or ""] += 1
        try:
            may_fall_back = len(plan.targets) > 1  # which only a whole call can do
            if may_fall_back or not await self._answer_in_pieces(texts, wanted, call, sink):
                await self.next.run(call, sink)
        finally:
            self._under_way -= Counter([model])

    async def _answer_in_pieces(
        self, texts: list[str], wanted: Constraints, call: Call, sink: Sink
    ) -> bool:
        """False if no build has two runners, or if it has gone and another may answer it all."""
        runners = _of_the_commonest_build(self._scheduler.pool.candidates(wanted, monotonic()))
        if len(runners) < 2:
            return False
        model, build = runners[0].model, runners[0].steady_build
        call.trace.model_resolved(model)
        self._metrics.split_calls(model).inc()
        with self._buffers.reserve() as reservation:
            pieces = Pieces(texts, runners, partial(self._calls_for, model))
            split = _Split(
                self.next, self._scheduler, replace(call, build=build), pieces, reservation
            )
            try:
                reply = await split.run(_WORKERS_A_SLOT * sum(e.slots.count for e in runners))
            except ApiError as error:
                call.trace.work_discarded()
                if error.status < 404 or self._catalog.is_available(wanted._replace(build=build)):
                    raise
                return False
            await _deliver(reply, split.first_backend, call, sink)
        return True

    def _calls_for(self, model: str) -> int:
        """The large ones under way, and the others that wait. Only pieces ask for a build."""
        queue = self._scheduler.queues.get(model)
        lanes = (
            (each for each in queue.lanes.values() if not each.constraints.build) if queue else ()
        )
        return self._under_way[model] + sum(len(each.tickets) for each in lanes)


class _Refused(Exception):
    def __init__(self, reply: Collector):
        self.reply = reply


class _Split:
    """Each worker queues like any call of its client's, and takes texts only once it has a slot.

    The first piece stands for the call: only it can find the queue full, time out or meet a quota.
    """

    _workers: asyncio.TaskGroup

    def __init__(
        self,
        relay: Handler,
        scheduler: Scheduler,
        call: Call,
        pieces: Pieces,
        reservation: Reservation,
    ):
        self._relay = relay
        self._scheduler = scheduler
        self._call = call
        self._pieces = pieces
        self._reservation = reservation
        self._bare = call.request.overriding({"input": []})
        self._waiting: dict[asyncio.Task[None], None] = {}
        self._replies: dict[int, Collector] = {}
        self._size = self._workers_to_come = 0
        self._began = monotonic()
        self.first_backend = ""

    async def run(self, workers: int) -> Collector:
        self._workers_to_come = workers - 1
        try:
            async with task_group() as self._workers:
                self._workers.create_task(self._work())
        except _Refused as refusal:
            return refusal.reply
        replies = [self._replies.pop(start) for start in sorted(self._replies)]
        bodies, seconds = [each.body for each in replies], monotonic() - self._began
        return Collector(200, replies[0].headers, merge(bodies, len(self._pieces.texts), seconds))

    async def _work(self) -> None:
        while self._pieces:
            await self._run_piece()

    async def _run_piece(self) -> None:
        task, piece, all_texts = asyncio.current_task(), None, self._pieces.texts
        assert task

        def choose_request(lease: Lease) -> Request:
            nonlocal piece
            if piece is None:  # a retry keeps its texts
                del self._waiting[task]
                piece = self._take(lease)
            texts = all_texts[piece.start : piece.stop]
            self._scheduler.estimates.work_chosen(lease, sum(map(len, texts)))
            return self._bare.overriding({"input": texts})

        call, trace = self._call, Trace(self._call.trace.context)
        request = replace(self._bare, prompt=Prompt(call.request.prompt.size // len(all_texts)))
        self._waiting[task] = None
        try:
            part = replace(call, request=request, trace=trace, choose_request=choose_request)
            await self._relay.run(part, reply := Collector())
        finally:
            self._waiting.pop(task, None)
            call.trace.absorb(trace)
        if reply.status != 200:
            raise _Refused(reply)
        assert piece is not None
        self._size += len(reply.body)
        self._reservation.grow_to(self._size)
        self._replies[piece.start] = reply

    def _take(self, lease: Lease) -> range:
        piece = self._pieces.take(lease.runner)
        if not self.first_backend:
            self.first_backend = lease.backend.name
            self._call.trace.waited(lease.granted - self._began)
            self._call = replace(self._call, is_admitted=True, check_key=None, check_quota=None)
            for _ in range(self._workers_to_come if self._pieces else 0):
                self._workers.create_task(self._work())
        for task in () if self._pieces else self._waiting:
            task.cancel()
        return piece


async def _deliver(reply: Collector, backend: str, call: Call, sink: Sink) -> None:
    call.trace.routed(backend, "split")
    if reply.status == 200:
        call.trace.answer_began()
    else:
        call.trace.work_discarded()
    await sink.reply(reply.status, reply.headers, reply.body)


def _of_the_commonest_build(runners: list[Runner]) -> list[Runner]:
    """Another build gives other vectors."""
    commonest = Counter(each.steady_build for each in runners if each.steady_build).most_common(1)
    return [each for build, _ in commonest for each in runners if each.steady_build == build]


def _texts_if_many(request: Request) -> list[str]:
    if request.size < 4 * _MANY_TEXTS or request.route.path == "/api/embeddings":
        return []
    texts = request.json().as_sent.get("input")
    if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
        return []
    is_long = len(texts) > 1 and request.prompt.size >= _MANY_CHARACTERS
    return texts if is_long or len(texts) >= _MANY_TEXTS else []
