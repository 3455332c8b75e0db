"""The tokens of one cache layer, in the pages of a `KVCache`.

An integer `KVCache` does not round a sequence's first key, on which models put much of their
weight. So each row's left padding is kept apart, and the row is stored as if it had none:

    the model's row:  | pad pad pad | t0 t1 t2 t3 |
                       `padding`     `tokens`
"""

from __future__ import annotations

import copy
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack  # type: ignore[attr-defined]

from ..._cache import KVCache, cache_attend
from ..._mask import Mask
from ...torch._kernel import Options, _lend, new_result
from ...torch._structure import take_apart

States = tuple[Tensor, Tensor]
_BY_KEY = ("key_mask", "mask", "bias")


class Store:
    """A batch of rows of one length. Positions count from a row's start, padding included."""

    def __init__(self, tokens: KVCache, padding: KVCache | None = None) -> None:
        self.tokens, self.padding = tokens, padding

    def __copy__(self) -> Self:
        return type(self)(copy.copy(self.tokens), copy.copy(self.padding))

    @property
    def length(self) -> int:
        return int(self.tokens.lengths[0] + (self.padding.lengths[0] if self.padding else 0))

    def real(self) -> Tensor | None:
        """Return the attention mask that hides the left padding, if there is any."""
        if self.padding is None:
            return None
        return torch.from_numpy(np.arange(self.length) >= self.padding.lengths[:, None])

    def append(self, keys: Tensor, values: Tensor, real: Tensor | None = None) -> None:
        """Add tokens, or none if that fails. `real` is the attention mask, up to the last one."""
        new = keys.detach(), values.detach()
        skipped = self._left_padding(real, keys.shape[2])
        if skipped is None:
            self.tokens.append(*map(to_dlpack, new))
            return
        padding = copy.copy(self.padding or self.tokens)
        if self.padding is None:
            padding.truncate(0)
        padding.append(*map(to_dlpack, new), lengths=skipped)
        shifted = (_roll_rows(x, -skipped) for x in new)
        self.tokens.append(*map(to_dlpack, shifted), lengths=keys.shape[2] - skipped)
        self.padding = padding

    def _left_padding(self, real: Tensor | None, count: int) -> Any:
        """Return how many new tokens of each row precede its first real one, or None for none."""
        if real is None or not self.tokens.dtype.startswith("int"):
            return None
        is_empty = self.tokens.lengths == 0
        if not is_empty.any() or real.shape != (len(is_empty), self.length + count):
            return None
        skipped = (real.numpy()[:, self.length :].cumsum(1) == 0).sum(1) * is_empty
        return skipped if skipped.any() else None

    def truncate(self, length: int) -> None:
        if self.padding is None:
            self.tokens.truncate(length)
        else:
            kept = np.minimum(self.padding.lengths, length)
            self.padding.truncate(kept)
            self.tokens.truncate(length - kept)

    def reorder(self, sources: list[int]) -> None:
        self.tokens.reorder(sources)
        if self.padding is not None:
            self.padding.reorder(sources)

    def read(self, first: int, dtype: torch.dtype) -> States:
        """Return copies of the keys and the values from position `first` on."""
        arrays: Any = self.tokens.read()
        if self.padding is not None:
            parts = zip(self.padding.read(), arrays, strict=True)
            arrays = [_join_rows(*pair, self.padding.lengths, self.length) for pair in parts]
        keys, values = (_as_tensor(x[:, :, first:]).to(dtype).contiguous() for x in arrays)
        return keys, values

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: Options) -> Tensor | None:
        """Attend to the last tokens, for which k and v stand. None if that needs copies of them."""
        L, S = q.shape[2], k.shape[2]
        options = {"q_offset": S - L, **options}
        if self.tokens.sliding_window is not None and not self._fit_to_window(options, L, S):
            return None
        if self.padding is not None and not self._leave_out_padding(options, self.padding.lengths):
            return None
        out = new_result(q, k, v, options, "tokens_first")
        lent = _lend(take_apart(options) | {"out": out}, k)
        cache_attend(self.tokens, to_dlpack(q.detach()), lent)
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

    def _leave_out_padding(self, options: Options, skipped: Any) -> bool:
        """Count keys from each row's first real one, if `options` hide all before it."""
        length = self.length
        if not _are_dense(options, length):
            return False
        is_real = np.arange(length) >= skipped[:, None]
        if "key_mask" in options:
            kept = options["key_mask"].numpy()
            if np.array_equal(kept, is_real):
                del options["key_mask"]
            elif (kept & ~is_real).any():
                return False
        elif skipped.max() > self._first_in_reach(options):
            return False
        for name in _BY_KEY:
            if name in options:
                x = options[name]
                x = x[:, None, None] if name == "key_mask" else x[(None,) * (4 - x.ndim)]
                x = _roll_rows(x.expand(len(skipped), -1, -1, -1), -skipped, axis=3)
                x = x[..., : length - skipped.min()]
                options[name] = x[:, 0, 0] if name == "key_mask" else x
        options["q_offset"] = torch.from_numpy(int(options["q_offset"]) - skipped)
        return True

    def _first_in_reach(self, options: Options) -> int:
        window = self.tokens.sliding_window
        return 0 if window is None else max(0, int(options["q_offset"]) - window + 1)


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
