"""PyTorch's FlexAttention, with gradients and without a compiler."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask

from ..._mask import Mask
from .._arguments import convert, flag
from .._bypass import is_transformed, outside_graphs
from .._dispatch import attend, autocast
from .._kernel import FLOATS, result_type, sums_type
from . import _compiled, _reuse
from ._blocks import Sizes
from ._evaluate import Mod
from ._fused import attend_fused
from ._scores import attend_by_blocks, sample
from ._snapshot import guard
from ._trace import trace_score_mod

_WHOLE_BLOCK = (1 << 30, 1 << 30)  # the BLOCK_SIZE of a BlockMask that fits any length


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Mod | None = None,
    block_mask: BlockMask | Mask | None = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, Any] | None = None,
    *,
    return_aux: AuxRequest | None = None,
) -> Any:
    """Compute `torch.nn.attention.flex_attention.flex_attention` on the CPU, with autograd.

    Parameters
    ----------
    query, key, value : Tensor
        ``(B, H, L, D)``, ``(B, Hkv, S, D)`` and ``(B, Hkv, S, Dv)``. The last two may have one
        batch entry for all.
    score_mod : callable, optional
        ``score_mod(score, b, h, q_idx, kv_idx)`` returns one pair's new score. It runs inside the
        kernels, or else in PyTorch, with a log line that says why. Gradients also reach the
        tensors that it reads.
    block_mask : BlockMask or Mask, optional
        A `BlockMask` is converted on first use, and again when it or anything that its `mask_mod`
        reads has changed.
    scale : float, optional
        By default ``1 / sqrt(D)``.
    enable_gqa : bool
        Lets `Hkv` be any divisor of `H`.
    return_lse : bool
        Also return the log of each row's softmax denominator.
    kernel_options : dict, optional
        Hints for PyTorch's compiler, none of which changes a result here.
    return_aux : AuxRequest, optional
        Also return an ``AuxOutput``, with `lse` and `max_scores` where they are asked for.

    Returns
    -------
    Tensor, or (Tensor, Tensor), or (Tensor, AuxOutput)
        The result is ``(B, H, L, Dv)``, of the query's type, and 0 in a row that sees no key.

    Examples
    --------
    >>> import torch
    >>> from fastattn.torch import create_block_mask, flex_attention
    >>> causal = create_block_mask(lambda b, h, i, j: j <= i, None, None, 2, 2)
    >>> q = k = torch.zeros(1, 1, 2, 4)
    >>> v = torch.tensor([1.0, 3.0]).reshape(1, 1, 2, 1)
    >>> flex_attention(q, k, v, block_mask=causal).flatten().tolist()
    [1.0, 2.0]
    """
    _check_inputs(query, key, value, flag("enable_gqa", enable_gqa))
    with_lse, with_max = _check_requests(return_lse, return_aux)
    if not (score_mod is None or callable(score_mod)):
        raise TypeError(f"score_mod must be a function or None, not {type(score_mod).__name__}")
    if not (kernel_options is None or isinstance(kernel_options, Mapping)):
        raise TypeError(f"kernel_options must be a dict, not {type(kernel_options).__name__}")
    sizes = query.shape[0], query.shape[1], query.shape[2], key.shape[2]
    _check_mask(block_mask, sizes)

    needs_python = score_mod is not None or with_max or isinstance(block_mask, BlockMask)
    run = _attend_outside_graph if needs_python and not _compiled.must_stay_in_graph() else _attend
    options = convert({"scale": scale})
    out, lse, largest = run(query, key, value, score_mod, block_mask, options, with_lse, with_max)
    if return_aux is not None:
        return out, AuxOutput(lse if with_lse else None, largest)
    return (out, lse) if with_lse else out


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Mod | None,
    mask: BlockMask | Mask | None,
    options: dict[str, Any],
    with_lse: bool,
    with_max: bool,
) -> tuple[Any, Any, Any]:
    sizes = q.shape[0], q.shape[1], q.shape[2], k.shape[2]
    if isinstance(mask, BlockMask):
        as_mask = _compiled.as_mask if torch.compiler.is_compiling() else _reuse.as_mask
        mask = None if 0 in sizes else as_mask(mask, sizes)
    tokens_first = q.stride(1) < q.stride(2)  # PyTorch's result lies in memory as the query does
    if torch.is_autocast_enabled("cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)

    order = "tokens_first" if tokens_first else "contiguous"
    largest = None
    if (score_mod is None or 0 in sizes[:2]) and not with_max:
        options = options if mask is None else {**options, "mask": mask}
        results = attend(q, k, v, options, order, with_lse)
        out, lse = results if with_lse else (results, None)
    else:
        scale = options.get("scale", max(q.shape[3], 1) ** -0.5)
        out, lse, *rest = _attend_modified(q, k, v, score_mod, mask, scale, order, with_max)
        largest = rest[0] if with_max else None
    if out.dtype == q.dtype:
        return out, lse, largest
    lse, largest = (x if x is None else x.to(sums_type(q.dtype)) for x in (lse, largest))
    return out.to(q.dtype), lse, largest


def _attend_modified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Mod | None,
    mask: Mask | None,
    scale: float,
    order: str,
    with_max: bool,
) -> Sequence[Tensor]:
    """Return the result, the log-sum-exp and, `with_max`, each row's largest score."""
    sizes = q.shape[0], q.shape[1], q.shape[2], k.shape[2]
    dtype = sums_type(result_type(q, k, v))
    graph = None
    results: Sequence[Tensor] | None = None
    if score_mod is not None and 0 not in sizes and not torch.compiler.is_compiling():
        score_mod = graph = trace_score_mod(score_mod, dtype, q.device)
        results = None if with_max else attend_fused(q, k, v, graph, mask, scale, order)
    is_replayed = results is None
    if results is None:
        out, *rest = attend_by_blocks(q, k, v, score_mod, mask, scale, with_max)
        if order == "tokens_first":
            out = out.transpose(1, 2).contiguous().transpose(1, 2)
        results = out, *rest

    def read() -> list[Tensor]:
        assert graph is not None
        unseen = sample(graph, mask, sizes, dtype) if graph.is_opaque and is_replayed else []
        return [*graph.tensors.values(), *unseen]

    if graph is not None and not (q.is_meta or is_transformed()):
        guard(results, read)
    return results


_attend_outside_graph = outside_graphs(_attend)


def _check_inputs(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> None:
    for name, x in ("query", query), ("key", key), ("value", value):
        if not isinstance(x, Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
        if x.dtype not in FLOATS or x.is_nested or not (x.is_cpu or x.is_meta):
            kind = f"{'nested ' * x.is_nested}{x.dtype} on {x.device}"
            raise TypeError(f"{name} is {kind}, but must be a dense float tensor on the CPU")
        if x.ndim != 4:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, but must have 4 axes")
    (B, H, _, D), (batch, heads, _, features) = query.shape, key.shape
    rule = None
    if features != D:
        rule = "query and key must have the same last axis"
    elif key.shape[:3] != value.shape[:3]:
        rule = "key and value may differ only in the last axis"
    elif batch not in (1, B):
        rule = "key must have the batch size of query, or 1"
    elif heads != H and not enable_gqa:
        rule = "query and key must have as many heads, unless enable_gqa=True"
    elif heads == 0 or H % heads:
        rule = "the heads of key must divide those of query"
    if rule:
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ValueError(f"query, key and value have shapes {shapes}, but {rule}")


def _check_requests(return_lse: bool, return_aux: object) -> tuple[bool, bool]:
    if return_aux is None:
        return flag("return_lse", return_lse), False
    if not isinstance(return_aux, AuxRequest):
        raise TypeError(f"return_aux must be an AuxRequest, not {type(return_aux).__name__}")
    if return_lse:
        raise ValueError("pass return_lse or return_aux, not both")
    return bool(return_aux.lse), bool(return_aux.max_scores)


def _check_mask(mask: object, sizes: Sizes) -> None:
    if isinstance(mask, Mask):
        shape = (1,) * (4 - len(mask.shape)) + mask.shape
        wanted = (1,) * (len(shape) - 4) + sizes
        if any(n not in (1, size) for n, size in zip(shape, wanted, strict=True)):
            raise ValueError(f"block_mask has shape {mask.shape}, but must broadcast to {sizes}")
    elif isinstance(mask, BlockMask):
        if tuple(mask.BLOCK_SIZE) != _WHOLE_BLOCK and tuple(mask.seq_lengths) != sizes[2:]:
            raise ValueError(
                f"block_mask was created for {mask.seq_lengths[0]} queries and "
                f"{mask.seq_lengths[1]} keys, but the call has {sizes[2]} and {sizes[3]}"
            )
        if len(mask.BLOCK_SIZE) != 2 or min(mask.BLOCK_SIZE) < 1:
            raise ValueError(f"block_mask has the BLOCK_SIZE {mask.BLOCK_SIZE}")
    elif mask is not None:
        raise TypeError(
            f"block_mask must be a BlockMask or a fastattn.Mask, not {type(mask).__name__}"
        )
