"""The mask that a model holds: it carries the kernel's options, and is filled in only if read."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._mask import Mask
from ...torch._kernel import Options
from ...torch._plain import visible
from ...torch._structure import take_apart
from .._deferred import Deferred

_aten = torch.ops.aten


class LazyMask(Deferred):
    """The additive ``(B, 1, L, S)`` mask of "eager", which is built only if something reads it.

    Most models only pass their mask on to the attention function, which takes `options` in its
    place. Some add to it or slice it first, and every model understands the mask of "eager".
    """

    options: Options
    #: The `cu_seq_lens_q` of the packed documents that `options` already honour.
    bounds: object
    #: The mask of which this one is some rows, and the first of them.
    whole: tuple[LazyMask, int] | None

    @staticmethod
    def __new__(
        cls: Any, shape: tuple[int, ...], dtype: torch.dtype, options: Options, bounds: object
    ) -> LazyMask:
        mask: LazyMask = cls.make(shape, dtype)
        mask.options, mask.bounds, mask.whole = options, bounds, None
        return mask

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # Gradient checkpointing detaches a layer's inputs, and must then repeat the same call.
        if func is _aten.detach.default or func is _aten.alias.default:
            return args[0]._rows(range(args[0].shape[2]))
        # Gemma 4 gives its last layers only the last queries.
        if func is _aten.slice.Tensor and len(args) > 1 and not kwargs:
            mask, axis, *limits = args
            kept = range(mask.shape[axis])[slice(*(*limits, None, None)[: max(len(limits), 2)])]
            if len(kept) == mask.shape[axis]:
                return mask._rows(range(mask.shape[2]))
            if axis % 4 == 2 and kept and kept.step == 1:
                return mask._rows(kept)
        return super().__torch_dispatch__(func, types, args, kwargs)

    def _rows(self, kept: range) -> LazyMask:
        B, _, L, S = self.shape
        options = self.options if len(kept) == L else _for_rows(self.options, kept, L)
        part = LazyMask((B, 1, len(kept), S), self.dtype, options, self.bounds)
        part.whole = self, kept.start
        return part

    def _is_given_out(self) -> bool:
        return self.whole[0]._is_given_out() if self.whole else self.given_out is not None

    def to_values(self) -> Tensor:
        return self.give_out() if self.whole and self._is_given_out() else super().to_values()

    def give_out(self) -> Tensor:
        if self.whole:
            return self.whole[0].give_out().narrow(2, self.whole[1], self.shape[2])
        return super().give_out()

    def is_intact(self) -> bool:
        """Whether `options` still stand for the values: looking at a mask changes no result."""
        if not self._is_given_out():
            return True
        return not torch.compiler.is_compiling() and torch.equal(self.give_out(), self._build())

    def _build(self) -> Tensor:
        return as_values(self.options, self.shape, self.dtype)


def _for_rows(options: Options, kept: range, L: int) -> Options:
    options, rows = dict(options), slice(kept.start, kept.stop)
    if "q_offset" in options:
        options["q_offset"] = options["q_offset"] + kept.start
    if isinstance(options.get("mask"), Mask):
        options = take_apart(options)
    for name in ("mask", "mask_rows"):
        if name in options:
            options[name] = options[name].expand(-1, -1, L, -1)[:, :, rows]
    for name in ("mask_starts", "mask_ends"):
        if name in options:
            options[name] = options[name][:, :, rows]
    return options


def as_values(options: Options, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Return the mask that "eager" would add in place of `options`, or for bool that of "sdpa"."""
    keep = visible(options, shape[2], shape[3]).expand(shape)
    if dtype == torch.bool:
        return keep.clone(memory_format=torch.contiguous_format)
    return additive(keep, dtype).contiguous()


def additive(keep: Tensor, dtype: torch.dtype) -> Tensor:
    """Return the mask that "eager" would add in place of one of bools."""
    return torch.where(keep, keep.new_zeros((), dtype=dtype), torch.finfo(dtype).min)
