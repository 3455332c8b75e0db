"""Tells whether tensors still hold what they did, however they may have been written."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Collection, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _private

_COLUMNS = 1021  # a prime, so that a tensor's own rows seldom line up with them
_NO_BYTES = np.zeros(0, np.uint8)


def _is_readable(x: Tensor) -> bool:
    is_plain = type(x) in (Tensor, torch.nn.Parameter) and _private.has_storage(x)
    return is_plain and x.is_cpu and x.layout == torch.strided and not x.is_quantized


def _distinct_elements(x: Tensor) -> NDArray[Any]:
    """Return a contiguous array, in which every axis that is broadcast has size 1."""
    if 0 in x.stride():
        x = x[tuple(slice(None if stride else 1) for stride in x.stride())]
    if x.itemsize <= 2 and x.is_floating_point():  # NumPy lacks most of these types
        x = x.detach().view(torch.int16 if x.itemsize == 2 else torch.int8)
    return np.ascontiguousarray(x.numpy(force=True))


class Snapshot:
    """A copy of some tensors' bytes. A tensor that cannot be read equals nothing."""

    def __init__(self, tensors: Collection[Tensor]) -> None:
        self._outlines = [(x.dtype, x.shape, x.stride()) for x in tensors]
        self._copies = [bytearray(_distinct_elements(x).data) for x in tensors if _is_readable(x)]

    def equals(self, tensors: Collection[Tensor]) -> bool:
        """Compare with these tensors or with others, in one pass over each."""
        if self._outlines != [(x.dtype, x.shape, x.stride()) for x in tensors]:
            return False
        return len(self._copies) == len(tensors) and all(
            _is_readable(x) and copy == _distinct_elements(x).data
            for copy, x in zip(self._copies, tensors, strict=True)
        )


def _checksum(x: Tensor) -> tuple[int, int]:
    """Return what changes when `x` is written, also through `.data` or NumPy, without a copy."""
    data = _distinct_elements(x).reshape(-1).view(np.uint8) if _is_readable(x) else _NO_BYTES
    # Sums of words are several times as quick as a CRC. One for each column keeps some order.
    whole = len(data) - len(data) % (8 * _COLUMNS)
    sums = data[:whole].view(np.uint64).reshape(-1, _COLUMNS).sum(0).data if whole else b""
    return _private.write_count(x), zlib.crc32(data[whole:].data, zlib.crc32(sums))


def guard(results: Iterable[Tensor], read: Callable[[], list[Tensor]]) -> None:
    """Make a backward pass through these results raise, if `read` then gives other contents."""

    def state() -> list[tuple[int, int]]:
        with _private.unwatched():
            return [_checksum(x) for x in read()]

    def check(_: Tensor) -> None:
        if state() != before:
            raise RuntimeError(
                "something that score_mod reads was modified by an inplace operation before the "
                "backward pass, which needs it"
            )

    needing = [x for x in results if x.requires_grad]
    before = state() if needing else []
    for x in needing if before else ():
        x.register_hook(check)  # type: ignore[no-untyped-call]
