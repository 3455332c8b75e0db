from .arrays cimport Array
from .c_api cimport fa_runner


cdef int overwrite(Array to, Array source, fa_runner runner) except -1
