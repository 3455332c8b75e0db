"""Gives our kernels the position biases of T5, MPNet, DeBERTa and SAM, without L x S arrays.

An adapter wraps a few methods of its model's layers. They behave as before for every model that
has another implementation.
"""

from __future__ import annotations

import sys
from types import ModuleType

from torch import nn

from . import _deberta, _mpnet, _sam, _t5

# For each folder of transformers.models: its adapter, and how the names of its classes begin.
_ADAPTERS: dict[str, tuple[ModuleType, str]] = {
    "t5": (_t5, "T5"),
    "mt5": (_t5, "MT5"),
    "mpnet": (_mpnet, "MPNet"),
    "deberta_v2": (_deberta, "DebertaV2"),
    "sam": (_sam, "Sam"),
    "sam_hq": (_sam, "SamHQ"),
}


def adapt(kind: type, model: nn.Module) -> bool:
    """Adapt the source file that defines `kind`, and what has been built of `model`.

    Returns
    -------
    bool
        Whether that file has an adapter.

    Raises
    ------
    ValueError
        If the model has changed so that its adapter no longer fits.
    """
    folder, _, file = kind.__module__.removeprefix("transformers.models.").partition(".")
    if folder not in _ADAPTERS or file != f"modeling_{folder}":
        return False
    adapter, prefix = _ADAPTERS[folder]
    adapter.adapt(sys.modules[kind.__module__], prefix, model)
    return True
