"""All that could be seen of a run from outside Corral."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from math import inf
from typing import Any

from simulation import requests
from simulation.client import Reply
from simulation.requests import Message
from simulation.scenes import Ask
from simulation.setup import MachinePlan, Setup
from simulator import language
from simulator.answers import Answer

_A_LISTING = 0.1
MALFORMED = "the reply is malformed"


def version(build: str | None) -> str | None:
    """Of the model, whatever server runs it."""
    return build and build[:-1]


@dataclass
class Period:
    what: str
    subject: str
    """A machine, a model, a client, or nothing."""
    start: float
    end: float = inf

    def meets(self, start: float, end: float) -> bool:
        return self.start <= end and start <= self.end


@dataclass
class Visit:
    """One request that a backend served."""

    request: str
    machine: str
    path: str
    model: str
    keep_alive: object
    is_work: bool
    """It takes a slot."""
    start: float
    end: float = inf
    was_stopped: bool = False


@dataclass
class Outcome:
    ask: Ask
    earlier: list[Message]
    start: float
    end: float
    reply: Reply

    @cached_property
    def json(self) -> Any:
        return json.loads(self.reply.body)

    @cached_property
    def answer(self) -> Answer:
        is_other = self.ask.is_embedding or self.ask.is_lookup
        try:
            return Answer(b"" if is_other and self.reply.status == 200 else self.reply.body)
        except (AssertionError, LookupError, ValueError):
            return Answer(json.dumps({"error": MALFORMED}).encode())

    @property
    def error(self) -> str | None:
        return self.answer.error if self.reply.ending == "whole" else None

    @property
    def succeeded(self) -> bool:
        return self.reply.ending == "whole" and self.reply.status == 200 and not self.error

    @cached_property
    def prompt_tokens(self) -> int:
        return requests.prompt_tokens(self.ask, self.earlier)

    def was_told(self, degradation: str) -> bool:
        told = self.reply.headers.get("x-corral-degraded", "").encode() + self.reply.body
        return degradation.encode() in told

    @property
    def has_begun(self) -> bool:
        """`/v1/completions` shows a thought only as frames with no text."""
        answer = self.answer
        has_hidden_thought = self.ask.path == "/v1/completions" and len(answer.frames) > 1
        return bool(answer.text or answer.thought or answer.calls or has_hidden_thought)

    @cached_property
    def vectors(self) -> list[list[float]]:
        if self.ask.reranks:
            results = sorted(self.json["results"], key=lambda each: each["index"])
            return [[each["relevance_score"], 0] for each in results]
        found = self.json.get("embeddings") or [each["embedding"] for each in self.json["data"]]
        return list(found)

    @cached_property
    def builds(self) -> set[str]:
        """The signatures in what the client got."""
        if self.ask.is_embedding:
            is_signed = self.succeeded and not self.ask.reranks
            return {f"{int(each[-1]):06x}" for each in self.vectors} if is_signed else set()
        return language.signatures(self.answer.text) if self.reply.ending == "whole" else set()


@dataclass
class History:
    setup: Setup
    outcomes: list[Outcome] = field(default_factory=list)
    visits: list[Visit] = field(default_factory=list)
    periods: list[Period] = field(default_factory=list)
    """Of faults, and of what operators did."""
    holdings: list[tuple[float, str, dict[str, str]]] = field(default_factory=list)
    """From when a machine had which builds, by model."""
    contexts: list[tuple[float, str, int]] = field(default_factory=list)
    """From when a machine had which default context."""
    wanted: dict[str, str | None] = field(default_factory=dict)
    """Each model's version after the last change, unless that change failed."""
    outdated: dict[str | None, float] = field(default_factory=dict)
    """When the operator was told that a version had been replaced."""
    hooks: list[tuple[float, str, str]] = field(default_factory=list)
    """When which machine was told to `wake` or to `sleep`."""
    loaded_at_resume: list[tuple[float, str, bool]] = field(default_factory=list)
    log: list[tuple[float, str]] = field(default_factory=list)
    bugs: list[str] = field(default_factory=list)
    at_the_end: dict[str, bytes] = field(default_factory=dict)
    """The replies of Corral's own routes, by path."""
    left_over: list[str] = field(default_factory=list)

    @cached_property
    def visits_of(self) -> defaultdict[str, list[Visit]]:
        by_request = defaultdict(list)
        for visit in self.visits:
            by_request[visit.request].append(visit)
        return by_request

    @cached_property
    def machines(self) -> dict[str, MachinePlan]:
        return {each.name: each for each in self.setup.machines}

    @cached_property
    def model_of(self) -> dict[str, str]:
        """By build."""
        return {build: model for *_, held in self.holdings for model, build in held.items()}

    @cached_property
    def bills(self) -> dict[str, tuple[int, int]]:
        """The prompt and answer tokens of each request that was sent as a user of its own."""
        rows = json.loads(self.at_the_end["/corral/usage?by=user"])["usage"]
        return {row["user"]: (row["prompt_tokens"], row["completion_tokens"]) for row in rows}

    @cached_property
    def vector_builds(self) -> list[tuple[float, set[str]]]:
        """From each change to the embedding model until the next, the builds that gave vectors."""
        held: dict[str, str | None] = {}
        spells: list[tuple[float, set[str]]] = [(0, set())]
        for since, machine, builds in self.holdings:
            if held.setdefault(machine, builds.get("embed")) != builds.get("embed"):
                held[machine] = builds.get("embed")
                spells.append((since, set()))
        for outcome in (each for each in self.outcomes if each.ask.is_embedding):
            since, builds_then = next(each for each in spells[::-1] if each[0] <= outcome.end)
            if outcome.start > since + _A_LISTING:
                builds_then |= outcome.builds
        return spells

    def gives_vectors(self, build: str, start: float, end: float) -> bool:
        """Whether that is known to be the build that Corral kept to, all that time."""
        since, builds = next(each for each in self.vector_builds[::-1] if each[0] <= end)
        return start > since + _A_LISTING and build in builds

    def during(self, start: float, end: float, *whats: str, subject: str = "") -> list[Period]:
        return [
            each
            for each in self.periods
            if (not whats or each.what in whats)
            and subject in ("", each.subject)
            and each.meets(start, end)
        ]

    def build_on(self, machine: str, model: str, start: float, end: float) -> str | None:
        """None unless it had that one build all the while."""
        own = [(since, held.get(model)) for since, name, held in self.holdings if name == machine]
        builds = {[build for since, build in own if since <= max(start, own[0][0])][-1]}
        builds |= {build for since, build in own if start < since <= end}
        return builds.pop() if len(builds) == 1 else None

    def context_for(self, outcome: Outcome, machine: str) -> int:
        """The least that it offered this request at any time."""
        plan, context = self.machines[machine], self._context(outcome, machine)
        if outcome.ask.is_embedding and plan.kind == "ollama" and plan.spec.uses_llama_server:
            return min(context, requests.batch(outcome.ask))
        return context

    def _context(self, outcome: Outcome, machine: str) -> int:
        plan, asked = self.machines[machine], requests.num_ctx(outcome.ask)
        if asked and plan.kind == "ollama":
            return min(asked, int(plan.entry.get("max_context", asked)))
        own = [(since, size) for since, name, size in self.contexts if name == machine]
        at_first = [size for since, size in own if since <= outcome.start][-1]
        return min([at_first, *(size for t, size in own if outcome.start < t <= outcome.end)])
