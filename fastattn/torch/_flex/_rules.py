"""PyTorch's functions, in the operations of csrc/program/operations.h.

A rule has the parameters of its function. Its tensors arrive as `Scalar`s, already of the type in
which PyTorch computes, and a rule that cannot serve its other arguments raises `TypeError`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch

from .._program import DIVIDED_BY_ZERO, Instruction


class Code:
    """A program as it is written. Equal instructions are one."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self._places: dict[tuple[object, ...], int] = {}

    def emit(self, name: str, *operands: Scalar | float, detail: float = 0) -> Scalar:
        """Return the value of an instruction."""
        places = tuple(self.scalar(x).place for x in operands)
        place = self._places.setdefault((name, places, repr(detail)), len(self.instructions))
        if place == len(self.instructions):
            self.instructions.append((name, places, detail))
        return Scalar(self, place)

    def scalar(self, x: Scalar | float) -> Scalar:
        """Return a value, which for a number is a constant."""
        return x if isinstance(x, Scalar) else self.emit("constant", detail=float(x))


def _operator(name: str, swapped: bool = False) -> Callable[[Scalar, Any], Scalar]:
    return lambda a, b: a.code.emit(name, b, a) if swapped else a.code.emit(name, a, b)


class Scalar:
    """One number for each pair."""

    def __init__(self, code: Code, place: int) -> None:
        self.code, self.place = code, place

    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply")
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", True)

    def __neg__(self) -> Scalar:
        return self * -1


def op(name: str, *operands: Any, detail: float = 0) -> Scalar:
    """Emit an instruction, at least one of whose operands is a `Scalar`."""
    for x in operands:
        if isinstance(x, Scalar):
            return x.code.emit(name, *operands, detail=detail)
    raise TypeError(name)


def _unary(name: str) -> Callable[..., Scalar]:
    return lambda input: op(name, input)


def _binary(name: str, swapped: bool = False) -> Callable[..., Scalar]:
    return lambda input, other: op(name, other, input) if swapped else op(name, input, other)


def _only(condition: bool, result: Scalar) -> Scalar:
    if not condition:
        raise TypeError
    return result


def _times(alpha: float, x: Any) -> Any:
    return x if alpha == 1 else x * alpha


def _clamp(input: Scalar, min: Any = None, max: Any = None) -> Scalar:
    x = input if min is None else op("at_least", input, min)
    return x if max is None else op("at_most", x, max)


def _power(input: Scalar, exponent: Any) -> Scalar:
    if isinstance(exponent, Scalar) or not (abs(exponent) == 0.5 or abs(exponent) in range(1, 9)):
        raise TypeError
    if exponent < 0:
        return 1 / _power(input, -exponent)
    if exponent in (0.5, 1):
        return input if exponent == 1 else op("sqrt", input)
    half = _power(input, exponent // 2)
    return half * half * input if exponent % 2 else half * half


def _gelu(input: Scalar, approximate: str = "none") -> Scalar:
    if approximate == "none":
        return op("gelu", input)
    inner = input * (input * input * 0.044715 + 1) * (2 * math.sqrt(2 / math.pi))
    return input * op("sigmoid", inner)  # (1 + tanh x) / 2 is the sigmoid of 2 x


def _softplus(input: Scalar, beta: float = 1, threshold: float = 20) -> Scalar:
    x = _times(beta, input)
    soft = _times(1 / beta, op("log1p", op("exp", op("at_most", x, threshold))))
    return op("select", input, soft, op("less", threshold, x))


def _leaky_relu(input: Scalar, negative_slope: float = 0.01, inplace: bool = False) -> Scalar:
    low = input * negative_slope if negative_slope else 0
    return _only(not inplace, op("select", low, input, op("less_equal", input, 0)))


def _quotient(a: Any, b: Any, rounding: str) -> Scalar:
    """Of two integers. Each is so small that rounding the quotient cannot make it whole."""
    if isinstance(b, Scalar) or b == 0:
        size = op("absolute", (a if isinstance(a, Scalar) else b).code.scalar(b))
        op("check", size, 1, math.inf, detail=DIVIDED_BY_ZERO)
    return op({"floor": "floor", "trunc": "truncate"}[rounding], a / b)


def _named(rules: dict[str, Any]) -> dict[str, Callable[..., Any]]:
    return {name: rule for names, rule in rules.items() for name in names.split()}


#: Their operands have their common type, and the result is a bool.
COMPARISONS = _named(
    {
        "lt less __lt__": _binary("less"),
        "le less_equal __le__": _binary("less_equal"),
        "gt greater __gt__": _binary("less", True),
        "ge greater_equal __ge__": _binary("less_equal", True),
        "eq __eq__": _binary("equal"),
        "ne not_equal __ne__": _binary("not_equal"),
    }
)

_SELECTIONS: dict[str, Any] = {
    "where": lambda condition, input, other: op("select", input, other, condition),
    "masked_fill": lambda input, mask, value: op("select", value, input, mask),
    "maximum": _binary("maximum"),
    "minimum": _binary("minimum"),
    "max": lambda input, other: _only(isinstance(other, Scalar), op("maximum", input, other)),
    "min": lambda input, other: _only(isinstance(other, Scalar), op("minimum", input, other)),
}

_ARITHMETIC: dict[str, Any] = _SELECTIONS | {
    "add": lambda input, other, *, alpha=1: input + _times(alpha, other),
    "sub subtract": lambda input, other, *, alpha=1: input - _times(alpha, other),
    "__rsub__ rsub": lambda input, other: other - input,
    "mul multiply": lambda input, other: input * other,
    "neg negative": lambda input: -input,
    "abs absolute": _unary("absolute"),
    "sign sgn": _unary("sign"),
    "square": lambda input: input * input,
    "pow __pow__": _power,
    "clamp clip": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min),
    "clamp_max": lambda input, max: _clamp(input, None, max),
    "relu": lambda input, inplace=False: _leaky_relu(input, 0, inplace),
}

# The other rules go by the type of the result, which their operands have too.
FOR_BOOLS = _named(
    _SELECTIONS
    | {
        "__and__ __rand__ __iand__ bitwise_and logical_and mul": _binary("multiply"),
        "__or__ __ror__ __ior__ bitwise_or logical_or": _binary("maximum"),
        "__xor__ __rxor__ __ixor__ bitwise_xor logical_xor": _binary("not_equal"),
        "__invert__ bitwise_not logical_not": lambda input: 1 - input,
    }
)

FOR_INTEGERS = _named(
    _ARITHMETIC
    | {
        "div divide": lambda input, other, *, rounding_mode: _quotient(input, other, rounding_mode),
        "__floordiv__ floor_divide": lambda input, other: _quotient(input, other, "floor"),
        "__rfloordiv__": lambda input, other: _quotient(other, input, "floor"),
        "remainder __mod__": lambda input, other: input - _quotient(input, other, "floor") * other,
        "__rmod__": lambda input, other: other - _quotient(other, input, "floor") * input,
        "fmod": lambda input, other: input - _quotient(input, other, "trunc") * other,
    }
)

FOR_FLOATS = _named(
    _ARITHMETIC
    | {name: _unary(name) for name in ("exp", "log", "log1p", "sqrt", "tanh", "floor", "round")}
    | {
        "div divide true_divide": lambda input, other, *, rounding_mode=None: _only(
            rounding_mode is None, input / other
        ),
        "__rdiv__ __rtruediv__": lambda input, other: other / input,
        "reciprocal": lambda input: 1 / input,
        "rsqrt": lambda input: 1 / op("sqrt", input),
        "exp2": lambda input: op("exp", input * math.log(2)),
        "log2": lambda input: op("log", input) * (1 / math.log(2)),
        "log10": lambda input: op("log", input) * (1 / math.log(10)),
        "trunc": _unary("truncate"),
        "ceil": lambda input: -op("floor", -input),
        "lerp": lambda input, end, weight: input + (end - input) * weight,
        "sigmoid special_expit": _unary("sigmoid"),
        "silu": lambda input, inplace=False: _only(not inplace, input * op("sigmoid", input)),
        "log_sigmoid": lambda input: (
            op("minimum", input, 0) - op("log1p", op("exp", -op("absolute", input)))
        ),
        "gelu": _gelu,
        "softplus": _softplus,
        "leaky_relu": _leaky_relu,
    }
)

BY_TYPE = (
    dict.fromkeys((torch.float64, torch.float32, torch.float16, torch.bfloat16), FOR_FLOATS)
    | dict.fromkeys((torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8), FOR_INTEGERS)
    | {torch.bool: FOR_BOOLS}
)
