import gc

import pytest

from fastattn import _core


@pytest.fixture(autouse=True)
def no_page_leaks():
    before = _core.live_pages()
    yield
    if _core.live_pages() > before:  # a traceback may keep a cache in a cycle
        gc.collect()
    assert _core.live_pages() <= before
