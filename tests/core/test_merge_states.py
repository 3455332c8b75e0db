"""Attention over shards of the keys, merged, is attention over them all."""

import itertools

import numpy as np
import pytest
from oracle import Dense, eps, sums_type
from support import F16, F32, F64, assert_same, assert_within, every_type, inputs, normal

import fastattn


@every_type
@pytest.mark.parametrize("layout", ["HLD", "LHD"])
@pytest.mark.parametrize("cuts", [(0, 150), (0, 70, 150), (0, 1, 1, 130, 149, 150)], ids=str)
def test_shards_merge_to_the_whole(cuts, layout, dtype, target):
    q, k, v = inputs(dtype=dtype)
    arrange = (lambda x: x.swapaxes(1, 2)) if layout == "LHD" else (lambda x: x)
    options = {"causal": True, "alibi_slopes": [0.02, 0.1], "layout": layout}
    sinks = np.array([1.0, 3.0])
    outs, lses = [], []
    for a, b in itertools.pairwise(cuts):
        shard = map(arrange, (q, k[:, :, a:b], v[:, :, a:b]))
        own = {"q_offset": 113 - a, "sinks": sinks if a == 0 else None}
        out, lse = fastattn.attention(*shard, return_lse=True, **own, **options)
        outs.append(out)
        lses.append(lse)
    out, lse = fastattn.merge_states(outs, lses)

    whole = [*map(arrange, (q, k, v))]
    dense = Dense(*whole, sinks=sinks, **options)
    _, want_lse = fastattn.reference.attention(*whole, sinks=sinks, return_lse=True, **options)
    stored = eps(dtype) / 2 * np.abs(np.array(outs, F64)).max(axis=0)
    assert (out.dtype, lse.dtype) == (dtype, sums_type(dtype))
    assert_within(out, dense.out, dense.out_error(target) + stored)
    assert_within(lse, want_lse, dense.lse_error(target))


def test_worked_example():
    out, lse = fastattn.merge_states([[[1.0, 0.0]], [[5.0, 4.0]]], [[np.log(3)], [0.0]])
    assert_within(out, [[2, 1]], 4 * eps(F64))
    assert_within(lse, [np.log(4)], 4 * eps(F64))


@every_type
@pytest.mark.filterwarnings("error")
def test_an_empty_part_is_ignored_whatever_it_holds(dtype):
    out, lse = normal(3, 4, dtype=dtype), normal(3, dtype=sums_type(dtype))
    junk, nothing = np.full_like(out, np.nan), np.full_like(lse, -np.inf)
    assert_same(fastattn.merge_states([junk, out, junk], [nothing, lse, nothing]), [out, lse])
    assert_same(fastattn.merge_states([junk, junk], [nothing] * 2), [np.zeros_like(out), nothing])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shift", [-1e4, 1e4])
def test_large_lse_does_not_overflow(shift):
    outs = normal(2, 3, 4)
    out, lse = fastattn.merge_states(outs, np.full((2, 3), shift, F32))
    assert_within(out, outs.astype(F64).mean(axis=0), 2 * eps(F32) * np.abs(outs).max())
    assert_within(lse, np.full(3, shift + np.log(2)), eps(F32))


def test_a_nan_row_stays_nan_and_alone():
    outs, lses = normal(2, 3, 4), normal(2, 3)
    want = fastattn.merge_states(outs, lses)
    outs[1, 0] = lses[1, 0] = np.nan
    got = fastattn.merge_states(outs, lses)
    assert all(np.isnan(x[0]).all() for x in got)
    assert_same([x[1:] for x in got], [x[1:] for x in want])


@pytest.mark.parametrize("parts", [1, 3])
def test_the_parts_are_left_alone(parts):
    outs, lses = normal(parts, 3, 4), normal(parts, 3)
    for x in fastattn.merge_states(list(outs), list(lses)):
        x[...] = 0
    assert_same([outs, lses], [normal(parts, 3, 4), normal(parts, 3)])


@pytest.mark.parametrize(
    ("outs", "lses", "name"),
    [
        ([], [], "outs"),
        ([normal(3, 4)] * 2, [normal(3)], "lses"),
        ([normal(3, 4), normal(3, 5)], [normal(3)] * 2, "outs"),
        ([normal(3, 4), normal(1, 4)], [normal(3)] * 2, "outs"),
        ([normal(3, 4)] * 2, [normal(3), normal(4)], "lses"),
        ([normal(3, 4)] * 2, [normal(3, 1)] * 2, "lses"),
    ],
)
def test_parts_that_do_not_fit(outs, lses, name):
    with pytest.raises(ValueError, match=name):
        fastattn.merge_states(outs, lses)


@pytest.mark.parametrize("outs", [None, 1.0, np.array(1.0), "text"], ids=repr)
def test_parts_that_are_no_sequence_of_arrays(outs):
    with pytest.raises(TypeError, match="outs"):
        fastattn.merge_states(outs, [normal(3)])


@pytest.mark.parametrize("shape", [(5,), (0, 4), (3, 0), (70, 300), (2, 3, 900, 33)], ids=str)
def test_any_shape_strides_and_mix_of_types(shape, target):
    outs = [normal(*shape), normal(*shape[::-1], dtype=F16, seed=1).T, normal(*shape, seed=2)]
    lses = [3 * normal(*shape[:-1], dtype=t, seed=i) for i, t in enumerate((F32, F64, F16))]
    out, lse = fastattn.merge_states(outs, lses)
    want_lse = np.logaddexp.reduce(np.array(lses, F64))
    shares = np.exp(np.array(lses, F64) - want_lse)[..., None]
    assert (out.dtype, lse.dtype) == (F32, F32)
    assert_within(out, (shares * np.array(outs, F64)).sum(0), 16 * eps(F32))
    assert_within(lse, want_lse, 2 * eps(F32))


def test_a_float64_lse_keeps_its_digits():
    out, _ = fastattn.merge_states(F32.type([[0], [1]]), [-1e9, -1e9 + np.log(3)])
    assert_within(out, [0.75], 2 * eps(F32))


def test_one_float32_lse_cannot_count_keys_beside_a_huge_bias(target):
    """The limit that the docs state. The same keys in one call, on any threads, give 3/4."""
    q, k = np.zeros((1, 1), F32), np.zeros((4096, 1), F32)
    v = F32.type(np.arange(4096) >= 1024)[:, None]
    options = {"bias": F32.type(-1e9), "return_lse": True}
    parts = [fastattn.attention(q, k[s], v[s], **options) for s in (slice(1024), slice(1024, None))]
    assert fastattn.merge_states(*zip(*parts, strict=True))[0].item() == 0.5
    assert fastattn.attention(q, k, v, threads=4, **options)[0].item() == 0.75
