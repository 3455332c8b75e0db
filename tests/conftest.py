"""Fixtures and Hypothesis settings that all the tests share."""

import zlib

import pytest
from hypothesis import HealthCheck, settings

from fastattn import _core

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_COMMON)
# For hunting: pytest --hypothesis-profile=thorough
settings.register_profile("thorough", derandomize=False, max_examples=5000, **_COMMON)
settings.load_profile("quick")


def pytest_addoption(parser):
    about = "run only one in N of each test's cases, and at least one: for slow emulators"
    parser.addoption("--one-in", type=int, default=1, metavar="N", help=about)


def pytest_configure(config):
    if (one_in := config.getoption("one_in")) > 1:
        settings.register_profile("few", settings(), max_examples=max(5, 100 // one_in))
        settings.load_profile("few")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    """The cases are picked by a hash of their names, so the choice follows no parameter."""
    cases = {}
    for item in items:
        cases.setdefault(item.nodeid.partition("[")[0], []).append(item)
    kept = set()
    for group in cases.values():
        group.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))
        kept.update(group[:: config.getoption("one_in")])
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = [item for item in items if item in kept]


@pytest.fixture(params=_core.targets())
def target(request):
    """Run the test once on each kernel set that this CPU has."""
    before = _core.selected()
    _core.select(request.param)
    yield request.param
    _core.select(before)


@pytest.fixture(autouse=True)
def split_paths(request, monkeypatch):
    """Make the small shapes named "split" give their chunks of keys to several threads."""
    callspec = getattr(request.node, "callspec", None)
    splits = callspec is not None and "split" in str(callspec.params.get("path"))
    if splits:
        monkeypatch.setenv("FASTATTN_NUM_THREADS", "5")
    _core.share_small_work(splits)
    yield
    _core.share_small_work(False)
