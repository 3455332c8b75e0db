"""Multi-head attention with its four projections."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import KVCache, attention, attention_weights
from ._inputs import Floats, batch_shape, flag, given_options, integer, sequences
from ._linear import Linear, side_by_side
from ._weights import Weights


class MultiHeadAttention:
    """Self- or cross-attention between learned projections of its inputs.

    Parameters
    ----------
    wq : array_like, shape (E, num_heads * D)
    wk : array_like, shape (C, kv_heads * D)
    wv : array_like, shape (C, kv_heads * Dv)
        The projections, applied as ``x @ w``. C is the width of the context, and equals E for
        self-attention. A `wk` narrower than `wq` gives grouped-query attention.
    wo : array_like, shape (num_heads * Dv, out), optional
        Mixes the heads. Without it, they are only concatenated.
    num_heads : int
        The number of query heads.
    bq, bk, bv, bo : array_like, optional
        The biases of the four projections.

    Examples
    --------
    >>> from fastattn.layers import MultiHeadAttention
    >>> x = [[1, 0, 1, 0], [0, 2, 0, 2], [1, 1, 1, 1]]
    >>> wq = [[1, 0, 1], [1, 0, 0], [0, 0, 1], [0, 1, 1]]
    >>> wk = [[0, 0, 1], [1, 1, 0], [0, 1, 0], [1, 1, 0]]
    >>> wv = [[0, 2, 0], [0, 3, 0], [1, 0, 3], [1, 1, 0]]
    >>> MultiHeadAttention(wq, wk, wv)(x, scale=1)[0].round(4)
    array([1.9366, 6.6831, 1.5951])
    """

    def __init__(
        self,
        wq: ArrayLike,
        wk: ArrayLike,
        wv: ArrayLike,
        wo: ArrayLike | None = None,
        *,
        num_heads: int = 1,
        bq: ArrayLike | None = None,
        bk: ArrayLike | None = None,
        bv: ArrayLike | None = None,
        bo: ArrayLike | None = None,
    ) -> None:
        if wo is None and bo is not None:
            raise ValueError("bo is the bias of wo, so it must be None when wo is None")
        weights = Weights.of_arguments(wq=wq, wk=wk, wv=wv, wo=wo, bq=bq, bk=bk, bv=bv, bo=bo)
        q = weights.matrix("wq", "bq", "E", "queries")
        k = weights.matrix("wk", "bk", "C", "keys")
        v = weights.matrix("wv", "bv", "C", "values")
        self._heads, self._kv_heads = _count_heads(num_heads, q, k, "'wq'", "'wk'")
        if v.outputs % self._kv_heads:
            raise ValueError(
                f"'wv' has {v.outputs} outputs, but must have a multiple of {self._kv_heads}, "
                "the number of key heads"
            )
        joined = self._heads * (v.outputs // self._kv_heads)
        self._out = None if wo is None else weights.matrix("wo", "bo", joined, "out")
        self._dtype = weights.dtype
        self._key_outputs = k.outputs

        # One wide product is faster than three narrow ones.
        self._qkv = side_by_side([q, k, v]) if q.inputs == k.inputs else None
        if self._qkv is None:
            self._q, self._kv = q, side_by_side([k, v])
        else:
            self._q = self._qkv.columns(slice(q.outputs))
            self._kv = self._qkv.columns(slice(q.outputs, None))

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], *, num_heads: int, prefix: str = ""
    ) -> Self:
        """Load the weights of a ``torch.nn.MultiheadAttention``.

        Parameters
        ----------
        weights : mapping of str to array_like
            ``in_proj_weight`` (or ``q_proj_weight``, ``k_proj_weight`` and ``v_proj_weight``) and
            ``out_proj.weight``, all (out, in); and both or neither of ``in_proj_bias`` and
            ``out_proj.bias``.
        num_heads : int
            The number of query heads.
        prefix : str
            Read only the names that start with this, such as ``"layers.0.self_attn."``.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored, as ``bias_k`` would.

        Examples
        --------
        >>> import numpy as np
        >>> from fastattn.layers import MultiHeadAttention
        >>> weights = {"in_proj_weight": np.ones((24, 8)), "out_proj.weight": np.eye(8)}
        >>> MultiHeadAttention.from_state_dict(weights, num_heads=2)(np.ones((5, 8))).shape
        (5, 8)
        """
        reader = Weights(weights, prefix)
        layer = cls._read(reader, "", num_heads, "C")
        reader.finish()
        return layer

    @classmethod
    def _read(cls, weights: Weights, name: str, num_heads: int, context: str) -> Self:
        """Read the module `name`, where `context` labels the width of what it attends to."""
        if f"{name}q_proj_weight" in weights:
            q_name, k_name = f"{name}q_proj_weight", f"{name}k_proj_weight"
            wq = weights.take(q_name, "E", "E")
            wk = weights.take(k_name, f"{name}keys", context)
            wv = weights.take(f"{name}v_proj_weight", f"{name}keys", context)
        else:
            q_name = k_name = f"{name}in_proj_weight"
            wq, wk, wv = np.split(weights.take(q_name, "3*E", "E"), 3)
        q, k = Linear(wq.T, None), Linear(wk.T, None)
        _count_heads(num_heads, q, k, weights.quote(q_name), weights.quote(k_name))
        bq = bk = bv = None
        if biased := weights.has_biases():
            bias = weights.take(f"{name}in_proj_bias", len(wq) + len(wk) + len(wv))
            bq, bk, bv = np.split(bias, [len(wq), len(wq) + len(wk)])
        wo, bo = weights.linear(f"{name}out_proj", "E", "E", biased=biased)
        return cls(wq.T, wk.T, wv.T, wo, num_heads=num_heads, bq=bq, bk=bk, bv=bv, bo=bo)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike | None = None,
        *,
        cache: KVCache | None = None,
        return_weights: bool = False,
        causal: bool | None = None,
        scale: float | None = None,
        mask: ArrayLike | None = None,
        key_mask: ArrayLike | None = None,
        bias: ArrayLike | None = None,
        window: tuple[int | None, int | None] | None = None,
        q_offset: ArrayLike | None = None,
        kv_lengths: ArrayLike | None = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
        threads: int | None = None,
    ) -> Any:
        """Let each token of `x` attend to `x`, to `context` or to a cache.

        Parameters
        ----------
        x : array_like, shape (..., L, E)
        context : array_like, shape (..., S, C), optional
            The source of the keys and values, for cross-attention.
        cache : KVCache, optional
            The keys and values of `x` are appended to it, and `x` attends to all that it holds.
            `x` is then (batch, L, E), or (L, E) for a batch of one. A call that fails appends
            nothing.
        return_weights : bool
            Also return each head's attention weights.
        causal : bool, optional
            True by default with a `cache`, and False without.
        mask, key_mask : array_like, optional
            Broadcast to (..., num_heads, L, S) and (..., S). True **keeps** a key: the opposite
            of PyTorch's ``attn_mask`` and ``key_padding_mask``.
        scale, bias, window, q_offset, kv_lengths, softcap, alibi_slopes, sinks, threads
            As in `fastattn.attention`.

        Returns
        -------
        result : ndarray, shape (..., L, out)
        weights : ndarray, shape (..., num_heads, L, S)
            Only with ``return_weights=True``.

        Examples
        --------
        >>> import numpy as np
        >>> from fastattn.layers import MultiHeadAttention
        >>> layer = MultiHeadAttention(np.eye(4), np.eye(4), np.eye(4), num_heads=2)
        >>> _, weights = layer(np.ones((3, 4)), key_mask=[True, True, False], return_weights=True)
        >>> weights[0, 0]
        array([0.5, 0.5, 0. ])
        """
        options = given_options(locals())
        return_weights = flag("return_weights", return_weights)
        x = sequences("x", x, self._q.inputs, self._dtype)
        if cache is not None and context is not None:
            raise ValueError("context must be None with a cache, which is for self-attention")
        if cache is not None:
            result, weights = self._extend(x, cache, options, return_weights)
        elif context is None:
            result, weights = self._attend(*self._project(x), options, return_weights)
        else:
            context = sequences("context", context, self._kv.inputs, self._dtype)
            batch_shape(x=x, context=context)
            q, (k, v) = self._queries(x), self._keys_and_values(context)
            result, weights = self._attend(q, k, v, options, return_weights)
        return (result, weights) if return_weights else result

    # Below, q, k and v are (..., length, heads, features) views of the projections.

    def _project(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        if self._qkv is None:
            raise ValueError(
                f"context is required, because this layer makes queries from {self._q.inputs} "
                f"features and keys from {self._kv.inputs}"
            )
        qkv, n = self._qkv(x), self._q.outputs
        return _split_heads(qkv[..., :n], self._heads), *self._split_kv(qkv[..., n:])

    def _queries(self, x: Floats) -> Floats:
        return _split_heads(self._q(x), self._heads)

    def _keys_and_values(self, context: Floats) -> tuple[Floats, Floats]:
        return self._split_kv(self._kv(context))

    def _split_kv(self, kv: Floats) -> tuple[Floats, Floats]:
        n, heads = self._key_outputs, self._kv_heads
        return _split_heads(kv[..., :n], heads), _split_heads(kv[..., n:], heads)

    def _attend(
        self, q: Floats, k: Floats, v: Floats, options: dict[str, Any], weigh: bool
    ) -> tuple[Floats, Floats | None]:
        result = self._mix(attention(q, k, v, layout="LHD", **options))
        return result, attention_weights(q, k, layout="LHD", **options) if weigh else None

    def _extend(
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
        q, k, v = self._project(x.reshape(batch, *x.shape[-2:]))
        with undone_on_error(cache):
            try:
                cache.append(k, v, layout="LHD")
            except ValueError as error:
                raise ValueError(
                    f"cache cannot take this layer's keys and values (kv_heads={k.shape[-2]}, "
                    f"head_dim={k.shape[-1]}, value_dim={v.shape[-1]}): {error}"
                ) from None
            result = self._mix(cache.attend(q, layout="LHD", **options))
            weights = cache._weights(q, layout="LHD", **options) if weigh else None
        if x.ndim == 2:
            return result[0], None if weights is None else weights[0]
        return result, weights

    def _mix(self, heads: Floats) -> Floats:
        # A cache may be wider than the layer's own type.
        heads = heads.astype(self._dtype, copy=False)
        joined = heads.reshape(*heads.shape[:-2], heads.shape[-2] * heads.shape[-1])
        return joined if self._out is None else self._out(joined)

    def _new_cache(self, batch: int) -> KVCache:
        head_dim = self._key_outputs // self._kv_heads
        return KVCache(batch, self._kv_heads, head_dim, dtype=self._dtype)


@contextmanager
def undone_on_error(cache: KVCache) -> Iterator[None]:
    """Drop the tokens that a block appended if it fails, so that a retry does not repeat them."""
    lengths = cache.lengths
    try:
        yield
    except BaseException:
        if not np.array_equal(cache.lengths, lengths):
            cache.truncate(lengths)
        raise


def _split_heads(x: Floats, heads: int) -> Floats:
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads)


def _count_heads(num_heads: int, q: Linear, k: Linear, q_name: str, k_name: str) -> tuple[int, int]:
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
