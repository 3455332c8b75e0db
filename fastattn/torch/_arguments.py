"""Brings a caller's options to the types of the operator's schema.

The extension judges every value. One that already has its type waits for the call to be judged, so
that the compiler can trace this file; any other is judged here, before it is converted.
"""

from __future__ import annotations

from collections.abc import Callable
from numbers import Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import _core
from .._biases import StructuredBias
from .._mask import Mask
from .._options import DEFAULTS, OPTIONS
from ._kernel import Options

_LARGEST = 2**63 - 1


def check_inputs(q: object, k: object, v: object) -> None:
    """Refuse q, k or v if it is not a tensor."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        name, x = next(p for p in (("q", q), ("k", k), ("v", v)) if not isinstance(p[1], Tensor))
        raise TypeError(
            f"{name} must be a torch.Tensor, not {type(x).__name__}: "
            "fastattn.attention takes other arrays"
        )


def convert(given: Options) -> Options:
    """Return the options that are set."""
    options = {}
    for name, value in given.items():
        if value is not DEFAULTS.get(name):
            options[name] = _CONVERTERS[name](name, value)
    if options.get("dropout") == 0:
        del options["dropout"]
    return options


def flag(name: str, value: Any) -> bool:
    """Convert an option that is True or False."""
    if type(value) is not bool and not _is_int64(value, 0, 1):
        _core.check_options({name: value})
    return bool(value)


def _is_int64(value: Any, low: int = -_LARGEST - 1, high: int = _LARGEST) -> bool:
    return isinstance(value, torch.SymInt) or (type(value) is int and low <= value <= high)


def _tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, (list, tuple, Real)):
        raise TypeError(
            f"{name} must be a torch.Tensor, a number or a list, not {type(value).__name__}"
        )
    try:
        x = torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be a tensor or a regular list of numbers: {error}") from None
    return torch.tensor(value, dtype=torch.float64, device="cpu") if x.is_floating_point() else x


def _mask(name: str, value: Any) -> Any:
    return value if isinstance(value, Mask) else _tensor(name, value)


def _bias(name: str, value: Any) -> Any:
    return value if isinstance(value, StructuredBias) else _tensor(name, value)


def _real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if not (_is_int64(value) or isinstance(value, torch.SymFloat)):
        _core.check_options({name: value})
    return float(value)


def _threads(name: str, value: Any) -> Any:
    if _is_int64(value):
        return value
    _core.check_options({name: value})
    return min(int(value), _LARGEST)


def _seed(name: str, value: Any) -> Any:
    if _is_int64(value, 0, 2**64 - 1):
        return value
    _core.check_options({name: value})
    return int(value)


def _offset(name: str, value: Any) -> Any:
    if _is_int64(value):
        return value
    if isinstance(value, (Tensor, list, tuple, np.ndarray)):
        return _tensor(name, value)
    return _core.integers(name, value).tolist()


def _window(name: str, value: Any) -> tuple[Any, Any]:
    is_pair = isinstance(value, (tuple, list)) and len(value) == 2
    if is_pair and all(side is None or _is_int64(side) for side in value):
        return value[0], value[1]
    _core.check_options({name: value})
    left, right = (None if side is None else min(int(side), _LARGEST) for side in value)
    return left, right


def _word(name: str, value: Any) -> str:
    if type(value) is not str:
        _core.check_options({name: value})
    return value  # type: ignore[no-any-return]


_BY_KIND = {"flag": flag, "real": _real, "window": _window, "word": _word, "array": _tensor}
_CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    **{name: _BY_KIND[x.kind] for name, x in OPTIONS.items() if x.kind in _BY_KIND},
    **{"mask": _mask, "bias": _bias, "q_offset": _offset, "seed": _seed, "threads": _threads},
    **{"cu_seqlens_q": _tensor, "cu_seqlens_k": _tensor},
}
