"""Commands, as real processes."""

import asyncio
import sys

import pytest

from app.settings.hooks import Hook
from app.upstream import hooks
from tests.support.processes import run_corral
from tests.support.waiting import eventually


def touching(path):
    return [sys.executable, "-c", "import sys; open(sys.argv[1], 'w')", str(path)]


@pytest.mark.parametrize(
    ("command", "failure"),
    [
        (["sh", "-c", "exit 3"], "exited with status 3"),
        (["no-such-program"], "failed (No such file or directory)"),
        (["sleep", "60"], "took over 1s"),
    ],
)
async def test_a_command_that_fails_says_how(monkeypatch, command, failure):
    monkeypatch.setattr(hooks, "TIMEOUT", 1 if "sleep" in command else 30)
    assert await hooks.run_hook(Hook(command=command)) == failure


async def test_commands_wake_and_sleep_with_no_shell_and_the_cli_drives_them(fleet, tmp_path):
    on, off, desk = tmp_path / "on; $HOME", tmp_path / "off", await fleet.backend()
    hooked = {"wake": {"command": touching(on)}, "sleep": {"command": touching(off), "after": 1}}
    corral = await fleet.corral(desk.entry(**hooked))
    await desk.kill()
    await eventually(lambda: corral.has_states(a="down"))
    waking = asyncio.ensure_future(run_corral("wake", "a", "--url", corral.url))
    await eventually(lambda: on.exists() or waking.done())
    await desk.start()
    assert (await waking).stdout == "a is up.\n"
    await eventually(off.exists)
    await desk.kill()

    paused = await run_corral("pause", "a", "--for", "2h", "--url", corral.url)
    assert paused.stdout.startswith("a is paused until 20")
    assert "asleep, paused until" in (await run_corral("status", "--url", corral.url)).stdout
    assert (
        await run_corral("resume", "a", "--url", corral.url)
    ).stdout == "a is no longer paused.\n"
