from zlib import crc32

import pytest

from simulator.spec import MIDDLE, NEW, OLD


@pytest.fixture
def versions(request):
    """Any one. A test whose outcome depends on it asks for `each_generation` instead."""
    return [(OLD, MIDDLE, NEW)[crc32(request.node.name.encode()) % 3]]
