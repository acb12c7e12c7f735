import pytest

from simulator.spec import NEW, OLD


@pytest.fixture
def versions():
    """A test whose outcome depends on the generation asks for `each_generation` instead."""
    return [NEW, OLD]
