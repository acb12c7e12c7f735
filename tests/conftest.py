import asyncio
import atexit
import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from simulator.virtual.loop import VirtualLoop

pytest_plugins = [
    "tests.support.fleet",
    "tests.support.processes",
    "tests.support.browser",
    "tests.support.real",
    "tests.support.valkey",
]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

gc.disable()  # until the imports are done, since all that they make lives on


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(20_000)  # by default, collecting takes a sixth of the tests' CPU time
    gc.enable()
    atexit.register(gc.freeze)  # Python would take seconds to free it all as it exits


def pytest_asyncio_loop_factories(item):
    is_virtual = item.get_closest_marker("virtual")
    return {"virtual": VirtualLoop} if is_virtual else {"real": asyncio.new_event_loop}


def pytest_collection_modifyitems(items):
    """The real servers' tests are the longest, and would leave one worker running alone."""
    items.sort(key=lambda item: item.path.parent.name != "real")
    if os.environ.get("QUICK"):
        items[:] = _one_case_for_each_fleet(items)


def _one_case_for_each_fleet(items):
    """Each case of such a test starts a Corral. `make test` runs them all."""

    def key(item):
        return (item.path, item.originalname) if "fleet" in item.fixturenames else item

    return {key(item): item for item in items}.values()


@pytest.fixture(autouse=True)
def _no_outside_settings(monkeypatch, tmp_path):
    for name in list(os.environ):
        if name.startswith(("CORRAL_", "OLLAMA_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.chdir(tmp_path)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("FAIL_ON_SKIP"):
        report.outcome, report.longrepr = "failed", f"nothing may be skipped: {report.longrepr}"
    return report
