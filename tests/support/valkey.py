import asyncio

import pytest

from simulator.valkey import Valkey
from tests.support.processes import program
from tests.support.waiting import eventually


@pytest.fixture
def valkey(tmp_path):
    yield (server := Valkey(program("valkey-server", "redis-server"), tmp_path))
    server.kill()


@pytest.fixture
def replicas(fleet, processes, valkey):
    async def start(count, *backends, **settings):
        settings |= {"backends": backends, "cluster": {"url": valkey.url}}
        started = await asyncio.gather(*(processes.corral(**settings) for _ in range(count)))
        clients = [fleet.client(process.url) for process in started]
        for client, process in zip(clients, started, strict=True):
            client.process = process
            await eventually(lambda client=client: is_one_of(client, count))
        return clients

    return start


async def is_one_of(replica, count):
    status = await replica.status()
    all_up = all(backend["state"] == "up" for backend in status["backends"])
    return all_up and status["cluster"] == {"state": "up", "replicas": count}
