"""What to ask about each row, and how to read the answer."""

import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from app.features.batch.chats import chat_in
from app.features.batch.table import Row, RowError, Uncomputed, column_index, text_of
from app.protocol import routes
from app.protocol.errors import REPEATED_ITSELF
from app.protocol.names import parse_name
from app.protocol.replies import read_line
from app.protocol.routes import Route
from app.settings.templates import Template, TemplateError

_ONLY_THOUGHT = "the model thought but gave no answer; use --no-think, or a larger num_predict"
_TOO_LONG = re.compile(
    r"exceeds? .{0,30}context|(longer|larger) than .{0,20}context", re.IGNORECASE
)


def with_advice(error: str) -> str:
    return f"{error}; raise it with --option num_ctx=N" if _TOO_LONG.search(error) else error


def was_cut_unasked(body: dict[str, Any], reply: bytes) -> bool:
    """It is no error, since an alias or a Modelfile may have set the limit on purpose."""
    has_limit = (body["options"].get("num_predict") or 0) > 0
    return (
        not has_limit and b'"length"' in reply and read_line(reply).get("done_reason") == "length"
    )


@dataclass(frozen=True)
class Job:
    model: str
    column: str | None = None
    prompt: str | None = None
    system: str | None = None
    format: str | dict[str, Any] | None = None
    options: dict[str, Any] = field(default_factory=dict)
    think: bool | str | None = None

    def identity(self) -> dict[str, str]:
        """Results may be mixed only if all of this is the same."""
        described: dict[str, Any] = asdict(self) | {"model": parse_name(self.model).key}
        if (think := described.pop("think")) is not None:  # where format 1 has always had it
            described["options"]["think"] = think
        return {name: json.dumps(value, sort_keys=True) for name, value in described.items()}

    def columns_read(self) -> list[str]:
        if self.prompt is None:
            return [self.column or ""]
        template = Template(self.prompt)
        if template.variables != {"row"}:
            raise TemplateError(
                'it must use the row, and only that, as in {{ row["Review Text"] }}'
            )
        return template.fields_of("row") or []


class RowRequests:
    """A job, applied to one table and one kind of model."""

    def __init__(self, job: Job, columns: Sequence[str], embeds: bool):
        self._job = job
        self._embeds = embeds
        self._template = None if job.prompt is None else Template(job.prompt)
        named = {name: column_index(columns, name) for name in job.columns_read()}
        self._indexes = named or {name: index for index, name in enumerate(columns) if name}
        self.route: Route = routes.EMBED if embeds else routes.CHAT

    async def body(self, row: Row) -> dict[str, Any]:
        job, text = self._job, await self._text(row)
        chat = None if self._template else chat_in(*(row.cells[e] for e in self._indexes.values()))
        body: dict[str, object] = {"model": job.model, "options": job.options}
        body["truncate"] = False  # otherwise a long row is judged by a part of it
        if self._embeds:
            if chat:
                raise RowError(f"it is a chat, and {job.model} gives vectors")
            return body | {"input": text}
        chat = chat or {"messages": [{"role": "user", "content": text}]}
        system = [{"role": "system", "content": job.system}] if job.system else []
        body = chat | body | {"options": chat.get("options", {}) | job.options}
        body |= {"messages": [*system, *chat["messages"]], "stream": False}
        body |= {} if job.think is None else {"think": job.think}
        return body | ({"format": job.format} if job.format else {})

    def answer(self, body: dict[str, Any], reply: bytes) -> str | list[float]:
        line = read_line(reply)
        if self._embeds:
            return list(line["embeddings"][0])
        if not line.get("done"):
            raise RowError(REPEATED_ITSELF)
        text = str(line["message"]["content"])
        was_thinking = line["message"].get("thinking") or line.get("done_reason") == "length"
        if was_thinking and not text.strip():
            raise RowError(_ONLY_THOUGHT)
        try:
            if body.get("format"):
                json.loads(text)
        except (ValueError, RecursionError):
            raise RowError("the answer is not valid JSON; was it cut short?") from None
        return text

    async def _text(self, row: Row) -> str:
        if row.problem:
            raise RowError(row.problem)
        cells = {name: row.cells[index] for name, index in self._indexes.items()}
        if any(isinstance(cell, Uncomputed) for cell in cells.values()):
            raise RowError("its formula has no saved value; open the workbook and save it")
        if not any(text_of(cell).strip() for cell in cells.values()):
            raise RowError("the row is empty" if self._template else "the cell is empty")
        if self._template is None:
            return text_of(*cells.values())
        values = {k: v if isinstance(v, dict | list) else text_of(v) for k, v in cells.items()}
        try:
            return await self._template.text({"row": values})
        except TemplateError as error:
            raise RowError(f"the prompt could not be filled in: {error}") from None
