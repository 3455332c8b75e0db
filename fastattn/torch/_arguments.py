"""Brings a caller's options to the types of the operator's schema. The extension checks values."""

from __future__ import annotations

from collections.abc import Callable
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._kernel import Options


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
        if value is not _DEFAULTS.get(name):
            converter: Callable[[str, Any], Any] = _CONVERTERS.get(name, _tensor)
            options[name] = converter(name, value)
    if options.get("dropout") == 0:
        del options["dropout"]
    return options


def _tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if not isinstance(value, list | tuple | Real):
        raise TypeError(
            f"{name} must be a torch.Tensor, a number or a list, not {type(value).__name__}"
        )
    try:
        x = torch.tensor(value, device="cpu")
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        raise ValueError(f"{name} must be a tensor or a regular list of numbers: {error}") from None
    return torch.tensor(value, dtype=torch.float64, device="cpu") if x.is_floating_point() else x


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def _real(name: str, value: Any) -> float:
    if type(value) is float:
        return value
    if isinstance(value, bool) or not isinstance(value, Real | torch.SymFloat):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return float(value)


def _integer(name: str, value: Any, low: int = -(2**63), high: int = 2**63 - 1) -> Any:
    if isinstance(value, torch.SymInt):
        return value
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, Integral):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        value = int(value)
    if not low <= value <= high:
        raise ValueError(f"{name} must be in {low}..{high}, not {value}")
    return value


def _seed(name: str, value: Any) -> Any:
    return _integer(name, value, 0, 2**64 - 1)


def _offset(name: str, value: Any) -> Any:
    is_array = isinstance(value, Tensor | list | tuple | np.ndarray)
    return _tensor(name, value) if is_array else _integer(name, value)


def _window(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) or len(value) != 2:
        raise TypeError(
            f"window must be a pair (left, right), not {value!r}: "
            "(W - 1, 0) keeps a query's own key and the W - 1 before it"
        )
    left, right = (None if side is None else _integer(name, side) for side in value)
    return left, right


def _layout(name: str, value: Any) -> str:
    if not isinstance(value, str) or value not in ("HLD", "LHD"):
        raise ValueError(f"layout must be 'HLD' or 'LHD', not {value!r}")
    return value


_DEFAULTS: Options = {"causal": False, "dropout": 0.0, "layout": "HLD"}
_CONVERTERS: dict[str, Callable[[str, Any], Any]] = {
    "causal": _flag,
    "scale": _real,
    "window": _window,
    "q_offset": _offset,
    "softcap": _real,
    "dropout": _real,
    "seed": _seed,
    "layout": _layout,
    "threads": _integer,
}
