"""One run: check everything, ask about each row that has no answer yet, write the output."""

import asyncio
import sqlite3
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from itertools import chain
from pathlib import Path

from app.features.batch.fleets import Fleet, FleetResponse
from app.features.batch.formats import excel, read_table, writer_for, writer_like
from app.features.batch.formats.answered import Answered
from app.features.batch.job import Job, RowRequests, was_cut_unasked, with_advice
from app.features.batch.journal import Journal, Result, digest_of
from app.features.batch.progress import Progress
from app.features.batch.sender import Sender
from app.features.batch.table import (
    BatchError,
    ReadOptions,
    Row,
    RowError,
    column_index,
    free_name,
)
from app.protocol import routes
from app.protocol.errors import ApiError
from app.protocol.replies import InvalidReply, ReportedError, read_line
from app.protocol.routes import Route
from app.protocol.wire import encode
from app.runtime.tasks import task_group

_CUT_SHORT = "cut short by the model's num_predict or a full context"
_NOT_ASKED = "not answered yet"


class Batch:
    def __init__(
        self,
        source: Path,
        output: Path,
        job: Job,
        options: ReadOptions,
        keeps_dialect: bool = False,
    ):
        self._source, self._output, self._job = source, output, job
        self._write = writer_for(output)
        self._stamp = _stamp(source)
        if output.exists() and output.samefile(source):
            raise BatchError("the output would overwrite the input; choose another --output")
        if not output.parent.is_dir():
            raise BatchError(f"there is no folder {output.parent} for the output")
        self._table = read_table(source, options)
        if keeps_dialect:
            self._write = writer_like(self._table, output)
        for name in options.wanted:
            column_index(self._table.columns, name)
        self._is_workbook = output.suffix.lower() == ".xlsx"
        if self._is_workbook:
            excel.check_fits(self._table)
        digest, columns = digest_of(source), self._table.columns
        self._facts = {"input": f"{digest} {columns} {options.sheet} {options.encoding}"}
        if dialect := self._table.dialect:  # with no header, the columns do not show it
            self._facts["delimiter"] = dialect.delimiter

    async def run(
        self, fleet: Fleet, progress: Progress, on_waiting: Callable[[str], None] | None = None
    ) -> None:
        with self._journal() as journal:
            if (answered := journal.answered()) < self._table.length:
                sender = Sender(fleet, on_waiting)
                embeds = await self._embeds(fleet, sender.send if on_waiting else fleet.request)
                requests = RowRequests(self._job, self._table.columns, embeds)
                with progress.showing(self._table.length, answered):
                    await self._ask_all(requests, sender, journal, progress)
            else:
                progress.total = progress.earlier = answered
            journal.publish(lambda path: self._write_output(path, journal))

    def write_so_far(self, progress: Progress) -> None:
        with self._journal() as journal:
            if not (answered := journal.answered()):
                raise BatchError(f"no row has been answered yet for {self._output}")
            progress.total, progress.earlier = self._table.length, answered
            journal.publish(lambda path: self._write_output(path, journal))

    @contextmanager
    def _journal(self) -> Iterator[Journal]:
        try:
            with closing(Journal(self._output)) as journal:
                journal.adopt(self._facts | self._job.identity())
                yield journal
        except sqlite3.Error as error:
            raise BatchError(
                f"the progress beside {self._output} cannot be saved: {error}"
            ) from None

    def _rows(self) -> Iterator[tuple[int, Row]]:
        """Results are kept by row number, so no row may come from another version of the file."""
        for number, row in enumerate(chain(self._table.rows(), [None]), 1):
            if _stamp(self._source) != self._stamp:
                raise BatchError(f"{self._source} changed during the run")
            if row:
                yield number, row

    async def _embeds(
        self, fleet: Fleet, ask: Callable[[Route, bytes], Awaitable[FleetResponse]]
    ) -> bool:
        job = self._job
        try:
            shown = read_line((await ask(routes.SHOW, encode({"model": job.model}))).body)
        except ApiError as error:
            names = await _models_if_any(fleet)
            raise BatchError(f"{error}" + (names and f"; the models are {names}")) from None
        capabilities = shown.get("capabilities") or []
        embeds = "embedding" in capabilities and "completion" not in capabilities
        if embeds and (job.system or job.format):
            raise BatchError(f"{job.model} gives vectors, so it takes no --system or --format")
        return embeds

    async def _ask_all(
        self, requests: RowRequests, sender: Sender, journal: Journal, progress: Progress
    ) -> None:
        async def ask(number: int, row: Row) -> None:
            result, backend, caveats = await self._result(requests, sender, row)
            journal.record(number, result)
            progress.count(number, backend, result.error, caveats)

        running: set[asyncio.Task[None]] = set()
        freed = asyncio.Event()
        async with task_group() as tasks:
            adjusting = tasks.create_task(sender.keep_adjusting())
            for number, row in self._rows():
                if journal.result(number).response is not None:
                    continue
                running.add(task := tasks.create_task(ask(number, row)))
                task.add_done_callback(running.discard)
                task.add_done_callback(lambda _: freed.set())
                while len(running) >= sender.window:
                    freed.clear()
                    await freed.wait()
            adjusting.cancel()

    async def _result(
        self, requests: RowRequests, sender: Sender, row: Row
    ) -> tuple[Result, str, list[str]]:
        """With the backend that answered, and what the output cannot show about its answer."""
        try:
            body = await requests.body(row)
            reply = await sender.send(requests.route, encode(body))
            answer = requests.answer(body, reply.body)
            if self._is_workbook and not excel.fits(answer):
                raise RowError("the answer is too long for a workbook; write .csv or .jsonl")
        except (RowError, ApiError, ReportedError) as error:
            return Result(error=with_advice(str(error))), "", []
        except (InvalidReply, LookupError, TypeError):
            return Result(error="the backend's reply has no answer in it"), "", []
        caveats = [f"degraded ({way})" for way in reply.degradations]
        if was_cut_unasked(body, reply.body):
            caveats.append(_CUT_SHORT)
        return Result(answer), reply.backend, caveats

    def _write_output(self, path: Path, journal: Journal) -> None:
        def answered() -> Iterator[Answered]:
            for number, row in self._rows():
                response, error = journal.result(number)
                yield Answered(row, response, error or (_NOT_ASKED if response is None else None))

        columns = self._table.columns
        added = [free_name(name, columns) for name in ("response", "error")]
        self._write(path, columns + added, answered())


def _stamp(path: Path) -> tuple[int, int, int]:
    facts = path.stat()
    return facts.st_ino, facts.st_size, facts.st_mtime_ns


async def _models_if_any(fleet: Fleet) -> str:
    try:
        return ", ".join(await fleet.models())
    except ApiError:
        return ""
