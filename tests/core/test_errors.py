"""Bad input is a TypeError or ValueError that names the argument, from each function alike."""

import inspect
import re

import numpy as np
import pytest
from support import F16, F32, F64, assert_same, inputs, normal

import fastattn

Q, K, V = inputs(H=4, Hkv=2, L=3, S=10, D=8, Dv=6)
NOT_NUMBERS = ["1", 1j, [1.0, 2.0], object()]
NOT_ARRAYS = ["text", {"a": 1}, [[1.0], [2.0, 3.0]], object(), [None]]


def filled_cache():
    cache = fastattn.KVCache(2, 2, 8, value_dim=6)
    cache.append(K[:, :, :7], V[:, :, :7])
    cache.append(K[:, :, 7:], V[:, :, 7:])
    return cache


def calls():
    """Return each function that takes options, with good positional arguments."""
    packed = [x.swapaxes(1, 2).reshape(-1, x.shape[1], x.shape[3]) for x in (Q, K, V)]
    return [
        (fastattn.attention, (Q, K, V)),
        (fastattn.attention_vjp, (Q, K, V)),
        (fastattn.attention_weights, (Q, K)),
        (fastattn.attention_varlen, (*packed, [0, 3, 6], [0, 10, 20])),
        (filled_cache().attend, (Q,)),
    ]


def naming(name, kind=(TypeError, ValueError)):
    return pytest.raises(kind, match=rf"\b{name}\b")


def overlapping(shape):
    return np.lib.stride_tricks.as_strided(np.zeros(1000, F32), shape, [4] * len(shape))


BAD_OPTIONS = {
    "causal": ["no", np.ones((3, 10), bool), 0.5],
    "return_lse": ["no", np.ones(2, bool)],
    "scale": [np.nan, np.inf, -np.inf, 10**400, np.dtype("f4"), *NOT_NUMBERS],
    "softcap": [0, -1.0, np.nan, np.inf, *NOT_NUMBERS],
    "dropout": [-0.1, 1, 1.5, np.nan, *NOT_NUMBERS],
    "seed": [-1, 2**64, 0.5, "1", np.random.default_rng(0)],
    "threads": [0, -1, 1.5, "2", [2]],
    "layout": ["BHLD", "hld", "", 0, None, b"HLD"],
    "window": [5, np.int64(5), (5,), (1, 2, 3), (-1, 0), (0, -1), (1.5, 0), ("1", 0), "12"],
    "mask": [
        *(np.ones((3, 10), kind) for kind in (int, np.uint8, F32, complex)),
        *(np.ones(shape, bool) for shape in [(9,), (10, 3), (2, 3, 10), (3, 1, 1, 1), (5,) * 5]),
        *NOT_ARRAYS,
    ],
    "key_mask": [
        *(np.ones((2, 10), kind) for kind in (F32, complex)),
        *(np.ones(shape, bool) for shape in [(9,), (3, 10), (2, 1, 1, 10), (10, 2)]),
        *(np.full((2, 10), value) for value in (2, -1, 256)),
        *NOT_ARRAYS,
    ],
    "bias": [
        *(np.ones((3, 10), kind) for kind in (bool, int, complex)),
        *(np.ones(shape) for shape in [(9,), (10, 3), (2, 3, 10), (3, 1, 1, 1), (5,) * 5]),
        *NOT_ARRAYS,
    ],
    "q_offset": [0.5, [0.0, 1.0], [0, 1, 2], [[0], [1], [2]], 2**64, -(2**70), *NOT_ARRAYS],
    "kv_lengths": [
        *(-1, 11, [10, 11], [0, -1], 2**32 + 1, 2**70, np.uint64([1, 2**63])),
        *(1.5, [1.0, 2.0], [True, False], [1, 2, 3], np.ones((2, 10), int), *NOT_ARRAYS),
    ],
    "alibi_slopes": [np.ones(3), np.ones((3, 4)), np.ones((4, 1, 1)), 1j, *NOT_ARRAYS],
    "sinks": [np.ones(3), np.ones((3, 4)), np.ones((4, 1, 1)), 1j, *NOT_ARRAYS],
}


@pytest.mark.parametrize(
    ("name", "number"), [(name, i) for name, bad in BAD_OPTIONS.items() for i in range(len(bad))]
)
def test_a_bad_option(name, number):
    options = {name: BAD_OPTIONS[name][number]}
    if name == "seed":
        options["dropout"] = 0.5
    for function, arguments in calls():
        with naming(name if name in inspect.signature(function).parameters else "unexpected"):
            function(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mask": np.ones((3, 10), np.int64)}, ["int64", "bool", "bias"]),
        ({"mask": np.ones((3, 10), F32)}, ["float32", "bool", "bias"]),
        ({"mask": np.ones((3, 9), bool)}, ["(3, 9)", "(2, 4, 3, 10)"]),
        ({"bias": np.ones((3, 10), bool)}, ["bool", "mask"]),
        ({"window": 128}, ["128", "(left, right)"]),
        ({"window": (-1, 0)}, ["-1", "None"]),
        ({"kv_lengths": [3, 11]}, ["11", "10"]),
        ({"scale": np.nan}, ["nan", "finite"]),
        ({"layout": "BSHD"}, ["BSHD", "HLD", "LHD"]),
        ({"kv_lengths": 5, "causal": True}, ["q_offset", "0", "kv_lengths - L"]),
        ({"kv_lengths": 5, "window": (1, 1)}, ["q_offset"]),
        ({"kv_lengths": 5, "alibi_slopes": 0.5}, ["q_offset"]),
    ],
)
def test_the_message_says_what_was_given_and_how_to_fix_it(options, words):
    with pytest.raises((TypeError, ValueError)) as caught:
        fastattn.attention(Q, K, V, **options)
    assert [word for word in words if word not in str(caught.value)] == [], caught.value


@pytest.mark.parametrize("name", ["q", "k", "v"])
@pytest.mark.parametrize(
    "spoil",
    [
        *(lambda x, kind=kind: x.astype(kind) for kind in (complex, object, str, "m8[s]", "V4")),
        *(lambda x, value=value: value for value in [None, 1.0, [1.0, 2.0], *NOT_ARRAYS]),
        lambda x: x[..., :0],
        lambda x: np.concatenate([x, x[:1]]),
    ],
)
def test_a_bad_array(spoil, name):
    arguments = {"q": Q, "k": K, "v": V}
    arguments[name] = spoil(arguments[name])
    for function in (fastattn.attention, fastattn.attention_vjp):
        with naming(name):
            function(**arguments)
    if name != "v":
        with naming(name):
            fastattn.attention_weights(arguments["q"], arguments["k"])


@pytest.mark.parametrize(
    ("arrays", "names"),
    [
        ((Q[..., :7], K, V), "qk"),
        ((Q, K, V[:, :, :9]), "kv"),
        ((Q, K, V[:, :1]), "kv"),
        ((Q[:, :3], K, V), "qk"),
        ((Q[:, :1], K, V), "qk"),
        ((Q, K[:, :0], V[:, :0]), "qk"),
        ((Q[..., :0], K[..., :0], V), "q"),
    ],
    ids=["D", "S", "KV heads", "3 on 2", "1 on 2", "4 on 0", "D = 0"],
)
def test_shapes_that_do_not_fit(arrays, names):
    for name in names:
        with naming(name, ValueError):
            fastattn.attention(*arrays)


@pytest.mark.parametrize("name", ["q", "k", "v", "mask", "bias"])
def test_a_masked_array_is_refused(name):
    arguments = {"q": Q, "k": K, "v": V, "mask": np.ones(10, bool), "bias": np.ones(10)}
    arguments[name] = np.ma.masked_array(arguments[name])
    with naming(name, TypeError) as caught:
        fastattn.attention(**arguments)
    assert re.search(r"\bmask\b", str(caught.value))


@pytest.mark.parametrize(
    "out",
    [
        *(np.zeros((2, 4, 3, 6), kind) for kind in (F64, F16, np.int32, ">f4")),
        *(np.zeros(shape, F32) for shape in [(2, 4, 3, 8), (2, 3, 4, 6), (1, 2, 4, 3, 6), (6,)]),
        np.frombuffer(bytes(576), F32).reshape(2, 4, 3, 6),
        np.lib.stride_tricks.as_strided(np.zeros(6, F32), (2, 4, 3, 6), (0, 0, 0, 4)),
        overlapping((2, 4, 3, 6)),
        np.zeros((2, 4, 3, 6)).tolist(),
        True,
    ],
)
def test_a_bad_out(out):
    with naming("out"):
        fastattn.attention(Q, K, V, out=out)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "mask", "key_mask", "sinks", "q_offset"])
def test_out_may_overlap_no_input(name):
    out = np.zeros((6, 6), F32)
    views = {"mask": out.view(bool)[:, :6], "key_mask": out.view(bool)[5, :6]}
    views |= {"sinks": out[5, 5:], "q_offset": out.view(np.int64)[0, 0, ...]}
    arguments = {"q": normal(6, 6), "k": normal(6, 6), "v": normal(6, 6)}
    with naming("out", ValueError):
        fastattn.attention(**arguments | {name: views.get(name, out[::-1])}, causal=True, out=out)


def test_out_that_shares_one_element_with_an_input():
    store = np.zeros(71, F32)
    x, out = store[:36].reshape(6, 6), store[35:].reshape(6, 6)
    for a, b in [(x, out), (out, x), (x[::-1], out[:, ::-1])]:
        with naming("out", ValueError):
            fastattn.attention(a, a, a, out=b)


def test_a_refused_call_writes_nothing():
    out = np.full((2, 4, 3, 6), 7, F32)
    for name in BAD_OPTIONS:
        with naming(name):
            fastattn.attention(Q, K, V, out=out, **{"dropout": 0.5, name: BAD_OPTIONS[name][0]})
    assert (out == 7).all()


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"d_out": normal(2, 4, 3, 5)}, "d_out"),
        ({"d_out": normal(2, 3, 4, 6)}, "d_out"),
        ({"d_out": normal(2, 4, 3, 6).astype(complex)}, "d_out"),
        ({"d_out": None}, "d_out"),
        ({"wrt": ("q", "mask")}, "wrt"),
        ({"wrt": ("bias",)}, "bias"),
        ({"wrt": ("sinks",)}, "sinks"),
        ({"wrt": (0, 1)}, "wrt"),
        ({"wrt": None}, "wrt"),
    ],
)
def test_a_bad_pullback_argument(arguments, name):
    out, pullback = fastattn.attention_vjp(Q, K, V)
    want = pullback(out)
    with naming(name):
        pullback(**{"d_out": out} | arguments)
    assert_same(pullback(out), want)


def test_a_result_too_large_to_address():
    x = np.broadcast_to(np.float32(1), (2**30, 1, 1, 1, 1))
    with pytest.raises((MemoryError, ValueError)):
        fastattn.attention(np.broadcast_to(x, (2**30, 1, 1, 2**20, 1)), x[:, 0], x[:, 0])
