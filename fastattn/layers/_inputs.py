"""Checks and conversions of the arguments that layers are given."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._arrays import as_integer
from .._options import OPTIONS

Floats = NDArray[np.floating[Any]]


def given_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Pick the attention options that are set from a method's ``locals()``."""
    options = {name: x for name, x in arguments.items() if name in OPTIONS and x is not None}
    return options | {"precision": arguments["precision"]}  # None is an error there.


def real_array(name: str, x: Any, *, or_bools: bool = False) -> NDArray[Any]:
    """Return `x` as a NumPy array of real numbers, without a copy where NumPy has its type."""
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, whose mask would be lost; pass a plain array")
    if getattr(x, "requires_grad", False):
        raise TypeError(
            f"{name} needs gradients, but layers are for inference: "
            f"pass {name}.detach(), or train with fastattn.torch"
        )
    try:
        if hasattr(x, "float") and str(x.dtype) == "torch.bfloat16":
            x = x.float()
        only_dlpack = hasattr(x, "__dlpack__") and not hasattr(x, "__array__")
        array = np.from_dlpack(x) if only_dlpack else np.asarray(x)
    except (TypeError, ValueError, RuntimeError, BufferError) as error:
        raise TypeError(f"{name} must be a CPU array of real numbers: {error}") from error
    if array.dtype.kind not in ("fiub" if or_bools else "fiu") and array.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def detached(x: Any) -> Any:
    """Return a tensor without its gradients, for arguments that no gradient is expected of."""
    return x.detach() if getattr(x, "requires_grad", False) else x


def sequences(name: str, x: Any, width: int | None, dtype: np.dtype[Any]) -> Floats:
    """Return `x` as a C-contiguous (..., length, width) array of `dtype`."""
    array = real_array(name, x)
    if array.ndim < 2 or (width is not None and array.shape[-1] != width):
        wanted = f"(..., length, {width or 'features'})"
        raise ValueError(f"{name} has shape {array.shape}, but must be {wanted}")
    return np.require(array, dtype, ("C", "A"))


def feature_maps(x: Any, channels: int, axes: range, dtype: np.dtype[Any]) -> Floats:
    """Return `x` as a (batch, channels, *positions) array whose position axes number in `axes`."""
    array = real_array("x", x)
    if array.ndim - 2 not in axes or array.shape[1] != channels:
        positions = ("length", "height, width", "time, height, width")
        wanted = " or ".join(f"(batch, {channels}, {positions[n - 1]})" for n in axes)
        raise ValueError(f"x has shape {array.shape}, but must be {wanted}")
    if 0 in array.shape[2:]:
        raise ValueError(f"x has shape {array.shape}, but must have at least one position")
    return np.require(array, dtype, ("C", "A"))


def batch_shape(**arrays: Floats) -> tuple[int, ...]:
    """Return the broadcast of the batch axes of (..., length, width) arrays."""
    try:
        return np.broadcast_shapes(*(x.shape[:-2] for x in arrays.values()))
    except ValueError:
        shapes = " and ".join(f"{name} {x.shape}" for name, x in arrays.items())
        raise ValueError(f"the batch axes of {shapes} must broadcast") from None


def integer(name: str, value: Any, least: int) -> int:
    number = as_integer(name, value)
    if number < least:
        raise ValueError(f"{name} must be at least {least}, not {number}")
    return number


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def epsilon(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, numbers.Real):
        raise TypeError(f"eps must be a number, not {eps!r}")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps must be finite and at least 0, not {eps}")
    return float(eps)
