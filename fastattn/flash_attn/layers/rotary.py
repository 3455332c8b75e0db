"""FlashAttention's rotary position embeddings, with gradients.

A token's first ``rotary_dim`` features form pairs, and each pair turns by an angle that depends on
the token's position. `cos` and `sin` hold those angles, as ``(positions, rotary_dim / 2)``.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import _core
from ..._arrays import as_number
from .._arguments import AXES, boundaries, check_floats, check_tensor, one_for_each, unpack, whole
from .._rotary import check_tables, rotate

__all__ = [
    "ApplyRotaryEmb",
    "ApplyRotaryEmbKV_",
    "ApplyRotaryEmbQKV_",
    "RotaryEmbedding",
    "apply_rotary",
    "apply_rotary_emb",
    "apply_rotary_emb_func",
    "apply_rotary_emb_kv_",
    "apply_rotary_emb_qkv_",
    "apply_rotary_emb_torch",
    "rotate_half",
]

_FARTHEST = 2**31 - 1  # FlashAttention's positions are 32-bit


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turn every pair of features by a right angle: ``(a, b)`` becomes ``(-b, a)``."""
    check_tensor("x", x)
    if not x.ndim or x.shape[-1] % 2:
        raise ValueError(f"x has shape {tuple(x.shape)}, but its features must form pairs")
    pairs, axis = x.shape[-1] // 2, -1 if interleaved else -2
    a, b = x.reshape(*x.shape[:-1], *((pairs, 2) if interleaved else (2, pairs))).unbind(axis)
    return torch.stack((-b, a), axis).flatten(-2)


def apply_rotary_emb_torch(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False
) -> Tensor:
    """Rotate ``(B, L, H, D)`` by angles of ``(L, pairs)`` or ``(B, L, pairs)``. Types promote."""
    for name, tensor in ("x", x), ("cos", cos), ("sin", sin):
        check_tensor(name, tensor)
    if sin.shape != cos.shape or not cos.ndim or x.ndim < 2 or 2 * cos.shape[-1] > x.shape[-1]:
        raise ValueError(
            f"cos and sin have shapes {tuple(cos.shape)} and {tuple(sin.shape)}, but must have one "
            f"shape, with at most half the features of x, {tuple(x.shape)}"
        )
    return rotate(x.to(torch.promote_types(x.dtype, cos.dtype)), cos, sin, interleaved)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """Rotate each token by the angles of its position.

    Parameters
    ----------
    x : Tensor
        ``(B, L, H, D)``, or with `cu_seqlens`, ``(tokens, H, D)``.
    cos, sin : Tensor, (positions, rotary_dim / 2)
    interleaved : bool
        Whether a feature is paired with its neighbour, or with the one ``rotary_dim / 2`` away.
    inplace : bool
        Also write the result into `x`.
    seqlen_offsets : int or Tensor of (B,)
        The position of each sequence's first token.
    cu_seqlens : Tensor, (B + 1,), optional
        Where each packed sequence starts, and where the last one ends. Other tokens are kept.
    max_seqlen : int, optional
        At least the longest packed sequence's length.

    Returns
    -------
    Tensor
        With the shape and type of `x`.

    Examples
    --------
    >>> import torch
    >>> from fastattn.flash_attn.layers.rotary import apply_rotary_emb
    >>> x = torch.tensor([1.0, 2.0, 3.0]).reshape(1, 1, 1, 3)
    >>> apply_rotary_emb(x, torch.zeros(1, 1), torch.ones(1, 1)).flatten().tolist()
    [-2.0, 1.0, 3.0]
    """
    check_floats(AXES if cu_seqlens is None else AXES[1:], x=x)
    if cu_seqlens is None:
        rotated = _rotated(x, seqlen_offsets, interleaved, cos=cos, sin=sin)
    else:
        rotated = _rotated_packed(x, cos, sin, interleaved, seqlen_offsets, cu_seqlens, max_seqlen)
    return _overwrite(x, rotated) if inplace else rotated


apply_rotary_emb_func = apply_rotary_emb


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Do what `apply_rotary_emb` does, or with `conjugate`, turn the other way."""
    check_tensor("sin", sin)
    positions = seqlen_offsets, cu_seqlens, max_seqlen
    return apply_rotary_emb(x, cos, -sin if conjugate else sin, interleaved, inplace, *positions)


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotate the queries and keys in place, as `apply_rotary_emb` does, and return `qkv`.

    `qkv` is ``(B, L, 3, H, D)``, or ``(B, L, num_heads_q + 2 * Hkv, D)`` for grouped heads. The
    keys take `cos_k` and `sin_k`, where those are given.
    """
    q, k, v = _split_heads(qkv, num_heads_q)
    for_keys = {"cos": cos} if cos_k is None else {"cos_k": cos_k}
    for_keys |= {"sin": sin} if sin_k is None else {"sin_k": sin_k}
    q = _rotated(q, seqlen_offsets, interleaved, cos=cos, sin=sin)
    k = _rotated(k, seqlen_offsets, interleaved, **for_keys)
    return _overwrite(qkv, torch.cat((q, k, v), 2).view(qkv.shape))


def apply_rotary_emb_kv_(
    kv: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
) -> Tensor:
    """Rotate the keys of a ``(B, S, 2, Hkv, D)`` tensor in place, and return it."""
    k, v = unpack("kv", kv, AXES)
    k = _rotated(k, seqlen_offsets, interleaved, cos=cos, sin=sin)
    return _overwrite(kv, torch.stack((k, v), 2))


class ApplyRotaryEmb:
    """`apply_rotary_emb`, under the name of FlashAttention's autograd function."""

    apply = staticmethod(apply_rotary_emb)


class ApplyRotaryEmbQKV_:
    """Likewise for `apply_rotary_emb_qkv_`."""

    apply = staticmethod(apply_rotary_emb_qkv_)


class ApplyRotaryEmbKV_:
    """Likewise for `apply_rotary_emb_kv_`."""

    apply = staticmethod(apply_rotary_emb_kv_)


class RotaryEmbedding(torch.nn.Module):
    """Rotates queries and keys in place. Pair ``i`` turns by ``position / base ** (2 * i / dim)``.

    Parameters
    ----------
    dim : int
        How many features of each head are rotated.
    base : float
    interleaved : bool
        As in `apply_rotary_emb`.
    scale_base : float, optional
        Turns on xPos: pair ``i``'s part of a score is multiplied by
        ``((2 * i + 0.4 * dim) / (1.4 * dim)) ** (distance / scale_base)``.
    device : torch.device, optional
    """

    # Models subclass this layer and read its tables, so these keep FlashAttention's names.
    inv_freq: Tensor
    scale: Tensor | None
    _seq_len_cached = 0
    _cos_cached: Any = None
    _sin_cached: Any = None
    _cos_k_cached: Any = None
    _sin_k_cached: Any = None
    #: The position at which xPos scales by 1. It cancels only between tokens that share it.
    _centre: int | None = None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self.dim, self.base = whole("dim", dim), _positive("base", base)
        if self.dim < 0 or self.dim % 2:
            raise ValueError(f"dim must be an even number of features, not {dim}")
        self.interleaved = interleaved
        self.scale_base = None if scale_base is None else _positive("scale_base", scale_base)
        decays = (self._pair_starts(device) + 0.4 * self.dim) / (1.4 * self.dim)
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else decays, persistent=False)

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Return `qkv` as `apply_rotary_emb_qkv_` does, or with `kv`, the queries and `kv`.

        `seqlen_offset` is the position of each sequence's first token. The tables grow as needed,
        or at once to `max_seqlen` positions.
        """
        first, *_ = _split_heads(qkv, num_heads_q) if kv is None else (qkv,)
        check_floats(AXES, qkv=first)
        tokens = max(first.shape[1], 0 if kv is None else unpack("kv", kv, AXES)[0].shape[1])
        _, farthest = _offsets("seqlen_offset", seqlen_offset, first.shape[0])
        needed = farthest + tokens
        if max_seqlen is not None:
            needed = max(needed, whole("max_seqlen", max_seqlen))
        if farthest == 0 and needed > self._seq_len_cached:
            self._centre = None  # no sequence goes on from keys that were rotated earlier
        self._update_cos_sin_cache(needed, device=qkv.device, dtype=qkv.dtype)

        for_q = self._cos_cached, self._sin_cached
        for_k: tuple[Any, Any] = for_q
        if self.scale is not None:
            for_k = self._cos_k_cached, self._sin_k_cached
        if kv is None:
            rest: Any = *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q
            return apply_rotary_emb_qkv_(qkv, *rest)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, False, seqlen_offset)
        kv = apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
        return _overwrite(qkv, q), kv

    def _pair_starts(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device)

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return torch.pow(self.base, self._pair_starts(device) / self.dim).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held, dtype = self._cos_cached, dtype or torch.float32
        if held is not None and seqlen <= self._seq_len_cached and held.dtype == dtype:
            return
        seqlen = max(seqlen, self._seq_len_cached)
        # Tables that were made under `inference_mode` could not be used for training later.
        with torch.inference_mode(False):
            # Angles grow large, so they are float32 even if the model was cast to a half type.
            is_intact = self.inv_freq.dtype == torch.float32
            frequencies = self.inv_freq if is_intact else self._compute_inv_freq(device)
            positions = torch.arange(seqlen, dtype=torch.float32, device=device)[:, None]
            angles = positions * frequencies
            cos, sin = angles.cos(), angles.sin()
            if self.scale is not None and self.scale_base is not None:
                self._centre = seqlen // 2 if self._centre is None else self._centre
                decay = self.scale.float() ** ((positions - self._centre) / self.scale_base)
                self._cos_k_cached = (cos / decay).to(dtype)
                self._sin_k_cached = (sin / decay).to(dtype)
                cos, sin = cos * decay, sin * decay
            self._cos_cached, self._sin_cached = cos.to(dtype), sin.to(dtype)
        self._seq_len_cached = seqlen


def _rotated(x: Tensor, seqlen_offsets: Any, interleaved: bool, **tables: Tensor) -> Tensor:
    batch, tokens, _, features = x.shape
    starts, farthest = _offsets("seqlen_offsets", seqlen_offsets, batch)
    check_tables(features, farthest + tokens, **tables)
    rows = starts + torch.arange(tokens, device="cpu")
    cos, sin = (table[rows] for table in tables.values())
    return rotate(_spared(x, cos, sin), cos, sin, interleaved)


def _rotated_packed(
    x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, offsets: Any, given: Any, longest: Any
) -> Tensor:
    longest = len(x) if longest is None else whole("max_seqlen", longest)
    edges = boundaries("", given, longest, len(x))
    lengths = np.diff(edges)
    starts, _ = _offsets("seqlen_offsets", offsets, len(lengths))
    shifts = np.asarray(starts).reshape(-1) - edges[:-1]
    rows = np.arange(edges[0], edges[-1]) + shifts.repeat(lengths)
    check_tables(x.shape[-1], rows.max(initial=-1) + 1, cos=cos, sin=sin)
    cos, sin = (table[torch.from_numpy(rows)] for table in (cos, sin))
    covered, rotated = slice(edges[0], edges[-1]), x.clone()
    rotated[covered] = rotate(_spared(x[covered], cos, sin), cos, sin, interleaved)
    return rotated


def _spared(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The gradients of learned angles need `x` as it is now, and it may be overwritten."""
    return x.clone() if cos.requires_grad or sin.requires_grad else x


def _offsets(name: str, given: Any, batch: int) -> tuple[Any, int]:
    """Return one first position for all sequences, or a column of them; and the largest."""
    if type(given) is not int and _core.integers(name, given).ndim:
        starts = one_for_each(name, given, batch, _FARTHEST)
        return torch.from_numpy(starts)[:, None], int(starts.max(initial=0))
    if not 0 <= (start := whole(name, given)) <= _FARTHEST:
        raise ValueError(f"{name} is {start}, but must be from 0 to {_FARTHEST}")
    return start, start


def _split_heads(qkv: Tensor, num_heads_q: int | None) -> tuple[Tensor, ...]:
    check_tensor("qkv", qkv)
    if qkv.ndim != 4:
        return unpack("qkv", qkv, AXES)
    check_floats(AXES, qkv=qkv)
    heads = -1 if num_heads_q is None else whole("num_heads_q", num_heads_q)
    kv_heads, odd = divmod(qkv.shape[2] - heads, 2)
    if heads < 0 or kv_heads < 0 or odd:
        raise ValueError(
            f"num_heads_q is {num_heads_q}, but must leave an even number of the {qkv.shape[2]} "
            "heads of qkv for the keys and values"
        )
    return qkv.split_with_sizes((heads, kv_heads, kv_heads), 2)


def _overwrite(x: Tensor, values: Tensor) -> Tensor:
    """Write `values` into `x`, and return a tensor that has their values and gradients."""
    try:
        return x.copy_(values)
    except RuntimeError:
        # Autograd refuses to record a write into a leaf or a result of `split`. FlashAttention's
        # kernels write unseen, so programs do that, and go on with what is returned.
        with torch.inference_mode(x.is_inference()):
            x.data.copy_(values.detach())
        return values


def _positive(name: str, given: Any) -> float:
    if not 0 < (number := as_number(name, given)) < np.inf:
        raise ValueError(f"{name} must be a positive number, not {number}")
    return number
