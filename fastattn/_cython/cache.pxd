cimport cython
from libc.stdint cimport int64_t

from .arrays cimport Array
from .c_api cimport FA_PAGE_TOKENS, fa_cache
from .problem cimport Form


@cython.final
cdef class Contents:
    cdef fa_cache *c

    cdef str type_name(self)
    cdef int64_t count_tokens(self, str name, Array a, int64_t features, Form form, n) except -1
    cpdef Contents append(self, k, v, lengths, layout)
    cdef bint is_large(self, int64_t tokens, int64_t batch) noexcept
    cdef object refusal(self, str name)
    cdef Contents truncate(self, lengths)
    cdef Contents reorder(self, indices)
    cdef Contents copy(self)

    cdef inline int64_t freed(self, int64_t sequence) noexcept:
        return self.c.lists[sequence].first * FA_PAGE_TOKENS


cdef Form cache_form(object layout) except *
cdef object copy_of_integers(const int64_t *numbers, int64_t count)
cdef Contents contents_of(fa_cache *c)
