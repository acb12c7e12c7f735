"""A backend stops without a word, with default settings. How soon do its requests finish?"""

import asyncio
import signal
import subprocess
import sys
from time import monotonic

from bench.balancers import tool
from bench.harness import Bench, scratch
from bench.traffic import chat, client, said
from simulator.processes import ROOT, CorralProcess, SimulatedFleet
from simulator.spec import Spec

_IN_A_NAMESPACE = 'ip link set lo up && exec "$0" -m bench.workloads.frozen'


async def _seconds_to_recover(drops_packets: bool) -> float:
    async with scratch() as (folder, stack):
        victim, other = (
            SimulatedFleet([Spec(slots=4, tokens_per_second=50, answer_tokens=50)]) for _ in "ab"
        )
        corral = CorralProcess(folder, {"backends": victim.urls + other.urls})
        for process in (victim, other, corral):
            stack.callback(process.kill)
        async with client(corral.url) as session:
            await asyncio.sleep(0.5)
            answers = asyncio.gather(*(chat(session, [said(f"Row {n}")], 50) for n in range(4)))
            await asyncio.sleep(0.5)
            began, port = monotonic(), victim.urls[0].rpartition(":")[2]
            if drops_packets:
                rules = f"tcp dport {port} drop; tcp sport {port} drop;"
                chain = f"chain incoming {{ type filter hook input priority 0; {rules} }};"
                table = f"table ip cut {{ {chain} }}"
                await asyncio.to_thread(subprocess.run, [tool("nft"), table], check=True)
            else:
                victim.signal(signal.SIGSTOP)
            await answers
        return monotonic() - began


async def run(bench: Bench) -> None:
    bench.report("frozen", "SIGSTOP", await _seconds_to_recover(False), "s to finish", at_most=15)
    # The packets are dropped in a network namespace of its own, so the machine's stay untouched.
    command = ["unshare", "--map-root-user", "--net", "sh", "-c", _IN_A_NAMESPACE, sys.executable]
    output = await asyncio.to_thread(subprocess.check_output, command, cwd=ROOT)
    bench.report(
        "frozen", "a link that drops every packet", float(output), "s to finish", at_most=15
    )


if __name__ == "__main__":
    print(asyncio.run(_seconds_to_recover(drops_packets=True)))
