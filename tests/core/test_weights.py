"""attention_weights gives the matrix that attention multiplies v by."""

import numpy as np
import pytest
from oracle import Dense
from support import (
    F32,
    OPTIONS,
    assert_same,
    assert_within,
    each_target,
    every_pair,
    every_path,
    every_type,
    inputs,
    options_for,
    peak_allocation,
)

import fastattn

NAMES = [name for name in OPTIONS if name != "dropout"]


def check_weights(q, k, rows=None, **options):
    dense = Dense(q, k, k[..., :1], **options)
    picked = np.s_[..., slice(None) if rows is None else rows, :]
    for target in each_target():
        got = fastattn.attention_weights(q, k, rows=rows, **options)
        assert got.dtype == dense.dtype
        assert_within(got, dense.weights[picked], dense.weights_error[picked], f"on {target}")
        assert (got[dense.weights[picked] == 0] == 0).all()


@every_pair(NAMES)
def test_every_pair_of_options(pair):
    q, k, _ = inputs(L=11)
    check_weights(q, k, **options_for(pair, q, k))


@every_type
@every_path
@pytest.mark.parametrize("layout", ["HLD", "LHD"])
def test_all_options_in_either_layout(layout, path, dtype):
    q, k, _ = inputs(path, dtype, H=4, Hkv=2, D=7)
    options = options_for(NAMES, q, k)
    if layout == "LHD":
        q, k = q.swapaxes(1, 2), k.swapaxes(1, 2)
    check_weights(q, k, layout=layout, **options)
    check_weights(q, k, rows=[1, 0], layout=layout, **options)


@pytest.mark.parametrize(
    "rows",
    [
        [0],
        [36, 2, 2, 17],
        [-1, -37],
        [],
        np.arange(37)[::-1],
        slice(3, 30, 4),
        slice(-1, None),
        range(5),
    ],
    ids=str,
)
@pytest.mark.parametrize("names", [["causal", "alibi_slopes"], NAMES], ids=["causal", "all"])
def test_picked_rows_keep_their_positions(names, rows):
    q, k, _ = inputs()
    check_weights(q, k, rows=rows, **options_for(names, q, k))


def test_one_head_and_broadcast_batches():
    q, k, _ = inputs()
    check_weights(q[0], k)
    assert_same(
        fastattn.attention_weights(q[0, 0], k[0, 0]), fastattn.attention_weights(q[0, :1], k[0])[0]
    )


@every_type
@pytest.mark.parametrize("bias", [np.finfo(F32).min, -1e30])
def test_a_huge_bias_gives_even_weights(bias, dtype, target):
    q, k, _ = inputs(dtype=dtype, S=128)
    assert (fastattn.attention_weights(q, k, bias=np.float32(bias)) == 1 / 128).all()


@every_type
def test_nan_counts_only_where_it_is_seen(dtype, target):
    q, k, _ = inputs(dtype=dtype)
    want = fastattn.attention_weights(q, k, causal=True)
    k[:, :, -1] = np.nan
    got = fastattn.attention_weights(q, k, causal=True)
    assert np.isnan(got[:, :, -1]).all()
    assert_same(got[:, :, :-1], want[:, :, :-1])


def test_a_few_rows_cost_a_few_rows():
    q, k, _ = inputs(batch=(), H=1, L=2048, S=2048, D=4)
    mask = np.ones(2048, bool)
    assert peak_allocation(lambda: fastattn.attention_weights(q, k, rows=[5], mask=mask)) < 200_000


@pytest.mark.parametrize("rows", [[37], [-38], [0.5], [[0, 1]], "all", [2**40]], ids=str)
def test_bad_rows(rows):
    q, k, _ = inputs()
    with pytest.raises((TypeError, ValueError), match="rows"):
        fastattn.attention_weights(q, k, rows=rows)
