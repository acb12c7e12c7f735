"""Reads the public traces, and samples traffic from them. They hold only times and token counts."""

import csv
import json
import lzma
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from pathlib import Path
from random import Random
from typing import Any

from app.protocol.prompts import Prompt, fingerprint
from simulator.timing import Model, Text

HOUR = 3600
_CHARACTERS_A_TOKEN = 4
_LONGEST_THOUGHT = 120
_KIMI_BLOCK = 512
"""Tokens. The first block is a system prompt."""
_WINDOW, _CLIENTS_A_MODEL, _MOST_BURSTY = 600, 3, 4


@dataclass(slots=True, eq=False)
class Ask:
    at: float
    """For an agent's later turns, the seconds after its last answer."""
    kind: str
    session: str
    model: Model
    text: Text
    answer_tokens: int
    prompt: Prompt
    """As Corral sees it."""
    sequel: "Ask | None" = None


class Traces:
    def __init__(self, folder: Path, random: Random):
        self._folder = folder
        self._random = random

    def chats(self, share: float, model: Model, kind: str = "chat") -> list[Ask]:
        """Azure's chats, or its code completions. No two requests share any text."""
        rows = _read(self._folder, "azure-conv.csv" if kind == "chat" else "azure-code.csv")
        chosen = [each for each in rows if self._random.random() < share]
        first = _seconds(rows[0])
        return [
            _single(_seconds(e) - first, f"{kind} {n}", kind, model, e)
            for n, e in enumerate(chosen)
        ]

    def conversations(self, share: float, divisor: int, model: Model) -> list[Ask]:
        sessions = defaultdict(list)
        for row in _read(self._folder, "mooncake-conversation.jsonl"):
            sessions[f"kimi {row['hash_ids'][:2]}"].append(row)
        asks = []
        for name, rows in sessions.items():
            if self._random.random() < share:
                texts = [Text(e["input_length"] // divisor, (*e["hash_ids"],)) for e in rows]
                for row, text, prompt in zip(
                    rows, texts, _dialogue(texts, _KIMI_BLOCK // divisor), strict=True
                ):
                    at, tokens = row["timestamp"] / 1000, max(row["output_length"], 1)
                    asks.append(Ask(at, "chat", name, model, text, tokens, prompt))
        return asks

    def agents(self, count: int, divisor: int, model: Model) -> list[Ask]:
        """Each one's first turn. Sub-agents are left out."""
        firsts = []
        for trace in self._random.sample(_read(self._folder, "claude-code-sessions.jsonl"), count):
            rows, name = [each for each in trace["requests"] if "in" in each], trace["id"]
            salt = self._random.getrandbits(30) << 20  # its IDs mean nothing in another session
            texts = [Text(e["in"] // divisor, tuple(salt + n for n in e["hash_ids"])) for e in rows]
            ask = None
            for row, text, prompt in [*zip(rows, texts, _dialogue(texts, 0), strict=True)][::-1]:
                pause = min(row.get("think_time") or 0, _LONGEST_THOUGHT)
                ask = Ask(pause, "agent", name, model, text, max(row["out"], 1), prompt, ask)
            assert ask
            ask.at = self._random.uniform(0, _LONGEST_THOUGHT)
            firsts.append(ask)
        return firsts

    def many_models(self, requests: int, hours: int, models: Sequence[Model]) -> list[Ask]:
        """ServeGen's clients, with the lengths of Azure's chats. Model n gets a share of 1/n."""
        random, lengths = self._random, _read(self._folder, "azure-conv.csv")
        start = random.randrange(24 - hours + 1) * HOUR
        clients = defaultdict(list)
        for row in _read(self._folder, "servegen-rates.csv"):
            if start <= float(row["t"]) < start + hours * HOUR and float(row["rate"]):
                clients[f"{row['model']} {row['client']}"].append(row)
        names = random.sample(sorted(clients), _CLIENTS_A_MODEL * len(models))
        ranks = random.sample(range(1, len(models) + 1), len(models)) * _CLIENTS_A_MODEL
        asks: list[Ask] = []
        for name, model, rank in zip(names, [*models] * _CLIENTS_A_MODEL, ranks, strict=True):
            own = requests / rank / sum(1 / each for each in ranks)
            for at in _arrivals(clients[name], own, random):
                asks.append(
                    _single(at - start, f"{name} {at}", "chat", model, random.choice(lengths))
                )
        return asks


def _arrivals(windows: list[dict[str, str]], count: float, random: Random) -> Iterator[float]:
    scale = count / _WINDOW / sum(float(each["rate"]) for each in windows)
    gap = random.random()  # in units of the mean gap, so that it carries over between windows
    for window in windows:
        rate, at = float(window["rate"]) * scale, 0.0
        variance = min(float(window["cv"]) or 1, _MOST_BURSTY) ** 2
        while (at := at + gap / rate) < _WINDOW:
            yield float(window["t"]) + at
            gap = random.gammavariate(1 / variance, variance)
        gap = (at - _WINDOW) * rate


def _single(at: float, session: str, kind: str, model: Model, row: dict[str, str]) -> Ask:
    text = Text(int(row["ContextTokens"]), (session,))
    prompt = fingerprint({"messages": [_message("user", session, text.tokens)]}, is_streamed=True)
    return Ask(at, kind, session, model, text, max(int(row["GeneratedTokens"]), 1), prompt)


def _dialogue(texts: Sequence[Text], system_tokens: int) -> Iterator[Prompt]:
    """Makes up messages for a session's turns: one ends wherever an earlier turn did."""
    for number, text in enumerate(texts):
        # A turn's last block is partial, and so differs from the next turn's.
        earlier = (e for e in texts[:number] if e.blocks[:-1] == text.blocks[: len(e.blocks) - 1])
        ends = sorted(
            {len(each.blocks) - 1 for each in (*earlier, text)} - {0, bool(system_tokens)}
        )
        messages = [_message("system", text.blocks[0], system_tokens)] if system_tokens else []
        sizes = {len(e.blocks) - 1: e.tokens for e in texts[: number + 1][::-1]}
        so_far = system_tokens
        for end in ends:
            tokens, so_far = sizes[end] - so_far, sizes[end]
            messages += [
                _message("user", text.blocks[end - 1], tokens),
                _message("assistant", "", 0),
            ]
        if not ends:
            messages += [_message("user", text.blocks[-1], text.tokens - so_far), {}]
        yield fingerprint({"messages": messages[:-1]}, is_streamed=True)


def _message(role: str, label: object, tokens: int) -> dict[str, str]:
    return {"role": role, "content": str(label).ljust(tokens * _CHARACTERS_A_TOKEN)}


def _seconds(row: dict[str, str]) -> float:
    return datetime.fromisoformat(row["TIMESTAMP"]).timestamp()


@cache
def _read(folder: Path, name: str) -> list[dict[str, Any]]:
    plain = folder / name
    with plain.open() if plain.exists() else lzma.open(folder / f"{name}.xz", "rt") as lines:
        return [*csv.DictReader(lines)] if name.endswith(".csv") else [*map(json.loads, lines)]
