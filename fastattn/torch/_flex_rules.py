"""Evaluates a `mask_mod` or a `score_mod`, which is written for one pair, on blocks of pairs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

Mod = Callable[..., Tensor]


class _Gathering(TorchFunctionMode):
    """Makes ``table[i]`` gather. PyTorch would ask a scalar `i` for the value that `vmap` hides."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__getitem__:
            return func(*args, **(kwargs or {}))
        table, index = args
        items = index if isinstance(index, (tuple, list)) else (index,)
        if all(isinstance(x, Tensor) or type(x) is int for x in items):
            return torch.ops.aten.index(table, [torch.as_tensor(x, device="cpu") for x in items])
        return func(table, index)


def _on_blocks(mod: Mod, *arguments: Tensor) -> Tensor:
    scores = (0,) * (len(arguments) - 4)
    for axes in (None, None, None, 0), (None, None, 0, None), (0, 0, 0, 0):
        mod = torch.vmap(mod, scores + axes)
    with _Gathering():
        return mod(*arguments)


def _one_value(name: str, result: object) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(f"{name} must return a tensor, not {type(result).__name__}")
    if result.numel() != 1:
        raise ValueError(f"{name} returned shape {tuple(result.shape)}, but must return one value")
    return result.reshape(())


def kept_pairs(mask_mod: Mod, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Return bools ``(N, A, B)``, for `b` and `h` of ``(N,)``, `i` ``(N, A)``, `j` ``(N, B)``."""
    kept = _on_blocks(lambda *pair: _one_value("mask_mod", mask_mod(*pair)), b, h, i, j)
    if kept.dtype != torch.bool:
        raise TypeError(f"mask_mod returned {kept.dtype}, but must return bools")
    return kept


def modified_scores(score_mod: Mod, scores: Tensor, *indices: Tensor) -> Tensor:
    """Return new `scores`, in their type. The shapes are those of `kept_pairs`."""
    modified = _on_blocks(lambda *pair: _one_value("score_mod", score_mod(*pair)), scores, *indices)
    return modified.to(scores.dtype)


def axes_read(mask_mod: Mod) -> tuple[bool, bool]:
    """Tell whether `mask_mod` may depend on the batch entry, and on the head."""
    # `vmap` only broadcasts a result that nothing mapped has reached.
    zero, zeros = (torch.zeros(shape, dtype=torch.int64, device="cpu") for shape in ((), (2,)))

    def rule(b: Tensor, h: Tensor) -> Tensor:
        return _one_value("mask_mod", mask_mod(b, h, zero, zero))

    with _Gathering():
        by_batch = torch.vmap(rule, (0, None))(zeros, zero)
        by_head = torch.vmap(rule, (None, 0))(zero, zeros)
    return by_batch.stride(0) != 0, by_head.stride(0) != 0
