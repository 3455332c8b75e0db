"""Looks a call's options up, and checks those that are not arrays."""

cimport cython
from cpython.ref cimport PyObject
from libc.math cimport isfinite
from libc.string cimport memset

from .c_api cimport (
    FA_BFLOAT16, FA_FLOAT16, FA_FLOAT32, FA_FLOAT64, FA_HIGH, FA_HIGHEST, FA_LOW, fa_arithmetic_name,
    fa_default_scale, fa_integer_bits, fa_precision, fa_problem, fa_type,
)
from .python_api cimport PyTuple_GetItem
from .runtime cimport thread_count, whole_number

import os
import sys

import numpy as np

from .. import _arrays

cdef object ndarray = np.ndarray
cdef dict OPTIONS = {
    sys.intern(name.lower()): int(number)
    for name, number in globals()["Option"].__members__.items()
    if number != OPTION_COUNT
}
cdef tuple OPERANDS = ("q", "k", "v")  # a function's locals() hold these beside its options
cdef dict PRECISIONS = {"highest": FA_HIGHEST, "high": FA_HIGH, "low": FA_LOW}


@cython.final
@cython.no_gc
cdef class Options:
    """The values that a call was given, by their `Option`. `owner` keeps them alive."""


cdef int option_number(object name) except -1:
    number = OPTIONS.get(name)
    if number is None:
        raise TypeError(f"{name!r} is not an option of attention")
    return number


cdef Options from_dict(dict given):
    cdef Options options = Options.__new__(Options)
    options.owner = given
    for name, value in given.items():
        if name in OPTIONS or name not in OPERANDS:
            options.values[option_number(name)] = <PyObject *>value
    return options


def option_order(names):
    """Look the names up once, for calls that pass their values as a tuple."""
    return bytes([option_number(name) for name in names])


cdef Options from_tuple(tuple given, bytes order):
    cdef Options options = Options.__new__(Options)
    cdef const unsigned char *numbers = order
    if len(given) != len(order):
        raise TypeError(f"{len(given)} values were given for {len(order)} options")
    options.owner = given
    for i in range(len(given)):
        options.values[numbers[i] % <int>OPTION_COUNT] = PyTuple_GetItem(given, i)
    return options


cdef bint switch(str name, object x) except -1:
    if x is True or x is False or isinstance(x, np.bool_) or (type(x) is int and x in (0, 1)):
        return bool(x)
    raise TypeError(f"{name} must be True or False, not {_arrays.describe(x)}")


cdef double finite_number(str name, object x) except? -1:
    cdef double number = x if type(x) is float else _arrays.as_number(name, x)
    if not isfinite(number):
        raise ValueError(f"{name} must be a finite number, not {number}")
    return number


cdef bint tokens_first(object layout) except -1:
    if layout is "HLD":  # the usual case, told quickly
        return False
    if not isinstance(layout, str) or (layout != "HLD" and layout != "LHD"):
        raise ValueError(f"layout must be 'HLD' or 'LHD', not {layout!r}")
    return layout == "LHD"


cdef int take_window(fa_problem *c, object window) except -1:
    if isinstance(window, ndarray) and window.ndim == 1:
        window = window.tolist()
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise (ValueError if isinstance(window, (tuple, list)) else TypeError)(
            f"window must be a pair (left, right), not {_arrays.describe(window)}: for a causal "
            "window of n keys, the query's own included, pass (n - 1, 0)"
        )
    sides = [None if x is None else whole_number("each side of window", x) for x in window]
    for side in sides:
        if side is not None and side < 0:
            raise ValueError(f"window is {tuple(window)}, but no side may be negative: None leaves a side open")
    left, right = sides
    c.has_left, c.has_right = left is not None, right is not None
    c.left, c.right = min(left or 0, 2**63 - 1), min(right or 0, 2**63 - 1)


cdef int precision_named(object name) except -1:
    if name is "highest":  # the usual case, told quickly
        return FA_HIGHEST
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"precision must be 'highest', 'high' or 'low', not {name!r}")
    return PRECISIONS[name]


cdef int take_numbers(fa_problem *c, Options options) except -1:
    if options.has(PRECISION):
        c.precision = <fa_precision>precision_named(options.get(PRECISION))
    x = options.get(SCALE)
    c.scale = fa_default_scale(c.features) if x is None else finite_number("scale", x)
    x = options.get(SOFTCAP)
    if x is not None:
        c.softcap = finite_number("softcap", x)
        if c.softcap <= 0:
            raise ValueError(f"softcap must be above 0, or None for no cap, not {x}")
    c.dropout = finite_number("dropout", options.get(DROPOUT)) if options.has(DROPOUT) else 0
    if not 0 <= c.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {c.dropout}")
    x = options.get(SEED)
    if x is not None:
        x = whole_number("seed", x)
        if not 0 <= x < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, not {x}")
        c.seed = x
    elif c.dropout:
        c.seed = int.from_bytes(os.urandom(8))


def check_options(dict given not None):
    """Check the options that are not arrays, as a call would. Arrays are not looked at."""
    cdef Options options = from_dict(given)
    cdef fa_problem c
    memset(&c, 0, sizeof(c))
    c.features = 1
    take_numbers(&c, options)
    if options.get(WINDOW) is not None:
        take_window(&c, options.get(WINDOW))
    if options.has(CAUSAL):
        switch("causal", options.get(CAUSAL))
    if options.has(RETURN_LSE):
        switch("return_lse", options.get(RETURN_LSE))
    if options.has(LAYOUT):
        tokens_first(options.get(LAYOUT))
    if options.get(THREADS) is not None:
        thread_count("threads", options.get(THREADS))


def arithmetic(dtype, precision):
    """Name the products of a long call on the selected kernel set."""
    types = {"float32": FA_FLOAT32, "float64": FA_FLOAT64, "float16": FA_FLOAT16, "bfloat16": FA_BFLOAT16}
    return fa_arithmetic_name(<fa_type>types[dtype], <fa_precision>precision_named(precision)).decode()


def integer_bits(precision):
    """The width of the integers that the selected kernels multiply at a precision; 0 for none."""
    return fa_integer_bits(<fa_precision>precision_named(precision))
