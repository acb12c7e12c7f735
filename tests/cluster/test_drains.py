from tests.support.waiting import eventually


async def test_a_drain_ends_when_its_address_has_left_every_replica(valkey, fleet, monkeypatch):
    addresses = ["127.0.0.1"]

    async def resolve(_):
        return [*addresses]

    monkeypatch.setattr("app.fleet.membership.resolve", resolve)
    entry = (await fleet.backend()).entry(discover=True)
    settings = {"cluster": {"url": valkey.url}, "health": {"interval": "1h"}}
    one, other = two = [await fleet.corral(entry, **settings) for _ in range(2)]
    name, syncs = "a@127.0.0.1", [each.proxy._replica.sync for each in two]

    async def exchanged():
        for sync in syncs * 2:
            before = sync.clock_offset
            sync.notify()
            await eventually(lambda sync=sync, before=before: sync.clock_offset != before)

    await one.post(f"/corral/backends/{name}/drain")
    await eventually(lambda: other.core.pool.backends[name].is_draining)
    await exchanged()
    addresses.clear()
    await one.core.membership.discover()
    await exchanged()
    assert other.core.pool.backends[name].is_draining
    await other.core.membership.discover()
    await eventually(lambda: not any(sync.draining for sync in syncs), 5)

    addresses.append("127.0.0.1")  # another machine has it now
    await one.core.membership.discover()
    await exchanged()
    assert not one.core.pool.backends[name].is_draining
