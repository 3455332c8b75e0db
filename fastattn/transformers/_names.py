"""Our names in Transformers, and how to tell its code from other people's."""

from __future__ import annotations

import weakref
from typing import Any

#: Models look for "flash", "sdpa" and "flex_attention" in a name, so it must hold none of them.
PRECISIONS = {"fastattn": "highest", "fastattn_high": "high", "fastattn_low": "low"}
#: The configurations of parts of larger models, by id. A part that never reaches us is no reason to
#: refuse the whole.
PARTS: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def is_ours(module: Any) -> bool:
    """Whether a model or a layer is set to one of our names."""
    return getattr(getattr(module, "config", None), "_attn_implementation", None) in PRECISIONS


def is_from_library(kind: type) -> bool:
    """Whether a class is defined by one of Transformers' own models."""
    return kind.__module__.startswith("transformers.models.")


def descends_from_library(kind: type) -> bool:
    """Whether a class, or one of its bases, is defined by one of Transformers' own models."""
    return any(is_from_library(base) for base in kind.__mro__)


def is_tower(config: Any) -> bool:
    """Whether a configuration is that of an encoder of images or sound."""
    role = getattr(config, "base_config_key", None)
    perceives = role in ("vision_config", "audio_config") or hasattr(config, "patch_size")
    return perceives and not hasattr(config, "vocab_size")
