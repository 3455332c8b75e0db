"""Our names in Transformers, and how to tell its code from other people's."""

from __future__ import annotations

#: Models look for "flash", "sdpa" and "flex_attention" in a name, so it must hold none of them.
PRECISIONS = {"fastattn": "highest", "fastattn_high": "high", "fastattn_low": "low"}


def is_from_library(kind: type) -> bool:
    """Whether a class is defined by one of Transformers' own models."""
    return kind.__module__.startswith("transformers.models.")


def descends_from_library(kind: type) -> bool:
    """Whether a class, or one of its bases, is defined by one of Transformers' own models."""
    return any(is_from_library(base) for base in kind.__mro__)
