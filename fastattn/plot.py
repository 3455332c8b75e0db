"""Pictures of attention weights and of masks. Needs the ``plot`` extra."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

try:
    from matplotlib import colormaps, font_manager, pyplot, rcParams
    from matplotlib.axes import Axes
    from matplotlib.axis import Axis
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator
except ImportError as error:
    raise ImportError(
        "fastattn.plot needs matplotlib: install fastattn with its plot extra, or run "
        "`pip install matplotlib`"
    ) from error

from ._mask import Mask
from .layers._inputs import detached, integer, real_array

__all__ = ["attention_map"]

_CELL_INCHES = 0.22
_PANEL_INCHES = 2.4  # The longer side of a panel is at least this.
_GRID_INCHES = 20.0  # Panels shrink so that the grid is at most this.
_LABEL_POINTS = (6.0, 9.0)  # Where the smallest does not fit, only some tokens get a label.
_MASK_CELLS = 512  # On each side. Beyond that, a cell stands for several pairs.


def attention_map(
    weights: ArrayLike | Mask,
    queries: Iterable[object] | None = None,
    keys: Iterable[object] | None = None,
    *,
    image: ArrayLike | None = None,
    title: str | None = None,
    head_titles: Iterable[object] | None = None,
    columns: int | None = None,
    cmap: str = "viridis",
) -> Figure:
    """Draw the weights of one head, or a grid of heads, with one colour bar.

    Parameters
    ----------
    weights : array_like or Mask, shape (L, S) or (heads, L, S)
        One row for each query, as from `fastattn.attention_weights`. With `image`, one query's
        weights on the image's grid of patches: (rows, columns) or (heads, rows, columns).
        A `fastattn.Mask` of any size is drawn as the share of pairs that it keeps in each cell,
        with a panel for each of its matrices.
    queries, keys : sequence, optional
        Labels for the rows and for the columns. They are shown as typed, in any installed font
        that has their characters; a control character is shown as its escape.
    image : array_like, shape (height, width) or (height, width, 3 or 4), optional
        A picture to draw the weights over: integers in 0..255 or floats in 0..1. Values outside
        that range, as in a model's normalised input, are stretched to fit it.
    title : str, optional
    head_titles : sequence, optional
        One for each head. By default the heads of a grid are numbered from 0.
    columns : int, optional
        The number of heads in each row of the grid. By default the grid is nearly square.
    cmap : str
        The name of a matplotlib colour map.

    Returns
    -------
    matplotlib.figure.Figure
        Save it with ``savefig``, or show it with ``pyplot.show()``.

    Examples
    --------
    >>> from fastattn.plot import attention_map
    >>> figure = attention_map([[0.9, 0.1], [0.3, 0.7]], ["le", "chat"], ["the", "cat"])
    >>> [label.get_text() for label in figure.axes[0].get_xticklabels()]
    ['the', 'cat']
    """
    is_mask = isinstance(weights, Mask)
    maps, (height, width) = _of_mask(weights) if isinstance(weights, Mask) else _as_maps(weights)
    heads = len(maps)
    if image is not None and is_mask:
        raise ValueError("image must be None with a Mask, whose axes are queries and keys")
    if image is not None and (queries is not None or keys is not None):
        raise ValueError("queries and keys must be None with an image, which has no token axes")
    picture = None if image is None else _as_picture(image)
    rows_text, keys_text = _labels("queries", queries, height), _labels("keys", keys, width)
    names = _labels("head_titles", head_titles, heads)
    if not names and heads > 1:
        names = _default_names(weights.shape[:-2] if isinstance(weights, Mask) else (heads,))
    heading = [] if title is None else _labels("title", [title], 1)
    if not isinstance(cmap, str) or cmap not in colormaps:
        raise ValueError(f"cmap must be the name of a matplotlib colour map, not {cmap!r}")
    across = math.ceil(heads**0.5) if columns is None else integer("columns", columns, 1)
    across = min(across, heads)
    down = math.ceil(heads / across)

    text = _literal_text([*rows_text, *keys_text, *names, *heading])
    if picture is None:
        inches = _panel_size(height, width, down, across, bool(rows_text or keys_text))
    else:
        inches = np.array(picture.shape[1::-1]) / max(picture.shape[:2]) * (3 if heads > 1 else 5)
    margins = _room_for(rows_text) + 1.5, _room_for(keys_text) + 0.7 + 0.3 * len(heading)
    figure = pyplot.figure(
        figsize=(across * (inches[0] + 0.1) + margins[0], down * (inches[1] + 0.3) + margins[1]),
        layout="constrained",
    )
    finite = maps[np.isfinite(maps)]
    low, high = finite.min(initial=0), finite.max(initial=0)
    colours = {"cmap": cmap, "vmin": low, "vmax": high if high > low else 1}
    extent = -0.5, width - 0.5, height - 0.5, -0.5
    for h in range(heads):
        axes = figure.add_subplot(down, across, h + 1)
        if picture is None:
            drawn = axes.imshow(maps[h], aspect="auto", extent=extent, **colours)
            _label(axes.yaxis, "query", rows_text, inches[1], text, shown=h % across == 0)
            _label(axes.xaxis, "key", keys_text, inches[0], text, shown=h // across == down - 1)
        else:
            drawn = _overlay(axes, picture, maps[h], colours)
        if names:
            axes.set_title(names[h], fontsize=10, **text)
    meaning = "share kept" if is_mask else "weight"
    figure.colorbar(drawn, ax=figure.axes, label=meaning, aspect=20 * down, pad=0.02)
    if heading:
        figure.suptitle(heading[0], **text)
    return figure


def _of_mask(mask: Mask) -> tuple[NDArray[np.float64], tuple[int, ...]]:
    if 0 in mask.shape:
        raise ValueError(f"weights is a Mask of shape {mask.shape}, but must not be empty")
    return mask._shares(_MASK_CELLS), (1, *mask.shape)[-2:]


def _default_names(leading: tuple[int, ...]) -> list[str]:
    if math.prod(leading[:-1]) == 1:
        return [f"head {h}" for h in range(leading[-1])]
    return [str(list(index)) for index in np.ndindex(leading)]


def _as_maps(weights: Any) -> tuple[NDArray[np.float64], tuple[int, ...]]:
    maps = real_array("weights", detached(weights), or_bools=True)
    if maps.ndim not in (2, 3) or maps.size == 0:
        hint = "; pick one batch entry, as weights[0]" if maps.ndim > 3 else ""
        raise ValueError(
            f"weights has shape {maps.shape}, but must be a non-empty (rows, columns) or "
            f"(heads, rows, columns){hint}"
        )
    return maps.reshape(-1, *maps.shape[-2:]).astype(np.float64), maps.shape[-2:]


def _as_picture(image: Any) -> NDArray[np.float64]:
    """Return RGB or RGBA in 0..1."""
    array = real_array("image", detached(image))
    if array.size == 0 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        raise ValueError(
            f"image has shape {array.shape}, but must be (height, width) or (height, width, 3 or 4)"
        )
    picture = np.nan_to_num(array.astype(np.float64) / (255 if array.dtype.kind in "iu" else 1))
    low, high = picture.min(initial=0), picture.max(initial=0)
    if low < 0 or high > 1:
        picture = (picture - low) / (high - low)
    return np.dstack([picture] * 3) if picture.ndim == 2 else picture


def _labels(name: str, labels: Iterable[object] | None, count: int) -> list[str]:
    if labels is None:
        return []
    if isinstance(labels, str) or not np.iterable(labels):
        raise TypeError(f"{name} must be a sequence of labels, not {labels!r}")
    texts = ["".join(map(_visible, str(_plain(label)))) for label in labels]
    if len(texts) != count:
        raise ValueError(f"{name} has {len(texts)} labels, but weights needs {count}")
    return texts


def _plain(label: Any) -> object:
    """Unwrap an element of a tensor, which would print as ``tensor(101)``."""
    is_wrapped = hasattr(label, "tolist") and not isinstance(label, np.generic)
    return label.tolist() if is_wrapped else label


def _visible(character: str) -> str:
    return repr(character)[1:-1] if unicodedata.category(character) in ("Cc", "Cs") else character


def _literal_text(texts: list[str]) -> dict[str, Any]:
    """Return text properties that turn markup off and add fonts for any missing characters."""
    families = list(rcParams["font.family"])
    default = font_manager.get_font(font_manager.findfont(font_manager.FontProperties()))
    missing = {ord(c) for c in "".join(texts) if not default.get_char_index(ord(c))}
    for path in _font_files() if missing else ():
        try:
            font = font_manager.get_font(path)
            found = {code for code in missing if font.get_char_index(code)}
            # Last Resort has a placeholder box for every character.
            if found and not font.family_name.startswith("Last Resort"):
                if font.family_name not in font_manager.get_font_names():
                    font_manager.fontManager.addfont(path)
                families.append(font.family_name)
                missing -= found
        except (OSError, RuntimeError, NotImplementedError):
            continue  # An unreadable or bitmap-only font.
        if not missing:
            break
    return {"parse_math": False, "usetex": False, "fontfamily": families}


def _font_files() -> Iterator[str]:
    """Yield plain sans-serif faces first, and last any that matplotlib's cached list lacks."""
    known = sorted(
        font_manager.fontManager.ttflist,
        key=lambda f: (f.style != "normal", f.weight != 400, "Sans" not in f.name, f.name),
    )
    paths = dict.fromkeys(font.fname for font in known)
    yield from paths
    yield from sorted(set(font_manager.findSystemFonts()) - set(paths))


def _panel_size(
    height: int, width: int, down: int, across: int, labelled: bool
) -> NDArray[np.float64]:
    """Return a panel's width and height in inches, with square cells where there is room."""
    cell = max(_CELL_INCHES if labelled else 0, _PANEL_INCHES / max(height, width))
    if not labelled and down * across == 1:
        cell *= 2
    inches = np.maximum([width * cell, height * cell], 0.8)
    return np.asarray(np.minimum(inches, [_GRID_INCHES / across, _GRID_INCHES / down]).clip(0.8))


def _room_for(labels: list[str]) -> float:
    """Estimate in inches the length of the longest label."""
    ems = (sum(1.0 if unicodedata.east_asian_width(c) in "WF" else 0.6 for c in s) for s in labels)
    return max(ems, default=0) * _LABEL_POINTS[1] / 72


def _label(
    axis: Axis, name: str, labels: list[str], inches: float, text: dict[str, Any], *, shown: bool
) -> None:
    if not shown:
        axis.set_ticks([])
        return
    axis.set_label_text(name)
    if not labels:
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
        return
    room = 0.8 * 72 * inches / len(labels)
    every = math.ceil(_LABEL_POINTS[0] / room)
    axis.set_ticks(
        range(0, len(labels), every),
        labels[::every],
        fontsize=min(room * every, _LABEL_POINTS[1]),
        rotation=90 if name == "key" else 0,
        **text,
    )


def _overlay(
    axes: Axes, picture: NDArray[np.float64], grid: NDArray[np.float64], colours: dict[str, Any]
) -> Any:
    extent = (0, picture.shape[1], picture.shape[0], 0)
    axes.imshow(picture, extent=extent)
    axes.set_axis_off()
    return axes.imshow(grid, extent=extent, alpha=0.6, interpolation="nearest", **colours)
