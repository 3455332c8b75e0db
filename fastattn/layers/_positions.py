"""The position signal of the original Transformer."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from ._inputs import integer


def sinusoidal_positions(length: int, dim: int, *, start: int = 0) -> NDArray[np.float32]:
    """Return the sines and cosines that are added to embeddings to tell positions apart.

    Parameters
    ----------
    length : int
        The number of positions.
    dim : int
        The number of features. An odd number ends on a sine.
    start : int
        The first position: when decoding, the number of tokens so far.

    Returns
    -------
    ndarray of float32, shape (length, dim)
        For position ``p``, feature ``2 * i`` is ``sin(p / 10000 ** (2 * i / dim))`` and feature
        ``2 * i + 1`` is the cosine. They are computed in float64 and rounded once.

    Examples
    --------
    >>> from fastattn.layers import sinusoidal_positions
    >>> sinusoidal_positions(2, 4).round(3)
    array([[0.   , 1.   , 0.   , 1.   ],
           [0.841, 0.54 , 0.01 , 1.   ]], dtype=float32)
    """
    length, dim = integer("length", length, 0), integer("dim", dim, 1)
    positions = integer("start", start, 0) + np.arange(length, dtype=np.float64)
    angles = positions[:, None] / 10000.0 ** (np.arange(0, dim, 2) / dim)
    table = np.empty((length, dim), np.float32)
    table[:, 0::2] = np.sin(angles)
    table[:, 1::2] = np.cos(angles[:, : dim // 2])
    return table
