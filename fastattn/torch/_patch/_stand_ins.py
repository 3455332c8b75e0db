"""Stand-ins for PyTorch's own attention operators, which `patch` registers.

Each takes a precision and then the operator's arguments. It returns the operator's results, in the
same order in memory, or None to leave the call to PyTorch.

| operator | reached from |
|---|---|
| `SDPA` | `scaled_dot_product_attention`, and the layers when they train |
| `FUSED`, `FUSED_BACKWARD` | compiled graphs, and calls of `SDPA` that were left to PyTorch |
| `MULTI_HEAD` | `nn.MultiheadAttention` and `nn.TransformerEncoderLayer` at inference |
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .. import _kernel, _private
from .._autograd import unbroadcast
from .._bypass import are_plain, is_transformed
from .._kernel import FLOATS, Options
from .._sdpa import serve

SDPA = torch.ops.aten.scaled_dot_product_attention.default
FUSED = _private.FUSED_SDPA
FUSED_BACKWARD = _private.FUSED_SDPA_BACKWARD
MULTI_HEAD = _private.MULTI_HEAD_ATTENTION

# The values of `MULTI_HEAD`'s mask_type.
_FOR_PAIRS, _FOR_KEYS, _FOR_HEADS = range(3)


def sdpa(
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    # A mode or a transform sees PyTorch's operators, as it would without the patch.
    if _private.dispatch_mode_count() or is_transformed():
        return None
    # A checkpoint may run this call twice, and only once under the patch. Both runs must save the
    # same tensors and drop the same weights, so both take PyTorch's route.
    if _private.has_saved_tensor_hooks() or (
        dropout_p and (_private.is_in_function_forward() or _private.is_in_backward())
    ):
        return None
    return serve(q, k, v, attn_mask, dropout_p, is_causal, scale, enable_gqa, precision)


def may_be_differentiated() -> bool:
    """Whether a backward pass may follow. A compiled graph's tensors do not say."""
    return torch.is_grad_enabled() or _private.is_in_function_forward()


def fused(
    precision: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, Tensor] | None:
    options = _fused_options(q, k, v, dropout_p, is_causal, attn_mask, scale)
    if options is None:
        return None
    B, H, L, _ = q.shape
    out = torch.empty_like(q)
    lse = q.new_empty_strided((B, H, L), (L * H, 1, H), dtype=_kernel.sums_type(q.dtype))
    try:
        _kernel.forward(q, k, v, options | {"precision": precision}, out, lse, None)
    except ValueError:
        return None
    # PyTorch's backward pass may read this, and expects 0 for a row that sees no key.
    return out, lse if attn_mask is None else lse.masked_fill_(lse == -math.inf, 0)


def fused_backward(
    _precision: str,
    d_out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dropout_p: float,
    is_causal: bool,
    *,
    attn_mask: Tensor | None = None,
    scale: float | None = None,
) -> tuple[Tensor, ...] | None:
    options = _fused_options(q, k, v, dropout_p, is_causal, attn_mask, scale)
    if options is None or d_out is None or not are_plain((d_out, out, lse)):
        return None
    # With the log-sum-exp for a row's maximum, its weights sum to 1.
    stats = torch.stack((lse, torch.ones_like(lse)), -1)
    gradients = [x.new_empty(x.transpose(1, 2).shape).transpose(1, 2) for x in (q, k, v)]
    try:
        _kernel.backward(q, k, v, options, out, stats, d_out, None, [*gradients, None, None])
    except (TypeError, ValueError):
        return None
    return tuple(gradients)


def _fused_options(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout: float,
    is_causal: bool,
    mask: Tensor | None,
    scale: float | None,
) -> Options | None:
    if not (
        _are_alike(q, k, v)
        and not dropout
        and q.ndim == k.ndim == 4
        and k.shape == v.shape
        and q.shape[0] == k.shape[0]
    ):
        return None
    options: Options = {"causal": True, "q_offset": 0} if is_causal else {}
    if scale is not None:
        options["scale"] = scale
    if mask is not None:
        if not (
            _are_alike(mask) and mask.dtype in (torch.float32, q.dtype) and mask.ndim in (2, 4)
        ):
            return None
        options["bias"] = mask
    return options


def _are_alike(*tensors: Tensor) -> bool:
    """Whether these are dense CPU tensors of one float type, and none is empty."""
    dtype = tensors[0].dtype
    return (
        dtype in FLOATS
        and are_plain(tensors)
        and all(x.dtype is dtype and x.numel() for x in tensors)
    )


def multi_head(
    precision: str,
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_attn_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, None] | None:
    if need_weights or not (
        x is key is value
        and x.layout == torch.strided
        and _are_alike(x.values() if x.is_nested else x, qkv_weight, qkv_bias, out_weight, out_bias)
        and x.ndim == 3
        and heads > 0
        and width % heads == 0
        and (qkv_weight.shape, qkv_bias.shape) == ((3 * width, width), (3 * width,))
        and (out_weight.shape, out_bias.shape) == ((width, width), (width,))
    ):
        return None
    options = (
        _packing(x, width, mask) if x.is_nested else _masking(x, width, heads, mask, mask_type)
    )
    if options is None:
        return None
    tokens = x.values()[: x.numel()].view(-1, width) if x.is_nested else x
    q, k, v = linear(tokens, qkv_weight, qkv_bias).unflatten(-1, (3, heads, -1)).unbind(-3)  # type: ignore[no-untyped-call]
    out = q.new_empty(q.shape)
    try:
        _kernel.forward(q, k, v, options | {"precision": precision}, out, None, None)
    except ValueError:
        return None
    del q, k, v
    result = linear(out.flatten(-2), out_weight, out_bias)
    if x.is_nested:
        result = _private.nested_like(x, result.flatten())
    return result, None


def _packing(x: Tensor, width: int, mask: Tensor | None) -> Options | None:
    """Return the options for a nested tensor, as `nn.TransformerEncoder` makes of padded input."""
    lengths, widths = _private.nested_sizes(x).unbind(1)
    if mask is not None or not x.is_contiguous() or (widths != width).any():
        return None
    starts = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    return {"cu_seqlens_q": starts, "cu_seqlens_k": starts}


def _masking(
    x: Tensor, width: int, heads: int, mask: Tensor | None, mask_type: int | None
) -> Options | None:
    B, L, features = x.shape
    if features != width:
        return None
    if mask is None:
        return {"layout": "LHD"}
    shapes = {_FOR_PAIRS: (L, L), _FOR_KEYS: (B, L), _FOR_HEADS: (B, heads, L, L)}
    if mask_type is None or not are_plain((mask,)) or mask.shape != shapes.get(mask_type):
        return None
    # To this operator a float mask is no bias: any number but 0 hides its key.
    keep = unbroadcast(mask).logical_not()
    if not keep.any(-1).all():
        return None  # There PyTorch gives NaN.
    return {"layout": "LHD", "key_mask" if mask_type == _FOR_KEYS else "mask": keep}


#: The operators that have kernels of their own, unlike `SDPA`.
KERNELS: dict[Any, Callable[..., Any]] = {
    FUSED: fused,
    FUSED_BACKWARD: fused_backward,
    MULTI_HEAD: multi_head,
}
