"""What encoder and decoder layers share: residual paths, layer norms and a feed-forward net."""

from __future__ import annotations

from .. import _core
from ._inputs import Floats, epsilon, flag
from ._weights import Weights


class Block:
    """A Transformer layer without its attention.

    Sublayer `i` is ``x = block.leave(i, x, f(block.enter(i, x)))``, whichever side its norm is on.
    """

    def __init__(
        self, weights: Weights, sublayers: int, norm_first: bool, activation: str, eps: float
    ) -> None:
        if not isinstance(activation, str) or activation not in ("relu", "gelu"):
            kind = ValueError if isinstance(activation, str) else TypeError
            raise kind(f"activation must be 'relu' or 'gelu', not {activation!r}")
        self._activation = activation
        self._norm_first, self._eps = flag("norm_first", norm_first), epsilon(eps)
        biased = weights.has_biases()
        self._up = weights.linear("linear1", "E", "hidden", biased=biased)
        self._down = weights.linear("linear2", "hidden", "E", biased=biased)
        self._norms = [
            (
                weights.take(f"{name}.weight", "E"),
                weights.take(f"{name}.bias", "E") if biased else None,
            )
            for name in (f"norm{i + 1}" for i in range(sublayers))
        ]
        self.width, self.dtype = self._up.inputs, weights.dtype

    def enter(self, i: int, x: Floats) -> Floats:
        return _core.layer_norm(x, None, *self._norms[i], self._eps) if self._norm_first else x

    def leave(self, i: int, x: Floats, update: Floats) -> Floats:
        """Add a sublayer's `update`, which this may overwrite, to its input."""
        if self._norm_first:
            update += x
            return update
        return _core.layer_norm(update, x, *self._norms[i], self._eps)

    def feed_forward(self, x: Floats) -> Floats:
        """Run the last sublayer."""
        return self.leave(-1, x, self._down(self._up(self.enter(-1, x), self._activation)))
