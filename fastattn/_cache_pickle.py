"""What a pickle of a KVCache holds. Pickles name the classes here, so they keep their names.

Format 2 is a dict: the format's number, the constructor's arguments, the last append, and for each
sequence its length and its pages. A page is one object however many sequences or caches share it.
csrc/cache/cache.h and csrc/cache/quantization.h give the layout of its bytes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from . import _core

FORMAT = 2

_Make = Callable[..., _core.Contents]  # takes the constructor's arguments


class SavedPage:
    """Stands for a page while a pickle is written or read."""

    def __init__(self, page: _core.Page) -> None:
        self._page: _core.Page | None = page

    def __getstate__(self) -> tuple[Any, ...]:
        if self._page is None:
            return self._saved
        return self._page.coded, self._page.tokens, self._page.save()

    def __setstate__(self, saved: tuple[Any, ...]) -> None:
        self._page, self._saved = None, saved

    def load(self, like: _core.Contents) -> _core.Page:
        if self._page is None:
            self._page = _core.load_page(like, *self._saved)
            del self._saved
        return self._page


# The pickler keeps each object alive until it is done, so a later cache in that pickle finds it.
_being_saved: weakref.WeakValueDictionary[tuple[int, int], SavedPage] = (
    weakref.WeakValueDictionary()
)


def save(contents: _core.Contents) -> dict[str, Any]:
    kv_heads, head_dim, value_dim, dtype, window = contents.format
    appended, starts = _core.last_append(contents)
    return {
        "format": FORMAT,
        "kv_heads": kv_heads,
        "head_dim": head_dim,
        "value_dim": value_dim,
        "dtype": dtype,
        "sliding_window": window or None,
        "appended": appended,
        "starts": starts.tolist(),
        "lengths": contents.lengths.tolist(),
        "pages": [
            [_being_saved.setdefault((page.address, page.tokens), SavedPage(page)) for page in own]
            for own in _core.pages_of(contents)
        ],
    }


def load(saved: Any, make: _Make) -> _core.Contents:
    version = (
        1 if isinstance(saved, tuple) else saved.get("format") if type(saved) is dict else None
    )
    if type(version) is int and version > FORMAT:
        raise ValueError(
            f"this KVCache was pickled in format {version}, but this fastattn reads formats up to "
            f"{FORMAT}: upgrade it"
        )
    try:
        if version not in (1, 2):
            raise ValueError("it names no format")
        return _load_arrays(saved, make) if version == 1 else _load_pages(saved, make)
    except (AttributeError, LookupError, OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"this pickle of a KVCache is damaged: {error}") from error


def _load_pages(saved: dict[str, Any], make: _Make) -> _core.Contents:
    names = ("kv_heads", "head_dim", "value_dim", "dtype", "sliding_window")
    like = make(0, **{name: saved[name] for name in names})
    pages = [[page.load(like) for page in own] for own in saved["pages"]]
    sequences = zip(saved["starts"], saved["lengths"], pages, strict=True)
    return _core.assemble(like, saved["appended"], tuple(sequences))


def _load_arrays(saved: Any, make: _Make) -> _core.Contents:
    """Read format 1, which is a `_cache._Contents`."""
    batch, kv_heads, _, head_dim = saved.keys.shape
    empty = make(batch, kv_heads, head_dim, saved.values.shape[3], saved.keys.dtype, None)
    filled = empty.append(saved.keys, saved.values, saved.lengths, "HLD")
    starts, lengths = np.asarray(saved.starts).tolist(), filled.lengths.tolist()
    sequences = zip(starts, lengths, _core.pages_of(filled), strict=True)
    return _core.assemble(empty, -1 if saved.appended is None else saved.appended, tuple(sequences))
