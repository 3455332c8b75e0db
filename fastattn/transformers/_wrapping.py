"""Wraps the methods of Transformers for which it offers no hook."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any


def wrap(owner: type, name: str, wrapper: Callable[..., Any]) -> None:
    """Make the method `name` call ``wrapper(original, self, ...)``, unless it already does."""
    original = getattr(owner, name)
    if hasattr(original, "_wrapped_by_fastattn"):
        return

    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    method._wrapped_by_fastattn = True  # type: ignore[attr-defined]
    setattr(owner, name, method)
