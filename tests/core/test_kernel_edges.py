"""Sweeps that put an edge on every key and feature, wherever tiles and chunks happen to end."""

import numpy as np
import pytest
from support import assert_same, check, inputs, normal

import fastattn

both_kernels = pytest.mark.parametrize("L", [1, 17])


@both_kernels
@pytest.mark.parametrize("threads", [1, 2])
def test_a_window_starts_on_every_key_of_several_chunks(L, threads, target):
    S = 4200
    q, k, v = normal(S - L + 1, 1, L, 2), normal(1, S, 2), normal(1, S, 3)
    offsets = np.arange(len(q))
    out = fastattn.attention(q, k, v, window=(0, 0), q_offset=offsets, threads=threads)
    assert_same(out[:, 0], v[0, offsets[:, None] + np.arange(L)])


@both_kernels
@pytest.mark.parametrize("how", ["mask", "bias"])
def test_one_pair_of_query_and_key_is_all_that_a_tile_holds(how, L, target):
    S = 140
    q, k, v = normal(L * S, 1, L, 2), normal(1, S, 2), normal(1, S, 3)
    keep = np.eye(L * S, dtype=bool).reshape(-1, 1, L, S)
    hiding = keep if how == "mask" else np.where(keep, np.float32(0), np.float32(-np.inf))
    assert_same(fastattn.attention(q, k, v, **{how: hiding}), keep @ v)


def test_gradients_of_a_window_on_every_key():
    # A bias's gradient makes the blocks of keys small, so that several fit in S.
    S = 200
    q, k, v = inputs(batch=(S,), H=1, L=2, S=S, D=3)
    check(q, k, v, window=(1, 0), q_offset=np.arange(S), bias=normal(S))


@both_kernels
def test_a_hidden_nan_in_any_one_feature(L, target):
    D = 40
    q, k, v = inputs(batch=(D,), H=1, L=L, S=5, D=D)
    mask = np.arange(5) != 2
    clean = fastattn.attention(q, k, v, mask=mask)
    v[np.arange(D), 0, 2, np.arange(D)] = np.nan
    assert_same(fastattn.attention(q, k, v, mask=mask), clean)


@both_kernels
@pytest.mark.parametrize("gap", [1, 2, 3])
def test_aligned_arrays_whose_rows_are_not(gap, L, target):
    def spaced(x):
        records = np.zeros(x.shape[:-1], [("row", x.dtype, x.shape[-1]), ("gap", "u1", (gap,))])
        records["row"] = x
        return records["row"]

    q, k, v = inputs(batch=(), H=1, L=L, S=50, D=16)
    assert_same(fastattn.attention(spaced(q), spaced(k), spaced(v)), fastattn.attention(q, k, v))
