"""A row with its result, as the writers get it."""

from typing import NamedTuple

from app.features.batch.table import Row


class Answered(NamedTuple):
    row: Row
    response: str | list[float] | None
    error: str | None
