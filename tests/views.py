"""Ways to lay the same values out in memory."""

import numpy as np


def stored_as(x, order):
    """Return the same numbers, with their axes in memory in this order, the slowest first."""
    return np.ascontiguousarray(x.transpose(order)).transpose(np.argsort(order))


def _reversed(x):
    return np.flip(np.flip(x).copy())


def _spaced(x, steps):
    """Leave NaN, or True, between the elements: a wrong stride cannot go unseen."""
    store = np.full([n * step + 1 for n, step in zip(x.shape, steps, strict=True)], 1, x.dtype)
    if x.dtype.kind not in "biu":
        store[...] = np.nan
    view = store[(*(slice(1, None, step) for step in steps), ...)]
    view[...] = x
    return view


def _odd_offset(x):
    view = np.ndarray(x.shape, x.dtype, np.zeros(x.nbytes + 1, np.uint8), offset=1)
    view[...] = x
    return view


def _odd_stride(x):
    view = np.zeros(x.shape, [("value", x.dtype), ("gap", np.uint8)])["value"]
    view[...] = x
    return view


def _read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


IN_PLACE = {
    "contiguous": np.copy,
    "reversed": lambda x: _reversed(x) if x.ndim else x,
    "reversed rows": lambda x: x[..., ::-1, :].copy()[..., ::-1, :] if x.ndim > 1 else x,
    "fortran": lambda x: x.copy(order="F"),
    "padded rows": lambda x: _spaced(x, [1] * x.ndim),
    "strided last axis": lambda x: _spaced(x, [1] * (x.ndim - 1) + [3]) if x.ndim else x,
    "read-only": _read_only,
}
COPIED = {
    "odd offset": _odd_offset,
    "odd stride": _odd_stride,
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()) if x.dtype.kind == "f" else x,
}
VIEWS = IN_PLACE | COPIED
