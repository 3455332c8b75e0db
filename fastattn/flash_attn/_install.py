"""Lends this module FlashAttention's name."""

from __future__ import annotations

import importlib.util
import sys


def install() -> bool:
    """Make ``import flash_attn`` and ``flash_attn.flash_attn_interface`` give this module.

    Call it before the code that imports them. Nothing changes if the real package is installed.

    Returns
    -------
    bool
        Whether those names now give this module.
    """
    ours = sys.modules[__name__.rpartition(".")[0]]
    if (loaded := sys.modules.get("flash_attn")) is not None:
        return loaded is ours
    spec = importlib.util.find_spec("flash_attn")
    # A folder of that name with no __init__.py is found too, but is no installed package.
    if spec is not None and spec.origin is not None:
        return False
    vars(ours)["flash_attn_interface"] = ours
    sys.modules["flash_attn"] = sys.modules["flash_attn.flash_attn_interface"] = ours
    return True
