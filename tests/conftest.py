"""Fixtures and Hypothesis settings that all the tests share."""

import pytest
from hypothesis import HealthCheck, settings

from fastattn import _core

_COMMON = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("quick", derandomize=True, max_examples=100, **_COMMON)
# For hunting: pytest --hypothesis-profile=thorough
settings.register_profile("thorough", derandomize=False, max_examples=5000, **_COMMON)
settings.load_profile("quick")


@pytest.fixture(params=_core.targets())
def target(request):
    """Run the test once on each kernel set that this CPU has."""
    before = _core.selected()
    _core.select(request.param)
    yield request.param
    _core.select(before)
