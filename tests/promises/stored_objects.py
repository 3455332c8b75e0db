"""The objects that a release pickles, and what is asked of each after it is opened.

A name's second function must keep its meaning, because the saved results came from it.
"""

import copy

import numpy as np

import fastattn
from fastattn import GridBias, Mask, RelativeBias, layers

WIDTH, HEADS, HIDDEN = 8, 2, 6


def numbers(*shape, seed=0):
    """Return the same numbers in every NumPy, which its generators do not promise."""
    count = np.arange(np.prod(shape, dtype=int)) + 101 * seed
    return ((count * count * 37 + count * 11) % 127 / 64 - 1).astype(np.float32).reshape(shape)


def _cache(dtype, *, lengths=None, capacity=None, value_dim=None):
    cache = fastattn.KVCache(3, 2, 4, dtype=dtype, capacity=capacity, value_dim=value_dim)
    for seed, counts in enumerate([lengths, None if lengths is None else [1, 2, 0]]):
        n = 2 if seed else 5
        k, v = numbers(3, 2, n, 4, seed=seed), numbers(3, 2, n, value_dim or 4, seed=seed + 5)
        cache.append(k, v, counts)
    return cache


def _changed(cache, method, argument):
    getattr(cache, method)(argument)
    return cache


def use_cache(cache):
    """Attend as the saved last append implies, then go on generating."""
    batch, q = len(cache.lengths), numbers(len(cache.lengths), 4, 2, 4, seed=9)
    results = [cache.lengths, cache.attend(q, causal=False)]
    try:
        results.append(cache.attend(q))
    except ValueError:  # Without a last append, the queries have no positions.
        results.append(np.zeros(0))
    value_dim = results[1].shape[-1]
    cache.append(numbers(batch, 2, 2, 4, seed=7), numbers(batch, 2, 2, value_dim, seed=8))
    results.append(cache.attend(q, window=(3, 0)))
    cache.reorder([1, 0, 0])
    cache.truncate(cache.lengths - 1)
    return [*results, cache.lengths, cache.attend(q[[0, 1, 0]], causal=False)]


def _weights(shapes, dtype=np.float32):
    pairs = enumerate(shapes.items())
    return {name: numbers(*shape, seed=i).astype(dtype) / 2 for i, (name, shape) in pairs}


def _linear(name, outputs, *inputs):
    return {f"{name}.weight": (outputs, *inputs), f"{name}.bias": (outputs,)}


def _block(kind, attentions, dtype=np.float32, **settings):
    shapes = _linear("linear1", HIDDEN, WIDTH) | _linear("linear2", WIDTH, HIDDEN)
    for name in attentions:
        shapes |= {f"{name}.in_proj_weight": (3 * WIDTH, WIDTH)}
        shapes |= {f"{name}.in_proj_bias": (3 * WIDTH,)}
        shapes |= _linear(f"{name}.out_proj", WIDTH, WIDTH)
    for i in range(len(attentions) + 1):
        shapes |= _linear(f"norm{i + 1}", WIDTH)
    return kind.from_state_dict(_weights(shapes, dtype), num_heads=HEADS, **settings)


def _decoder(dtype=np.float32):
    attentions = ["self_attn", "multihead_attn"]
    return _block(layers.DecoderLayer, attentions, dtype, norm_first=True, activation="relu")


TOKENS, MEMORY, IMAGE = numbers(2, 3, WIDTH), numbers(2, 4, WIDTH, seed=3), numbers(2, 4, 4, 6)


def _decoding():
    layer = _decoder()
    state = layer.start(MEMORY, [[1, 1, 1, 1], [1, 1, 0, 0]])
    layer.step(TOKENS, state)
    state.reorder([1, 0, 1])
    state.truncate([3, 1, 2])
    return layer, state


def _use_decoding(pair):
    layer, state = pair
    first = layer.step(numbers(3, 1, WIDTH, seed=4), state)
    state.reorder([2, 1])
    return [first, layer.step(TOKENS, state)]


def _use_self_attention(layer):
    cache = fastattn.KVCache(2, 1, 4, value_dim=3)
    return [*layer(TOKENS, return_weights=True), layer(TOKENS, MEMORY), layer(TOKENS, cache=cache)]


def _built(kind, settings=(), **shapes):
    return lambda: kind(**_weights(shapes), **dict(settings))


RAGGED = [5, 0, 3]
CACHES = {
    "cache_float32": lambda: _cache("float32"),
    "cache_float16_ragged": lambda: _cache("float16", lengths=RAGGED, value_dim=3),
    "cache_bfloat16_ragged": lambda: _cache("bfloat16", lengths=RAGGED, capacity=8),
    "cache_float64_reordered": lambda: _changed(
        _cache("float64", lengths=RAGGED, capacity=6), "reorder", [2, 0]
    ),
    "cache_truncated": lambda: _changed(_cache("float32", capacity=7), "truncate", [2, 7, 0]),
    "cache_empty": lambda: fastattn.KVCache(2, 2, 4),
}

# Each name's maker, and what gives its results.
OBJECTS = {name: (make, use_cache) for name, make in CACHES.items()} | {
    "multi_head": (
        _built(
            layers.MultiHeadAttention,
            {"num_heads": HEADS},
            wq=(8, 8),
            wk=(8, 4),
            wv=(8, 3),
            wo=(6, 5),
            bq=(8,),
            bo=(5,),
        ),
        _use_self_attention,
    ),
    "multi_head_cross": (
        _built(layers.MultiHeadAttention, wq=(8, 4), wk=(6, 4), wv=(6, 2)),
        lambda layer: [layer(TOKENS, MEMORY[..., :6])],
    ),
    "additive": (
        _built(layers.AdditiveAttention, wq=(8, 3), wk=(8, 3), v=(3,), b=(3,)),
        lambda layer: layer(TOKENS, MEMORY, return_weights=True),
    ),
    "encoder": (
        lambda: _block(layers.EncoderLayer, ["self_attn"], norm_first=False, activation="gelu"),
        lambda layer: layer(TOKENS, key_mask=[[1, 1, 1], [1, 1, 0]], return_weights=True),
    ),
    "decoder_float64": (
        lambda: _decoder(np.float64),
        lambda layer: [layer(TOKENS, MEMORY), layer.step(TOKENS, layer.start(MEMORY))],
    ),
    "decoder_and_state": (_decoding, _use_decoding),
    "squeeze_excite": (
        _built(layers.SqueezeExcite, w1=(4, 2), w2=(2, 4), b1=(2,), b2=(4,)),
        lambda layer: layer(IMAGE, return_weights=True),
    ),
    "cbam": (
        _built(layers.CBAM, {"kernel_bias": 0.25}, w1=(4, 2), w2=(2, 4), kernel=(2, 3, 3)),
        lambda layer: layer(IMAGE, return_weights=True),
    ),
    "non_local": (
        _built(
            layers.NonLocalBlock, {"subsample": True}, wq=(4, 2), wk=(4, 2), wv=(4, 3), wo=(3, 4)
        ),
        lambda layer: [layer(IMAGE), layer.weights_at(IMAGE, (1, 2))],
    ),
}
LAYERS = [name for name in OBJECTS if name not in CACHES and name != "decoder_and_state"]


def _append(cache, count, lengths=None, seed=0):
    shape = len(cache.lengths), 2, count, 4
    cache.append(numbers(*shape, seed=seed), numbers(*shape, seed=seed + 5), lengths)
    return cache


def _paged(dtype, **settings):
    """Return whole and partly filled pages. In an integer type, the first page is rounded."""
    cache = fastattn.KVCache(3, 2, 4, dtype=dtype, **settings)
    return _append(_append(cache, 140, [140, 62, 0]), 2, seed=1)


def _forked(dtype):
    """Return two caches whose sequences share pages, within each and between them."""
    first = _changed(_paged(dtype), "reorder", [0, 0])
    return _append(first, 2, seed=2), _append(copy.copy(first), 2, seed=3)


def _use_pages(*caches):
    """Read, attend and go on. No page fills, so nothing depends on how a release rounds."""
    results = []
    for cache in caches:
        q = numbers(len(cache.lengths), 4, 2, 4, seed=9)
        results += [cache.lengths, *(x.astype(np.float32) for x in cache.read()), cache.attend(q)]
        cache.truncate(cache.lengths - 1)
        results += [_append(cache, 2, seed=7).attend(q), cache.lengths]
    return results


def _use_option(name):
    def use(value):
        q, k, v = (numbers(2, 2, 36, 4, seed=seed) for seed in range(3))
        out, pullback = fastattn.attention_vjp(q, k, v, **{name: value})
        return [out, *pullback(q, wrt=["q"]), *([value.to_dense()] if name == "mask" else [])]

    return use


_ROWS = np.arange(36)[:, None]
MASKS = {
    "mask_runs": lambda: (
        Mask.from_runs(_ROWS - 3, _ROWS + 2, 36) | Mask.from_runs(0 * _ROWS, 2, 36)
    ),
    "mask_blocks": lambda: Mask.from_blocks(numbers(2, 3, 3) > -0.3, 12, 36, 36),
    "mask_rule": lambda: Mask.from_rule(lambda b, h, i, j: j <= i + 9 * h, 36, 36, heads=2),
    "mask_dense": lambda: Mask.from_dense(numbers(36, 36) > 0),
    "mask_documents": lambda: Mask.documents(np.arange(72).reshape(2, 36) // 10),
    "mask_neighborhood": lambda: ~Mask.neighborhood((6, 6), 3),
}
BIASES = {
    "bias_relative": lambda: RelativeBias(numbers(2, 7)),
    "bias_grid": lambda: GridBias(numbers(2, 36, 4), numbers(2, 36, 9, seed=1)),
}

# Since 0.2.0.
OBJECTS |= {
    "cache_float32_pages": (lambda: _paged("float32"), _use_pages),
    "cache_bfloat16_pages": (lambda: _paged("bfloat16"), _use_pages),
    "cache_float16_sliding": (lambda: _paged("float16", sliding_window=20), _use_pages),
    "cache_int8": (lambda: _paged("int8"), _use_pages),
    "cache_int4": (lambda: _paged("int4"), _use_pages),
    "cache_int8_sliding": (lambda: _paged("int8", sliding_window=100), _use_pages),
    "cache_float16_shared": (lambda: _forked("float16"), lambda pair: _use_pages(*pair)),
    "cache_int4_shared": (lambda: _forked("int4"), lambda pair: _use_pages(*pair)),
    **{name: (make, _use_option("mask")) for name, make in MASKS.items()},
    **{name: (make, _use_option("bias")) for name, make in BIASES.items()},
}
