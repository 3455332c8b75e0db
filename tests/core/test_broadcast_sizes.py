"""Arguments that broadcast to huge sizes are served or refused, and never expanded."""

import numpy as np
import pytest
from support import F32, assert_same, normal, peak_allocation

import fastattn
from fastattn import _core

KEYS = np.broadcast_to(normal(64), (2**33, 64))


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.uint64])
@pytest.mark.parametrize("name", ["kv_lengths", "q_offset"])
def test_broadcast_integers_are_read_once(name, dtype):
    q, k = np.zeros((2**34, 1, 0, 4), F32), normal(3, 4)
    given = {name: np.broadcast_to(dtype(2), 2**34)}
    assert peak_allocation(lambda: fastattn.attention(q, k, k, **given)) < 2**20
    with pytest.raises(ValueError, match=name):
        fastattn.attention(k, k, k, **given)


@pytest.mark.parametrize("options", [{"kv_lengths": 5}, {"window": (4, 0)}], ids=str)
def test_a_backward_pass_visits_only_the_keys_in_reach(options):
    q = normal(1, 64)
    out, pullback = fastattn.attention_vjp(q, KEYS, KEYS, **options)
    assert len(_core.plan(q, KEYS, KEYS, options, True)[1]) == 1
    _, want = fastattn.attention_vjp(q, KEYS[:5], KEYS[:5])
    assert_same(pullback(out, wrt=["q"]), want(out, wrt=["q"]))


def test_a_backward_pass_too_long_to_plan_is_refused():
    with pytest.raises(MemoryError):
        _core.plan(normal(1, 64), KEYS, KEYS, {}, True)
