"""Bahdanau's attention with its learned projections."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from .. import _core, additive_attention, additive_attention_weights
from .._biases import BiasInput
from .._mask import Mask
from .._types import Precision
from ._inputs import batch_shape, flag, given_options, sequences
from ._linear import Linear
from ._weights import Weights


class AdditiveAttention:
    """Attention that scores a query s against a key h as ``v . tanh(s @ wq + h @ wk + b)``.

    Parameters
    ----------
    wq : array_like, shape (E, D)
        Projects the queries, such as a decoder's states.
    wk : array_like, shape (C, D)
        Projects the context, such as an encoder's states.
    v : array_like, shape (D,)
    b : array_like, shape (D,), optional

    Examples
    --------
    >>> import numpy as np
    >>> from fastattn.layers import AdditiveAttention
    >>> layer = AdditiveAttention(np.eye(2), np.eye(2), [2, 2])
    >>> layer([[0, 0]], [[1, 0], [0, 1]])
    array([[0.5, 0.5]])
    """

    def __init__(
        self, wq: ArrayLike, wk: ArrayLike, v: ArrayLike, *, b: ArrayLike | None = None
    ) -> None:
        weights = Weights.of_arguments(wq=wq, wk=wk, v=v, b=b)
        self._q = weights.matrix("wq", "b", "E", "D")
        self._k = Linear(weights.take("wk", "C", "D"), None)
        self._v = weights.take("v", "D")

    @classmethod
    def from_state_dict(cls, weights: Mapping[str, Any], *, prefix: str = "") -> Self:
        """Load a module that scores with ``Va(tanh(Wa(query) + Ua(context)))``.

        Parameters
        ----------
        weights : mapping of str to array_like
            Those of the ``nn.Linear`` modules ``Wa``, ``Ua`` and ``Va``. Each bias is optional.
        prefix : str
            Read only the names that start with this.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored.
        """
        reader = Weights(weights, prefix)
        wq, bq = reader.linear("Wa", "E", "D")
        wk, bk = reader.linear("Ua", "C", "D")
        v, _ = reader.linear("Va", "D", 1)  # Its bias shifts all scores alike, to no effect.
        reader.finish()
        return cls(wq, wk, v[:, 0], b=bk if bq is None else bq if bk is None else bq + bk)

    def __call__(
        self,
        x: ArrayLike,
        context: ArrayLike,
        values: ArrayLike | None = None,
        *,
        return_weights: bool = False,
        causal: bool = False,
        mask: ArrayLike | Mask | None = None,
        key_mask: ArrayLike | None = None,
        bias: BiasInput | None = None,
        window: tuple[int | None, int | None] | None = None,
        q_offset: ArrayLike | None = None,
        kv_lengths: ArrayLike | None = None,
        precision: Precision = "highest",
        threads: int | None = None,
    ) -> Any:
        """Return each query's context vector: a weighted mean of `context`, or of `values`.

        Parameters
        ----------
        x : array_like, shape (..., L, E)
            The queries. One state for each batch entry is ``state[:, None]``.
        context : array_like, shape (..., S, C)
        values : array_like, shape (..., S, Dv), optional
            What to average in place of `context`.
        return_weights : bool
            Also return the attention weights.
        mask : array_like or Mask, optional
        key_mask : array_like, optional
            Broadcast to (..., L, S) and (..., S). True **keeps** a key.
        causal, bias, window, q_offset, kv_lengths, threads
            As in `fastattn.additive_attention`.
        precision : {"highest", "high", "low"}
            Checked, as in the other layers. Additive scores are exact at all three.

        Returns
        -------
        result : ndarray, shape (..., L, C) or (..., L, Dv)
        weights : ndarray, shape (..., L, S)
            Only with ``return_weights=True``.
        """
        options = given_options(locals())
        _core.check_options({"precision": options.pop("precision")})
        return_weights = flag("return_weights", return_weights)
        dtype = self._v.dtype
        x = sequences("x", x, self._q.inputs, dtype)
        context = sequences("context", context, self._k.inputs, dtype)
        batch = batch_shape(x=x, context=context)
        if values is None:
            values = context
        else:
            values = sequences("values", values, None, dtype)
            batch = batch_shape(x=x, context=context, values=values)
            if values.shape[-2] != context.shape[-2]:
                raise ValueError(
                    f"values has shape {values.shape}, but must have the length of context, "
                    f"{context.shape[-2]}"
                )
        q, k = self._q(x), self._k(context)
        # The weights, and so the masks, have the batch axes of values too.
        q = np.broadcast_to(q, batch + q.shape[-2:])
        result = additive_attention(q, k, values, self._v, **options)
        if return_weights:
            return result, additive_attention_weights(q, k, self._v, **options)
        return result
