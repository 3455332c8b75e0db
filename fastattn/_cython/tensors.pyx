"""Looks at PyTorch's tensors through DLPack's table of C functions, with no PyTorch header.

A small call would otherwise spend more time asking tensors about themselves than in the kernel.
`types` are the classes whose instances may be read, with their common base first.
"""

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memmove

from .arrays cimport DL_CPU, Array, DLTensor, dlpack_kind, from_dlpack
from .c_api cimport FA_BFLOAT16, FA_BOOL, FA_FLOAT32, FA_MAX_FEATURES
from .python_api cimport PyCapsule_GetPointer, PyType_IsSubtype, PyTypeObject


cdef struct DLExchange:
    uint32_t major, minor
    void *unused[4]
    int (*describe)(void *tensor, DLTensor *out) except -1


cdef int describe(object x, DLTensor *out) except -1:
    capsule = type(x).__dlpack_c_exchange_api__
    cdef DLExchange *table = <DLExchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
    if table.major != 1 or table.describe == NULL:
        raise TypeError(f"{type(x).__name__} must speak version 1 of DLPack's exchange interface")
    return table.describe(<void *>x, out)


cdef bint is_instance(object x, object kind) noexcept:
    """`isinstance` takes long to say no."""
    own = type(x)
    return PyType_IsSubtype(<PyTypeObject *>own, <PyTypeObject *>kind)


cpdef object borrow(x):
    """Return a tensor's memory as an Array, which may be written to."""
    cdef DLTensor t
    describe(x, &t)
    return from_dlpack("a tensor", &t, x, False)


def borrow_all(tuple types not None, dict options not None, dict lent not None):
    """Copy options into `lent`, and borrow the tensors among them."""
    for name, x in options.items():
        lent[name] = borrow(x) if is_instance(x, types[0]) else x


cdef bint is_empty(DLTensor *t) noexcept:
    for axis in range(t.ndim):
        if not t.shape[axis]:
            return True
    return False


cdef bint is_plain(tuple types, object x, DLTensor *t) except -1:
    if type(x) not in types:
        return False
    try:
        describe(x, t)
    except (RuntimeError, BufferError):  # it is sparse or nested, or has no storage
        return False
    has_values = t.data != NULL or is_empty(t)
    return t.device_type == DL_CPU and dlpack_kind(t) >= 0 and has_values and not x.is_neg()


def are_plain(tuple types not None, values):
    """Whether the tensors among these are dense, on the CPU, and hold their values in memory."""
    cdef DLTensor t
    for x in values:
        if is_instance(x, types[0]) and not is_plain(types, x, &t):
            return False
    return True


cdef bint has_rows(DLTensor *t, int kind) noexcept:
    return t.ndim == 4 and dlpack_kind(t) == kind and t.strides[3] == 1 and not is_empty(t)


def are_fusable(tuple types not None, query, key, value, attn_mask, bint grouped):
    """Whether these are plain, and surely a call for PyTorch's fused kernel. The mask may be None."""
    cdef DLTensor q, k, v, mask
    if not (is_plain(types, query, &q) and is_plain(types, key, &k) and is_plain(types, value, &v)):
        return False
    cdef int kind = dlpack_kind(&q)
    if not (kind <= FA_BFLOAT16 and has_rows(&q, kind) and has_rows(&k, kind) and has_rows(&v, kind)):
        return False
    for axis in range(4):
        if k.shape[axis] != v.shape[axis]:
            return False
    # DLPack may give any stride to an axis of size 1.
    if q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or not 1 < q.shape[3] <= FA_MAX_FEATURES:
        return False
    if q.shape[1] % k.shape[1] if grouped else q.shape[1] != k.shape[1]:
        return False
    if attn_mask is None:
        return True

    if not is_plain(types, attn_mask, &mask) or mask.ndim not in (2, 4):
        return False
    cdef int64_t[4] scores = [q.shape[0], q.shape[1], q.shape[2], k.shape[2]]
    for axis in range(mask.ndim):
        if mask.shape[axis] not in (1, scores[4 - mask.ndim + axis]):
            return False
    return dlpack_kind(&mask) in (FA_BOOL, FA_FLOAT32, kind) and not attn_mask.requires_grad


def shape_by_token(tuple types not None, query, key, value, dict options not None):
    """Return a result's (B, L, H, Dv), or None unless all is plain, 4-D, and of one type and batch."""
    cdef DLTensor q, k, v, other
    if not (is_plain(types, query, &q) and is_plain(types, key, &k) and is_plain(types, value, &v)):
        return None
    if not (q.ndim == k.ndim == v.ndim == 4 and q.shape[0] == k.shape[0] == v.shape[0]):
        return None
    if not dlpack_kind(&q) == dlpack_kind(&k) == dlpack_kind(&v) <= FA_BFLOAT16:
        return None
    for x in options.values():
        if not (isinstance(x, (float, int, tuple)) or is_plain(types, x, &other)):
            return None
    return q.shape[0], q.shape[2], q.shape[1], v.shape[3]


def borrow_heads_first(x):
    """Borrow a (B, L, H, D) tensor as (B, H, L, D), which spares PyTorch a view."""
    cdef Array a = borrow(x)
    if a.ndim != 4:
        raise ValueError(f"the result has {a.ndim} axes, but must have 4")
    a.sizes[1], a.sizes[2] = a.sizes[2], a.sizes[1]
    a.strides[1], a.strides[2] = a.strides[2], a.strides[1]
    return a


cdef int64_t MOST_APPENDED_BYTES = 1 << 16  # PyTorch copies more on several threads


def append_tokens(tuple types not None, buffer, int64_t used, held, new):
    """Write `new` after the first `used` tokens of a (B, H, room, D) buffer, if `held` is just those.

    Return the shape of them all, or None if nothing was written.
    """
    cdef DLTensor room, old, more
    if not (is_plain(types, held, &old) and is_plain(types, new, &more)):
        return None
    describe(buffer, &room)
    cdef int kind = dlpack_kind(&room)
    if not (has_rows(&room, kind) and has_rows(&old, kind) and has_rows(&more, kind)):
        return None
    for axis in range(4):
        if axis != 2 and not room.shape[axis] == old.shape[axis] == more.shape[axis]:
            return None
        if old.shape[axis] > 1 and old.strides[axis] != room.strides[axis]:
            return None
    cdef char *start = room.data + room.byte_offset
    cdef int64_t size = room.bits // 8, token_bytes = size * room.shape[3], count = more.shape[2]
    if old.data + old.byte_offset != start or old.shape[2] != used or used + count > room.shape[2]:
        return None
    if count > MOST_APPENDED_BYTES // token_bytes // (room.shape[0] * room.shape[1]):
        return None
    cdef int64_t b, h, i
    for b in range(room.shape[0]):
        for h in range(room.shape[1]):
            for i in range(count):
                memmove(
                    start + size * (b * room.strides[0] + h * room.strides[1] + (used + i) * room.strides[2]),
                    more.data + more.byte_offset + size * (b * more.strides[0] + h * more.strides[1] + i * more.strides[2]),
                    token_bytes,
                )
    return room.shape[0], room.shape[1], used + count, room.shape[3]
