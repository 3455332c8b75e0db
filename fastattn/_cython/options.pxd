cimport cython
from cpython.ref cimport PyObject

from .c_api cimport fa_problem


# Each is known to Python by its name in lower case. _options.py describes the public ones.
cpdef enum Option:
    CAUSAL, SCALE, MASK, KEY_MASK, BIAS, WINDOW, Q_OFFSET, KV_LENGTHS, SOFTCAP, ALIBI_SLOPES, SINKS
    DROPOUT, SEED, LAYOUT, PRECISION, RETURN_LSE, OUT, THREADS
    ROWS, W, CU_SEQLENS_Q, CU_SEQLENS_K
    # No public function has these.
    UNPLACED  # the queries are not those of a KVCache's last append, so it has no place for them
    OPENMP  # run on PyTorch's threads
    STATES  # each row's maximum and sum are wanted for merging, not for gradients
    PROGRAM  # a score program
    OPTION_COUNT


@cython.final
cdef class Options:
    cdef PyObject *values[<int>OPTION_COUNT]  # NULL where missing
    cdef object owner

    cdef inline bint has(self, Option option) noexcept:
        return self.values[<int>option] != NULL

    cdef inline object get(self, Option option):
        return <object>self.values[<int>option] if self.has(option) else None


cdef Options from_dict(dict given)
cdef Options from_tuple(tuple given, bytes order)
cdef bint switch(str name, object x) except -1
cdef bint tokens_first(object layout) except -1
cdef int take_window(fa_problem *c, object window) except -1
cdef int take_numbers(fa_problem *c, Options options) except -1
