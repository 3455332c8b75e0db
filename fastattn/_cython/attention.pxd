from .arrays cimport Array
from .options cimport Options
from .problem cimport Problem


cdef Problem describe(q, k, v, Options options, bint has_values)
cdef int take_options(Problem p, Options options) except -1
cdef int run_forward(Problem p, Array out, Array lse, Array stats) except -1
cdef object run_attention(Problem p, Options options)
cdef object run_weights(Problem p, object rows)
