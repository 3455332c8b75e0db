"""The tokens of one cache layer, in the pages of a `KVCache`.

An integer `KVCache` does not round a sequence's first key, on which models put much of their
weight. So each row's left padding is kept apart, and the row is stored as if it had none:

    the model's row:  | pad pad pad | t0 t1 t2 t3 |
                       `padding`     `tokens`
"""

from __future__ import annotations

import copy
import functools
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ..._cache import KVCache, cache_attend
from ..._core import borrow
from ..._mask import Mask
from ...torch._kernel import Options, _lend, new_result
from ...torch._structure import take_apart

States = tuple[Tensor, Tensor]
_BY_KEY = ("key_mask", "mask", "bias")


class Store:
    """A batch of rows of one length. Positions count from a row's start, padding included."""

    def __init__(self, tokens: KVCache) -> None:
        self.tokens, self.length = tokens, int(tokens.lengths[0])
        # The left padding, which copies share and so never change, and its length in each row.
        self.padding: KVCache | None = None
        self.skipped: tuple[int, ...] = ()

    def __copy__(self) -> Self:
        clone = object.__new__(type(self))
        vars(clone).update(vars(self), tokens=self.tokens.__copy__())
        return clone

    def real(self) -> Tensor | None:
        """Return the attention mask that hides the left padding, if there is any."""
        return torch.tensor(_real(self.skipped, self.length)) if self.skipped else None

    def append(self, keys: Tensor, values: Tensor, real: Tensor | None = None) -> None:
        """Add tokens, or none if that fails. `real` is the attention mask, up to the last one."""
        count = keys.shape[2]
        skipped = self._left_padding(real, count)
        if skipped is None:
            _append(self.tokens, keys, values)
        else:
            padding = copy.copy(self.padding or self.tokens)
            if self.padding is None:
                padding.truncate(0)
            _append(padding, keys, values, skipped)
            keys, values = _roll_rows(keys, -skipped), _roll_rows(values, -skipped)
            _append(self.tokens, keys, values, count - skipped)
            self._set_padding(padding)
        self.length += count

    def _left_padding(self, real: Tensor | None, count: int) -> Any:
        """Return how many new tokens of each row precede its first real one, or None for none."""
        if real is None or self.length > max(self.skipped, default=0):
            return None  # every row has begun
        is_empty = self.tokens.lengths == 0
        if self.tokens.dtype[:3] != "int" or real.shape != (len(is_empty), self.length + count):
            return None
        skipped = (real.numpy()[:, self.length :].cumsum(1) == 0).sum(1) * is_empty
        return skipped if skipped.any() else None

    def _set_padding(self, padding: KVCache) -> None:
        self.padding, self.skipped = padding, tuple(padding.lengths.tolist())

    def truncate(self, length: int) -> None:
        if self.padding is None:
            self.tokens.truncate(length)
        else:
            padding, kept = copy.copy(self.padding), np.minimum(self.skipped, length)
            padding.truncate(kept)
            self.tokens.truncate(length - kept)
            self._set_padding(padding)
        self.length = length

    def reorder(self, sources: list[int]) -> None:
        self.tokens.reorder(sources)
        if self.padding is not None:
            padding = copy.copy(self.padding)
            padding.reorder(sources)
            self._set_padding(padding)

    def read(self, first: int, dtype: torch.dtype) -> States:
        """Return copies of the keys and the values from position `first` on."""
        arrays: Any = self.tokens.read()
        if self.padding is not None:
            parts = zip(self.padding.read(), arrays, strict=True)
            arrays = [_join_rows(*pair, self.skipped, self.length) for pair in parts]
        keys, values = (_as_tensor(x[:, :, first:]).to(dtype).contiguous() for x in arrays)
        return keys, values

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
        """Attend to the last tokens, for which k and v stand. None if that needs copies of them."""
        L, S = q.shape[2], k.shape[2]
        options = {"q_offset": S - L, **options}
        if self.tokens.sliding_window is not None and not self._fit_to_window(options, L, S):
            return None
        if self.skipped and not self._leave_out_padding(options):
            return None
        out = new_result(q, k, v, options, "tokens_first")
        lent = _lend(take_apart(options) | {"out": out}, k)
        cache_attend(self.tokens, borrow(q.detach()), lent)
        return out

    def _fit_to_window(self, options: Options, L: int, S: int) -> bool:
        """Count keys from the row's first, if the store's window hides none that `options` keep."""
        reach = self.tokens.sliding_window - 1  # type: ignore[operator]
        if options["q_offset"] + L - 1 > reach and options.get("window", (S,))[0] > reach:
            return False
        if shift := self.length - S:
            # Otherwise its window would reach the tokens before those that the model has.
            if options["q_offset"] < reach or not _are_dense(options, S):
                return False
            options["q_offset"] = options["q_offset"] + shift
            for name in _BY_KEY:
                if name in options:
                    options[name] = torch.nn.functional.pad(options[name], (shift, 0))
        return True

    def _leave_out_padding(self, options: Options) -> bool:
        """Count keys from each row's first real one, if `options` hide all before it."""
        skipped, length = self.skipped, self.length
        if not _are_dense(options, length):
            return False
        if "key_mask" in options:
            kept, is_real = options["key_mask"].numpy(), _real(skipped, length)
            if kept.tobytes() == is_real.tobytes():
                del options["key_mask"]
            elif (kept & ~is_real).any():
                return False
        elif max(skipped) > self._first_in_reach(options):
            return False
        for name in _BY_KEY:
            if name in options:
                x = options[name]
                x = x[:, None, None] if name == "key_mask" else x[(None,) * (4 - x.ndim)]
                x = _roll_rows(x.expand(len(skipped), -1, -1, -1), np.negative(skipped), axis=3)
                x = x[..., : length - min(skipped)]
                options[name] = x[:, 0, 0] if name == "key_mask" else x
        options["q_offset"] = _offsets(skipped, int(options["q_offset"]))
        return True

    def _first_in_reach(self, options: Options) -> int:
        window = self.tokens.sliding_window
        return 0 if window is None else max(0, int(options["q_offset"]) - window + 1)


# Every layer of a step asks for the same two arrays, and only reads them.


@functools.lru_cache(maxsize=1)
def _real(skipped: tuple[int, ...], length: int) -> Any:
    return np.arange(length) >= np.array(skipped)[:, None]


@functools.lru_cache(maxsize=1)
def _offsets(skipped: tuple[int, ...], position: int) -> Any:
    return position - np.array(skipped)


def _append(pages: KVCache, keys: Tensor, values: Tensor, lengths: Any = None) -> None:
    k: Any = borrow(keys.detach())
    v: Any = borrow(values.detach())
    pages.append(k, v, lengths)


def _are_dense(options: Options, S: int) -> bool:
    """Whether each mask and bias is a tensor with an entry for each key, so that it can shift."""
    if isinstance(options.get("mask"), Mask) or "mask_rows" in options or "mask_starts" in options:
        return False
    given = [options[name] for name in _BY_KEY if name in options]
    return all(isinstance(x, Tensor) and x.shape[-1] == S for x in given)


def _roll_rows(x: Tensor, shifts: Any, axis: int = 2) -> Tensor:
    return torch.stack([row.roll(int(n), axis - 1) for row, n in zip(x, shifts, strict=True)])


def _join_rows(padding: Any, tokens: Any, skipped: Any, length: int) -> Any:
    rows = zip(padding, tokens, skipped, strict=True)
    return np.stack([np.concatenate([a[:, :n], b[:, : length - n]], axis=1) for a, b, n in rows])


def _as_tensor(array: Any) -> Tensor:
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
