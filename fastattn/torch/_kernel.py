"""Runs the extension on plain CPU tensors: allocates the results and lends it the memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _core
from .._core import borrow, borrow_all, borrow_heads_first
from .._options import DIFFERENTIABLE
from . import _structure
from ._bypass import PLAIN_TYPES

#: The options that are set, under the names that the extension knows, with tensors for arrays.
Options = dict[str, Any]

FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)

#: The options that have gradients. They follow q, k and v in every list of gradients.
LEARNED = (*DIFFERENTIABLE[3:], "by_column")

_RARE = _structure.NAMES | {"threads", "seed"}

# The `order` of a result in memory is "contiguous"; "tokens_first", where a (B, H, L, Dv) result
# lies as (B, L, H, Dv); or one of the drop-in's two, which also say whose habits to follow.
FUSED = "like_q"  # PyTorch's fused kernel would run: the result has the shape and order of q
UNFUSED = "unfused"  # its plain operators would: the result is contiguous
AS_QUERY = "as_query"  # FlashAttention's order, for inputs of one type and batch: see `like_query`


def result_type(q: Tensor, k: Tensor, v: Tensor) -> torch.dtype:
    """Return the type of the result of attention."""
    dtype = q.dtype
    if dtype == k.dtype == v.dtype:
        return dtype
    return torch.float64 if torch.float64 in (dtype, k.dtype, v.dtype) else torch.float32


def sums_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the kernels add up a result of this type."""
    return dtype if dtype is torch.float64 else torch.float32


def new_result(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, unrounded: bool = False
) -> Tensor:
    """Allocate the result of attention, in the type of the sums if it is to stay `unrounded`.

    Shapes that do not fit together are left for the extension to refuse.
    """
    if order == FUSED:
        if unrounded and q.itemsize == 2:
            return torch.empty_like(q, dtype=torch.float32)
        return torch.empty_like(q)
    if order == AS_QUERY:
        return like_query(q, v.shape[-1], sums_type(q.dtype) if unrounded else q.dtype)
    shape: tuple[int, ...] = q.shape
    k_shape, v_shape = k.shape, v.shape
    if not (
        len(shape) == len(k_shape) == len(v_shape) == 4
        and shape[0] == k_shape[0] == v_shape[0]
        and shape[3] == v_shape[3]
    ):
        shape = _broadcast_result(shape, k_shape, v_shape, options)
    dtype = result_type(q, k, v)
    if unrounded:
        dtype = sums_type(dtype)
    if order == "tokens_first" and len(shape) == 4:
        _, H, L, Dv = shape
        return q.new_empty_strided(shape, (L * H * Dv, Dv, H * Dv, 1), dtype=dtype)
    return q.new_empty(size=shape, dtype=dtype)  # by keyword, it is parsed in half the time


def like_query(q: Tensor, features: int, dtype: torch.dtype | None = None) -> Tensor:
    """Allocate a result whose axes lie in the order of q's, if its features are innermost."""
    if features == q.shape[-1] and q.stride(-1) == 1:
        return torch.empty_like(q, dtype=dtype)
    return q.new_empty(size=(*q.shape[:-1], features), dtype=dtype)


def _broadcast_result(
    q: tuple[int, ...], k: tuple[int, ...], v: tuple[int, ...], options: Options
) -> tuple[int, ...]:
    ndim = max(len(q), len(k), len(v))
    if len(q) == 2 < ndim:
        q = (q[0], 1, q[1]) if options.get("layout") == "LHD" else (1, *q)
    batch = broadcast(q[:-3], k[:-3], v[:-3]) or ()
    return (*batch, *q[-3:-1], *v[-1:])


def broadcast(*shapes: Sequence[int]) -> tuple[int, ...] | None:
    """Return the shape that these broadcast to, or None.

    `torch.broadcast_shapes` takes as long as a small attention, and NumPy's takes no symbolic size.
    """
    result = [1] * max([len(shape) for shape in shapes])
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1:
                if result[axis] != 1 and result[axis] != size:
                    return None
                result[axis] = size
    return tuple(result)


def new_sums(out: Tensor, *tail: int) -> Tensor:
    """Allocate `tail` numbers for each row of `out`, in the type in which the kernels add."""
    return out.new_empty(size=(*out.shape[:-1], *tail), dtype=sums_type(out.dtype))


def forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    out: Tensor,
    lse: Tensor | None,
    stats: Tensor | None,
) -> None:
    """Fill `out`, and `lse` and the row statistics for `backward` where they are given."""
    _core.forward(
        borrow(q),
        borrow(k),
        borrow(v),
        _lend(options, k),
        borrow(out),
        None if lse is None else borrow(lse),
        None if stats is None else borrow(stats),
    )


def forward_by_token(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor) -> None:
    """Fill `out`, which is ``(B, L, H, Dv)``, from inputs that have their heads first."""
    result = borrow_heads_first(out)
    _core.forward(borrow(q), borrow(k), borrow(v), _lend(options, k), result, None, None)


def forward_for_training(
    q: Tensor, k: Tensor, v: Tensor, options: Options, order: str, with_lse: bool
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Return the unrounded result, the log-sum-exp if it is wanted, and the row statistics."""
    out = new_result(q, k, v, options, order, True)
    rows = tuple(out.shape)[:-1]  # a tuple is sliced in half the time
    lse = out.new_empty(size=rows) if with_lse else None
    stats = out.new_empty(size=(*rows, 2))
    forward(q, k, v, options, out, lse, stats)
    return out, lse, stats


def paged(q: Tensor, k: Tensor, v: Tensor, table: Any, lengths: Any, options: Options) -> Any:
    """Return `fastattn.attention_paged` of tensors, as tensors."""
    out = like_query(q, v.shape[-1])
    lent = _lend(options | {"out": out}, k)
    result = _core.attention_paged(borrow(q), borrow(k), borrow(v), table, lengths, lent)
    return (out, torch.from_numpy(result[1])) if options.get("return_lse") else out


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    options: Options,
    out: Tensor,
    stats: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    gradients: Sequence[Tensor | None],
) -> None:
    """Fill `gradients`: those of q, k, v and `LEARNED`, or None for any that is not wanted."""
    results: list[Any] = [None if x is None else borrow(x) for x in gradients]
    if "relative" in options:
        results[3] = (results[3],)
    elif "by_column" in options:
        results[3] = results[3], results[5]
    _core.backward(
        borrow(q),
        borrow(k),
        borrow(v),
        _lend(options, k),
        borrow(out),
        borrow(stats),
        borrow(d_out),
        None if d_lse is None else borrow(d_lse),
        *results[:5],
    )


def _lend(options: Options, k: Tensor) -> Options:
    # PyTorch's workers still spin after the last matrix product, so the tasks are given to them.
    lent: Options = {"openmp": True, "threads": torch.get_num_threads()}
    if not options:
        return lent
    borrow_all(PLAIN_TYPES, options, lent)
    if _RARE.isdisjoint(options):
        return lent
    if lent["threads"] > torch.get_num_threads():
        lent["openmp"] = False  # OpenMP ends the process if it cannot start a thread
    if isinstance(options.get("seed"), Tensor):
        lent["seed"] = options["seed"].item() % 2**64
    _structure.put_together(lent, options, k)
    return lent
