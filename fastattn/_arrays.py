"""The slow, rare conversions and checks that the extension leaves to Python."""

from __future__ import annotations

import math
import numbers
import reprlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

_Integers = NDArray[np.int64]
_CPU_DEVICES = (1, 3)  # DLPack's codes for ordinary and for pinned memory


def describe(x: object) -> str:
    return f"an array of shape {x.shape}" if isinstance(x, np.ndarray) else reprlib.repr(x)


def not_on_cpu(name: str) -> TypeError:
    return TypeError(f"{name} must be a CPU array, but is on another device: pass {name}.cpu()")


def unsupported_type(name: str, given: object) -> TypeError:
    return TypeError(
        f"{name} must hold real numbers (float32, float64, float16, bfloat16 or integers), "
        f"not {given}"
    )


def bfloat16() -> np.dtype[Any]:
    try:
        import ml_dtypes
    except ImportError as error:
        raise ImportError(
            "a bfloat16 array needs ml_dtypes: pip install ml_dtypes, or our extra [bfloat16]"
        ) from error
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def loaded_class(module: str, name: str) -> Any:
    """Return a class for `isinstance` without importing it, or () while it has no instances.

    Another thread may be importing the module, which is then in `sys.modules` but incomplete.
    """
    return getattr(sys.modules.get(module), name, ())


def export(name: str, x: Any) -> object:
    """Return the DLPack capsule of an array from another library, or else a NumPy array."""
    if isinstance(x, loaded_class("torch", "Tensor")):
        x = _plain_tensor(name, x, sys.modules["torch"])
    try:
        if not hasattr(x, "__dlpack_device__") or x.__dlpack_device__()[0] in _CPU_DEVICES:
            try:
                capsule = x.__dlpack__(max_version=(1, 0))
            except TypeError:
                capsule = x.__dlpack__()
            if type(capsule) is np.ndarray:
                raise TypeError("__dlpack__() gave an array, not a capsule")
            return capsule
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        if isinstance(error, BufferError) and isinstance(x, loaded_class("jax", "Array")):
            return _gathered(name, x)
        raise TypeError(f"{name} cannot be read through DLPack: {error}") from error
    raise not_on_cpu(name)


def _gathered(name: str, x: Any) -> NDArray[Any]:
    """Read a JAX array that lies on several devices, which DLPack cannot describe."""
    if any(device.platform != "cpu" for device in x.devices()):
        raise not_on_cpu(name)
    array = as_numpy(name, x).view()
    array.flags.writeable = False  # so that it is refused as `out`
    return array


def _plain_tensor(name: str, x: Any, torch: Any) -> Any:
    # A subclass that handles operators itself, such as CausalBias, need not mean what it stores.
    kind = type(x)
    if kind not in (torch.Tensor, torch.nn.Parameter) and any(
        "__torch_dispatch__" in vars(base) or "__torch_function__" in vars(base)
        for base in kind.__mro__[: kind.__mro__.index(torch.Tensor)]
        if base is not torch.nn.Parameter
    ):
        raise TypeError(
            f"{name} is a {kind.__name__}, but must be an ordinary tensor; "
            "for a causal rule, pass causal=True and q_offset"
        )
    if x.requires_grad:
        raise TypeError(f"{name} needs gradients: use fastattn.torch, or pass {name}.detach()")
    if not x.is_cpu:
        raise not_on_cpu(name)
    return x.resolve_neg()  # DLPack cannot carry a lazy negation


def as_numpy(name: str, x: object) -> NDArray[Any]:
    """Return a plain array of a supported type, in the machine's byte order."""
    if isinstance(x, loaded_class("numpy.ma.core", "MaskedArray")):
        raise TypeError(
            f"{name} is a masked array, whose mask would be ignored: "
            "pass its data, and hide keys with the mask argument"
        )
    try:
        array = np.asarray(x)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"{name} must be an array, not {describe(x)}: {error}") from error
    dtype = array.dtype
    if dtype.kind == "O" and not array.ndim:
        raise TypeError(f"{name} must be an array, not {describe(x)}")
    if dtype.kind not in "biu" and dtype.char not in "efd" and dtype.name != "bfloat16":
        raise unsupported_type(name, dtype)
    if dtype.isnative:
        return array
    return _convert(array, lambda part: part.astype(dtype.newbyteorder()))


def _distinct(x: NDArray[Any]) -> NDArray[Any]:
    """Keep one entry of each axis that is broadcast."""
    part: NDArray[Any] = x[(*(slice(None) if stride else slice(1) for stride in x.strides), ...)]
    return part


def _convert(x: NDArray[Any], how: Callable[[NDArray[Any]], NDArray[Any]]) -> NDArray[Any]:
    """Convert without expanding the axes that are broadcast."""
    return np.broadcast_to(how(_distinct(x)), x.shape)


def as_float64(x: NDArray[Any]) -> NDArray[np.float64]:
    return _convert(x, lambda part: part.astype(np.float64))


def as_bool(name: str, x: NDArray[Any]) -> NDArray[np.bool_]:
    def convert(part: NDArray[Any]) -> NDArray[np.bool_]:
        check_range(name, part, 1)
        return part.astype(bool)

    return _convert(x, convert)


def check_int64(name: str, x: object) -> None:
    """Refuse Python integers that NumPy would turn into floats or objects."""
    for item in x if isinstance(x, list | tuple) else (x,):
        if isinstance(item, int) and not -(2**63) <= item < 2**63:
            raise ValueError(f"{name} must fit in 64 bits, but holds {item}")


def as_int64(name: str, x: NDArray[Any]) -> _Integers:
    if x.size and x.dtype.kind not in "iu":
        raise TypeError(f"{name} must hold integers, not {x.dtype}")
    if x.size and x.dtype == np.uint64:
        check_int64(name, int(x.max()))
    return x.astype(np.int64, order="C")


def as_broadcast_int64(name: str, x: NDArray[Any]) -> _Integers:
    return _convert(x, lambda part: as_int64(name, part))


def as_integer(name: str, x: object) -> int:
    if isinstance(x, bool) or not isinstance(x, numbers.Integral):
        raise TypeError(f"{name} must be an integer, not {describe(x)}")
    return int(x)


def as_number(name: str, x: Any) -> float:
    """Accept a real number of any library, or an array of no axes that holds one."""
    if getattr(x, "requires_grad", False):
        raise TypeError(f"{name} gets no gradient, so it must be a plain number")
    number = x.item() if getattr(x, "shape", None) == () and hasattr(x, "item") else x
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise TypeError(f"{name} must be a real number, not {describe(x)}")
    try:
        return float(number)
    except OverflowError:
        return math.inf


def check_range(name: str, x: NDArray[Any] | int, most: int) -> None:
    values = _distinct(np.asarray(x))
    for value in (values.min(), values.max()) if values.size else ():
        if not 0 <= value <= most:
            raise ValueError(f"{name} holds {value}, but its values must be from 0 to {most}")


def boundaries(name: str, x: _Integers, tokens: int) -> _Integers:
    if x.ndim != 1 or not x.size:
        raise ValueError(f"{name} has shape {x.shape}, but must be (sequences + 1,)")
    if x[0] != 0 or x[-1] != tokens:
        raise ValueError(
            f"{name} runs from {x[0]} to {x[-1]}, but must run from 0 to the token count, {tokens}"
        )
    falls = x[1:] < x[:-1]
    if falls.any():
        at = int(falls.argmax())
        raise ValueError(
            f"{name} falls from {x[at]} to {x[at + 1]}, but must be a running total of lengths"
        )
    return x


def sliced(name: str, part: slice, size: int) -> range:
    try:
        return range(size)[part]
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} is {part}, but {error}") from None


def indices(name: str, x: _Integers, size: int) -> _Integers:
    """Check indices into an axis, and count the negative ones from its end."""
    if x.ndim != 1:
        raise ValueError(f"{name} has shape {x.shape}, but must be a sequence of indices")
    outside = (x < -size) | (x >= size)
    if outside.any():
        raise ValueError(f"{name} holds {x[outside][0]}, but there are only {size} to pick from")
    return np.where(x < 0, x + size, x)


def check_writable_in_place(name: str, x: Any) -> None:
    """Refuse what would be converted on the way in, so that only a copy would be written."""
    if isinstance(x, np.ndarray):
        if not x.dtype.isnative:
            raise TypeError(f"{name} is {x.dtype}, but must be in the machine's byte order")
    elif not hasattr(x, "__dlpack__") or (hasattr(x, "is_neg") and x.is_neg()):
        raise TypeError(f"{name} must be a writable array, not {describe(x)}")


def share_memory(a: NDArray[Any], b: NDArray[Any]) -> bool:
    """Tell exactly where that is quick, and otherwise say yes."""
    return bool(np.may_share_memory(a, b, max_work=100_000))  # type: ignore[arg-type,unused-ignore]
