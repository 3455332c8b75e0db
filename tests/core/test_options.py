"""Each option, and each pair of them, against the reference."""

import itertools

import numpy as np
import pytest
from support import (
    BF16,
    F16,
    F32,
    F64,
    OPTIONS,
    PATHS,
    TYPES,
    assert_same,
    check,
    check_forward,
    every_pair,
    every_path,
    every_type,
    everything,
    inputs,
    normal,
    options_for,
    two_paths,
)

import fastattn


def test_worked_example(target):
    q = [[1, 0, 2], [2, 2, 2], [2, 1, 3]]
    k = [[0, 1, 1], [4, 4, 0], [2, 3, 1]]
    v = [[1, 2, 3], [2, 8, 0], [2, 6, 3]]
    out = fastattn.attention(q, k, v, scale=1)
    assert (out.shape, out.dtype) == ((3, 3), F64)
    np.testing.assert_allclose(out[0], [1.9366, 6.6831, 1.5951], rtol=0, atol=5e-5)


@every_type
@every_pair(OPTIONS)
def test_every_pair(pair, dtype):
    for path in ("many", "few"):
        q, k, v = inputs(path, dtype)
        check(q, k, v, **options_for(pair, q, k))


@pytest.mark.parametrize(
    ("pair", "dtype"),
    list(zip(itertools.combinations(OPTIONS, 2), itertools.cycle(TYPES))),
    ids=lambda x: "+".join(x) if isinstance(x, tuple) else str(x),
)
def test_every_pair_on_a_split_cache(pair, dtype):
    q, k, v = inputs("split", dtype, D=4)
    check_forward(q, k, v, **options_for(pair, q, k))


@every_type
@every_path
@pytest.mark.parametrize("layout", ["HLD", "LHD"])
def test_all_options_at_once(layout, path, dtype):
    q, k, v = inputs(path, dtype, H=4, Hkv=2, D=9, Dv=5)
    options = options_for(OPTIONS, q, k)
    if layout == "LHD":
        q, k, v = (x.swapaxes(1, 2).copy() for x in (q, k, v))
    check(q, k, v, layout=layout, **options)


@every_path
@pytest.mark.parametrize("name", ["bias", "alibi_slopes", "sinks"])
@pytest.mark.parametrize(("dtype", "theirs"), [(F32, F64), (F64, F16), (F16, BF16), (BF16, F32)])
def test_float_options_take_any_float_type_and_never_promote(dtype, theirs, name, path):
    q, k, v = inputs(path, dtype, D=4)
    check(q, k, v, **{name: options_for([name], q, k)[name].astype(theirs)})


@pytest.mark.parametrize("kind", [bool, np.int8, np.uint8, np.int32, np.int64, ">i4"])
@two_paths
def test_key_mask_takes_a_tokenizers_integers(path, kind, target):
    q, k, v = inputs(path)
    keep = options_for(["key_mask"], q, k)["key_mask"]
    want = fastattn.attention(q, k, v, key_mask=keep)
    assert_same(fastattn.attention(q, k, v, key_mask=keep.astype(kind)), want)


@pytest.mark.parametrize("kind", [np.uint8, np.int16, np.int32, np.uint64, ">i8", list])
def test_lengths_and_offsets_take_any_integer_type(kind):
    q, k, v = inputs("few")
    options = {"kv_lengths": np.array([100, 9]), "q_offset": np.array([50, 3])}
    given = {name: x.tolist() if kind is list else x.astype(kind) for name, x in options.items()}
    want = fastattn.attention(q, k, v, causal=True, **options)
    assert_same(fastattn.attention(q, k, v, causal=True, **given), want)


def test_numpy_scalars_serve_as_numbers():
    q, k, v = inputs("few")
    plain = {"scale": 0.5, "softcap": 2, "q_offset": 5, "dropout": 0.25, "seed": 3, "threads": 2}
    boxed = {name: (np.int32 if type(x) is int else np.float32)(x) for name, x in plain.items()}
    want = fastattn.attention(q, k, v, causal=True, window=(3, 0), **plain)
    got = fastattn.attention(q, k, v, causal=np.True_, window=[np.int64(3), 0], **boxed)
    assert_same(got, want)
    assert_same(fastattn.attention(q, k, v, causal=True, window=np.array([3, 0]), **plain), want)


@every_path
@pytest.mark.parametrize(
    "window", [(0, 0), (0, None), (None, 0), (None, None), (1, 0), (0, 1), (31, 33), (128, 64)]
)
def test_windows(window, path):
    check(*inputs(path, D=4), window=window, q_offset=[70, PATHS[path][1] - 2])


@every_path
@pytest.mark.parametrize("q_offset", [-1000, -2, 0, 1, 63, 149, 150, 10_000])
def test_offsets_before_among_and_after_the_keys(q_offset, path):
    check_forward(*inputs(path, D=4), causal=True, q_offset=q_offset)


@pytest.mark.parametrize("group", [1, 20])
def test_one_query_with_kv_lengths_sits_on_its_last_key(group, target):
    q, k, v = inputs(H=group, L=1)
    options = {"window": (5, 0), "kv_lengths": [150, 40], "alibi_slopes": 0.1}
    want = fastattn.attention(q, k, v, q_offset=[149, 39], **options)
    assert_same(fastattn.attention(q, k, v, **options), want)


@two_paths
@pytest.mark.parametrize("dtype", [F32, F64], ids=str)
@pytest.mark.parametrize("softcap", [0.01, 0.5, 50, 1e4, 1e30])
def test_softcap_is_accurate_whether_or_not_it_bites(softcap, dtype, path):
    check(*inputs(path, dtype), softcap=softcap, scale=0.5)


@every_path
@pytest.mark.parametrize("sink", [-np.inf, -200.0, 0.0, 200.0])
def test_sinks_far_from_the_scores(sink, path):
    check(*inputs(path, D=4), sinks=np.array([[sink, 1.0], [2.0, sink]]))


@two_paths
@pytest.mark.parametrize("shape", [(), (1,), (4,), (2, 1), (2, 4)], ids=str)
def test_slopes_and_sinks_broadcast(shape, path):
    x = normal(*shape, dtype=F64)
    check(*inputs(path, H=4, Hkv=2), alibi_slopes=x / 20, sinks=np.asarray(x + 3))


@every_path
def test_options_that_do_nothing(path, target):
    q, k, v = inputs(path)
    L, S = PATHS[path]
    idle = {"mask": np.ones((L, S), bool), "key_mask": np.ones(S, int), "kv_lengths": S}
    idle |= {"window": (None, None), "q_offset": 0, "dropout": 0.0, "seed": 1}
    assert_same(everything(q, k, v, **idle), everything(q, k, v))
