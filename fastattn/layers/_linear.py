"""The affine map that every layer is made of."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .. import _core
from ._inputs import Floats


class Linear(NamedTuple):
    """``x @ weight + bias``, where `weight` is (in, out)."""

    weight: Floats
    bias: Floats | None

    def __call__(self, x: Floats, activation: str = "identity") -> Floats:
        # One product for all rows: NumPy would make one per batch entry, each repacking `weight`.
        rows = x.shape[:-1]
        y: Floats = x.reshape(math.prod(rows), x.shape[-1]) @ self.weight
        if self.bias is not None or activation != "identity":
            _core.activate(y, self.bias, activation)
        return y.reshape(*rows, y.shape[-1])

    @property
    def inputs(self) -> int:
        return int(self.weight.shape[0])

    @property
    def outputs(self) -> int:
        return int(self.weight.shape[1])

    def columns(self, part: slice) -> Linear:
        """Return the map to some of the outputs, which shares this one's memory."""
        return Linear(self.weight[:, part], None if self.bias is None else self.bias[part])


def side_by_side(maps: Sequence[Linear]) -> Linear:
    """Join maps of the same input into one."""
    weight = np.concatenate([m.weight.T for m in maps]).T
    if all(m.bias is None for m in maps):
        return Linear(weight, None)
    biases = [np.zeros(m.outputs, weight.dtype) if m.bias is None else m.bias for m in maps]
    return Linear(weight, np.concatenate(biases))
