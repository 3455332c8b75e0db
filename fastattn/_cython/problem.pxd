cimport cython
from libc.stdint cimport int64_t

from .arrays cimport Array
from .c_api cimport fa_array, fa_problem


cdef enum Form:
    HLD, LHD, HEADLESS, PACKED


@cython.final
cdef class Problem:
    cdef fa_problem c
    cdef Form form
    cdef int ndim, kind  # of the result
    cdef dict inputs  # by name; they stay alive as long as this does
    cdef object owner  # of a KVCache's pages
    cdef object program  # None, or the Program that `c` points to
    cdef int64_t offset, length  # q_offset and kv_lengths, when they are plain numbers

    cdef void place(self, fa_array *to, Array a, bint has_columns) noexcept
    cdef Array take_operand(self, str name, object x)
    cdef object mismatch(self, str first, str second, str rule)
    cdef int take_operands(self, q_given, k_given, v_given, bint has_values) except -1
    cdef int take_boundaries(self, for_queries, for_keys) except -1
    cdef const int64_t *hold_integers(self, str name, object dense) except NULL
    cdef tuple shape_with(self, int64_t columns)
    cdef int broadcast(self, str name, fa_array *to, Array a, bint by_head, bint by_query, bint by_key) except -1
    cdef Array take_result(self, str name, object x, tuple shape, int kind)
    cdef Array take_out(self, object x)

    # Where an operand of `ndim` axes has its heads and its tokens, counted from the end.
    cdef inline int head_axis(self, int ndim) noexcept:
        return 0 if ndim < 3 or self.form == HEADLESS else 3 if self.form == HLD else 2

    cdef inline int token_axis(self, int ndim) noexcept:
        return 3 if self.head_axis(ndim) == 2 else 2

    cdef inline int tail(self) noexcept:
        return 2 if self.form == HEADLESS else 3
