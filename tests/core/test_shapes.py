"""Sizes around every tile boundary, head grouping, broadcasting and empty axes."""

import numpy as np
import pytest
from support import (
    F32,
    assert_same,
    check,
    every_path,
    every_type,
    everything,
    inputs,
    normal,
    two_paths,
)

import fastattn


def around(*sizes):
    return sorted({size + step for size in sizes for step in (-1, 0, 1)})


@every_type
@two_paths
@pytest.mark.parametrize(
    ("D", "Dv"),
    [
        (1, 1),
        (3, 257),
        (17, 80),
        (59, 3),
        (64, 64),
        (80, 17),
        (112, 59),
        (128, 128),
        (129, 127),
        (257, 112),
    ],
)
def test_head_sizes(D, Dv, path, dtype):
    check(*inputs(path, dtype, batch=(), D=D, Dv=Dv), causal=True)


@every_type
@two_paths
def test_the_largest_heads(path, dtype):
    check(*inputs(path, dtype, batch=(), S=40, D=1024, Dv=1030))


@two_paths
def test_every_small_head_size(path):
    for D in range(1, 35):
        check(*inputs(path, batch=(), S=21, D=D, Dv=35 - D))


@every_type
@pytest.mark.parametrize("causal", [False, True])
def test_query_counts_around_tile_sizes(causal, dtype):
    for L in [*range(1, 20), *around(24, 32, 48, 64, 96, 128, 192, 256)]:
        check(*inputs(dtype=dtype, batch=(), H=1, L=L, S=45, D=5), causal=causal)


@every_type
@two_paths
def test_key_counts_around_tile_sizes(path, dtype):
    for S in [*range(1, 14), *around(16, 32, 48, 64, 96, 128, 192, 256, 512)]:
        check(*inputs(path, dtype, batch=(), H=1, S=S, D=5), causal=S % 2 == 0)


@every_type
@two_paths
def test_key_counts_around_chunk_sizes(path, dtype):
    for S in around(1024, 1536, 2048, 3072, 4096):
        check(*inputs(path, dtype, batch=(), L=2 if path == "few" else 9, S=S, D=3), causal=True)


@pytest.mark.parametrize("L", [1, 3, 70])
def test_a_band_edge_at_every_place_in_a_tile(L):
    """Sequence b has its edges b keys further on."""
    q, k, v = inputs(batch=(), H=1, L=L, S=200, D=2)
    places = np.arange(0, 132, 1 if L < 16 else 5)
    q = np.broadcast_to(q, (len(places), *q.shape))
    check(q, k, v, window=(40, 0), q_offset=places)
    check(q, k, v, kv_lengths=places)


@every_type
@pytest.mark.parametrize("L", [1, 2, 19])
@pytest.mark.parametrize(("H", "Hkv"), [(12, 2), (7, 1), (3, 3), (16, 1), (17, 1), (70, 1)])
def test_grouped_heads(H, Hkv, L, dtype):
    q, k, v = inputs(dtype=dtype, batch=(), H=H, Hkv=Hkv, L=L, S=40, D=6)
    check(q, k, v, causal=True, alibi_slopes=np.linspace(0, 0.2, H), sinks=normal(H))


def test_a_larger_problem_in_many_tasks():
    check(*inputs(batch=(1,), H=2, L=600, S=700, D=64), causal=True)


BATCHES = {
    "2-D": [(), (), ()],
    "3-D": [(4,), (2,), (2,)],
    "5-D": [(2, 3, 2)] * 3,
    "7-D": [(2, 1, 2, 1, 1)] * 3,
    "shared keys": [(3, 2), (1, 2), (1, 2)],
    "shared queries": [(2,), (3, 1), (3, 1)],
    "only v has a batch": [(2,), (2,), (3, 2)],
    "crossed": [(2, 1, 2), (1, 3, 1), (2, 3, 1)],
    "2-D keys": [(2, 3), (), ()],
    "2-D queries": [(), (2, 1), (1,)],
}


@every_type
@pytest.mark.parametrize("layout", ["HLD", "LHD"])
@pytest.mark.parametrize("case", BATCHES)
def test_ranks_and_broadcast_batches(case, layout, dtype):
    for L in (2, 21):
        arrays = [
            normal(*lead, *tail, dtype=dtype)
            for lead, tail in zip(BATCHES[case], [(L, 5), (33, 5), (33, 7)], strict=True)
        ]
        if layout == "LHD":
            arrays = [x.swapaxes(-3, -2).copy() if x.ndim > 2 else x for x in arrays]
        check(*arrays, causal=True, layout=layout)


@pytest.mark.parametrize("L", [2, 21])
def test_batch_options_broadcast_over_several_axes(L):
    q, k, v = inputs(batch=(2, 3), L=L, S=30, D=4)
    options = {"kv_lengths": np.array([30, 7, 19]), "q_offset": np.array([[3], [11]])}
    options |= {
        "key_mask": normal(2, 1, 30) > -1,
        "sinks": normal(3, 1),
        "bias": normal(3, 1, L, 1),
    }
    check(q, k, v, causal=True, dropout=0.2, seed=0, **options)


@every_path
def test_the_layouts_give_the_same_bits(path, target):
    q, k, v = inputs(path, H=4, Hkv=2, D=8)
    out, lse = fastattn.attention(q, k, v, causal=True, return_lse=True)
    q, k, v = (x.swapaxes(1, 2).copy() for x in (q, k, v))
    got = fastattn.attention(q, k, v, causal=True, return_lse=True, layout="LHD")
    assert_same(got, [out.swapaxes(1, 2), lse.swapaxes(1, 2)])


@every_type
@two_paths
@pytest.mark.parametrize(
    "empty",
    [{"L": 0}, {"S": 0}, {"L": 0, "S": 0}, {"batch": (0,)}, {"batch": (2, 0)}, {"H": 0}],
    ids=str,
)
def test_empty_axes(empty, path, dtype, target):
    q, k, v = inputs(path, dtype, Dv=3, **empty)
    bias = np.zeros((*q.shape[:-1], k.shape[-2]), F32)
    for options in ({}, {"causal": True, "bias": bias, "mask": bias == 0}):
        out, lse, *gradients = everything(q, k, v, **options)
        assert (out.shape, lse.shape) == ((*q.shape[:-1], 3), q.shape[:-1])
        assert [x.shape for x in gradients[:3]] == [q.shape, k.shape, v.shape]
        assert (lse == -np.inf).all() and all((x == 0).all() for x in (out, *gradients))
    assert fastattn.attention_weights(q, k).shape == bias.shape


def test_no_heads_at_all():
    assert fastattn.attention(*inputs(H=0, Hkv=0)).shape == (2, 0, 37, 20)


def test_a_broadcast_input_has_zero_gradients_in_an_empty_batch():
    q, k, v = inputs(batch=(1,))
    _, _, _, dk, dv = everything(q[:0], k, v)
    assert_same([dk, dv], [np.zeros_like(k), np.zeros_like(v)])


def test_no_keys_but_a_sink():
    out, lse = fastattn.attention(*inputs(S=0), sinks=2.5, return_lse=True)
    assert (out == 0).all() and (lse == 2.5).all()
