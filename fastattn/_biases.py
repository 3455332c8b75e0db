"""Biases that are kept as structure, not as an L x S array."""

from __future__ import annotations

from typing import Any, Self, TypeAlias, final

from ._arrays import as_numpy
from ._types import Input


def _held(name: str, x: Any, axes: int, form: str) -> Any:
    """Leave any library's array as it is, since it may need gradients."""
    if not hasattr(x, "shape"):
        if hasattr(x, "__dlpack__"):
            return x  # each call checks it
        x = as_numpy(name, x)
    if len(x.shape) < axes:
        raise ValueError(f"{name} has shape {tuple(x.shape)}, but must be {form}")
    return x


class StructuredBias:
    """A few arrays that stand for a bias. They are held, not copied."""

    _arrays: tuple[Any, ...]

    def _parts(self) -> tuple[Any, ...]:
        """Take this apart, for a framework that can only carry arrays."""
        return self._arrays

    @classmethod
    def _from_parts(cls, *arrays: Any) -> Self:
        """Undo `_parts`, without checks. The arrays may now be DLPack capsules."""
        bias = object.__new__(cls)
        bias._arrays = arrays
        return bias

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self._arrays

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(map(repr, self._arrays))})"


@final
class RelativeBias(StructuredBias):
    """A bias that depends on the distance from query to key, as in T5 and MPNet.

    For the query at position `p` and key `j`, it adds ``table[..., h, clip(j - p, -n, n) + n]``.
    It needs `q_offset` wherever `alibi_slopes` does.

    Parameters
    ----------
    table : array_like, (..., H, 2n + 1)
        Its other axes broadcast. It may be a tensor that needs gradients.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> x = np.zeros((3, 1))
    >>> fastattn.attention_weights(x, x, bias=fastattn.RelativeBias(np.log([1, 2, 1])))[1]
    array([0.25, 0.5 , 0.25])
    """

    __module__ = "fastattn"

    def __init__(self, table: Input) -> None:
        held = _held("table", table, 1, "(..., H, 2n + 1)")
        if hasattr(held, "shape") and held.shape[-1] % 2 == 0:
            raise ValueError(
                f"table has shape {tuple(held.shape)}, but its last axis must have an odd size, "
                "2n + 1, for the distances from -n to n"
            )
        self._arrays = (held,)

    @property
    def table(self) -> Any:
        """The array that was given."""
        return self._arrays[0]


@final
class GridBias(StructuredBias):
    """A bias over keys on a row-major grid, with a term for each axis, as in SAM.

    For query `i` and key `j`, it adds
    ``by_row[..., i, j // columns] + by_column[..., i, j % columns]``.

    Parameters
    ----------
    by_row : array_like, (..., H, L, rows)
    by_column : array_like, (..., H, L, columns)
        ``rows * columns`` is the number of keys. The other axes broadcast. Both may be tensors
        that need gradients.

    Examples
    --------
    >>> import numpy as np, fastattn
    >>> bias = fastattn.GridBias(np.log([[1, 4]]), np.log([[1, 3]]))
    >>> fastattn.attention_weights(np.zeros((1, 1)), np.zeros((4, 1)), bias=bias)
    array([[0.05, 0.15, 0.2 , 0.6 ]])
    """

    __module__ = "fastattn"

    def __init__(self, by_row: Input, by_column: Input) -> None:
        self._arrays = (
            _held("by_row", by_row, 1, "(..., H, L, rows)"),
            _held("by_column", by_column, 1, "(..., H, L, columns)"),
        )

    @property
    def by_row(self) -> Any:
        """The array that was given."""
        return self._arrays[0]

    @property
    def by_column(self) -> Any:
        """The array that was given."""
        return self._arrays[1]


BiasInput: TypeAlias = Input | RelativeBias | GridBias
