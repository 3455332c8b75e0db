"""Checks the shapes of a call and describes it to C."""

cimport cython
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .arrays cimport (
    Array, as_tuple, integers, may_overlap, may_overlap_itself, name_of, operand, place_batch, read,
)
from .c_api cimport FA_FLOAT32, FA_FLOAT64, FA_MAX_AXES, FA_MAX_DIMS, FA_MAX_FEATURES, fa_array, fa_problem
from .python_api cimport PyCapsule_IsValid

import numpy as np

from .. import _arrays


cdef int promote(int a, int b) noexcept:
    return a if a == b else FA_FLOAT64 if FA_FLOAT64 in (a, b) else FA_FLOAT32


@cython.final
@cython.no_gc
cdef class Problem:
    cdef void place(self, fa_array *to, Array a, bint has_columns) noexcept:
        """Describe an array that is laid out like q, or like q without its last axis."""
        cdef int missing = not has_columns, ndim = a.ndim + missing
        place_batch(to, &self.c.batch, a, self.tail() - missing)
        to.head = a.stride(self.head_axis(ndim) - missing)
        to.row = a.stride(self.token_axis(ndim) - missing)
        to.column = a.stride(1) if has_columns else 0

    cdef Array take_operand(self, str name, object x):
        cdef Array a = operand(name, x)
        if a.ndim < 2 or (self.form == PACKED and a.ndim != 3) or a.ndim - self.tail() > FA_MAX_AXES:
            axes = ("(..., heads, tokens, features)", "(..., tokens, heads, features)",
                    "(..., tokens, features)", "(tokens, heads, features)")[<int>self.form]
            raise ValueError(f"{name} has shape {a.shape}, but must be {axes}")
        if not 1 <= a.size(1) <= FA_MAX_FEATURES:
            raise ValueError(
                f"{name} has shape {a.shape}, but its last axis must have a size from 1 to {FA_MAX_FEATURES}"
            )
        self.inputs[name] = a
        return a

    cdef object mismatch(self, str first, str second, str rule):
        return ValueError(
            f"{first} has shape {self.inputs[first].shape} and {second} has shape "
            f"{self.inputs[second].shape}, but {rule}"
        )

    cdef int take_operands(self, q_given, k_given, v_given, bint has_values) except -1:
        cdef fa_problem *c = &self.c
        self.inputs = {}
        cdef Array q = self.take_operand("q", q_given), k = self.take_operand("k", k_given)
        cdef Array v = self.take_operand("v", v_given) if has_values else k
        self.ndim, self.kind = max(q.ndim, k.ndim, v.ndim), promote(promote(q.kind, k.kind), v.kind)
        c.arithmetic = FA_FLOAT64 if self.kind == FA_FLOAT64 else FA_FLOAT32
        c.heads, c.queries = q.size(self.head_axis(q.ndim)), q.size(self.token_axis(q.ndim))
        c.kv_heads, c.keys = k.size(self.head_axis(k.ndim)), k.size(self.token_axis(k.ndim))
        c.features, c.value_features = q.size(1), v.size(1) if has_values else 0
        if k.size(1) != c.features:
            raise self.mismatch("q", "k", "their last axes must be equal")
        if v.size(self.token_axis(v.ndim)) != c.keys:
            raise self.mismatch("k", "v", "they must hold the same number of tokens")
        if v.size(self.head_axis(v.ndim)) != c.kv_heads:
            raise self.mismatch("k", "v", "they must have the same number of heads")
        if c.heads % c.kv_heads if c.kv_heads else c.heads:
            raise self.mismatch("q", "k", f"the {c.kv_heads} heads of k must divide the {c.heads} of q")

        cdef int back
        cdef int64_t size
        c.batch.axes = max(self.ndim - self.tail(), 0)
        for axis in range(c.batch.axes):
            back = self.ndim - axis
            size = q.size(back) if q.size(back) != 1 else k.size(back) if k.size(back) != 1 else v.size(back)
            if k.size(back) != 1 and k.size(back) != size:
                raise self.mismatch("q", "k", "their batch axes must broadcast")
            if v.size(back) != 1 and v.size(back) != size:
                raise self.mismatch("k" if k.size(back) == size else "q", "v", "their batch axes must broadcast")
            c.batch.sizes[axis] = size
        self.place(&c.q, q, True)
        self.place(&c.k, k, True)
        if has_values:
            self.place(&c.v, v, True)

    cdef int take_boundaries(self, for_queries, for_keys) except -1:
        """Make each packed sequence a batch entry. The copies cannot change under the kernels."""
        queries = _arrays.boundaries("cu_seqlens_q", integers("cu_seqlens_q", for_queries), self.c.queries)
        name = "cu_seqlens_k" if for_keys is not None else "cu_seqlens_k, which defaults to cu_seqlens_q,"
        keys = _arrays.boundaries(name, queries if for_keys is None else integers(name, for_keys), self.c.keys)
        if len(keys) != len(queries):
            raise ValueError(f"cu_seqlens_k has {len(keys)} entries, but must have {len(queries)}, like cu_seqlens_q")
        self.c.batch.axes, self.c.batch.sizes[0] = 1, len(queries) - 1
        self.c.query_starts = self.hold_integers("cu_seqlens_q", queries)
        self.c.key_starts = self.hold_integers("cu_seqlens_k", keys)

    cdef const int64_t *hold_integers(self, str name, object dense) except NULL:
        cdef Array a = read(name, dense)
        self.inputs[name] = a
        return <const int64_t *>a.data

    cdef tuple shape_with(self, int64_t columns):
        """The result's shape with another last axis, or without one if `columns` is 0."""
        cdef int64_t sizes[FA_MAX_DIMS]
        cdef int heads = self.head_axis(self.ndim)
        memcpy(sizes, self.c.batch.sizes, sizeof(self.c.batch.sizes))
        sizes[self.ndim - 1], sizes[self.ndim - self.token_axis(self.ndim)] = columns, self.c.queries
        if heads:
            sizes[self.ndim - heads] = self.c.heads
        return as_tuple(sizes, self.ndim - (not columns))

    cdef int broadcast(self, str name, fa_array *to, Array a, bint by_head, bint by_query, bint by_key) except -1:
        """Describe an option that broadcasts to the batch axes and then to some of (H, L, S)."""
        cdef int64_t wanted[FA_MAX_DIMS]
        cdef int count = self.c.batch.axes
        memcpy(wanted, self.c.batch.sizes, sizeof(self.c.batch.sizes))
        by_head = by_head and self.form != HEADLESS
        if by_head:
            wanted[count], count = self.c.heads, count + 1
        if by_query:
            wanted[count], count = self.c.queries, count + 1
        if by_key:
            wanted[count], count = self.c.keys, count + 1
        cdef int back
        for back in range(1, a.ndim + 1):
            if back > count or (a.size(back) != 1 and a.size(back) != wanted[count - back]):
                axes = ["..."] + ["H"] * by_head + ["L"] * by_query + ["S"] * by_key
                raise ValueError(
                    f"{name} has shape {a.shape}, but must broadcast to "
                    f"{'(' + ', '.join(axes) + ') =' if len(axes) > 1 else 'the batch axes,'} "
                    f"{as_tuple(wanted, count)}"
                )
        place_batch(to, &self.c.batch, a, count - self.c.batch.axes)
        to.column = a.stride(1) if by_key else 0
        to.row = a.stride(2) if by_query else 0
        to.head = a.stride(count - self.c.batch.axes) if by_head else 0
        self.inputs[name] = a

    cdef Array take_result(self, str name, object x, tuple shape, int kind):
        """Check an array that the kernels will write to."""
        cdef Array a = read(name, x)
        if a.read_only:
            raise ValueError(f"{name} is read-only, but must be a writable array")
        if not a.has_shape(shape):
            raise ValueError(f"{name} has shape {a.shape}, but must have shape {shape}")
        if kind >= 0 and a.kind != kind or not a.is_float():
            raise TypeError(f"{name} is {a.type_name()}, but must be {name_of(max(kind, 0))}")
        return a

    cdef Array take_out(self, object x):
        if type(x) is not Array and not PyCapsule_IsValid(x, "dltensor"):  # which a plug-in lends
            _arrays.check_writable_in_place("out", x)
        cdef Array other, a = self.take_result("out", x, self.shape_with(self.c.value_features), self.kind)
        if may_overlap_itself(a):
            raise ValueError("out has elements that share memory, but each must have its own")
        for name, other in self.inputs.items():
            if may_overlap(a, other) and _arrays.share_memory(np.asarray(a), np.asarray(other)):
                raise ValueError(f"out overlaps {name}, but must overlap no input")
        return a
