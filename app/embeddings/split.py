"""The link of the chain that shares a large call for vectors between backends."""

import asyncio
from collections import Counter
from collections.abc import Awaitable
from dataclasses import replace
from time import monotonic

from app.embeddings.merge import merge
from app.embeddings.pieces import Pieces
from app.errors import ApiError, ErrorCode
from app.fleet.catalog import Catalog
from app.ollama.prompts import Prompt
from app.ollama.requests import Request
from app.ollama.routes import Kind
from app.relay.buffers import Buffers, Reservation
from app.relay.call import Call, Collector, Handler, Sink
from app.scheduling.scheduler import Scheduler
from app.scheduling.state import Lease, Runner
from app.telemetry.metrics import Metrics
from app.telemetry.trace import Trace

_MANY_TEXTS, _MANY_CHARACTERS = 32, 20_000
_WORKERS_A_SLOT = 2
"""One more than the slots, so that a server's work before the slot can overlap."""


class SplitEmbeddings:
    def __init__(
        self,
        inner: Handler,
        catalog: Catalog,
        scheduler: Scheduler,
        buffers: Buffers,
        metrics: Metrics,
    ):
        self._inner = inner
        self._catalog = catalog
        self._scheduler = scheduler
        self._buffers = buffers
        self._metrics = metrics

    def run(self, call: Call, sink: Sink) -> Awaitable[None]:
        is_embedding = call.request.route.kind is Kind.EMBED
        is_wanted = is_embedding and self._scheduler.routing.split_embeddings
        if is_wanted and (texts := _texts_if_many(call.request)):
            return self._share(texts, call, sink)
        return self._inner.run(call, sink)

    async def _share(self, texts: list[str], call: Call, sink: Sink) -> None:
        if not (runners := await self._runners(call)):
            await self._inner.run(call, sink)
            return
        call.trace.model_resolved(runners[0].model)
        self._metrics.split_calls(runners[0].model).inc()
        with self._buffers.reserve() as reservation:
            split = _Split(self._inner, self._scheduler, call, texts, runners, reservation)
            reply = await split.run()
            call.trace.routed(split.first_backend, "split")
            call.trace.work_ended()
            if reply.status == 200:
                call.trace.answer_began()
            await sink.reply(reply.status, reply.headers, reply.body)

    async def _runners(self, call: Call) -> list[Runner]:
        """Those with the commonest digest, as another build gives other vectors. Never one."""
        plan = await self._catalog.plan(call.request, call.labels, call.backend)
        candidates = self._scheduler.pool.candidates(plan.targets[0].constraints, monotonic())
        digests = Counter(each.info.digest for each in candidates).most_common(1)
        runners = [each for each in candidates if each.info.digest == digests[0][0]]
        return runners if len(runners) > 1 else []


class _Refused(Exception):
    def __init__(self, reply: Collector):
        self.reply = reply


class _Split:
    """Each worker queues like any call of its client's, and takes texts only once it has a slot."""

    def __init__(
        self,
        relay: Handler,
        scheduler: Scheduler,
        call: Call,
        texts: list[str],
        runners: list[Runner],
        reservation: Reservation,
    ):
        self._relay = relay
        self._scheduler = scheduler
        self._call = call
        self._texts = texts
        self._runners = runners
        self._reservation = reservation
        self._pieces = Pieces(texts, runners)
        self._bare = call.request.overriding({"input": []})
        self._waiting: set[asyncio.Task[None]] = set()
        self._replies: dict[int, Collector] = {}
        self._size = self._workers = 0
        self._began = monotonic()
        self.first_backend = ""

    async def run(self) -> Collector:
        try:
            async with asyncio.TaskGroup() as workers:
                for _ in range(_WORKERS_A_SLOT * sum(each.slots.count for each in self._runners)):
                    workers.create_task(self._work())
        except ExceptionGroup as failures:
            if isinstance(first := failures.exceptions[0], _Refused):
                return first.reply
            raise first from None
        replies = [self._replies.pop(start) for start in sorted(self._replies)]
        body = merge([each.body for each in replies], len(self._texts), monotonic() - self._began)
        return Collector(200, replies[0].headers, body)

    async def _work(self) -> None:
        self._workers += 1
        try:
            while self._pieces:
                await self._run_piece()
        except ApiError as error:
            if error.code != ErrorCode.QUEUE_FULL or self._workers == 1:
                raise  # otherwise a full queue costs the call only one of its workers
        finally:
            self._workers -= 1

    async def _run_piece(self) -> None:
        task, piece = asyncio.current_task(), None
        assert task

        def choose_request(lease: Lease) -> Request:
            nonlocal piece
            if piece is None:  # a retry keeps its texts
                self._waiting.remove(task)
                piece = self._take(lease)
            texts = self._texts[piece.start : piece.stop]
            self._scheduler.work_chosen(lease, sum(map(len, texts)))
            return self._bare.overriding({"input": texts})

        call, trace = self._call, Trace(self._call.trace.context)
        request = replace(self._bare, prompt=Prompt(call.request.prompt.size // len(self._texts)))
        digest = self._runners[0].info.digest
        self._waiting.add(task)
        try:
            part = replace(
                call, request=request, trace=trace, digest=digest, choose_request=choose_request
            )
            await self._relay.run(part, reply := Collector())
        finally:
            self._waiting.discard(task)
            call.trace.absorb(trace)
        if reply.status != 200:
            raise _Refused(reply)
        assert piece is not None
        self._size += len(reply.body)
        self._reservation.grow_to(self._size)
        self._replies[piece.start] = reply

    def _take(self, lease: Lease) -> range:
        if not self.first_backend:
            self.first_backend = lease.backend.name
            self._call.trace.waited(lease.granted - self._began)
        piece = self._pieces.take(lease.runner)
        for task in () if self._pieces else self._waiting:
            task.cancel()
        return piece


def _texts_if_many(request: Request) -> list[str]:
    if request.size < 4 * _MANY_TEXTS or request.route.path == "/api/embeddings":
        return []
    texts = request.json().as_sent.get("input")
    if not isinstance(texts, list) or not all(isinstance(each, str) for each in texts):
        return []
    is_long = len(texts) > 1 and request.prompt.size >= _MANY_CHARACTERS
    return texts if is_long or len(texts) >= _MANY_TEXTS else []
