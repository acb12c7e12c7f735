import pytest

from simulator.spec import NEW, OLD


@pytest.fixture(params=[[OLD], [NEW], [NEW, OLD]], ids=["old", "new", "mixed"])
def versions(request):
    return request.param
