"""Evaluates a `mask_mod` or a `score_mod`, which is written for one pair, on blocks of pairs."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .. import _private
from ._graph import Graph, apply

Mod = Callable[..., Tensor]


class _Gathering(TorchFunctionMode):
    """Where `learns` is a tensor that holds False, nothing reaches the tensors that are read."""

    def __init__(self, learns: Tensor | None) -> None:
        self.learns = learns

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        named = {name: self._gate(x) for name, x in (kwargs or {}).items()}
        return apply(func, self._gate(args), named)

    def _gate(self, x: Any) -> Any:
        if self.learns is None:
            return x
        if type(x) in (tuple, list):
            return type(x)([self._gate(item) for item in x])
        is_learned = isinstance(x, Tensor) and x.requires_grad
        return torch.where(self.learns, x, x.detach()) if is_learned else x


def without_autocast() -> contextlib.AbstractContextManager[Any]:
    """Return the context in which PyTorch's own FlexAttention runs these functions."""
    if torch.is_autocast_enabled("cpu"):
        return torch.autocast("cpu", enabled=False)
    return contextlib.nullcontext()


def one_value(name: str, result: object) -> Tensor:
    """Return what a function returned, if that is a tensor of one element."""
    if not isinstance(result, Tensor):
        raise TypeError(f"{name} must return a tensor, not {type(result).__name__}")
    if result.numel() != 1:
        raise ValueError(f"{name} returned shape {tuple(result.shape)}, but must return one value")
    return result


def _on_blocks(name: str, mod: Mod, *arguments: Tensor, learns: Tensor | None = None) -> Tensor:
    def mapped(*pair: Tensor) -> Tensor:
        return one_value(name, mod(*pair)).reshape(())

    scores = (0,) * (len(arguments) - 4)
    j_by_query = 0 if arguments[-1].ndim == 3 else None
    for axes in (None, None, None, 0), (None, None, 0, j_by_query), (0, 0, 0, 0):
        mapped = torch.vmap(mapped, scores + axes)

    def run() -> Tensor:
        is_plain = isinstance(mod, Graph) and not mod.is_opaque  # its own nodes gather
        with without_autocast(), contextlib.nullcontext() if is_plain else _Gathering(learns):
            return mapped(*arguments)

    return _private.call_with_side_effects(run) if torch.compiler.is_dynamo_compiling() else run()


def kept_pairs(mask_mod: Mod, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
    """Return bools ``(N, A, B)``, for `b` and `h` of ``(N,)``, `i` ``(N, A)``, `j` ``(N, B)``."""
    kept = _on_blocks("mask_mod", mask_mod, b, h, i, j)
    if kept.dtype != torch.bool:
        raise TypeError(f"mask_mod returned {kept.dtype}, but must return bools")
    return kept


def modified_scores(
    score_mod: Mod, scores: Tensor, *indices: Tensor, learns: Tensor | None = None
) -> Tensor:
    """Return new `scores`, in their type. The shapes are as above, or `j` is ``(N, A, B)``."""
    return _on_blocks("score_mod", score_mod, scores, *indices, learns=learns).to(scores.dtype)
