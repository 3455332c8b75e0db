"""Lends this package FlashAttention's name, for `import` and for `importlib.metadata`."""

from __future__ import annotations

import importlib.metadata
import importlib.util
import re
import sys
from pathlib import Path
from typing import Any

from . import bert_padding, layers
from .layers import rotary

#: The release of FlashAttention whose signatures these are. Programs read it to choose arguments.
VERSION = "2.8.3"


def install() -> bool:
    """Make ``import flash_attn`` give this module, and `importlib.metadata` its version.

    That covers ``flash_attn_interface``, ``bert_padding`` and ``layers.rotary`` within it. Call it
    before the code that imports them. Nothing changes if the real package is installed.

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
    for module in bert_padding, layers, rotary:
        sys.modules[module.__name__.partition(".")[2]] = module
    sys.meta_path.append(_Finder())
    return True


class _Distribution(importlib.metadata.Distribution):
    def read_text(self, filename: str) -> str | None:
        summary = "Summary: FlashAttention's interface on the CPU, lent by fastattn"
        return {
            "METADATA": f"Metadata-Version: 2.1\nName: flash_attn\nVersion: {VERSION}\n{summary}\n",
            "top_level.txt": "flash_attn\n",
        }.get(filename)

    def locate_file(self, path: Any) -> Any:
        return Path(__file__).parents[1] / path


class _Finder(importlib.metadata.DistributionFinder):
    def find_spec(self, *_: Any, **__: Any) -> None:
        """The modules are in `sys.modules` already."""

    def find_distributions(self, context: Any = None) -> list[importlib.metadata.Distribution]:
        name = getattr(context, "name", None)
        is_asked_for = name is None or re.fullmatch(r"flash[-_.]+attn", name, re.IGNORECASE)
        # A search of other folders, such as a plugin's, is not a search for what can be imported.
        is_general = getattr(context, "path", sys.path) == sys.path
        return [_Distribution()] if is_asked_for and is_general else []
