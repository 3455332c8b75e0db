"""Tokens in the model's own type: views into buffers that have room to grow.

    buffer:  | slid out | layer.keys | cropped | never written |
             0        start         end       used         capacity

The layers stay the library's own, since some models check their exact type. The library and its
users slice and assign `keys` and `values` as they please. Each update finds out whether they still
lie in the buffers, and copies them if not.
"""

from __future__ import annotations

import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._core import append_tokens
from ...torch._bypass import is_watched
from ...torch._private import are_func_transforms_active, is_jit_tracing, storage_users, write_count

# A short buffer doubles; a long one grows by a quarter, to keep its memory near its tokens'.
_LEAST_SPARE, _DOUBLES_UP_TO = 32, 256


def _spare(tokens: int) -> int:
    return max(_LEAST_SPARE, min(tokens, _DOUBLES_UP_TO), tokens // 4)


class _Buffer:
    """Room for the keys or the values of one layer. It never changes what another's view shows."""

    def __init__(self, like: Tensor, tokens: int) -> None:
        B, H, _, D = like.shape
        self.capacity, self.used = tokens + _spare(tokens), 0
        # A cache that is filled in inference mode may be continued outside it.
        with torch.inference_mode(False):
            self.tensor = like.new_empty(B, H, self.capacity, D)
            # Writes through this alias leave alone the version by which autograd and `reorder`
            # notice an edit.
            self._alias = self.tensor.data
        self._alias[:, :, tokens:] = 0  # torch.save writes all the storage of a view
        self._form = (B, H, D, like.dtype)
        self._strides = self.tensor.stride()
        self._token_bytes = D * like.element_size()
        self._own_users = storage_users(self.tensor)
        # For each two sequences, the token up to which they are known to be equal.
        self._equal_until: Any = None
        self._version = 0

    def start_of(self, held: Tensor) -> int | None:
        """Return where `held` starts, if it is a run of this buffer's tokens."""
        if held.stride() != self._strides:
            return None
        B, H, count, D = held.shape
        start, rest = divmod(held.data_ptr() - self.tensor.data_ptr(), self._token_bytes)
        is_run = rest == 0 and 0 <= start <= self.used - count
        return start if is_run and (B, H, D, held.dtype) == self._form else None

    def extend(self, held: Tensor, new: Tensor) -> Tensor | None:
        """Return `held` followed by `new`, or None if that takes another buffer."""
        (B, H, count, D), start = new.shape, self.start_of(held)
        if start is None or (B, H, D, new.dtype) != self._form:
            return None
        end = start + held.shape[2]
        after = end + count
        if after > self.capacity or (start and start > 2 * _spare(after - start)):
            return None  # it is full, or mostly holds tokens that slid out
        if end < self.used:
            if storage_users(self.tensor) > self._own_users + 1:
                return None  # someone may still be looking at the cropped tokens
            self._equal_until = None
        self.write(end, new)
        # `narrow` would take three trips through the dispatcher, in every layer of every step.
        return self.tensor.as_strided((B, H, after - start, D), self._strides, start * D)

    def append(self, held: Tensor, new: Tensor) -> Tensor | None:
        """Do what `extend` does if `held` is all the tokens, as in most steps; else return None.

        On a short chat, `extend` would take longer than the copy that it saves.
        """
        if (shape := append_tokens((Tensor,), self.tensor, self.used, held, new)) is None:
            return None
        self.used = shape[2]
        return self.tensor.as_strided(shape, self._strides)

    def write(self, at: int, new: Tensor) -> None:
        shape = new.shape
        self.used = at + shape[2]
        self._alias.as_strided(shape, self._strides, at * shape[3]).copy_(new)

    def reorder(self, start: int, end: int, order: Tensor) -> bool:
        """Gather sequences in place, unless a view of them lives. Return whether that was done.

        Beams share all but their last few tokens, so only those move.
        """
        if storage_users(self.tensor) > self._own_users:
            return False
        sources = order.numpy()
        if self._equal_until is None or self._version != write_count(self.tensor):
            self._equal_until = np.zeros((len(sources), len(sources)), np.int64)
            self._version = write_count(self.tensor)
        known = self._equal_until
        np.fill_diagonal(known, end)
        first = max(start, int(known[np.arange(len(sources)), sources].min()))
        tail = self._alias[:, :, first:end]
        tail.copy_(tail.index_select(0, order))
        self._equal_until, self.used = known[sources][:, sources], end
        return True


class Buffers:
    """Updates a `DynamicLayer` or a `DynamicSlidingWindowLayer`, copying only the new tokens."""

    _keys: _Buffer | None = None
    _values: _Buffer | None = None

    def update(self, layer: Any, new_keys: Tensor, new_values: Tensor) -> tuple[Tensor, Tensor]:
        """Do what `layer.update` does."""
        if not layer.is_initialized:
            layer.lazy_initialization(new_keys, new_values)
        unseen = not (torch.is_grad_enabled() or is_watched())
        self._keys, keys = _joined(self._keys, layer.keys, new_keys, unseen)
        self._values, values = _joined(self._values, layer.values, new_values, unseen)
        layer.keys, layer.values = keys, values
        if not layer.is_sliding:
            return keys, values
        count, before = new_keys.shape[-2], layer.sliding_window - 1
        layer.cumulative_length += count
        if layer.record_past:
            return keys[:, :, -before - count :], values[:, :, -before - count :]
        layer.keys, layer.values = keys[:, :, -before:], values[:, :, -before:]
        return keys, values

    def reorder(self, layer: Any, order: Tensor) -> None:
        """Do what `layer.reorder_cache` does."""
        if layer.get_seq_length() > 0:
            _reorder(layer, "keys", self._keys, order)
            _reorder(layer, "values", self._values, order)


def _reorder(layer: Any, name: str, buffer: _Buffer | None, order: Tensor) -> None:
    held = getattr(layer, name)
    start = buffer.start_of(held) if buffer and _are_plain(held, order) else None
    if buffer is not None and start is not None and order.shape == held.shape[:1]:
        count = held.shape[2]
        del held  # our own view must go, so that any other shows
        try:
            setattr(layer, name, None)
            if buffer.reorder(start, start + count, order):
                return
        finally:
            setattr(layer, name, buffer.tensor.narrow(2, start, count))
    held = getattr(layer, name)
    setattr(layer, name, held.index_select(0, order.to(held.device)))


def compact_copy(layer: Any) -> Any:
    """Return a copy of a layer that has the tokens held, and no spare room."""
    clone = copy.copy(layer)
    for name in ("keys", "values"):
        if (held := getattr(layer, name)) is not None:
            setattr(clone, name, held.clone(memory_format=torch.contiguous_format))
    return clone


def _are_plain(a: Tensor, b: Tensor) -> bool:
    """Whether nothing but the values of two tensors matters."""
    return (
        type(a) is type(b) is Tensor
        and a.is_cpu
        and b.is_cpu
        and not (torch.is_grad_enabled() and (a.requires_grad or b.requires_grad))
        and not is_jit_tracing()
        and not are_func_transforms_active()
    )


def _joined(
    buffer: _Buffer | None, held: Tensor, new: Tensor, unseen: bool
) -> tuple[_Buffer | None, Tensor]:
    """Return ``torch.cat([held, new], dim=-2)``, and the buffer in which it lies, if any.

    With `unseen`, neither autograd nor anything else in PyTorch has to see the write.
    """
    if unseen and buffer is not None and (both := buffer.append(held, new)) is not None:
        return buffer, both
    if not _are_plain(held, new) or new.ndim != 4:
        return None, torch.cat([held, new], dim=-2)
    if buffer is not None and (both := buffer.extend(held, new)) is not None:
        return buffer, both
    if held.shape == (0,) and held.dtype == new.dtype:
        held = new[:, :, :0]
    forms = [(x.shape[:2], x.shape[3:], x.dtype) for x in (held, new)]
    if forms[0] != forms[1] or not new.numel():
        return None, torch.cat([held, new], dim=-2)  # which promotes, or raises
    count = held.shape[2]
    buffer = _Buffer(new, count + new.shape[2])
    buffer.write(0, held)
    buffer.write(count, new)
    return buffer, buffer.tensor.narrow(2, 0, buffer.used)
