cimport cython
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint64_t

from .c_api cimport FA_INT64, FA_MAX_DIMS, fa_array, fa_batch


cdef enum:
    OTHER_INTEGER = FA_INT64 + 1  # never reaches C

# DLPack's description of an array.
cdef struct DLTensor:
    char *data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t *shape
    int64_t *strides
    uint64_t byte_offset

cdef enum:
    DL_CPU = 1, DL_CUDA_HOST = 3
    DL_INT = 0, DL_UINT = 1, DL_FLOAT = 2, DL_BFLOAT = 4, DL_BOOL = 6
    DL_READ_ONLY = 1, DL_COPIED = 2

cdef int ITEM_SIZES[6]
cdef int64_t nothing[1]  # where an empty array points


@cython.final
cdef class Array:
    cdef char *data
    cdef int ndim, kind, itemsize
    cdef bint read_only, unsigned, has_buffer
    cdef int64_t sizes[FA_MAX_DIMS]
    cdef ptrdiff_t strides[FA_MAX_DIMS]
    cdef Py_buffer buffer
    cdef object owner

    cdef str type_name(self)
    cdef bint is_float(self) noexcept
    cdef bint has_shape(self, tuple shape) except -1
    cdef bint is_empty(self) noexcept

    # Axes count from the end here. A missing one has size 1, and any of size 1 has stride 0.
    cdef inline int64_t size(self, int back) noexcept:
        return self.sizes[self.ndim - back] if 0 < back <= self.ndim else 1

    cdef inline ptrdiff_t stride(self, int back) noexcept:
        return self.strides[self.ndim - back] if self.size(back) > 1 else 0


cdef str name_of(int kind)
cdef object dtype_of(int kind)
cdef tuple as_tuple(const int64_t *numbers, int count)
cdef Array from_numpy(str name, object x, int kind)
cdef int dlpack_kind(DLTensor *t) noexcept
cdef Array from_dlpack(str name, DLTensor *t, object owner, bint read_only)
cpdef Array read(str name, object x)
cpdef Array operand(str name, object x)
cdef Array read_integers(str name, object x)
cpdef object integers(str name, object x)
cdef Array allocate(tuple shape, int kind, bint zeroed)
cpdef object empty(tuple shape, object dtype)
cdef bint may_overlap(Array a, Array b) noexcept
cdef bint may_overlap_itself(Array a)
cdef void place_batch(fa_array *to, fa_batch *batch, Array a, int tail) noexcept
