"""Draws what happens: clients' requests, faults and operators' actions, in scenes.

A scene ends when all in it has ended, so two runs of one seed start each scene alike.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from itertools import count
from random import Random

from simulation.setup import ALIASES, CHAT_MODELS, CLIENTS, MODELS, Setup
from simulator.answers import CHATTING, GENERATING

MACHINE_FAULTS = (
    *("killed", "killed", "killed", "frozen", "unplugged", "hung", "busy", "out of memory"),
    *("unexplained", "crash", "cut", "end", "stall", "garbage", "new context"),
)
_EXTRAS = (
    *("tools", "format", "image", "num_ctx", "keep_alive"),
    *("bad", "effort", "new field", "no key"),
)
_ACTIONS = (
    *("drain", "drain", "pause", "pause", "pause", "reload"),
    *("pull", "pull", "pull", "delete", "stop", "stop", "sync"),
    *("revoke", "restart", "kill Corral", "hold up Corral", "hold up Corral", "power cut", "slow"),
)


@dataclass(frozen=True)
class Ask:
    """One request that a client means to send."""

    at: float = 0
    """Seconds into its scene."""
    id: str = ""
    client: str = ""
    path: str = "/api/chat"
    model: str = "m"
    words: int = 4
    padding: int = 0
    stream: bool = True
    limit: int | None = None
    extra: str = ""
    """One of `_EXTRAS` or, for vectors, `bad` or `num_batch`."""
    is_low: bool = False
    backend: str | None = None
    conversation: str = ""
    texts: int = 0
    gives_up_at: float | None = None
    deadline: float | None = None
    reads_after: float = 0

    @property
    def is_embedding(self) -> bool:
        """Or a call to rerank, which is judged alike."""
        return "embed" in self.path or self.reranks

    @property
    def reranks(self) -> bool:
        return "rerank" in self.path

    @property
    def is_lookup(self) -> bool:
        return self.path == "/api/show"


@dataclass(frozen=True)
class Event:
    at: float
    kind: str
    machine: str
    model: str
    client: str
    seconds: float


@dataclass
class Scene:
    asks: list[Ask] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    pause: float = 0


def draw_scenes(random: Random, setup: Setup, requests: int) -> list[Scene]:
    scenes, numbers, drawn = [], count(1), 0
    trouble = random.choice([0, 0.3, 0.6, 1])
    # Each seed leaves some kinds out, which lets the others meet more often.
    episodes = random.sample(_EPISODES, random.randint(len(_EPISODES) // 2, len(_EPISODES)))
    faults, actions = random.sample(MACHINE_FAULTS, 5), random.sample(_ACTIONS, 8)
    if any("wake" in each.entry for each in setup.machines):
        actions += ["switch off"] * 6
        trouble = max(trouble, 0.6)
    while drawn < requests:
        scene, model = Scene(pause=random.choice([0, 0, 1, 4])), random.choice(CHAT_MODELS)
        for episode in random.choices(episodes, k=random.choice([1, 2, 2, 3])):
            own_model = model if random.random() < 0.7 else random.choice(CHAT_MODELS)
            base = Ask(
                random.choice([0, 0, 0.5, 2]), client=random.choice(CLIENTS), model=own_model
            )
            asks = episode(random, base, setup)
            scene.asks += (replace(each, id=f"r{next(numbers)}") for each in asks)
        while random.random() < trouble * 0.6:
            kind = random.choice(faults if random.random() < 0.5 else actions)
            scene.events.append(_event(random, setup, kind, model))
            if kind == "killed" and random.random() < 0.3:  # so that the machine misses a change
                scene.events.append(replace(scene.events[-1], kind="pull"))
        scenes.append(scene)
        drawn += len(scene.asks)
    return scenes


def _event(random: Random, setup: Setup, kind: str, model: str) -> Event:
    return Event(
        random.uniform(0, 4),
        kind,
        random.choice(setup.machines).name,
        model if random.random() < 0.7 else random.choice(MODELS),
        random.choice(CLIENTS),
        random.choice([0.3, 2, 6, 20]),
    )


def _varied(random: Random, base: Ask, setup: Setup) -> Ask:
    """A chat with any mix of what a client can ask for."""
    path, model = random.choice(GENERATING), base.model
    if random.random() < 0.2:
        model = random.choice([*ALIASES])
    elif path in CHATTING and random.random() < 0.1:
        model = "pipeline"
    extra = random.choice([""] * 14 + [*_EXTRAS])
    is_native, takes_tools = (
        path.startswith("/api/"),
        "generate" not in path and "v1/co" not in path,
    )
    suits = {
        "tools": takes_tools and model != "pipeline",
        "image": path != "/v1/completions" and model != "pipeline",
        "effort": path == "/v1/messages",
        "new field": not is_native,
        "no key": True,
    }
    if not suits.get(extra, is_native):
        extra = ""
    if model == "pipeline" and extra in ("bad", "num_ctx"):
        extra = ""
    return replace(
        base,
        path=path,
        model=model,
        extra=extra,
        words=random.choice([1, 2, 3, 4, 6, 12]),
        padding=random.choice([0] * 24 + [100, 168, 169, 300, 300, 1400]),
        stream=random.random() < 0.6,
        limit=2 if model in ("m", "open") and not extra and random.random() < 0.1 else None,
        backend=random.choice(setup.machines).name if random.random() < 0.03 else None,
        gives_up_at=base.at + random.random() if random.random() < 0.03 else None,
        deadline=random.choice([0.2, 5]) if random.random() < 0.03 else None,
        reads_after=2 if random.random() < 0.02 else 0,
    )


def _chats(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    for _ in range(random.choice([5, 20, 40])):
        base = replace(base, at=base.at + random.expovariate(8), client=random.choice(CLIENTS))
        yield _varied(random, base, setup)


def _burst(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    return (_varied(random, base, setup) for _ in range(random.choice([10, 30, 80])))


def _batch(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    """Like requests, of which the owner may tire and press Ctrl-C."""
    gives_up_at = base.at + random.uniform(1, 8) if random.random() < 0.3 else None
    ask = replace(base, path=random.choice(GENERATING), stream=False, gives_up_at=gives_up_at)
    ask = replace(ask, is_low=random.random() < 0.4, words=random.choice([3, 10, 60]))
    return iter([ask] * random.choice([12, 60] if gives_up_at or ask.words < 60 else [12]))


def _long_answers(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    is_low = random.random() < 0.5
    for _ in range(random.choice([1, 1, 2, 4])):
        stream, path = random.random() < 0.4, random.choice(GENERATING)
        words = random.choice([40, 80] if stream else [80, 250])
        at = base.at + random.choice([0, 0, 1])
        yield replace(base, at=at, path=path, stream=stream, words=words, is_low=is_low)


def _embeddings(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    calls, texts = random.choice([(1, 200), (1, 600), (4, 100), (16, 32), (20, 1), (40, 2)])
    for _ in range(calls):
        path, client = random.choice(["/api/embed", "/v1/embeddings"]), random.choice(CLIENTS)
        extra = random.choice([""] * 10 + ["bad", "num_batch"]) if path == "/api/embed" else ""
        ask = replace(base, client=client, path=path, model="embed", texts=texts, extra=extra)
        yield replace(ask, padding=random.choice([0] * (2 if extra else 18) + [30, 300, 1400]))


def _reranking(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    for _ in range(random.choice([1, 10])):
        path = random.choice(["/v1/rerank", "/v2/rerank", "/rerank"])
        yield replace(base, path=path, model="rerank", texts=random.choice([1, 8]))


def _conversation(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    name = f"secret-chat-{random.getrandbits(32)}"
    for _ in range(random.choice([2, 5])):
        path, stream = random.choice(CHATTING), random.random() < 0.7
        yield replace(base, path=path, stream=stream, conversation=name, padding=100)


def _lookups(random: Random, base: Ask, setup: Setup) -> Iterator[Ask]:
    return (replace(base, at=random.uniform(0, 5), path="/api/show") for _ in range(6))


_EPISODES: list[Callable[[Random, Ask, Setup], Iterator[Ask]]] = [
    *(_chats, _chats, _burst, _batch, _long_answers, _long_answers),
    *(_embeddings, _reranking, _conversation, _lookups),
]
