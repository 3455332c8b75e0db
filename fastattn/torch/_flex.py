"""PyTorch's FlexAttention, with gradients and without a compiler."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as theirs
from torch.nn.attention.flex_attention import BlockMask

from .._mask import Mask
from .._mask_builders import as_size, as_sizes
from . import _flex_blocks
from ._arguments import convert, flag
from ._bypass import outside_graphs
from ._dispatch import attend, autocast
from ._flex_rules import Mod
from ._flex_scores import attend_by_blocks
from ._kernel import FLOATS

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
    return_aux: Any = None,
) -> Any:
    """Compute `torch.nn.attention.flex_attention.flex_attention` on the CPU, with autograd.

    Parameters
    ----------
    query, key, value : Tensor
        ``(B, H, L, D)``, ``(B, Hkv, S, D)`` and ``(B, Hkv, S, Dv)``. The last two may have one
        batch entry for all.
    score_mod : callable, optional
        ``score_mod(score, b, h, q_idx, kv_idx)`` returns one pair's new score. PyTorch evaluates it
        on blocks of queries, which is slower than any option of `fastattn.torch.attention`.
        Gradients also reach the tensors that it reads.
    block_mask : BlockMask or Mask, optional
        A `BlockMask` is converted on first use, and again when it, its `mask_mod` or anything that
        this reads has changed.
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
        The result is ``(B, H, L, Dv)``, and 0 in a row that sees no key.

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
    run = _attend_outside_graph if needs_python and not _must_trace() else _attend
    options = convert({"scale": scale})
    out, lse, largest = run(query, key, value, score_mod, block_mask, options, with_lse, with_max)
    if return_aux is not None:
        return out, theirs.AuxOutput(lse if with_lse else None, largest)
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
        traced = torch.compiler.is_compiling()
        as_mask = _flex_blocks.as_traced_mask if traced else _flex_blocks.as_mask
        mask = None if 0 in sizes else as_mask(mask, sizes)
    tokens_first = q.stride(1) < q.stride(2)  # PyTorch's result lies in memory as the query does
    if (score_mod is None or 0 in sizes[:2]) and not with_max:
        options = options if mask is None else {**options, "mask": mask}
        results = attend(
            q, k, v, options, "tokens_first" if tokens_first else "contiguous", with_lse
        )
        return (results[0], results[1], None) if with_lse else (results, None, None)

    if torch.is_autocast_enabled("cpu"):
        q, k, v = autocast(q), autocast(k), autocast(v)
    scale = options.get("scale", max(q.shape[3], 1) ** -0.5)
    out, lse, *largest = attend_by_blocks(q, k, v, score_mod, mask, scale, with_max)
    if tokens_first:
        out = out.transpose(1, 2).contiguous().transpose(1, 2)
    return out, lse, largest[0] if with_max else None


def _must_trace() -> bool:
    if torch.compiler.is_dynamo_compiling():
        return not _may_break_graph()
    return torch.compiler.is_exporting()


def _may_break_graph() -> bool:
    """Tell whether the compiler, which is at work, would let a call stay outside its graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    tracer = InstructionTranslator.current_tx()
    return not (tracer.one_graph or getattr(tracer, "error_on_graph_break", False))


# This is `torch.compiler.assume_constant_result`, which imports the compiler.
_may_break_graph._dynamo_marked_constant = True  # type: ignore[attr-defined]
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


def _check_requests(return_lse: bool, return_aux: Any) -> tuple[bool, bool]:
    if return_aux is None:
        return flag("return_lse", return_lse), False
    if type(return_aux).__name__ != "AuxRequest":  # which older versions of PyTorch lack
        raise TypeError(f"return_aux must be an AuxRequest, not {type(return_aux).__name__}")
    if return_lse:
        raise ValueError("pass return_lse or return_aux, not both")
    return bool(return_aux.lse), bool(return_aux.max_scores)


def _check_mask(mask: object, sizes: _flex_blocks.Sizes) -> None:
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


def create_block_mask(
    mask_mod: Mod,
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: Any = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
    separate_full_blocks: bool = True,
    compute_dq_write_order: bool = False,
    dq_kv_order: bool = True,
) -> BlockMask:
    """Build the `BlockMask` that PyTorch's function of this name does, in bounded memory.

    Parameters
    ----------
    mask_mod : callable
        ``mask_mod(b, h, q_idx, kv_idx)`` returns whether a pair is kept. It is asked about every
        pair, piece by piece.
    B, H : int or None
        The numbers of batch entries and heads. None is 1, which broadcasts.
    Q_LEN, KV_LEN : int
        The numbers of queries and keys.
    device : optional
        By default the CPU. For any other, PyTorch builds the mask.
    BLOCK_SIZE : int or (int, int)
    _compile : bool
        Deprecated in PyTorch, where it saves memory. It changes no result.
    separate_full_blocks, compute_dq_write_order, dq_kv_order : bool
        As in PyTorch.

    Returns
    -------
    torch.nn.attention.flex_attention.BlockMask

    Examples
    --------
    >>> from fastattn.torch import create_block_mask
    >>> create_block_mask(lambda b, h, i, j: j <= i, None, None, 256, 256).to_dense().tolist()
    [[[[1, 0], [1, 1]]]]
    """
    if not callable(mask_mod):
        raise TypeError(f"mask_mod must be a function, not {type(mask_mod).__name__}")
    if _compile:
        warnings.warn("_compile is deprecated, and not needed", DeprecationWarning, stacklevel=2)
    # Older versions of PyTorch lack these.
    later: dict[str, Any] = {}
    if not flag("separate_full_blocks", separate_full_blocks):
        later["separate_full_blocks"] = False
    dq_kv_order = flag("dq_kv_order", dq_kv_order)
    if flag("compute_dq_write_order", compute_dq_write_order):
        later |= {"compute_dq_write_order": True, "dq_kv_order": dq_kv_order}

    device = torch.device("cpu" if device is None else device)
    arguments = mask_mod, B, H, Q_LEN, KV_LEN
    if device.type == "cpu" and not _must_trace():
        return _create(*arguments, BLOCK_SIZE, later)
    return theirs.create_block_mask(*arguments, device, BLOCK_SIZE, **later)


@outside_graphs
def _create(
    mask_mod: Mod, B: Any, H: Any, L: Any, S: Any, block_size: Any, later: dict[str, Any]
) -> BlockMask:
    batch, heads = (1 if x is None else as_size(name, x) for name, x in (("B", B), ("H", H)))
    sizes = batch, heads, as_size("Q_LEN", L), as_size("KV_LEN", S)
    tall, wide = as_sizes("BLOCK_SIZE", block_size, 2)
    some, every = _flex_blocks.classify(mask_mod, sizes, (tall, wide))
    kinds = (some & ~every, every) if later.get("separate_full_blocks", True) else (some,)
    lists: list[Any] = [x for kind in kinds for x in theirs._dense_to_ordered(kind)]
    named: Any = {"BLOCK_SIZE": (tall, wide), "mask_mod": mask_mod, "seq_lengths": sizes[2:]}
    mask = BlockMask.from_kv_blocks(*lists, **named)
    if "dq_kv_order" in later:
        orders = theirs._compute_dq_write_order_from_block_mask(mask, later["dq_kv_order"])
        mask.dq_write_order, mask.dq_write_order_full = orders
        mask.dq_kv_order_spt = later["dq_kv_order"]
    return mask
