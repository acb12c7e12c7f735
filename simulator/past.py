"""A made-up day for the demo's history, with one slow afternoon to look into."""

from collections import Counter, defaultdict
from math import cos, pi
from pathlib import Path
from random import Random

from app.features.history.records import Attempt, Record
from app.features.history.store import HistoryStore

SMALL, LARGE, EMBED = "simulated-small", "simulated-large", "simulated-embed"
GPU, DESKTOP, LAPTOP = "simulated-gpu", "simulated-desktop", "simulated-laptop"
_DAY = 24 * 60
_BATCH, _OUTAGE, _GAME, _NIGHT = range(150, 190), range(400, 425), range(420, 600), range(700, 1150)
"""In minutes since the day began."""


async def store_a_day(state_file: Path, now: float) -> None:
    random, records = Random(1), list[Record]()
    lanes: defaultdict[tuple[int, str], Counter[str]] = defaultdict(Counter)
    for minute in range(_DAY):
        start = (now // 60 - _DAY + minute) * 60
        absent = {LAPTOP: "down" * (minute in _OUTAGE)}
        absent[DESKTOP] = "paused" * (minute in _GAME) + "asleep" * (minute in _NIGHT)
        present = [each for each in (GPU, DESKTOP, LAPTOP) if not absent.get(each)]
        pace = 2.2 + 2 * cos(2 * pi * (minute - 200) / _DAY)
        senders = ["simulated-chat"] * round(random.uniform(0, 2 * pace))
        senders += ["simulated-scripts"] * 25 * (minute in _BATCH)
        made = [
            made_up_request(random, start, each, random.choice(present), minute) for each in senders
        ]
        for name in (GPU, DESKTOP, LAPTOP):
            own = [each for each in made if each.backend == name]
            loading = round(sum(each.load_seconds for each in own))
            busy = min(round(sum(e.reading_seconds + e.writing_seconds for e in own)), 60 - loading)
            states = {absent[name]: 60} if absent.get(name) else {"busy": busy, "loading": loading}
            lanes[int(start // 60), name].update(states, seen=60)
        records += made
    store = HistoryStore(state_file)
    await store.add(records, lanes)
    await store.close()


def made_up_request(random: Random, start: float, client: str, backend: str, minute: int) -> Record:
    prompt, answer = random.randint(50, 3000), random.randint(40, 400)
    model = LARGE if backend != LAPTOP and random.random() < 0.3 else SMALL
    queue = random.uniform(15, 45) * (minute in _BATCH)
    load = random.uniform(6, 12) * (model == LARGE and random.random() < 0.03)
    reading, writing = prompt / 2000, answer / 60
    return Record(
        f"simulated-{random.getrandbits(32):08x}",
        start + random.uniform(0, 60),
        client,
        "",
        f"{model}:latest",
        backend,
        200,
        "ok",
        queue + load + reading + writing,
        queue_seconds=queue,
        load_seconds=load,
        reading_seconds=reading,
        writing_seconds=writing,
        first_token_seconds=queue + load + reading,
        path="/api/chat",
        context=4096,
        prompt_tokens=prompt,
        answer_tokens=answer,
        attempts=[Attempt(backend, load + reading + writing, "least-inflight")],
    )
