"""`Mask` and the structured biases as plain tensors, which autograd and the compiler can carry.

| object | options that stand for it |
|---|---|
| `Mask` | mask_rows and mask_words, its two arrays, and mask_keys, its S |
| `Mask.from_runs`, still to be built | mask_starts and mask_ends, beside any other mask |
| `RelativeBias` | bias, its table, and relative=True |
| `GridBias` | bias, its by_row, and by_column |
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._biases import GridBias, RelativeBias
from .._mask import Mask
from ._bypass import outside_graphs

#: The options in the table above that the extension does not know.
NAMES = frozenset(("mask_rows", "mask_starts", "relative", "by_column"))

# The compiler cannot trace the NumPy code that builds a Mask, and would fail within it.
for _name in ("from_runs", "from_blocks", "from_rule", "from_dense", "documents", "neighborhood"):
    setattr(Mask, _name, staticmethod(outside_graphs(getattr(Mask, _name))))
for _name in ("_combine", "__invert__", "to_dense"):
    setattr(Mask, _name, outside_graphs(getattr(Mask, _name)))


def take_apart(given: dict[str, Any]) -> dict[str, Any]:
    """Return options in which every array is a tensor."""
    options = dict(given)
    mask, bias = options.get("mask"), options.get("bias")
    if isinstance(mask, Mask):
        rows, words, shape = mask._parts()
        del options["mask"]
        options["mask_rows"] = _view(rows).expand(*shape[:-1], -1)
        options["mask_words"] = _view(words)
        options["mask_keys"] = shape[-1]
    if isinstance(bias, RelativeBias):
        options["bias"] = _part("table", bias.table)
        options["relative"] = True
    elif isinstance(bias, GridBias):
        options["bias"] = _part("by_row", bias.by_row)
        options["by_column"] = _part("by_column", bias.by_column)
    return options


def _view(x: Any) -> Tensor:
    return x if isinstance(x, Tensor) else torch.from_numpy(x)


def _part(name: str, x: Any) -> Tensor:
    if isinstance(x, Tensor):
        return x
    if isinstance(x, np.ndarray):
        try:
            return torch.from_numpy(x.copy())
        except (TypeError, ValueError):
            pass
    raise TypeError(f"the {name} of bias must be a torch.Tensor, not {type(x).__name__}")


def put_together(lent: dict[str, Any], options: dict[str, Any], k: Tensor) -> None:
    """Undo `take_apart` in `lent`, which is `options` with its tensors borrowed."""
    if lent.pop("relative", False):
        lent["bias"] = RelativeBias._from_parts(lent["bias"])
    elif "by_column" in lent:
        lent["bias"] = GridBias._from_parts(lent["bias"], lent.pop("by_column"))
    if "mask_rows" in lent:
        shape = (*options["mask_rows"].shape[:-1], lent.pop("mask_keys"))
        lent["mask"] = Mask._from_parts(lent.pop("mask_rows"), lent.pop("mask_words"), shape)
    if "mask_starts" in lent:
        del lent["mask_starts"], lent["mask_ends"]
        S = k.shape[-3 if options.get("layout") == "LHD" and k.ndim > 2 else -2]
        mask = Mask.from_runs(options["mask_starts"].numpy(), options["mask_ends"].numpy(), S)
        if "mask_rows" in options:
            mask &= Mask._from_parts(options["mask_rows"], options["mask_words"], shape)
        elif "mask" in options:
            mask &= options["mask"].numpy()
        lent["mask"] = mask
