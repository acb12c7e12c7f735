from tests.support.waiting import eventually


async def test_a_pause_reaches_every_replica_and_so_does_a_resume(fleet, replicas):
    one, other = await replicas(2, (await fleet.backend()).entry())

    async def is_paused(replica):
        return (await replica.status())["backends"][0]["paused"]

    await one.post("/corral/backends/a/pause")
    await eventually(lambda: is_paused(other))
    assert (await other.chat()).status == 503
    await other.post("/corral/backends/a/resume")

    async def answers():
        return (await one.chat()).status == 200

    await eventually(answers)
