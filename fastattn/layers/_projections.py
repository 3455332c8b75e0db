"""The projections around attention, which the multi-head, encoder and decoder layers share."""

from __future__ import annotations

import zlib
from typing import Any

import numpy as np

from .. import KVCache, attention, attention_weights
from .._cache import cache_weights, undone_on_error
from ._inputs import Floats, integer
from ._linear import Linear, side_by_side
from ._weights import Weights


class Projections:
    """Makes queries, keys and values, attends, and mixes the heads.

    Here q, k and v are (..., length, heads, features) views of the products. Nothing changes after
    construction, so the copies of a layer may share one.
    """

    def __init__(self, q: Linear, k: Linear, v: Linear, out: Linear | None, heads: int) -> None:
        self.width, self.context_width, self.dtype = q.inputs, k.inputs, q.weight.dtype
        self._heads, self._kv_heads = heads, heads * k.outputs // q.outputs
        self._key_outputs, self._out = k.outputs, out

        # One wide product is faster than three narrow ones.
        self._qkv = side_by_side([q, k, v]) if q.inputs == k.inputs else None
        if self._qkv is None:
            self._q, self._kv = q, side_by_side([k, v])
        else:
            self._q = self._qkv.columns(slice(q.outputs))
            self._kv = self._qkv.columns(slice(q.outputs, None))

    def __reduce__(self) -> tuple[Any, ...]:
        """Store each weight once, and none of the views."""
        k, v = _keys_and_values(self._kv, self._key_outputs)
        return Projections, (self._q, k, v, self._out, self._heads)

    def fingerprint(self) -> tuple[int, ...]:
        """Return what decides the keys and values: their shapes, and their weights' checksum."""
        checksum = zlib.crc32(np.ascontiguousarray(self._kv.weight.T).data)
        return self._kv_heads, self._key_outputs, *self._kv.weight.shape, checksum

    def project(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        if self._qkv is None:
            raise ValueError(
                f"context is required, because this layer makes queries from {self.width} "
                f"features and keys from {self.context_width}"
            )
        qkv, n = self._qkv(x), self._q.outputs
        return _split_heads(qkv[..., :n], self._heads), *self._split_kv(qkv[..., n:])

    def queries(self, x: Floats) -> Floats:
        return _split_heads(self._q(x), self._heads)

    def keys_and_values(self, context: Floats) -> tuple[Floats, Floats]:
        return self._split_kv(self._kv(context))

    def attend(
        self, q: Floats, k: Floats, v: Floats, options: dict[str, Any], weigh: bool
    ) -> tuple[Floats, Floats | None]:
        result = self._mix(attention(q, k, v, layout="LHD", **options))
        return result, attention_weights(q, k, layout="LHD", **options) if weigh else None

    def extend(
        self, x: Floats, cache: KVCache, options: dict[str, Any], weigh: bool
    ) -> tuple[Floats, Floats | None]:
        """Append the tokens `x` to `cache`, and attend to all that it holds."""
        if not isinstance(cache, KVCache):
            raise TypeError(f"cache must be a fastattn.KVCache, not {type(cache).__name__}")
        batch = len(cache.lengths)
        if (x.shape[:-2] or (1,)) != (batch,):
            raise ValueError(
                f"x has shape {x.shape}, but must be ({batch}, length, {x.shape[-1]}), "
                f"because the cache's batch size is {batch}"
            )
        q, k, v = self.project(x.reshape(batch, *x.shape[-2:]))
        with undone_on_error(cache):
            try:
                cache.append(k, v, layout="LHD")
            except ValueError as error:
                raise ValueError(
                    f"cache cannot take this layer's keys and values (kv_heads={k.shape[-2]}, "
                    f"head_dim={k.shape[-1]}, value_dim={v.shape[-1]}): {error}"
                ) from None
            result = self._mix(cache.attend(q, layout="LHD", **options))
            weights = cache_weights(cache, q, layout="LHD", **options) if weigh else None
        if x.ndim == 2:
            return result[0], None if weights is None else weights[0]
        return result, weights

    def new_cache(self, batch: int) -> KVCache:
        head_dim = self._key_outputs // self._kv_heads
        return KVCache(batch, self._kv_heads, head_dim, dtype=self.dtype)

    def _split_kv(self, kv: Floats) -> tuple[Floats, Floats]:
        n, heads = self._key_outputs, self._kv_heads
        return _split_heads(kv[..., :n], heads), _split_heads(kv[..., n:], heads)

    def _mix(self, heads: Floats) -> Floats:
        # A cache may be wider than the layer's own type.
        heads = heads.astype(self.dtype, copy=False)
        joined = heads.reshape(*heads.shape[:-2], heads.shape[-2] * heads.shape[-1])
        return joined if self._out is None else self._out(joined)


def read_projections(
    weights: Weights, name: str, num_heads: int, context: str
) -> tuple[Linear, Linear, Linear, Linear, int]:
    """Read the PyTorch module `name`, where `context` labels the width of what it attends to."""
    if f"{name}q_proj_weight" in weights:
        q_name, k_name = f"{name}q_proj_weight", f"{name}k_proj_weight"
        wq = weights.take(q_name, "E", "E")
        wk = weights.take(k_name, f"{name}keys", context)
        wv = weights.take(f"{name}v_proj_weight", f"{name}keys", context)
    else:
        q_name = k_name = f"{name}in_proj_weight"
        wq, wk, wv = np.split(weights.take(q_name, "3*E", "E"), 3)
    q, k = Linear(wq.T, None), Linear(wk.T, None)
    heads, _ = count_heads(num_heads, q, k, weights.quote(q_name), weights.quote(k_name))
    bq = bk = bv = None
    if biased := weights.has_biases():
        bias = weights.take(f"{name}in_proj_bias", len(wq) + len(wk) + len(wv))
        bq, bk, bv = np.split(bias, [len(wq), len(wq) + len(wk)])
    out = weights.linear(f"{name}out_proj", "E", "E", biased=biased)
    return Linear(wq.T, bq), Linear(wk.T, bk), Linear(wv.T, bv), out, heads


def projections_from_0_1(stored: dict[str, Any]) -> Projections:
    """Open the attributes of a `MultiHeadAttention` that version 0.1 pickled."""
    k, v = _keys_and_values(stored["_kv"], stored["_key_outputs"])
    return Projections(stored["_q"], k, v, stored["_out"], stored["_heads"])


def _keys_and_values(kv: Linear, key_outputs: int) -> tuple[Linear, Linear]:
    return kv.columns(slice(key_outputs)), kv.columns(slice(key_outputs, None))


def _split_heads(x: Floats, heads: int) -> Floats:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def count_heads(num_heads: int, q: Linear, k: Linear, q_name: str, k_name: str) -> tuple[int, int]:
    """Return the numbers of query heads and of key heads."""
    heads = integer("num_heads", num_heads, 1)
    if q.outputs % heads:
        raise ValueError(
            f"num_heads is {heads}, but must divide the {q.outputs} outputs of {q_name}"
        )
    head_dim = q.outputs // heads
    if k.outputs % head_dim or q.outputs % k.outputs:
        raise ValueError(
            f"{k_name} has {k.outputs} outputs, but must have the head size, {head_dim}, "
            f"times a divisor of num_heads, {heads}"
        )
    return heads, k.outputs // head_dim
