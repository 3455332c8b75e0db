from .arrays cimport Array
from .c_api cimport FA_NO_BIAS, fa_array, fa_bias_kind, fa_structure
from .options cimport Options
from .problem cimport Problem


cdef tuple bias_parts(fa_bias_kind kind)
cdef fa_structure *structure_of(Problem p) except NULL


cdef inline fa_bias_kind bias_kind(Problem p) noexcept:
    return (<fa_structure *>p.c.structure).bias_kind if p.c.structure else FA_NO_BIAS


cdef int place_bias_part(Problem p, str name, fa_array *to, Array a) except -1
cdef int take_masks(Problem p, Options options) except -1
