"""Shows how a run is going: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from time import monotonic

from rich import progress as bars
from rich.console import Console
from rich.text import Text

_LINE_EVERY = 5.0
_ROWS_SHOWN = 5


class _RateColumn(bars.ProgressColumn):
    def render(self, task: bars.Task) -> Text:
        return Text(f"{task.finished_speed or task.speed or 0:,.2f} a second,")


class Progress:
    def __init__(self) -> None:
        self.total = self.earlier = self.failed = 0
        self.shares: Counter[str] = Counter()
        self._failures: list[tuple[int, str]] = []
        self._caveats: defaultdict[str, list[int]] = defaultdict(list)
        self._began = self._last_line = self._last_row = monotonic()
        self._console = Console(stderr=True)
        self._columns = (
            bars.MofNCompleteColumn(),
            bars.TextColumn("rows,"),
            _RateColumn(),
            bars.TimeRemainingColumn(),
            bars.TextColumn("left{task.description}"),
        )
        self._bar = bars.Progress(
            bars.BarColumn(),
            *self._columns,
            console=self._console,
            transient=True,
            speed_estimate_period=600,  # a row can take minutes
            disable=not self._console.is_terminal,
        )

    @property
    def answered(self) -> int:
        return self.earlier + self.shares.total()

    @contextmanager
    def showing(self, total: int, earlier: int) -> Iterator[None]:
        self.total, self.earlier = total, earlier
        self._began = self._last_line = self._last_row = monotonic()
        self._task = self._bar.add_task("", total=total, completed=earlier)
        if self._bar.disable:
            self._print_line()
            yield
        else:
            with self._bar:
                yield

    def count(self, row: int, backend: str, error: str | None, caveats: Iterable[str]) -> None:
        self._last_row = monotonic()
        for caveat in caveats:
            self._caveats[caveat].append(row)
        if error is None:
            self.shares[backend] += 1
        else:
            self.failed += 1
            self._failures = sorted([*self._failures, (row, error[:300])])[:_ROWS_SHOWN]
        failures = f", {self.failed:,} failed" if self.failed else ""
        self._bar.update(self._task, advance=1, description=failures)
        if self._bar.disable and self._last_row - self._last_line >= _LINE_EVERY:
            self._last_line = self._last_row
            self._print_line()

    def summary(self) -> str:
        now, seconds = self.shares.total(), self._last_row - self._began
        earlier = f", {self.earlier:,} of them earlier" if self.earlier else ""
        lines = [f"{self.answered:,} of {self.total:,} rows answered{earlier}, in {seconds:.1f}s."]
        width = max(map(len, self.shares), default=0)
        for backend, rows in self.shares.most_common():
            unit = "row " if rows == 1 else "rows"
            lines.append(f"  {backend:{width}}  {rows:7,} {unit}  {rows / now:4.0%}")
        for caveat, numbers in self._caveats.items():
            shown = ", ".join(map(str, sorted(numbers)[:_ROWS_SHOWN]))
            more = ", ..." * (len(numbers) > _ROWS_SHOWN)
            lines.append(f"{len(numbers):,} {caveat}: row {shown}{more}")
        if self.failed:
            lines.append(f"{self.failed:,} failed, and the same command would try again:")
            lines += [f"  row {row}: {error}" for row, error in self._failures]
        return "\n".join(lines)

    def _print_line(self) -> None:
        (task,) = self._bar.tasks
        print(*(column.render(task) for column in self._columns), file=sys.stderr, flush=True)
