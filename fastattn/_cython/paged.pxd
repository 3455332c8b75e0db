from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from .c_api cimport fa_paging
from .options cimport Options
from .problem cimport Problem


cdef class Pages:
    cdef fa_paging c
    cdef int k_kind, v_kind
    cdef int64_t batch, kv_heads, features, value_features
    cdef int64_t keys  # of the longest sequence
    cdef ptrdiff_t k_strides[3]  # within a page: head, token, feature
    cdef ptrdiff_t v_strides[3]
    cdef object owner


cdef Problem describe_pages(q, Pages pages, Options options, bint has_values)
