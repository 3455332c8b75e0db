"""The drop-in for `torch.nn.functional.scaled_dot_product_attention`.

It serves the calls that it knows PyTorch to accept and hands over the rest, so that a refusal is
PyTorch's own.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.nn import functional
from torch.overrides import handle_torch_function

from .._core import MOST_FEATURES, are_fusable
from . import _private
from ._bypass import (
    PLAIN_TYPES,
    is_exporting_onnx,
    is_only_mapped,
    is_transformed,
    is_watched,
)
from ._dispatch import attend, attend_directly, autocast, is_causal_bias
from ._kernel import FLOATS, FUSED, UNFUSED, Options, broadcast

_NUMBERS = (float, int)
_MOST_AXES = 35  # the extension's 32 batch axes, and three more


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Compute `torch.nn.functional.scaled_dot_product_attention` on fastattn's kernels.

    PyTorch is handed any call that they cannot express, such as one on another device or with a
    tensor subclass, and any call that it refuses.

    Parameters
    ----------
    query, key, value : Tensor
        ``(..., H, L, D)``, ``(..., Hkv, S, D)`` and ``(..., Hkv, S, Dv)``, of one type.
    attn_mask : Tensor, optional
        Broadcasts to ``(..., H, L, S)``. True keeps a key, and a float is added to its score.
    dropout_p : float
        The share of weights to drop. The pattern follows `torch.manual_seed`, but is not PyTorch's.
    is_causal : bool
        Query ``i`` sees keys ``0..i``.
    scale : float, optional
        By default ``1 / sqrt(D)``.
    enable_gqa : bool
        Allows any ``Hkv`` that divides ``H``.

    Returns
    -------
    Tensor
        ``(..., H, L, Dv)``, in the memory order that PyTorch would give it.

    Examples
    --------
    >>> import torch
    >>> from fastattn.torch import scaled_dot_product_attention
    >>> q, k, v = torch.randn(3, 1, 4, 100, 32)
    >>> ours = scaled_dot_product_attention(q, k, v, is_causal=True)
    >>> theirs = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    >>> torch.allclose(ours, theirs, atol=1e-5)
    True
    """
    result = serve(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if result is not None:
        return result
    arguments = query, key, value, attn_mask, dropout_p, is_causal
    keywords: dict[str, Any] = {"scale": scale, "enable_gqa": enable_gqa}
    # Other subclasses answer to PyTorch's function, but this one to whatever is in its place.
    if is_causal_bias(attn_mask) and functional.scaled_dot_product_attention is _OURS:
        return handle_torch_function(_OURS, (attn_mask,), *arguments, **keywords)
    return _private.native_sdpa(*arguments, **keywords)


_OURS: Any = scaled_dot_product_attention

# TorchScript takes this function for PyTorch's, so a scripted module needs no Python to run.
_private.register_script_builtin(_OURS, "aten::scaled_dot_product_attention")


def serve(
    q: Any,
    k: Any,
    v: Any,
    mask: Any,
    dropout: Any,
    is_causal: Any,
    scale: Any,
    grouped: Any,
    precision: str | None = None,
) -> Tensor | None:
    """Return the result of the drop-in, or None to leave the call to PyTorch."""
    if not (
        type(is_causal) is bool
        and type(grouped) is bool
        and type(dropout) in _NUMBERS
        and 0 <= dropout < 1
        and (scale is None or (type(scale) in _NUMBERS and abs(scale) < math.inf))
    ):
        return None
    options: Options = {"causal": True, "q_offset": 0} if is_causal else {}
    if scale is not None:
        options["scale"] = float(scale)
    if precision:
        options["precision"] = precision
    if dropout:
        options["dropout"] = dropout
    if not _may_fuse():  # whoever picks PyTorch's plain backend wants its arithmetic
        return None
    is_simple = not (dropout or is_watched() or _private.is_any_autocast_enabled())
    if is_simple and are_fusable(PLAIN_TYPES, q, k, v, mask, grouped):
        if mask is not None:
            options["mask" if mask.dtype is torch.bool else "bias"] = mask
        return attend_directly(q, k, v, options, FUSED)  # type: ignore[no-any-return]

    tensors = [q, k, v] if mask is None else [q, k, v, mask]
    if not _are_dense_on_cpu(tensors) or is_exporting_onnx():
        return None
    if is_transformed() and not is_only_mapped():
        return None
    if torch.is_autocast_enabled("cpu"):
        tensors = [autocast(x) for x in tensors]
    if is_dynamo_compiling() or not _private.is_jit_tracing():
        return _serve(options, grouped, *tensors)
    # The tracer warns of every look at a shape, which PyTorch's function takes unseen, in C++.
    with warnings.catch_warnings(action="ignore", category=_private.TracerWarning):
        return _serve(options, grouped, *tensors)


@_private.assume_constant_result
def _may_fuse() -> bool:
    return _private.is_flash_sdp_enabled()


def _are_dense_on_cpu(tensors: list[Tensor]) -> bool:
    for x in tensors:
        if not (type(x) in PLAIN_TYPES or _is_a_known_shape(x)):
            return False
        if not x.is_cpu or x.is_nested or x.layout != torch.strided:
            return False
    return True


def _is_a_known_shape(x: Any) -> bool:
    """Whether this is what `torch.export` traces with, and no size of it depends on data."""
    if type(x) is not _private.FakeTensor:
        return False
    from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols  # slow to import

    return not has_free_unbacked_symbols(x)


def _serve(
    options: Options,
    grouped: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
) -> Tensor | None:
    """Check what PyTorch would, on sizes that may be symbolic, and see which kernel it picks."""
    dtype = q.dtype
    if not (dtype is k.dtype is v.dtype and dtype in FLOATS):
        return None
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    scores = _scores(q_shape, k_shape, v_shape, grouped)
    if scores is None:
        return None
    # PyTorch has a fused kernel for these calls. Its result lies in memory as q does, and only it
    # takes a mask beside is_causal. The others get a contiguous result.
    fused = (
        len(q_shape) == len(k_shape) == 4
        and k_shape == v_shape
        and q_shape[0] == k_shape[0]
        and (q_shape[1] == k_shape[1] or grouped)
    )
    if not fused:
        q, k, v = _share_heads(q, k, v)
    fused = fused and "dropout" not in options and q.stride(3) == k.stride(3) == v.stride(3) == 1

    if mask is not None:
        shape, kind = mask.shape, mask.dtype
        rank = len(shape)
        if (
            kind not in (torch.bool, torch.float32, dtype)
            or broadcast(shape, scores) != scores
            or (rank < 2 and len(q_shape) == 4)
        ):
            return None
        fused = fused and rank != 3 and not mask.requires_grad
        if "causal" in options and not fused:
            return None
        options["mask" if kind is torch.bool else "bias"] = mask
    return attend(q, k, v, options, FUSED if fused else UNFUSED)  # type: ignore[no-any-return]


def _scores(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], grouped: bool
) -> tuple[int, ...] | None:
    """Return the shape of the scores, or None unless the three shapes fit together."""
    if min(len(q), len(k), len(v)) < (3 if grouped else 2) or q[-1] != k[-1] or k[-2] != v[-2]:
        return None
    if (
        0 in q + k + v
        or max(q[-1], v[-1]) > MOST_FEATURES
        or max(len(q), len(k), len(v)) > _MOST_AXES
    ):
        return None
    if grouped:
        if q[-3] % k[-3] or q[-3] % v[-3] or broadcast(k[-3:-2], v[-3:-2]) is None:
            return None
        k, v = (*k[:-3], 1, *k[-2:]), (*v[:-3], 1, *v[-2:])
    heads = broadcast(q[:-2], k[:-2])
    if heads is None or broadcast(heads, v[:-2]) is None:
        return None
    return (*heads, q[-2], k[-2])


def _share_heads(q: Tensor, k: Tensor, v: Tensor) -> list[Tensor]:
    """Broadcast single heads, which PyTorch allows of q and of just one of k and v."""
    heads = [x.shape[-3] if x.ndim > 2 else 1 for x in (q, k, v)]
    kv_heads = max(heads[1:])
    return [
        x.expand(*x.shape[:-3], kv_heads, *x.shape[-2:]) if count < kv_heads else x
        for x, count in zip((q, k, v), heads, strict=True)
    ]
