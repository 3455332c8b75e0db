"""The non-local block of Wang, Girshick, Gupta and He (2018), in its embedded Gaussian form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import attention, attention_weights
from .._types import Precision
from ._inputs import Floats, epsilon, feature_maps, flag, integer
from ._weights import Weights


class NonLocalBlock:
    """Self-attention over all the positions of a signal, an image or a video, with a residual.

    With one row of `x` for each position, the result is
    ``x + softmax((x @ wq) @ (x @ wk).T) @ (x @ wv) @ wo``. As in the paper, scores are not scaled.

    Parameters
    ----------
    wq, wk : array_like, shape (C, D)
        The paper's theta and phi.
    wv : array_like, shape (C, Dv)
        The paper's g.
    wo : array_like, shape (Dv, C)
    bq, bk, bv, bo : array_like, optional
        The biases of the four projections.
    subsample : bool
        Max-pool the keys and values by 2 along each axis but a video's time.

    Examples
    --------
    >>> import numpy as np
    >>> from fastattn.layers import NonLocalBlock
    >>> down, up = np.ones((4, 2)), np.ones((2, 4))
    >>> block = NonLocalBlock(down, down, down, up)
    >>> clip = np.ones((1, 4, 2, 5, 5))
    >>> block(clip).shape, block.weights_at(clip, (0, 2, 2)).shape
    ((1, 4, 2, 5, 5), (1, 2, 5, 5))
    """

    def __init__(
        self,
        wq: ArrayLike,
        wk: ArrayLike,
        wv: ArrayLike,
        wo: ArrayLike,
        *,
        bq: ArrayLike | None = None,
        bk: ArrayLike | None = None,
        bv: ArrayLike | None = None,
        bo: ArrayLike | None = None,
        subsample: bool = False,
    ) -> None:
        weights = Weights.of_arguments(wq=wq, wk=wk, wv=wv, wo=wo, bq=bq, bk=bk, bv=bv, bo=bo)
        self._q = weights.matrix("wq", "bq", "C", "D")
        self._k = weights.matrix("wk", "bk", "C", "D")
        self._v = weights.matrix("wv", "bv", "C", "Dv")
        self._out = weights.matrix("wo", "bo", "Dv", "C")
        self._subsample = flag("subsample", subsample)

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], *, subsample: bool, eps: float = 1e-5, prefix: str = ""
    ) -> Self:
        """Load a block made of 1 x 1 convolutions.

        Parameters
        ----------
        weights : mapping of str to array_like
            Those of ``theta``, ``phi``, ``g`` and ``W``; each bias is optional. Any of them may
            open an ``nn.Sequential``, as ``phi.0``, and ``W.1`` may be a batch norm.
        subsample : bool
            Whether the module pools its keys and values, which a state dict does not record.
        eps : float
            Added to the variance in the batch norm.
        prefix : str
            Read only the names that start with this.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored.
        """
        reader, eps = Weights(weights, prefix), epsilon(eps)
        shapes = {"theta": ("C", "D"), "phi": ("C", "D"), "g": ("C", "Dv"), "W": ("Dv", "C")}
        (wq, bq), (wk, bk), (wv, bv), out = (
            reader.linear(f"{name}.0" if reader.has_module(f"{name}.0") else name, *shape)
            for name, shape in shapes.items()
        )
        wo, bo = reader.fold_batch_norm("W.1", out, eps) if reader.has_module("W.1") else out
        reader.finish()
        return cls(wq, wk, wv, wo, bq=bq, bk=bk, bv=bv, bo=bo, subsample=subsample)

    def __call__(
        self, x: ArrayLike, *, precision: Precision = "highest", threads: int | None = None
    ) -> Floats:
        """Run the block, in memory proportional to the number of positions.

        Parameters
        ----------
        x : array_like, shape (batch, C, *positions)
            With one, two or three position axes: length; height and width; or time, height and
            width.
        precision, threads
            As in `fastattn.attention`.

        Returns
        -------
        ndarray
            With the shape of `x`.
        """
        x = self._as_input(x)
        mixed = attention(*self._project(x), scale=1, precision=precision, threads=threads)
        # Transposed, so that the product is already channels-first and can become the result.
        update: Floats = self._out.weight.T @ mixed[:, 0].swapaxes(1, 2)
        if self._out.bias is not None:
            update += self._out.bias[:, None]
        result = update.reshape(x.shape)
        result += x
        return result

    def weights_at(self, x: ArrayLike, position: Sequence[int]) -> Floats:
        """Return what one position attends to.

        Parameters
        ----------
        x : array_like, shape (batch, C, *positions)
        position : sequence of int
            One index for each position axis.

        Returns
        -------
        ndarray, shape (batch, *positions)
            The attention weights, on the pooled grid if the block subsamples.
        """
        x = self._as_input(x)
        if not isinstance(position, Sequence | np.ndarray):
            raise TypeError(f"position must be a sequence of integers, not {position!r}")
        index, grid = [integer("each index of position", i, 0) for i in position], x.shape[2:]
        if len(index) != len(grid) or any(i >= n for i, n in zip(index, grid, strict=True)):
            raise ValueError(f"position is {tuple(index)}, but must lie in a grid of shape {grid}")
        query = x.reshape(*x.shape[:2], math.prod(grid))[..., np.ravel_multi_index(index, grid)]
        q, k = self._q(query), self._pool(self._k(np.moveaxis(x, 1, -1)))
        weights: Floats = attention_weights(_one_head(q), _one_head(k), scale=1)
        return weights.reshape(k.shape[:-1])

    def _as_input(self, x: ArrayLike) -> Floats:
        x = feature_maps(x, self._q.inputs, range(1, 4), self._q.weight.dtype)
        if self._subsample and 1 in x.shape[2:][-2:]:
            raise ValueError(f"x has shape {x.shape}, but each subsampled axis must have 2 or more")
        return x

    def _project(self, x: Floats) -> tuple[Floats, Floats, Floats]:
        rows = np.moveaxis(x, 1, -1)
        q, k, v = self._q(rows), self._pool(self._k(rows)), self._pool(self._v(rows))
        return _one_head(q), _one_head(k), _one_head(v)

    def _pool(self, x: Floats) -> Floats:
        """Subsample (batch, *positions, features), dropping an odd last row as PyTorch does."""
        for axis in range(1, x.ndim - 1)[-2:] if self._subsample else ():
            lines = np.moveaxis(x, axis, 0)
            x = np.moveaxis(np.maximum(lines[:-1:2], lines[1::2]), 0, axis)
        return x


def _one_head(x: Floats) -> Floats:
    return x.reshape(len(x), 1, math.prod(x.shape[1:-1]), x.shape[-1])
