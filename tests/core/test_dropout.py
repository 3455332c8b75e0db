"""Dropout's pattern: its rate, its independence, and that every path draws the same one."""

import numpy as np
import pytest
from support import F32, F64, assert_same, assert_within, every_path, every_type, inputs

import fastattn

# Seeds are fixed, so this is not a chance of failing but the bar that a fair hash clears.
SIGMAS = 5


def uniform(B, H, L, S, dtype=F32):
    """Return q, k and v whose result is the matrix of weights, all equal before dropout."""
    return np.zeros((B, H, L, 1), dtype), np.zeros((S, 1), dtype), np.eye(S, dtype=dtype)


def pattern(B=2, H=4, L=128, S=256, *, dropout=0.5, seed=0, dtype=F32):
    return fastattn.attention(*uniform(B, H, L, S, dtype), dropout=dropout, seed=seed) != 0


def assert_rate(events, rate):
    assert abs(events.mean() - rate) < SIGMAS * np.sqrt(rate * (1 - rate) / events.size)


@pytest.mark.parametrize("dropout", [0.001, 0.1, 0.5, 0.9, 0.999])
def test_rate_and_rescaling(dropout, target):
    weights = fastattn.attention(*uniform(2, 4, 128, 256), dropout=dropout, seed=1)
    assert_rate(weights == 0, dropout)
    kept = weights[weights != 0]
    want = 1 / 256 / (1 - dropout)
    assert_within(kept, np.full(kept.shape, want), 2 * np.finfo(F32).eps * want)


@pytest.mark.parametrize("axis", range(4), ids=["batch", "head", "query", "key"])
def test_neighbours_are_independent(axis, target):
    kept = np.moveaxis(pattern(4, 4, 128, 128), axis, 0)
    for lag in (1, 2, 3, 8, 16, 64):
        if lag < len(kept):
            assert_rate(kept[lag:] == kept[:-lag], 0.5)


def test_axes_and_seeds_cannot_be_traded_for_one_another():
    kept = pattern(4, 4, 128, 128)
    assert_rate(kept[1:, :-1] == kept[:-1, 1:], 0.5)
    assert_rate(kept[:, 1:, :-1] == kept[:, :-1, 1:], 0.5)
    assert_rate(kept[:, :, 1:, :-1] == kept[:, :, :-1, 1:], 0.5)
    assert_rate(kept[:, :, :64, 64:] == kept[:, :, 64:, :64].swapaxes(2, 3), 0.5)
    assert_rate(kept[1:] == pattern(4, 4, 128, 128, seed=1)[:-1], 0.5)


@pytest.mark.parametrize("seed", [1, 2, 2**32, 2**63, 2**64 - 1])
def test_seeds_are_independent(seed):
    assert_rate(pattern(seed=seed) == pattern(seed=0), 0.5)


def test_no_two_rows_or_columns_are_alike():
    signs = 2.0 * pattern(1, 1, 512, 512)[0, 0] - 1
    for x in (signs, signs.T):
        correlations = (x @ x.T)[np.triu_indices(512, 1)] / np.sqrt(512)
        assert abs(correlations.std() - 1) < 0.02
        assert np.abs(correlations).max() < 6


@every_type
def test_the_pattern_depends_only_on_the_seed_and_the_indices(dtype, target):
    want = fastattn.reference.attention(*uniform(2, 4, 70, 150), dropout=0.5, seed=0) != 0
    for B, H, L, S in [(2, 4, 70, 150), (1, 3, 2, 150), (2, 1, 1, 33), (2, 2, 40, 7)]:
        assert (pattern(B, H, L, S, dtype=dtype) == want[:B, :H, :L, :S]).all()


@every_type
@pytest.mark.parametrize("L", [3, 70])
@pytest.mark.parametrize("seed", [7, None])
def test_backward_drops_what_forward_dropped(seed, L, dtype, target):
    q, k, v = uniform(1, 1, L, 150, dtype)
    weights, pullback = fastattn.attention_vjp(q, k, v, dropout=0.4, seed=seed)
    assert 0 < (weights == 0).sum() < weights.size
    for _ in range(2):
        (dv,) = pullback(np.eye(L, 150, dtype=dtype)[None, None], wrt=("v",))
        assert ((dv.T[:L] == 0) == (weights[0, 0] == 0)).all()


def test_no_seed_draws_a_fresh_one():
    assert (pattern(seed=None) != pattern(seed=None)).mean() > 0.4


@every_path
def test_lse_is_taken_before_dropout(path, target):
    q, k, v = inputs(path, F64, D=4)
    _, lse = fastattn.attention(q, k, v, dropout=0.5, seed=0, return_lse=True)
    assert_same(lse, fastattn.attention(q, k, v, return_lse=True)[1])
