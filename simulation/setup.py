"""Draws a fleet, and Corral's settings for it."""

import time
from dataclasses import dataclass
from random import Random
from typing import Any

from simulator.spec import MIDDLE, NEW, OLD, Spec
from simulator.virtual.loop import EPOCH

CHAT_MODELS = ("m", "open", "think")
MODELS = (*CHAT_MODELS, "embed")
ALIASES: dict[str, dict[str, Any]] = {
    "plain": {"target": "m"},
    "long": {"target": "m", "options": {"num_ctx": 8192}, "overflow": "refuse"},
    "brief": {"target": "open", "options": {"temperature": 0}, "keep_alive": 0},
    "either": {"target": "open", "fallback": ["m"]},
    "soonest": {"target": "open", "fallback": ["m"], "fallback_after": "1s"},
}
CONTEXTS = (512, 2048, 4096, 4096, 32768)
PIPELINE_MODELS = ("open", "m")
CLIENTS = ("ana", "bob", "bulk", "webui")
ADMIN_KEY = "secret-of-the-admin"
HOOKS = ("127.0.3.1", 8123)
WAKES_WITHIN = 20
SLEEPS_AFTER = 4
FIRST_MINUTE = EPOCH + 1020
"""The date at which a run's first whole minute begins."""
_KINDS = ("ollama", "llama.cpp", "router", "openai")
OPTIMISATIONS = ("split", "hedge", "preempt", "sending ahead", "heartbeat")


@dataclass
class MachinePlan:
    name: str
    kind: str
    host: str
    spec: Spec
    entry: dict[str, Any]
    """In Corral's settings."""
    closed_minute: int | None = None
    """The one minute of the run that is outside its hours."""

    def __str__(self) -> str:
        spec, told = self.spec, {k: v for k, v in self.entry.items() if k not in ("name", "url")}
        speed = (
            f"{spec.slots} x {spec.tokens_per_second:g} tokens/s, loads in {spec.load_seconds:g}s"
        )
        memory = f"fits {spec.max_loaded} of {spec.models}, {spec.context} tokens"
        return f"{self.name}: {self.generation}, {speed}, {memory}, {told}"

    @property
    def generation(self) -> str:
        return f"Ollama {self.spec.version}" if self.kind == "ollama" else self.kind

    @property
    def fits_every_model(self) -> bool:
        return self.spec.max_loaded >= len(MODELS)


@dataclass
class Setup:
    machines: list[MachinePlan]
    settings: dict[str, Any]
    keys: str
    """Where the clients' keys are: `nowhere`, `settings` or `stored`."""
    clients: dict[str, dict[str, Any]]

    def __str__(self) -> str:
        names = ("routing", "queue", "retries", "timeouts", "context")
        sections = (self.settings[name] for name in names)
        settings = " ".join(f"{key}={value}" for each in sections for key, value in each.items())
        return "\n  ".join([settings, *map(str, self.machines)])

    def turn_off(self, optimisation: str) -> None:
        if optimisation == "heartbeat":
            self.settings["timeouts"]["heartbeat"] = None
        elif optimisation == "sending ahead":
            for machine in self.machines:
                machine.entry["slots"] = machine.spec.slots
        else:
            self.settings["routing"][optimisation.replace("split", "split_embeddings")] = False

    def uses(self, optimisation: str) -> bool:
        if optimisation == "heartbeat":
            return bool(self.settings["timeouts"]["heartbeat"])
        if optimisation == "sending ahead":
            return any("slots" not in machine.entry for machine in self.machines)
        return bool(self.settings["routing"][optimisation.replace("split", "split_embeddings")])


def draw_setup(random: Random) -> Setup:
    count, is_roomy = random.choice([1, 2, 2, 3, 3, 3, 4, 5]), random.random() < 0.6
    versions = random.choices([OLD, MIDDLE, NEW], k=random.choice([1, 2, 4]))
    machines = [_machine(random, index, is_roomy, versions) for index in range(count)]
    keys = random.choice(["nowhere", "settings", "stored"])
    clients = {name: _client(random, name) for name in CLIENTS} if keys != "nowhere" else {}
    settings = _settings(random) | {"backends": [each.entry for each in machines]}
    if keys == "settings":
        own = [each | {"key": f"secret-of-{name}"} for name, each in clients.items()]
        settings["clients"] = [*own, {"name": "admin", "key": ADMIN_KEY, "admin": True}]
    for machine in machines if random.random() < 0.35 else ():
        _share_with_its_owner(random, machine)
    return Setup(machines, settings, keys, clients)


def _share_with_its_owner(random: Random, machine: MachinePlan) -> None:
    hooks = "http://{}:{}/{}".format(*HOOKS, machine.name)
    if random.random() < 0.6:
        machine.entry["wake"] = {"url": f"{hooks}/wake", "timeout": WAKES_WITHIN}
        machine.entry["sleep"] = {"url": f"{hooks}/sleep", "after": SLEEPS_AFTER}
    if machine.name != "gpu-0" and random.random() < 0.4:
        machine.closed_minute = minute = random.choice([0, 1, 2])
        opens, closes = (time.localtime(FIRST_MINUTE + 60 * each) for each in (minute + 1, minute))
        machine.entry["hours"] = "-".join(time.strftime("%H:%M", e) for e in (opens, closes))


def _machine(random: Random, index: int, is_roomy: bool, versions: list[str]) -> MachinePlan:
    kind = random.choices(_KINDS, [16, 2, 1, 2])[0] if index else "ollama"
    rate = random.choice([8, 40, 100, 100, 200])
    spec = Spec(
        [*MODELS] if not index or random.random() < 0.8 else random.sample(MODELS, 2),
        slots=random.choice([1, 1, 2, 4]),
        tokens_per_second=rate,
        prompt_tokens_per_second=rate * 20,
        load_seconds=random.choice([0.05, 0.3, 1]),
        seconds_before_slot=random.choice([0, 0.02]),
        max_loaded=len(MODELS) if is_roomy else random.choice([1, 2, len(MODELS)]),
        thought_tokens=3,
        version=random.choice(versions),
        context=random.choice(CONTEXTS),
        signs=True,
        port=11434,
    )
    name, host = f"gpu-{index}", f"127.0.1.{index + 1}"
    entry: dict[str, Any] = {"name": name, "url": host, "weight": random.choice([1, 1, 3])}
    if kind != "ollama":
        alone = [random.choice(["m", "m", "embed", "rerank"])]
        several = ["m", "open", "embed"] if kind == "router" else ["m", "embed", "rerank"]
        spec.models = alone if kind == "llama.cpp" else several
        spec.version, spec.weights = NEW, kind if kind == "llama.cpp" else name
        spec.shares_context = kind == "llama.cpp" and random.random() < 0.5
        spec.max_loaded = random.choice([1, 2]) if kind == "router" else len(MODELS)
        spec.load_seconds *= kind == "router"
        entry["capabilities"] = ["vision"]
    if kind == "openai" or random.random() < 0.3:
        entry["slots"] = spec.slots
    if kind == "ollama" and random.random() < 0.2:
        entry["keep_loaded"] = spec.models[:1]
    if kind == "ollama" and random.random() < 0.1:
        entry["max_context"] = 4096
    if index and random.random() < 0.1:
        entry["tier"] = 1
    return MachinePlan(name, kind, host, spec, entry)


def _client(random: Random, name: str) -> dict[str, Any]:
    client: dict[str, Any] = {"name": name, "user_header": "X-User"}
    if name == "bulk":
        client["priority"] = "low"
    limit, values = random.choice(
        [
            ("tokens_per_day", [2000, 20_000]),
            ("max_concurrent", [8]),
            ("requests_per_minute", [100]),
        ]
    )
    return client | ({limit: random.choice(values)} if random.random() < 0.2 else {})


def _settings(random: Random) -> dict[str, Any]:
    first, last = PIPELINE_MODELS
    steps = [
        {"name": "draft", "model": first, "prompt": "{{ input }}"},
        {"name": "final", "model": last, "prompt": "{{ steps.draft }} in 4 words"},
    ]
    return {
        "routing": {
            "strategy": random.choice(["least-inflight"] * 3 + ["fastest"] * 2 + ["weighted"])
        }
        | {name: random.random() < 0.85 for name in ("split_embeddings", "hedge", "preempt")},
        "queue": {
            "max_requests": random.choice([20, 10_000, 10_000, 10_000]),
            "timeout": random.choice([1, 1800, 1800, 1800, 1800]),
            "outage_grace": random.choice([0, 5, 30, 30]),
        },
        "health": {"interval": random.choice([2, 2, 4]), "timeout": 2},
        "timeouts": {
            "heartbeat": random.choice([None, 0.5, 2]),
            "stall": random.choice([15, 300]),
            "shutdown": random.choice([1, 60]),
        },
        "retries": {"attempts": random.choice([1, 2, 3, 3, 3]), "resume": random.random() < 0.9},
        "context": {"overflow": random.choice(["warn", "refuse"])},
        "sync": {"auto": random.random() < 0.2},
        "aliases": ALIASES,
        "pipelines": {"pipeline": {"steps": steps}},
    }
