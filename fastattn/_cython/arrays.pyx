"""Reads the caller's arrays in place, and allocates results."""

cimport cython
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uint32_t, uint64_t, uintptr_t

from .c_api cimport (
    FA_BFLOAT16, FA_BOOL, FA_FLOAT16, FA_FLOAT32, FA_FLOAT64, FA_INT64, FA_MAX_DIMS, FA_MAX_FEATURES, fa_array, fa_batch,
    fa_type,
)
from .python_api cimport (
    PyBUF_STRIDES, PyBuffer_FillInfo, PyBuffer_Release, PyCapsule_GetPointer, PyCapsule_IsValid,
    PyLong_FromLongLong, PyMem_Free, PyMem_Malloc, PyObject_GetBuffer, PyTuple_New, PyTuple_SetItem,
    multiply_overflows,
)

import numpy as np

from .. import _arrays

# DLPack's other structure.
cdef struct DLVersioned:
    uint32_t major, minor
    void *context
    void *deleter
    uint64_t flags
    DLTensor tensor

cdef enum:
    SMALL_RESULT = 1 << 16  # bytes; NumPy gives larger ones huge pages where it can

MOST_FEATURES = <int>FA_MAX_FEATURES

cdef object ndarray = np.ndarray, np_empty = np.empty, np_zeros = np.zeros
cdef object BYTE = np.dtype(np.uint8), FLOAT32 = np.dtype(np.float32)
cdef tuple TYPE_NAMES = ("float32", "float64", "float16", "bfloat16", "bool", "int64")
cdef list DTYPES = [None if name == "bfloat16" else np.dtype(name) for name in TYPE_NAMES]
cdef dict KINDS = {np.dtype(code): OTHER_INTEGER for code in np.typecodes["AllInteger"]}
KINDS.update({dtype: kind for kind, dtype in enumerate(DTYPES) if dtype is not None})
ITEM_SIZES[:] = [4, 8, 2, 2, 1, 8]


cdef str name_of(int kind):
    return TYPE_NAMES[kind]


cdef object dtype_of(int kind):
    if DTYPES[kind] is None:
        DTYPES[kind] = _arrays.bfloat16()
    return DTYPES[kind]


cdef tuple as_tuple(const int64_t *numbers, int count):
    cdef tuple result = PyTuple_New(count)
    for i in range(count):
        PyTuple_SetItem(result, i, PyLong_FromLongLong(numbers[i]))
    return result


@cython.final
@cython.no_gc
cdef class Array:
    """An array's memory, kept alive. Strides are in bytes."""

    def __dealloc__(self):
        if self.has_buffer:
            PyBuffer_Release(&self.buffer)

    @property
    def shape(self):
        return as_tuple(self.sizes, self.ndim)

    @property
    def __array_interface__(self):
        letter = "f" if self.kind < FA_BFLOAT16 else "b" if self.kind == FA_BOOL else "i"
        return {
            "version": 3,
            "data": (<uintptr_t>self.data, self.read_only),
            "shape": self.shape,
            "strides": tuple([self.strides[i] for i in range(self.ndim)]),
            "typestr": np.dtype(f"{'u' if self.unsigned else letter}{self.itemsize}").str,
        }

    def numpy(self):
        """Return a NumPy view."""
        if type(self.owner) is ndarray:
            return self.owner
        view = np.asarray(self)
        return view.view(dtype_of(FA_BFLOAT16)) if self.kind == FA_BFLOAT16 else view

    cdef str type_name(self):
        return TYPE_NAMES[self.kind] if self.kind < OTHER_INTEGER else self.numpy().dtype.name

    cdef bint is_float(self) noexcept:
        return self.kind <= FA_BFLOAT16

    cdef bint has_shape(self, tuple shape) except -1:
        if len(shape) != self.ndim:
            return False
        for i in range(self.ndim):
            if self.sizes[i] != <int64_t>shape[i]:
                return False
        return True

    cdef bint is_empty(self) noexcept:
        for i in range(self.ndim):
            if not self.sizes[i]:
                return True
        return False


cdef int set_ndim(Array a, str name, int ndim) except -1:
    if not 0 <= ndim <= FA_MAX_DIMS:
        raise ValueError(f"{name} has {ndim} axes, but may have at most {<int>FA_MAX_DIMS}")
    a.ndim = ndim


cdef Array from_numpy(str name, object x, int kind):
    cdef Array a = Array.__new__(Array)
    # No format is asked for: ml_dtypes cannot give one.
    PyObject_GetBuffer(x, &a.buffer, PyBUF_STRIDES)
    a.has_buffer, a.owner, a.kind = True, x, kind
    a.data, a.itemsize, a.read_only = <char *>a.buffer.buf, a.buffer.itemsize, a.buffer.readonly
    set_ndim(a, name, a.buffer.ndim)
    for i in range(a.ndim):
        a.sizes[i], a.strides[i] = a.buffer.shape[i], a.buffer.strides[i]
    return a


cdef int dlpack_kind(DLTensor *t) noexcept:
    if t.lanes != 1:
        return -1
    if t.code == DL_FLOAT and t.bits in (16, 32, 64):
        return FA_FLOAT32 if t.bits == 32 else FA_FLOAT64 if t.bits == 64 else FA_FLOAT16
    if t.code in (DL_INT, DL_UINT) and t.bits in (8, 16, 32, 64):
        return FA_INT64 if t.code == DL_INT and t.bits == 64 else <int>OTHER_INTEGER
    if t.code == DL_BFLOAT and t.bits == 16:
        return FA_BFLOAT16
    return FA_BOOL if t.code == DL_BOOL and t.bits == 8 else -1


cdef Array from_capsule(str name, object capsule, bint lent):
    # The capsule is kept and not consumed, so its own destructor releases the export.
    cdef DLTensor *t
    cdef DLVersioned *versioned
    cdef bint read_only
    if PyCapsule_IsValid(capsule, "dltensor"):
        # The legacy form cannot say whether it may be written to.
        t, read_only = <DLTensor *>PyCapsule_GetPointer(capsule, "dltensor"), not lent
    elif PyCapsule_IsValid(capsule, "dltensor_versioned"):
        versioned = <DLVersioned *>PyCapsule_GetPointer(capsule, "dltensor_versioned")
        if versioned.major != 1:
            raise TypeError(f"{name} speaks DLPack {versioned.major}, but must speak version 1")
        t, read_only = &versioned.tensor, versioned.flags & (DL_READ_ONLY | DL_COPIED) != 0
    else:
        raise TypeError(f"{name}.__dlpack__() gave {type(capsule).__name__}, not a DLPack capsule")
    return from_dlpack(name, t, capsule, read_only)


cdef Array from_dlpack(str name, DLTensor *t, object owner, bint read_only):
    cdef Array a = Array.__new__(Array)
    a.read_only = read_only
    if t.device_type != DL_CPU and t.device_type != DL_CUDA_HOST:
        raise _arrays.not_on_cpu(name)
    a.owner, a.kind, a.itemsize, a.unsigned = owner, dlpack_kind(t), t.bits // 8, t.code == DL_UINT
    if a.kind < 0:
        raise _arrays.unsupported_type(name, f"DLPack type code {t.code} with {t.bits} bits")
    set_ndim(a, name, t.ndim)
    cdef ptrdiff_t dense = 1
    for i in reversed(range(a.ndim)):
        a.sizes[i], a.strides[i] = t.shape[i], (t.strides[i] if t.strides else dense) * a.itemsize
        dense *= t.shape[i]
    if t.data == NULL and not a.is_empty():
        raise TypeError(f"{name} has no data behind it, but must be an ordinary CPU array")
    a.data = t.data + t.byte_offset if t.data else <char *>nothing
    return a


cpdef Array read(str name, object x):
    """Read any array of floats, integers or bools."""
    if type(x) is not ndarray:
        if type(x) is Array:
            return x
        if PyCapsule_IsValid(x, "dltensor") or PyCapsule_IsValid(x, "dltensor_versioned"):
            return from_capsule(name, x, True)
        if not isinstance(x, ndarray) and hasattr(x, "__dlpack__"):
            x = _arrays.export(name, x)
            if type(x) is not ndarray:
                return from_capsule(name, x, False)
        x = _arrays.as_numpy(name, x)
    dtype = x.dtype
    if dtype is FLOAT32:
        return from_numpy(name, x, FA_FLOAT32)
    kind = KINDS.get(dtype)
    if kind is None:
        x = _arrays.as_numpy(name, x)
        if x.dtype.name == "bfloat16":
            KINDS[x.dtype] = FA_BFLOAT16
        kind = KINDS[x.dtype]
    return from_numpy(name, x, kind)


cpdef Array operand(str name, object x):
    """Read an array of numbers. Integers become float64."""
    cdef Array a = read(name, x)
    if a.is_float():
        return a
    if a.kind == FA_BOOL:
        raise _arrays.unsupported_type(name, "bool")
    return read(name, _arrays.as_float64(a.numpy()))


cdef Array read_integers(str name, object x):
    if type(x) is ndarray and x.dtype is DTYPES[FA_INT64]:
        return from_numpy(name, x, FA_INT64)
    return from_numpy(name, _arrays.as_broadcast_int64(name, whole_numbers(name, x)), FA_INT64)


cdef object whole_numbers(str name, object x):
    if isinstance(x, (int, list, tuple, range)):
        _arrays.check_int64(name, x)
    return read(name, x).numpy()


cpdef object integers(str name, object x):
    """Return a new int64 array."""
    return _arrays.as_int64(name, whole_numbers(name, x))


@cython.final
@cython.no_gc
cdef class Block:
    """The memory of a small result, which costs less to get than an array of bytes."""

    cdef char *memory
    cdef Py_ssize_t size

    def __dealloc__(self):
        PyMem_Free(self.memory)

    def __getbuffer__(self, Py_buffer *view, int flags):
        PyBuffer_FillInfo(view, self, self.memory + (-<uintptr_t>self.memory & 63), self.size, 0, flags)


cdef Array allocate(tuple shape, int kind, bint zeroed):
    """Return a C-contiguous array that is aligned to 64 bytes."""
    cdef Array a = Array.__new__(Array)
    set_ndim(a, "the result", len(shape))
    a.kind, a.itemsize = kind, ITEM_SIZES[kind]
    cdef int64_t size = a.itemsize
    cdef bint overflow = False
    for i in reversed(range(a.ndim)):
        a.sizes[i], a.strides[i] = shape[i], size
        overflow |= multiply_overflows(size, a.sizes[i], &size)
    if overflow or size >> 62:
        raise MemoryError(f"cannot allocate a result of shape {shape}")
    cdef Block block
    if size <= SMALL_RESULT and not zeroed:
        block = Block.__new__(Block)
        block.memory, block.size = <char *>PyMem_Malloc(size + 64), size
        if not block.memory:
            raise MemoryError(f"cannot allocate a result of shape {shape}")
        a.data = block.memory + (-<uintptr_t>block.memory & 63)
        a.owner = ndarray(shape, dtype_of(kind), block)
        return a
    raw = (np_zeros if zeroed else np_empty)(size + 64, BYTE)
    PyObject_GetBuffer(raw, &a.buffer, PyBUF_STRIDES)
    a.has_buffer = True
    cdef int offset = -<uintptr_t>a.buffer.buf & 63
    a.data, a.owner = <char *>a.buffer.buf + offset, ndarray(shape, dtype_of(kind), raw, offset)
    return a


cpdef object empty(tuple shape, object dtype):
    """Like `numpy.empty` for one of the four float types, but aligned to 64 bytes."""
    return allocate(shape, KINDS.get(dtype, FA_BFLOAT16), False).owner


cdef bint may_overlap(Array a, Array b) noexcept:
    cdef uintptr_t low[2]
    cdef uintptr_t high[2]
    cdef Array x
    for i in range(2):
        x = b if i else a
        low[i], high[i] = <uintptr_t>x.data, <uintptr_t>x.data + x.itemsize
        for axis in range(x.ndim):
            if x.strides[axis] < 0:
                low[i] += x.strides[axis] * (x.sizes[axis] - 1)
            else:
                high[i] += x.strides[axis] * (x.sizes[axis] - 1)
    return low[0] < high[1] and low[1] < high[0] and not a.is_empty() and not b.is_empty()


cdef bint may_overlap_itself(Array a):
    cdef object reach = a.itemsize
    for stride, size in sorted([(abs(a.strides[i]), a.sizes[i]) for i in range(a.ndim)]):
        if size > 1 and stride < reach:
            return not a.is_empty()
        reach += stride * (size - 1)
    return False


cdef void place_batch(fa_array *to, fa_batch *batch, Array a, int tail) noexcept:
    to.data, to.type = a.data, <fa_type>a.kind
    for axis in range(batch.axes):
        to.batch[axis] = a.stride(tail + batch.axes - axis)
