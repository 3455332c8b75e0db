"""Channel and spatial attention: gates between 0 and 1 that rescale a feature map."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import ArrayLike

from ._inputs import Floats, epsilon, feature_maps, flag
from ._linear import Linear
from ._weights import Weights


class SqueezeExcite:
    """The channel attention of Hu, Shen and Sun (2018).

    Each channel is multiplied by its entry of ``sigmoid(relu(mean @ w1 + b1) @ w2 + b2)``, where
    ``mean`` holds each channel's mean over all positions.

    Parameters
    ----------
    w1 : array_like, shape (C, hidden)
    w2 : array_like, shape (hidden, C)
    b1, b2 : array_like, optional

    Examples
    --------
    >>> import numpy as np
    >>> from fastattn.layers import SqueezeExcite
    >>> layer = SqueezeExcite([[1], [1]], [[0, 1]])
    >>> layer(np.ones((1, 2, 3, 3)))[0, :, 0, 0].round(3)
    array([0.5  , 0.881])
    """

    def __init__(
        self,
        w1: ArrayLike,
        w2: ArrayLike,
        *,
        b1: ArrayLike | None = None,
        b2: ArrayLike | None = None,
    ) -> None:
        self._net = _Bottleneck(Weights.of_arguments(w1=w1, w2=w2, b1=b1, b2=b2))

    @classmethod
    def from_state_dict(cls, weights: Mapping[str, Any], *, prefix: str = "") -> Self:
        """Load a module that computes its gates as ``sigmoid(fc2(relu(fc1(mean))))``.

        Parameters
        ----------
        weights : mapping of str to array_like
            Those of ``fc1`` and ``fc2``, linear or 1 x 1 convolutions, with both biases or neither.
        prefix : str
            Read only the names that start with this.

        Raises
        ------
        ValueError
            If a weight is missing or misshapen, or would be ignored.
        """
        reader = Weights(weights, prefix)
        w1, b1 = reader.linear("fc1", "C", "hidden", biased=reader.has_biases())
        w2, b2 = reader.linear("fc2", "hidden", "C", biased=reader.has_biases())
        reader.finish()
        return cls(w1, w2, b1=b1, b2=b2)

    def __call__(self, x: ArrayLike, *, return_weights: bool = False) -> Any:
        """Rescale the channels of `x`.

        Parameters
        ----------
        x : array_like, shape (batch, C, *positions)
            With one, two or three position axes.
        return_weights : bool
            Also return the gates.

        Returns
        -------
        result : ndarray, with the shape of `x`
        gates : ndarray, shape (batch, C)
            Only with ``return_weights=True``.
        """
        return_weights = flag("return_weights", return_weights)
        x = feature_maps(x, self._net.channels, range(1, 4), self._net.dtype)
        positions = tuple(range(2, x.ndim))
        gates = _sigmoid(self._net(x.mean(positions)))
        result = x * np.expand_dims(gates, positions)
        return (result, gates) if return_weights else result


class CBAM:
    """The channel, then spatial, attention of Woo, Park, Lee and Kweon (2018).

    Channels are gated by ``sigmoid(net(mean) + net(max))`` over positions, where ``net(z)`` is
    ``relu(z @ w1 + b1) @ w2 + b2``. Then positions are gated by the sigmoid of a zero-padded
    convolution of the mean and the maximum over channels.

    Parameters
    ----------
    w1 : array_like, shape (C, hidden)
    w2 : array_like, shape (hidden, C)
    kernel : array_like, shape (2, height, width)
        Odd in height and width. As in the paper, plane 0 weighs the mean and plane 1 the maximum.
    b1, b2 : array_like, optional
    kernel_bias : float, optional

    Examples
    --------
    >>> import numpy as np
    >>> from fastattn.layers import CBAM
    >>> layer = CBAM(np.zeros((4, 2)), np.zeros((2, 4)), np.zeros((2, 7, 7)))
    >>> result, channels, positions = layer(np.ones((1, 4, 5, 6)), return_weights=True)
    >>> float(result.max()), channels.shape, positions.shape
    (0.25, (1, 4), (1, 5, 6))
    """

    def __init__(
        self,
        w1: ArrayLike,
        w2: ArrayLike,
        kernel: ArrayLike,
        *,
        b1: ArrayLike | None = None,
        b2: ArrayLike | None = None,
        kernel_bias: float | None = None,
    ) -> None:
        weights = Weights.of_arguments(w1=w1, w2=w2, kernel=kernel, b1=b1, b2=b2)
        self._net = _Bottleneck(weights)
        self._kernel = _centred(weights.take("kernel", 2, "height", "width"), "'kernel'")
        # Read apart, so that a Python float does not make the layer float64.
        offset = Weights.of_arguments(kernel_bias=kernel_bias).optional("kernel_bias")
        self._kernel_bias = 0.0 if offset is None else float(offset)

    @classmethod
    def from_state_dict(
        cls, weights: Mapping[str, Any], *, eps: float = 1e-5, prefix: str = ""
    ) -> Self:
        """Load a module laid out as in the authors' PyTorch code.

        Parameters
        ----------
        weights : mapping of str to array_like
            Those of ``ChannelGate.mlp.1``, ``ChannelGate.mlp.3``, ``SpatialGate.spatial.conv``
            and, optionally, ``SpatialGate.spatial.bn``. Unlike the paper's, that convolution
            takes the maximum first and the mean second.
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
        biased = reader.has_biases("ChannelGate.")
        w1, b1 = reader.linear("ChannelGate.mlp.1", "C", "hidden", biased=biased)
        w2, b2 = reader.linear("ChannelGate.mlp.3", "hidden", "C", biased=biased)
        conv, norm = "SpatialGate.spatial.conv", "SpatialGate.spatial.bn"
        kernel = reader.take(f"{conv}.weight", 1, 2, "height", "width")
        kernel = _centred(kernel, reader.quote(f"{conv}.weight"))[0, ::-1]
        taps = Linear(kernel.reshape(-1, 1), reader.optional(f"{conv}.bias", 1))
        if reader.has_module(norm):
            taps = reader.fold_batch_norm(norm, taps, eps)
        reader.finish()
        offset = None if taps.bias is None else float(taps.bias[0])
        return cls(w1, w2, taps.weight.reshape(kernel.shape), b1=b1, b2=b2, kernel_bias=offset)

    def __call__(self, x: ArrayLike, *, return_weights: bool = False) -> Any:
        """Rescale the channels of `x`, and then its positions.

        Parameters
        ----------
        x : array_like, shape (batch, C, height, width)
        return_weights : bool
            Also return the gates.

        Returns
        -------
        result : ndarray, with the shape of `x`
        channel_gates : ndarray, shape (batch, C)
        spatial_gates : ndarray, shape (batch, height, width)
            The last two only with ``return_weights=True``.
        """
        return_weights = flag("return_weights", return_weights)
        x = feature_maps(x, self._net.channels, range(2, 3), self._net.dtype)
        channel_gates = _sigmoid(self._net(x.mean((2, 3))) + self._net(x.max((2, 3))))
        result = x * channel_gates[:, :, None, None]

        size = self._kernel.shape[1:]
        planes = np.stack([result.mean(1), result.max(1)], axis=1)
        padded = np.pad(planes, [(0, 0), (0, 0), *((n // 2, n // 2) for n in size)])
        windows = sliding_window_view(padded, size, (2, 3))
        logits = np.einsum("bpyxij,pij->byx", windows, self._kernel)
        spatial_gates = _sigmoid(logits + self._kernel_bias)
        result *= spatial_gates[:, None]
        return (result, channel_gates, spatial_gates) if return_weights else result


class _Bottleneck:
    def __init__(self, weights: Weights) -> None:
        self._down = weights.matrix("w1", "b1", "C", "hidden")
        self._up = weights.matrix("w2", "b2", "hidden", "C")
        self.channels, self.dtype = self._down.inputs, weights.dtype

    def __call__(self, x: Floats) -> Floats:
        return self._up(self._down(x, "relu"))


def _centred(kernel: Floats, name: str) -> Floats:
    if not all(n % 2 for n in kernel.shape[-2:]):
        raise ValueError(f"{name} has shape {kernel.shape}, but its height and width must be odd")
    return kernel


def _sigmoid(x: Floats) -> Floats:
    small = np.exp(-np.abs(x))  # Cannot overflow, and keeps the precision of a tiny gate.
    gates: Floats = np.where(x < 0, small, 1) / (1 + small)
    return gates
