"""Reads named weights, and refuses any that is missing, misshapen or left unused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ._inputs import Floats, detached, real_array
from ._linear import Linear


class Weights:
    """The arrays of a mapping whose names start with `prefix`, handed out as copies of one type.

    A shape is written as sizes and labels, such as ``("3*E", "E")``. A label takes its value from
    the first weight that has it, and every later weight must agree.
    """

    def __init__(self, weights: Mapping[str, Any], prefix: str = "") -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(
                "weights must be a mapping from names to arrays, such as module.state_dict(), "
                f"not {type(weights).__name__}"
            )
        if not isinstance(prefix, str):
            raise TypeError(f"prefix must be a string, not {prefix!r}")
        self.prefix = prefix
        self._all_names = [str(key) for key in weights]
        self._arrays = {
            name.removeprefix(prefix): real_array(repr(name), detached(weights[key]))
            for name, key in zip(self._all_names, weights, strict=True)
            if name.startswith(prefix) and not name.endswith("num_batches_tracked")
        }
        self._unused = set(self._arrays)
        self._labels: dict[str, tuple[int, str]] = {}
        wide = any(x.dtype.kind in "iu" or x.dtype.itemsize > 4 for x in self._arrays.values())
        self.dtype = np.dtype(np.float64 if wide else np.float32)

    @classmethod
    def of_arguments(cls, **arguments: Any) -> Weights:
        return cls({name: x for name, x in arguments.items() if x is not None})

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def quote(self, name: str) -> str:
        return repr(self.prefix + name)

    def has_module(self, name: str) -> bool:
        return any(key.startswith(f"{name}.") for key in self._arrays)

    def has_biases(self, module: str = "") -> bool:
        """For modules that have all of their biases or none, so that a lost one is noticed."""
        return any(key.startswith(module) and key.endswith("bias") for key in self._arrays)

    def take(self, name: str, *shape: int | str) -> Floats:
        if name not in self._arrays:
            raise ValueError(f"the weight {self.quote(name)} is missing{self._prefix_hint(name)}")
        array = self._arrays[name]
        if array.size == 0:
            raise ValueError(f"{self.quote(name)} has shape {array.shape}, but must not be empty")
        fits = (self._fits(name, n, size) for n, size in zip(array.shape, shape, strict=True))
        if array.ndim != len(shape) or not all(fits):
            wanted = self._spell(name, shape)
            raise ValueError(f"{self.quote(name)} has shape {array.shape}, but must be {wanted}")
        self._unused.discard(name)
        return np.array(array, self.dtype)

    def optional(self, name: str, *shape: int | str) -> Floats | None:
        return self.take(name, *shape) if name in self else None

    def matrix(self, weight: str, bias: str, inputs: int | str, outputs: int | str) -> Linear:
        """Take an (in, out) matrix and its optional bias."""
        return Linear(self.take(weight, inputs, outputs), self.optional(bias, outputs))

    def linear(
        self, name: str, inputs: int | str, outputs: int | str, *, biased: bool = False
    ) -> Linear:
        """Take an ``nn.Linear`` or a 1 x 1 convolution, whose bias is required if `biased`."""
        weight, bias = f"{name}.weight", f"{name}.bias"
        kernel = [1] * (self._arrays[weight].ndim - 2) if weight in self else []
        matrix = self.take(weight, outputs, inputs, *kernel)
        offset = self.take(bias, outputs) if biased else self.optional(bias, outputs)
        return Linear(matrix.reshape(matrix.shape[:2]).T, offset)

    def fold_batch_norm(self, name: str, before: Linear, eps: float) -> Linear:
        """Return the one map that equals `before` followed by a batch norm in evaluation mode."""
        gain, shift, mean, variance = (
            self.take(f"{name}.{part}", before.outputs)
            for part in ("weight", "bias", "running_mean", "running_var")
        )
        if not (variance + eps > 0).all():
            raise ValueError(
                f"{self.quote(f'{name}.running_var')} must be positive, but holds {variance.min()}"
            )
        gain = gain / np.sqrt(variance + eps)
        offset = -mean if before.bias is None else before.bias - mean
        return Linear(before.weight * gain, offset * gain + shift)

    def finish(self) -> None:
        if self._unused:
            names = [self.quote(name) for name in sorted(self._unused)]
            more = f" and {len(names) - 8} more" if len(names) > 8 else ""
            raise ValueError(
                f"this layer has no use for {', '.join(names[:8])}{more}, and ignoring a weight "
                "could change the result; if it belongs to another layer, pass prefix or remove it"
            )

    def _fits(self, name: str, actual: int, size: int | str) -> bool:
        if isinstance(size, int):
            return actual == size
        factor, _, label = size.rpartition("*")
        times = int(factor or 1)
        value, _ = self._labels.setdefault(label, (actual // times, name))
        return actual == times * value

    def _spell(self, name: str, shape: tuple[int | str, ...]) -> str:
        """Write a shape out with each label's origin, since either weight may be the wrong one."""
        used = {str(size).rpartition("*")[2] for size in shape}
        origins = [
            f"{label} = {value} from {self.quote(source)}"
            for label, (value, source) in self._labels.items()
            if label in used and source != name
        ]
        sizes = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
        return f"({sizes})" + (f", with {' and '.join(origins)}" if origins else "")

    def _prefix_hint(self, name: str) -> str:
        if self._labels:  # Other weights were found, so the prefix is right.
            return ""
        found = [
            key.removesuffix(name) for key in self._all_names if f".{key}".endswith(f".{name}")
        ]
        return f"; it exists with prefix={' or '.join(map(repr, found[:3]))}" if found else ""
