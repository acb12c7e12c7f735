import sys

from tests.support.processes import program, run


async def test_a_short_run_of_chaos_loses_nothing():
    program("valkey-server", "redis-server")
    done = await run(
        sys.executable, "-m", "bench.chaos", "--requests", 1600, "--seed", 3, timeout=300
    )
    assert done.returncode == 0, done.stdout + done.stderr
