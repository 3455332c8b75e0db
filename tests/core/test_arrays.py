"""What may be passed as an array, how types promote, and where the result goes."""

import itertools

import numpy as np
import pytest
from support import (
    BF16,
    F16,
    F32,
    F64,
    OPTIONS,
    TYPES,
    assert_same,
    check,
    every_path,
    every_type,
    everything,
    inputs,
    normal,
    options_for,
    peak_allocation,
    two_paths,
)
from views import IN_PLACE, VIEWS

import fastattn


@every_type
@two_paths
@pytest.mark.parametrize("view", VIEWS)
def test_any_strides(view, path, dtype):
    q, k, v = inputs(path, dtype, D=19, Dv=10)
    options = options_for(["mask", "key_mask", "bias", "kv_lengths", "sinks"], q, k)
    options = {name: VIEWS[view](x) for name, x in options.items()}
    check(*map(VIEWS[view], (q, k, v)), **options)


@every_type
@two_paths
@pytest.mark.parametrize("axis", range(4))
def test_zero_strides(axis, path, dtype, target):
    arrays = [np.broadcast_to(x.take([0], axis), x.shape) for x in inputs(path, dtype, Hkv=2, D=9)]
    assert_same(everything(*arrays, causal=True), everything(*map(np.copy, arrays), causal=True))


@every_type
@two_paths
@pytest.mark.parametrize("view", VIEWS)
def test_d_out_has_any_strides(view, path, dtype, target):
    out, pullback = fastattn.attention_vjp(*inputs(path, dtype))
    d_out = normal(*out.shape, dtype=dtype)
    assert_same(pullback(VIEWS[view](d_out)), pullback(d_out))


@two_paths
def test_overlapping_rows(path):
    q, _, _ = inputs(path, batch=(), D=16)
    frames = np.lib.stride_tricks.sliding_window_view(normal(100), 16)
    check(q, frames, frames)


def test_a_read_only_memory_map(tmp_path):
    q, k, v = inputs()
    np.save(tmp_path / "k.npy", k)
    out = fastattn.attention(q, np.load(tmp_path / "k.npy", mmap_mode="r"), v)
    assert type(out) is np.ndarray
    assert_same(out, fastattn.attention(q, k, v))


@pytest.mark.parametrize(
    ("q_type", "kv_type"), [*((t, t) for t in TYPES), (F32, F16), (F32, BF16)], ids=str
)
@pytest.mark.parametrize("view", IN_PLACE)
def test_inputs_are_not_copied(view, q_type, kv_type):
    q, k, v = inputs(dtype=kv_type, batch=(), H=4, L=1, S=4096, D=32)
    q = np.broadcast_to(q.astype(q_type), (3, *q.shape))
    k, v = IN_PLACE[view](k), IN_PLACE[view](v)
    assert peak_allocation(lambda: fastattn.attention(q, k, v)) < k.nbytes / 4


@two_paths
@pytest.mark.parametrize("types", list(itertools.product(TYPES, repeat=3)), ids=str)
def test_promotion(types, path):
    q, k, v = (x.astype(t) for x, t in zip(inputs(path, batch=(), S=40), types, strict=True))
    want = types[0] if len(set(types)) == 1 else F64 if F64 in types else F32
    assert fastattn.attention(q, k, v).dtype == want
    check(q, k, v)


@pytest.mark.parametrize("kind", [np.int8, np.uint16, np.int64])
def test_integers_count_as_float64(kind):
    q, k, v = inputs("few")
    k = np.abs(k * 2).astype(kind)
    want = fastattn.attention(q.astype(F64), k.astype(F64), v.astype(F64))
    assert_same(fastattn.attention(q, k, v), want)


def test_nested_lists_serve_for_every_array():
    q, k, v = inputs("few", F64, S=20)
    arguments = {"q": q, "k": k, "v": v, **options_for(OPTIONS, q, k)}
    lists = {name: x.tolist() if isinstance(x, np.ndarray) else x for name, x in arguments.items()}
    assert_same(fastattn.attention(**lists), fastattn.attention(**arguments))


@every_type
@pytest.mark.parametrize("layout", ["HLD", "LHD"])
def test_the_result_is_contiguous_aligned_and_its_own(layout, dtype):
    x = normal(2, 3, 5, 7, dtype=dtype).copy(order="F")
    results = [fastattn.attention(x, x, x, layout=layout) for _ in range(8)]
    for out in results:
        assert type(out) is np.ndarray and out.flags.c_contiguous and out.flags.writeable
        assert out.ctypes.data % 64 == 0
    assert len({out.ctypes.data for out in results}) == 8


@every_type
@every_path
@pytest.mark.parametrize("view", [name for name in IN_PLACE if name != "read-only"])
def test_out_has_any_strides(view, path, dtype, target):
    q, k, v = inputs(path, dtype, D=4, Dv=19)
    options = {"causal": True, "q_offset": [-1, 5000], "return_lse": True}
    want = fastattn.attention(q, k, v, **options)
    out = IN_PLACE[view](np.full(want[0].shape, np.nan, dtype))
    got = fastattn.attention(q, k, v, out=out, **options)
    assert got[0] is out
    assert_same(got, want)
    if view in ("padded rows", "strided last axis"):
        assert np.isnan(out.base).sum() == out.base.size - out.size


def test_out_in_the_other_layout_and_without_keys():
    q, k, v = (x.swapaxes(1, 2) for x in inputs())
    out = np.full(q.shape, np.nan, F32)
    want = fastattn.attention(q, k, v, layout="LHD")
    assert_same(fastattn.attention(q, k, v, layout="LHD", out=out), want)
    fastattn.attention(q, k[:, :0], v[:, :0], layout="LHD", out=out)
    assert (out == 0).all()


def test_out_may_lie_next_to_an_input():
    store = normal(2, 5, 8)
    want = fastattn.attention(store[0], store[0], store[0])
    assert_same(fastattn.attention(store[0], store[0], store[0], out=store[1]), want)


@every_type
@every_path
def test_inputs_are_unchanged(path, dtype, target):
    q, k, v = inputs(path, dtype, D=4)
    options = options_for(OPTIONS, q, k)
    # Hidden NaN sends the kernels down the path that must treat those values as zero.
    k[~options["key_mask"][:, None]] = v[~options["key_mask"][:, None]] = np.nan
    arrays = [q, k, v, *(x for x in options.values() if isinstance(x, np.ndarray))]
    before = [x.tobytes() for x in arrays]
    everything(q, k, v, **options)
    del options["dropout"], options["seed"]
    fastattn.attention_weights(q, k, **options)
    assert [x.tobytes() for x in arrays] == before
