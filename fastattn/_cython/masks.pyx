"""Checks the masks and the bias of a call."""

from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from .arrays cimport Array, OTHER_INTEGER, allocate, read
from .c_api cimport FA_BOOL, FA_GRID_BIAS, FA_RELATIVE_BIAS, fa_array, fa_bias_kind, fa_structure
from .options cimport BIAS, KEY_MASK, MASK, Options
from .problem cimport HEADLESS, Problem

import numpy as np

from .. import _arrays
from .._biases import RelativeBias, StructuredBias
from .._mask_lines import StoredMask, to_dense

cdef object ndarray = np.ndarray
cdef tuple BIAS_PARTS = (("bias",), ("bias.table",), ("bias.by_row", "bias.by_column"))
cdef int64_t MOST_MASK_KEYS = 2**31 - 1


cdef tuple bias_parts(fa_bias_kind kind):
    """The names of the inputs that a bias is made of."""
    return BIAS_PARTS[<int>kind]


cdef fa_structure *structure_of(Problem p) except NULL:
    """The problem's structure, which is made on first use and lives among its inputs."""
    cdef Array memory
    if not p.c.structure:
        p.inputs["structure"] = memory = allocate((sizeof(fa_structure),), FA_BOOL, False)
        memset(memory.data, 0, sizeof(fa_structure))
        p.c.structure = <fa_structure *>memory.data
    return <fa_structure *>p.c.structure


cdef Array view_axes(Array a, list axes):
    """View only these axes. The others are held at index 0."""
    cdef Array view = Array.__new__(Array)
    view.owner, view.data, view.kind, view.itemsize, view.ndim = a, a.data, a.kind, a.itemsize, len(axes)
    for i in range(view.ndim):
        view.sizes[i], view.strides[i] = a.sizes[<int>axes[i]], a.strides[<int>axes[i]]
    return view


cdef bint fits_shape(Array rows, tuple shape) except -1:
    for i in range(rows.ndim - 1):
        if rows.sizes[i] != 1 and shape[i] != rows.sizes[i]:
            return False
    return True


cdef int take_lines(Problem p, object mask) except -1:
    """Take a Mask. The kernels clamp what its arrays hold, so only their shapes are checked."""
    given_rows, given_words, shape = mask._parts()
    cdef Array rows = read("mask", given_rows), words = read("mask", given_words)
    if not (
        rows.kind == words.kind == OTHER_INTEGER and rows.itemsize == words.itemsize == 4
        and rows.ndim == len(shape) and rows.size(1) == 3
        and words.ndim == 1 and (words.size(1) < 2 or words.stride(1) == 4) and not <uintptr_t>words.data % 4
        and fits_shape(rows, shape)
        and 0 <= shape[rows.ndim - 1] <= MOST_MASK_KEYS
    ):
        raise ValueError("mask is a damaged Mask")

    axes = list(range(rows.ndim))
    if p.form == HEADLESS and rows.ndim >= 3 and shape[rows.ndim - 3] == 1:
        del axes[rows.ndim - 3]
    while len(axes) > p.c.batch.axes + p.tail() and shape[axes[0]] == 1:
        del axes[0]
    # The entries, seen with the shape of the array that they stand for.
    cdef Array entries = view_axes(rows, axes)
    for i in range(entries.ndim):
        if entries.sizes[i] == 1:
            entries.strides[i] = 0
        entries.sizes[i] = shape[axes[i]]
    cdef fa_array placed
    memset(&placed, 0, sizeof(placed))
    p.broadcast("mask", &placed, entries, True, True, True)
    p.inputs["mask"], p.inputs["the words of mask"] = rows, words

    if entries.size(1) != p.c.keys:  # one bool for each query, which is cheaper as an array
        dense = read("mask", to_dense(rows.numpy(), words.numpy(), 1))
        return p.broadcast("mask", &p.c.masks[0], view_axes(dense, axes), True, True, True)
    cdef fa_structure *structure = structure_of(p)
    placed.column = rows.stride(1)
    structure.entries, structure.words, structure.word_count = placed, <const int *>words.data, words.size(1)


cdef int place_bias_part(Problem p, str name, fa_array *to, Array a) except -1:
    """Describe a part of a structured bias, or its gradient. All its axes but the last broadcast."""
    cdef Array leading = view_axes(a, list(range(a.ndim - 1)))
    p.broadcast(f"{name}[..., 0]", to, leading, True, bias_kind(p) == FA_GRID_BIAS, False)
    del p.inputs[f"{name}[..., 0]"]
    to.row, to.column = a.stride(2) if bias_kind(p) == FA_GRID_BIAS else 0, a.stride(1)
    p.inputs[name] = a


cdef Array read_bias(str name, object x):
    cdef Array a = read(name, x)
    if not a.is_float():
        raise TypeError(
            f"{name} is {a.type_name()}, but must be a float array: pass a bool array as mask, "
            "or convert the numbers to floats"
        )
    return a


cdef int take_structured_bias(Problem p, object bias) except -1:
    cdef fa_structure *structure = structure_of(p)
    cdef Array a
    structure.bias_kind = FA_RELATIVE_BIAS if isinstance(bias, RelativeBias) else FA_GRID_BIAS
    for part, (name, x) in enumerate(zip(bias_parts(structure.bias_kind), bias._parts(), strict=True)):
        a = read_bias(name, x)
        if not a.ndim:
            raise ValueError(f"{name} has shape (), but must have one or more axes")
        place_bias_part(p, name, &structure.parts[<int>part], a)
        structure.widths[<int>part] = a.size(1)
    if structure.bias_kind == FA_RELATIVE_BIAS and a.size(1) % 2 == 0:
        raise ValueError(f"bias.table has shape {a.shape}, but its last axis must have an odd size, 2n + 1")
    if structure.bias_kind == FA_GRID_BIAS and <object>structure.widths[0] * <object>structure.widths[1] != p.c.keys:
        raise p.mismatch("bias.by_row", "bias.by_column", f"the product of their last axes must be the {p.c.keys} keys")


cdef int take_masks(Problem p, Options options) except -1:
    cdef Array a
    x = options.get(MASK)
    if x is not None and type(x) is not ndarray and isinstance(x, StoredMask):
        take_lines(p, x)
    elif x is not None:
        if type(x) is not ndarray and isinstance(x, StructuredBias):
            raise TypeError(f"mask is a {type(x).__name__}, but must be bool: pass it as bias")
        a = read("mask", x)
        if a.kind != FA_BOOL:
            raise TypeError(
                f"mask is {a.type_name()}, but must be bool: pass mask != 0 if 1 keeps a key, "
                "or pass it as bias if it is to be added to the scores"
            )
        p.broadcast("mask", &p.c.masks[0], a, True, True, True)
    x = options.get(KEY_MASK)
    if x is not None:
        a = read("key_mask", x)
        if a.is_float() and not a.is_empty():
            raise TypeError(f"key_mask is {a.type_name()}, but must be bool or 0/1 integers: pass key_mask != 0")
        if a.kind != FA_BOOL:
            a = read("key_mask", _arrays.as_bool("key_mask", a.numpy()))
        p.broadcast("key_mask", &p.c.masks[1], a, False, False, True)
    x = options.get(BIAS)
    if x is None:
        return 0
    if type(x) is not ndarray and isinstance(x, StoredMask):
        raise TypeError("bias is a Mask, but must hold numbers: pass it as mask")
    if type(x) is not ndarray and isinstance(x, StructuredBias):
        return take_structured_bias(p, x)
    p.broadcast("bias", &p.c.bias, read_bias("bias", x), True, True, True)
