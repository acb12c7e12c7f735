"""Shows how a run is going: a bar on a terminal, and plain lines anywhere else."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic

from rich import progress as bars
from rich.console import Console

_LINE_EVERY = 5.0
_FAILURES_SHOWN = 5


class Progress:
    def __init__(self) -> None:
        self.total = self.earlier = self.failed = 0
        self.shares: Counter[str] = Counter()
        self._failures: list[tuple[int, str]] = []
        self._began = self._last_line = self._last_row = monotonic()
        self._console = Console(stderr=True)
        self._bar = bars.Progress(
            bars.BarColumn(),
            bars.TextColumn("{task.description}"),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )

    @property
    def answered(self) -> int:
        return self.earlier + self.shares.total()

    @contextmanager
    def showing(self, total: int, earlier: int) -> Iterator[None]:
        self.total, self.earlier = total, earlier
        self._began = self._last_line = self._last_row = monotonic()
        self._task = self._bar.add_task(self._state(), total=total, completed=earlier)
        if self._bar.disable:
            print(self._state(), file=sys.stderr, flush=True)
            yield
        else:
            with self._bar:
                yield

    def count(self, row: int, backend: str, error: str | None) -> None:
        self._last_row = monotonic()
        if error is None:
            self.shares[backend] += 1
        else:
            self.failed += 1
            self._failures = sorted([*self._failures, (row, error[:300])])[:_FAILURES_SHOWN]
        if not self._bar.disable:
            self._bar.update(self._task, advance=1, description=self._state())
        elif self._last_row - self._last_line >= _LINE_EVERY:
            self._last_line = self._last_row
            print(self._state(), file=sys.stderr, flush=True)

    def summary(self) -> str:
        now, seconds = self.shares.total(), self._last_row - self._began
        earlier = f", {self.earlier:,} of them earlier" if self.earlier else ""
        lines = [f"{self.answered:,} of {self.total:,} rows answered{earlier}, in {seconds:.1f}s."]
        width = max(map(len, self.shares), default=0)
        for backend, rows in self.shares.most_common():
            unit = "row " if rows == 1 else "rows"
            lines.append(f"  {backend:{width}}  {rows:7,} {unit}  {rows / now:4.0%}")
        if self.failed:
            lines.append(f"{self.failed:,} failed, and the same command would try again:")
            lines += [f"  row {row}: {error}" for row, error in self._failures]
        return "\n".join(lines)

    def _state(self) -> str:
        done_now = self.shares.total() + self.failed
        state = f"{self.earlier + done_now:,}/{self.total:,} rows"
        if done_now:
            rate = done_now / max(self._last_row - self._began, 1e-3)
            left = timedelta(seconds=round((self.total - self.earlier - done_now) / rate))
            state += f", {rate:,.{1 if rate > 1 else 3}f} a second, {left} left"
        return state + (f", {self.failed:,} failed" if self.failed else "")
