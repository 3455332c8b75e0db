cimport cython

from .c_api cimport fa_program
from .problem cimport Problem


@cython.final
cdef class Program:
    cdef fa_program c
    cdef readonly int faults
    cdef list arrays, gradients  # for each table

    cdef int join(self, Problem p) except -1
