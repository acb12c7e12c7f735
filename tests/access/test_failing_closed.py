"""Each place that keys come from, crossed with each way in which it can fail."""

import asyncio
import json
import os
import shutil
import signal
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from subprocess import PIPE

import aiohttp
import pytest
from redis.asyncio import Redis

from simulator.processes import ROOT, Process, free_port
from tests.support.access import add_key
from tests.support.disk import on_a_small_disk
from tests.support.waiting import eventually

KEY = {"X-Api-Key": "the-key"}
CLIENTS = json.dumps([{"name": "lab", "key": "the-key", "admin": True}])
BY_VARIABLE = 'clients: [{name: lab, key: "${LAB_KEY}", admin: true}]'
GUESSES = [{}, *({"X-Api-Key": each} for each in ("", "${LAB_KEY}", "${LAB_KEY:-x}", "x", "None"))]


async def lets_a_stranger_in(corral):
    replies = [await corral.chat(headers=each) for each in GUESSES]
    return any(each.status not in (401, 503) for each in replies)


class Site:
    """A folder in which Corral is started as people start it, and may refuse to start."""

    def __init__(self, fleet, processes, backend):
        self._processes = processes
        self._arguments = [backend.url, "--listen", (listen := f"127.0.0.1:{free_port()}")]
        self.corral = fleet.client(f"http://{listen}")
        self.variables = {}
        self.process = None

    async def start(self):
        """Returns whether it serves."""
        if self.process:
            self.process.kill()
        command = [sys.executable, "-m", "app", "serve", *self._arguments]
        variables = os.environ | {"PYTHONPATH": str(ROOT)} | self.variables
        self.process = self._processes.own(Process(command, env=variables, stderr=PIPE, text=True))

        async def has_settled():
            try:
                return await self.corral.get("/healthz")
            except aiohttp.ClientError:
                return self.process.popen.poll() is not None

        await eventually(has_settled)
        return self.process.popen.poll() is None

    async def reload(self):
        """Returns what it logged about that."""
        self.process.popen.send_signal(signal.SIGHUP)
        lines = (line for line in self.process.popen.stderr if "settings" in line or "OFF" in line)
        return await asyncio.to_thread(next, lines)


def fill(site, place, text):
    """None removes it."""
    if place.isupper() and text is None:
        del site.variables[place]
    elif place.isupper():
        site.variables[place] = text
    elif text is None:
        Path(place).unlink()
    else:
        Path(place).write_text(text)


SOURCES = {
    "the file": ("corral.yaml", f"clients: {CLIENTS}", {"missing": None, "late": "log:\nclients:"}),
    ".env": (
        ".env",
        f"CORRAL_CLIENTS='{CLIENTS}'",
        {"missing": None, "late": "CORRAL_ALLOW_CLOUD=0"},
    ),
    "a variable": ("CORRAL_CLIENTS", CLIENTS, {"missing": None}),
    "the file's variable": ("CORRAL_CONFIG", "corral.yaml", {"damaged": "typo.yaml"}),
    "${} in the environment": ("LAB_KEY", "the-key", {"missing": None, "damaged": " "}),
    "${} in .env": (".env", "LAB_KEY=the-key", {"missing": None, "damaged": "LAB_KEY="}),
}


@pytest.mark.parametrize("source", SOURCES)
async def test_settings_that_are_missing_empty_damaged_or_late(fleet, processes, source):
    site, (place, good, harms) = Site(fleet, processes, await fleet.backend()), SOURCES[source]
    if source not in (".env", "a variable"):
        Path("corral.yaml").write_text(BY_VARIABLE)
        site.variables["CORRAL_CONFIG"] = "corral.yaml"
    if source == "the file's variable":
        site.variables["LAB_KEY"] = "the-key"
    harms = {"empty": "", "damaged": good[:-12]} | harms
    fill(site, place, good)
    assert await site.start()
    for harm, text in () if place.isupper() else harms.items():
        fill(site, place, text)
        assert "the old settings stay" in await site.reload(), harm
        assert (await site.corral.chat(headers=KEY)).status == 200
        assert not await lets_a_stranger_in(site.corral), harm
        fill(site, place, good)
    for harm, text in harms.items():
        fill(site, place, text)
        assert not await site.start(), harm
        fill(site, place, good)
    assert await site.start()
    assert (await site.corral.chat(headers=KEY)).status == 200
    assert not await lets_a_stranger_in(site.corral)


async def test_a_reload_that_turns_keys_off_says_so_loudly(fleet, processes):
    site = Site(fleet, processes, await fleet.backend())
    site.variables["CORRAL_CONFIG"] = "corral.yaml"
    Path("corral.yaml").write_text(f"clients: {CLIENTS}")
    await site.start()
    Path("corral.yaml").write_text("clients: []")
    assert " error keys are OFF" in await site.reload()
    assert "keys are OFF" in str((await site.corral.status())["warnings"])
    assert await lets_a_stranger_in(site.corral)
    Path("corral.yaml").write_text("")
    assert await site.start(), "an empty file is the defaults, if it had no clients before"


def overwrite_table(name):
    with closing(sqlite3.connect("state.db")) as db:
        query = "SELECT rootpage FROM sqlite_schema WHERE name = ?"
        (page,) = db.execute(query, [name]).fetchone()
    with Path("state.db").open("r+b") as file:
        file.seek(4096 * (page - 1))
        file.write(b"\xff" * 4096)


def execute(statement):
    with closing(sqlite3.connect("state.db")) as db, db:
        db.execute(statement)


def link_to_nowhere():
    Path("state.db").unlink()
    Path("state.db").symlink_to("unmounted/state.db")


FILE_HARMS = {
    "missing": lambda: Path("state.db").unlink(),
    "empty": lambda: Path("state.db").write_bytes(b""),
    "not a database": lambda: Path("state.db").write_bytes(b"not a database" * 99),
    "cut short": lambda: os.truncate("state.db", 4096),
    "damaged keys": lambda: overwrite_table("documents"),
    "a damaged key": lambda: execute("UPDATE documents SET document = '{' WHERE kind = 'keys'"),
    "damaged usage": lambda: overwrite_table("usage"),
    "from a newer Corral": lambda: execute("PRAGMA user_version = 2"),
    "on a disk that is not mounted": link_to_nowhere,
}


@pytest.mark.parametrize(
    ("harm", "has_marker"),
    [
        (harm, has_marker)
        for harm in FILE_HARMS
        for has_marker in (True, False)
        if has_marker or harm not in ("missing", "empty")  # which is how a new Corral starts
    ],
)
@pytest.mark.virtual
async def test_a_state_file_that_is_missing_empty_damaged_or_late(fleet, harm, has_marker):
    a, state = await fleet.backend(), {"path": "state.db"}
    key = await add_key(first := await fleet.corral(a, state=state))
    await first.stop()
    shutil.copy("state.db", "sound.db")
    FILE_HARMS[harm]()
    if not has_marker:
        for marker in [*Path().rglob("*-ha[sd]-keys")]:
            marker.unlink()
    corral = await fleet.corral(a, state=state)
    assert not await lets_a_stranger_in(corral)
    assert ((await corral.chat(headers=key)).status == 200) == (harm == "damaged usage")

    if harm in ("not a database", "on a disk that is not mounted"):
        assert "state.db" in str((await corral.status())["warnings"])
        assert (await corral.get("/readyz")).status == (200 if has_marker else 503)
        Path("sound.db").replace("state.db")
        await asyncio.sleep(3)
        assert (await corral.chat(headers=key)).status == 200
        assert not await lets_a_stranger_in(corral)


@pytest.mark.virtual
async def test_an_empty_mount_point_is_not_a_new_corral(fleet):
    a, state = await fleet.backend(), {"path": "mounted/state.db"}
    await add_key(first := await fleet.corral(a, state=state))
    await first.stop()
    shutil.rmtree("mounted")
    assert not await lets_a_stranger_in(corral := await fleet.corral(a, state=state))
    assert "missing or empty" in str((await corral.status())["warnings"])


@pytest.mark.parametrize("disk", ["full", "read-only"])
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "killed"])
async def test_on_a_disk_that_cannot_be_written_keys_work_and_can_be_revoked(
    fleet, processes, tmp_path, disk, stop
):
    settings = {"backends": [(await fleet.backend()).entry()]}
    first = await processes.corral(**settings, state={"path": "sound/state.db"})
    corral = fleet.client(first.url)
    key, spent = await add_key(corral), await add_key(corral, "bob", tokens_per_day=5)
    await corral.chat(headers=spent)
    await corral.get("/corral/usage")
    first.signal(stop)
    await asyncio.to_thread(first.popen.wait)

    harm = 'mount -o remount,ro "$0"' if disk == "read-only" else '! cat /dev/zero >"$0/z"'
    copy = 'cp sound/state.db "$0" && { cp sound/state.db-wal "$0" || true; }'
    wrapper = on_a_small_disk(tmp_path / "disk", "1m", then=f"{copy} && {harm}")
    second = await processes.corral(
        "/healthz", wrapper, **settings, state={"path": "disk/state.db"}
    )
    corral = fleet.client(second.url)
    assert [(await corral.chat(headers=each)).status for each in (key, spent)] == [200, 429]
    assert not await lets_a_stranger_in(corral)
    revoked = await corral.request("DELETE", "/corral/keys/ada")
    assert (revoked.status, "a restart would undo it" in revoked.json["error"]) == (503, True)
    assert (await corral.chat(headers=key)).status == 401


STORE_HARMS = {
    "down": None,
    "frozen": None,
    "emptied": ["FLUSHALL"],
    "damaged": ["SET", "corral:state:1:documents:keys", "not a hash"],
    "a damaged key": ["HSET", "corral:state:1:documents:keys", "ada", b"\xff"],
    "forbidden": ["ACL", "SETUSER", "default", "-hgetall"],
}


@pytest.mark.parametrize("harm", STORE_HARMS)
async def test_a_replica_on_a_new_disk_whose_store_is_down_empty_damaged_or_late(
    fleet, valkey, harm
):
    a, cluster = await fleet.backend(), {"url": valkey.url}
    key = await add_key(await fleet.corral(a, cluster=cluster))
    async with Redis.from_url(valkey.url) as redis:
        if command := STORE_HARMS[harm]:
            await redis.execute_command(*command)
            await eventually(lambda: redis.exists("corral:state:1:documents:flags"))
    if harm == "down":
        valkey.kill()
    with pytest.MonkeyPatch.context() as patch:
        if harm == "frozen":
            valkey.process.signal(signal.SIGSTOP)
            patch.setattr("app.cluster.connection.STORED_DATA_TIMEOUT", 0.1)
        new = await fleet.corral(a, cluster=cluster, state={"path": "new-disk/state.db"})
    assert not await lets_a_stranger_in(new)

    if harm in ("down", "frozen"):
        valkey.start() if harm == "down" else valkey.process.signal(signal.SIGCONT)

        async def key_works():
            return (await new.chat(headers=key)).status == 200

        await eventually(key_works)
        assert not await lets_a_stranger_in(new)
