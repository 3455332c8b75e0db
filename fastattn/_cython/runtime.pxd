from libc.stdint cimport int64_t

from .c_api cimport fa_runner, fa_status


cdef enum:
    THREADED_ELEMENTS = 1 << 17  # a pass over this many is worth threads

cdef int64_t generation  # grows in the child of each fork


cdef object whole_number(str name, object x)
cdef object thread_count(str name, object x)
cdef int prepare_runner(fa_runner *runner, object threads, bint large) except -1
cdef int check(fa_status status) except -1
