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


async def test_a_kept_model_that_one_replica_stops_is_not_loaded_by_another(fleet, replicas):
    a = await fleet.backend("m", "n")
    one, other = await replicas(2, a.entry(keep_loaded=["m", "n"]))

    def loaded():
        return sorted(a.inference.machine.runners)

    async def have_settled():
        backends = [(await each.status())["backends"][0] for each in (one, other)]
        return all(not b["in_flight"] and all(e["loaded"] for e in b["models"]) for b in backends)

    await eventually(lambda: loaded() == ["m:latest", "n:latest"])
    await eventually(have_settled)
    assert (await one.post("/api/generate", {"model": "m", "keep_alive": 0})).status == 200
    # Whichever replica sees that this has gone has seen that m has too, and m comes first.
    for _ in range(2):
        a.inference.machine.runners.pop("n:latest")
        await eventually(lambda: "n:latest" in loaded())
    assert loaded() == ["n:latest"]
