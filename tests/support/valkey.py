import pytest

from simulator.valkey import Valkey
from tests.support.processes import program


@pytest.fixture
def valkey(tmp_path):
    yield (server := Valkey(program("valkey-server", "redis-server"), tmp_path))
    server.kill()
