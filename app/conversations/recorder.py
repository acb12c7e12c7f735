"""A sink that gathers the answer as it passes, and has it stored before its end goes out."""

from collections.abc import Awaitable, Callable
from typing import Any

from app.errors import REPEATED_ITSELF, ApiError
from app.ollama.chats import Message
from app.ollama.replies import read_line
from app.relay.call import Headers, Sink

_TEXTS = ("content", "thinking", "reasoning")


class Recorder:
    def __init__(self, sink: Sink, store: Callable[[Message], Awaitable[None]]):
        self._sink = sink
        self._store = store
        self._texts: dict[str, list[str]] = {name: [] for name in _TEXTS}
        self._tool_calls: list[Any] = []
        self._is_finished = False
        self._held = b""

    async def reply(self, status: int, headers: Headers, body: bytes) -> None:
        if status == 200:
            self._take(read_line(body))
            if not self._is_finished:
                raise ApiError(502, REPEATED_ITSELF)
            await self._store(self._message())
        await self._sink.reply(status, headers, body)

    async def begin(self, headers: Headers) -> None:
        await self._sink.begin(headers)

    async def write(self, frames: bytes) -> None:
        self._take_frames(frames)
        if self._is_finished:  # OpenAI's finish reason comes before its final frame
            self._held += frames
        else:
            await self._sink.write(frames)

    async def end(self, frames: bytes) -> None:
        self._take_frames(frames)
        await self._store(self._message())
        await self._sink.end(self._held + frames)

    def _take_frames(self, frames: bytes) -> None:
        for line in frames.splitlines():
            if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                self._take(read_line(data))

    def _take(self, frame: dict[str, Any]) -> None:
        choice = (frame.get("choices") or [frame])[0]
        said = choice.get("delta") or choice.get("message") or {}
        for name in _TEXTS:
            if said.get(name):
                self._texts[name].append(said[name])
        self._tool_calls += said.get("tool_calls") or ()  # Ollama sends each call whole
        self._is_finished |= bool(choice.get("done") or choice.get("finish_reason"))

    def _message(self) -> Message:
        texts = {name: "".join(pieces) for name, pieces in self._texts.items() if pieces}
        calls = {"tool_calls": self._tool_calls} if self._tool_calls else {}
        return {"role": "assistant", "content": ""} | texts | calls
