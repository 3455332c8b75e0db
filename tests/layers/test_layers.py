"""What the layers do beyond PyTorch's: options, caches, steps and shapes. Needs only NumPy."""

import math
from unittest import mock

import numpy as np
import pytest
from children import run
from layer_support import (
    DECODER_SHAPES,
    HEADS,
    SETTINGS,
    E,
    assert_close,
    floats,
    padding,
    random_weights,
)
from support import F32, F64, OPTIONS, normal, options_for, peak_allocation

from fastattn import KVCache, reference
from fastattn.layers import (
    AdditiveAttention,
    DecoderLayer,
    MultiHeadAttention,
    NonLocalBlock,
    SqueezeExcite,
    sinusoidal_positions,
)
from fastattn.layers._projections import Projections

L, S, H, D, DV = 9, 5, 4, 3, 5
X, MEMORY, REAL_MEMORY = floats(2, L, E), floats(2, S, E), padding([3, S], S)
POSITIONAL = {"window": (3, 0), "softcap": 2.0, "alibi_slopes": 0.3, "sinks": 0.5, "scale": 0.4}


def grouped(kv_heads=2, dtype=F64):
    shapes = {"q": (E, H * D), "k": (E, kv_heads * D), "v": (E, kv_heads * DV), "o": (H * DV, 7)}
    weights = random_weights(
        {f"w{n}": shape for n, shape in shapes.items()} | {f"b{n}": shapes[n][1:] for n in "qvo"}
    )
    cast = {name: x.astype(dtype) for name, x in weights.items()}
    return MultiHeadAttention(num_heads=H, **cast), weights


def decoder():
    return DecoderLayer.from_state_dict(random_weights(DECODER_SHAPES), **SETTINGS)


def test_one_head_without_wo_is_textbook_self_attention():
    x = [[1, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]]
    wq = [[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]]
    wk = [[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]]
    wv = [[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]]
    first = MultiHeadAttention(wq, wk, wv)(x, scale=1)[0]
    np.testing.assert_allclose(first, [1.9366, 6.6831, 1.5951], rtol=0, atol=5e-5)


@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("option", [name for name in OPTIONS if name != "dropout"])
def test_every_option_reaches_grouped_heads(kv_heads, option):
    layer, w = grouped(kv_heads)
    q, k, v = (
        (X @ w[f"w{n}"] + w.get(f"b{n}", 0)).reshape(2, L, -1, size).swapaxes(1, 2)
        for n, size in (("q", D), ("k", D), ("v", DV))
    )
    options = options_for([option, "causal"] if option == "q_offset" else [option], q, k)
    heads = reference.attention(q, k, v, **options)
    got, weights = layer(X, return_weights=True, **options)
    assert_close(got, heads.swapaxes(1, 2).reshape(2, L, -1) @ w["wo"] + w["bo"])
    assert_close(weights @ v.repeat(H // kv_heads, axis=1), heads)


@pytest.mark.parametrize("options", [{}, POSITIONAL], ids=["plain", "options"])
@pytest.mark.parametrize("x", [X, X[0]], ids=["batch", "one"])
def test_a_cache_gives_the_causal_result_in_any_chunks(x, options):
    layer, cache = grouped()[0], KVCache(x.ndim - 1, 2, D, value_dim=DV, dtype="float64")
    want, want_weights = layer(x, causal=True, return_weights=True, **options)
    for a, b in (0, 4), (4, 5), (5, 5), (5, L):
        got, weights = layer(x[..., a:b, :], cache=cache, return_weights=True, **options)
        assert_close(got, want[..., a:b, :])
        assert_close(weights, want_weights[..., a:b, :b])


def test_a_cache_need_not_be_causal():
    layer, cache = grouped()[0], KVCache(2, 2, D, value_dim=DV, dtype="float64")
    assert_close(layer(X, cache=cache, causal=False), layer(X))


@pytest.mark.parametrize(("stored", "error"), [("float16", 1e-2), ("float64", 1e-5)])
def test_the_type_of_a_cache_does_not_reach_the_result(stored, error):
    layer = grouped(dtype=F32)[0]
    got = layer(X, cache=KVCache(2, 2, D, value_dim=DV, dtype=stored))
    assert got.dtype == F32
    np.testing.assert_allclose(got, layer(X, causal=True), rtol=0, atol=error)


def test_a_refused_call_leaves_the_cache_as_it_was():
    layer, cache = grouped()[0], KVCache(2, 2, D, value_dim=DV, dtype="float64")
    layer(X[:, :4], cache=cache)
    with pytest.raises(ValueError, match="softcap"):
        layer(X[:, 4:], cache=cache, softcap=-1)
    assert_close(layer(X[:, 4:], cache=cache), layer(X, causal=True)[:, 4:])


@pytest.mark.parametrize("options", [{}, POSITIONAL], ids=["plain", "options"])
def test_steps_equal_the_whole_sequence(options):
    layer = decoder()
    state = layer.start(MEMORY, REAL_MEMORY)
    keep = floats(2, L) > -1
    steps = [
        layer.step(X[:, a:b], state, key_mask=keep[:, :b], **options)
        for a, b in ((0, 3), (3, 4), (4, L))
    ]
    want = layer(X, MEMORY, memory_key_mask=REAL_MEMORY, key_mask=keep, **options)
    assert_close(np.concatenate(steps, axis=1), want)


def test_steps_without_a_batch_axis():
    layer = decoder()
    state = layer.start(MEMORY[0], [1, 1, 1, 0, 0])
    assert_close(layer.step(X[0], state), layer(X, MEMORY, memory_key_mask=REAL_MEMORY)[0])


def test_steps_never_go_back_to_the_memory():
    layer, memory, keep = decoder(), MEMORY.copy(), REAL_MEMORY.copy()
    want, state = layer(X, memory, memory_key_mask=keep), layer.start(memory, keep)
    memory[...], keep[...] = np.nan, False
    with mock.patch.object(Projections, "keys_and_values", side_effect=AssertionError):
        assert_close(layer.step(X, state), want)


def test_reorder_moves_each_sequence_with_its_memory():
    layer, x, memory, keep = decoder(), X[:, :2], MEMORY, REAL_MEMORY
    state = layer.start(memory, keep)
    layer.step(x, state)
    for order in [1, 1, 0], [1, 0, 2], [2, 0, 0], [1]:
        state.reorder(order)
        x, memory, keep = x[order], memory[order], keep[order]
        x = np.concatenate([x, floats(len(x), 1, E, seed=x.shape[1])], axis=1)
        assert_close(layer.step(x[:, -1:], state), layer(x, memory, memory_key_mask=keep)[:, -1:])


@pytest.mark.parametrize("lengths", [3, [0, 6]])
def test_truncate_forgets_a_draft(lengths):
    layer, new = decoder(), floats(2, 2, E)
    state = layer.start(MEMORY)
    layer.step(X, state)
    state.truncate(lengths)
    got = layer.step(new, state)
    for b, n in enumerate(np.broadcast_to(lengths, 2)):
        assert_close(got[b], layer(np.concatenate([X[b, :n], new[b]]), MEMORY[b])[n:])


@pytest.mark.parametrize("settings", [{"dtype": "int4"}, {"sliding_window": 8}], ids=str)
def test_a_failed_call_neither_rounds_nor_frees_what_a_cache_holds(settings):
    layer, x = grouped()[0], floats(1, 100, E)
    cache = KVCache(1, 2, D, value_dim=DV, **settings)
    layer(x, cache=cache)
    before = cache.read()
    with pytest.raises(ValueError, match="softcap"):
        layer(x, cache=cache, softcap=-1)
    np.testing.assert_equal(cache.read(), before)
    assert cache.attend(floats(1, H, 100, D)).any()  # needs no q_offset, as it would after truncate


def test_a_failed_step_or_reorder_changes_nothing():
    layer = decoder()
    state = layer.start(MEMORY)
    layer.step(X[:, :4], state)
    with (
        mock.patch.object(DecoderLayer, "_finish", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        layer.step(X[:, 4:], state)
    with pytest.raises(ValueError, match="indices"):
        state.reorder([1, 2])
    assert_close(layer.step(X[:, 4:], state), layer(X, MEMORY)[:, 4:])


def test_nan_in_padding_reaches_no_real_token():
    layer, real = decoder(), padding([L, 4], L)
    masks = {"key_mask": real, "memory_key_mask": REAL_MEMORY, "causal": False}
    x, memory = (np.where(m[..., None], a, np.nan) for m, a in ((real, X), (REAL_MEMORY, MEMORY)))
    assert_close(layer(x, memory, **masks)[real], layer(X, MEMORY, **masks)[real])


@pytest.mark.parametrize(
    "make",
    [
        lambda: grouped()[0],
        decoder,
        lambda: AdditiveAttention(floats(E, 4), floats(E, 4, seed=1), floats(4)),
    ],
    ids=["multi-head", "decoder", "additive"],
)
def test_batch_axes_broadcast_and_may_be_empty(make):
    layer, x, context = make(), floats(3, 1, L, E), MEMORY
    got = layer(x, context)
    for i, j in np.ndindex(3, 2):
        assert_close(got[i, j], layer(x[i, 0], context[j]))
    assert_close(layer(x[0, 0], context), got[0])
    assert layer(x[:0], context).shape == got[:0].shape
    assert layer(x[:, :, :0], context).shape == got[:, :, :0].shape
    assert np.isfinite(layer(x, context[:, :0])).all()


def test_the_decoder_can_read_a_memory_of_another_width():
    weights = random_weights(DECODER_SHAPES)
    wq, wk, wv = np.split(weights.pop("multihead_attn.in_proj_weight"), 3)
    for name, w in ("q", wq), ("k", wk[:, :5]), ("v", wv[:, :5]):
        weights[f"multihead_attn.{name}_proj_weight"] = w
    narrow = DecoderLayer.from_state_dict(weights, **SETTINGS)
    assert_close(narrow(X, MEMORY[..., :5]), decoder()(X, MEMORY * (np.arange(E) < 5)))


@pytest.mark.parametrize("dim", [1, 6, 7])
def test_sinusoidal_positions(dim):
    want = [
        [(math.cos if d % 2 else math.sin)(p / 10000 ** (d // 2 * 2 / dim)) for d in range(dim)]
        for p in (0, 1, 2, 10**6, 10**6 + 1)
    ]
    got = np.concatenate([sinusoidal_positions(3, dim), sinusoidal_positions(2, dim, start=10**6)])
    assert got.dtype == F32 and sinusoidal_positions(0, dim).shape == (0, dim)
    np.testing.assert_allclose(got, want, rtol=0, atol=2**-24)


@pytest.mark.filterwarnings("error")
def test_gates_saturate_without_overflow():
    layer = SqueezeExcite([[1], [1]], [[1e4, -1e4]])
    assert layer(np.ones((1, 2, 3)), return_weights=True)[1].tolist() == [[1, 0]]


def test_a_clip_runs_without_its_score_matrix():
    clip, w = normal(1, 2, 8, 56, 56), normal(2, 2)
    results = []
    peak = peak_allocation(lambda: results.append(NonLocalBlock(w, w, w, w)(clip)))
    assert peak < 20 * clip.nbytes  # The scores would be 12,544 times the clip.
    rows = clip[0].reshape(2, -1).T.astype(F64)
    want = rows[::5000] + reference.attention(rows[::5000] @ w, rows @ w, rows @ w, scale=1) @ w
    assert_close(results[0][0].reshape(2, -1).T[::5000], want, F32)


def test_layers_need_only_numpy():
    code = """
import sys, numpy, fastattn
before = set(sys.modules)
import fastattn.layers
loaded = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(loaded - set(sys.stdlib_module_names) - {"numpy"}))
"""
    assert run(code) == "['fastattn']"


def test_heads_of_the_decoder_maps():
    _, own, cross = decoder()(X[0], MEMORY, return_weights=True)
    assert (own.shape, cross.shape) == ((2, HEADS, L, L), (2, HEADS, L, S))
