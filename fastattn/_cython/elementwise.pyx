"""Passes over rows: copies between types, the layers' activations and norms, and merges."""

from libc.string cimport memset

from .arrays cimport Array, allocate, empty, place_batch, read
from .c_api cimport (
    FA_BOOL, FA_FLOAT32, FA_FLOAT64, FA_GELU, FA_IDENTITY, FA_RELU, fa_activate, fa_array, fa_batch, fa_copy,
    fa_copy_problem, fa_matrix_problem, fa_merge, fa_merge_problem, fa_normalize, fa_runner, fa_status,
    fa_type,
)
from .runtime cimport THREADED_ELEMENTS, check, prepare_runner


cdef void place_plainly(fa_array *to, fa_batch *batch, Array a) noexcept:
    place_batch(to, batch, a, 3)
    to.head, to.row, to.column = a.stride(3), a.stride(2), a.stride(1)


cdef fa_status run_copy(fa_copy_problem *c) noexcept:
    with nogil:
        return fa_copy(c)


cdef bint clear_if_small(Array a) noexcept:
    """Write zeros with no job for the threads, if the array is small and C-contiguous."""
    cdef Py_ssize_t size = a.itemsize
    for axis in reversed(range(a.ndim)):
        if a.sizes[axis] > 1 and a.strides[axis] != size:
            return False
        size *= a.sizes[axis]
    if size // a.itemsize >= THREADED_ELEMENTS:
        return False
    memset(a.data, 0, size)
    return True


cdef int overwrite(Array to, Array source, fa_runner runner) except -1:
    """Copy an array of the same shape, or write zeros if `source` is None."""
    if source is None and clear_if_small(to):
        return 0
    cdef fa_copy_problem c
    memset(&c, 0, sizeof(c))
    c.runner, c.batch.axes = runner, max(to.ndim - 3, 0)
    for axis in range(c.batch.axes):
        c.batch.sizes[axis] = to.sizes[axis]
    c.heads, c.rows, c.columns = to.size(3), to.size(2), to.size(1)
    place_plainly(&c.to, &c.batch, to)
    if source is not None:
        place_plainly(&c.source, &c.batch, source)
    if not to.is_empty():
        check(run_copy(&c))


cdef void *dense(str name, object x, object like, tuple shape) except? NULL:
    """Return the data of an array that the caller keeps alive, or NULL for None."""
    if x is None:
        return NULL
    if x.dtype != like.dtype or x.shape != shape or not x.flags.c_contiguous:
        raise ValueError(f"{name} must be a contiguous {like.dtype} array of shape {shape}")
    return read(name, x).data


cdef fa_matrix_problem describe_matrix(x, out, residual, weight, bias) except *:
    cdef fa_matrix_problem c
    cdef Array a = read("x", x)
    if a.kind not in (FA_FLOAT32, FA_FLOAT64) or not a.ndim or not out.flags.writeable:
        raise ValueError("x must be a float32 or float64 array with at least one axis")
    memset(&c, 0, sizeof(c))
    c.type, c.columns, c.rows = <fa_type>a.kind, a.size(1), x.size // max(a.size(1), 1)
    c.x, c.out = dense("x", x, x, x.shape), dense("out", out, x, x.shape)
    c.residual = dense("residual", residual, x, x.shape)
    c.weight, c.bias = dense("weight", weight, x, (c.columns,)), dense("bias", bias, x, (c.columns,))
    prepare_runner(&c.runner, None, x.size >= THREADED_ELEMENTS)
    return c


def activate(x, bias, str name):
    """Replace x by the activation of x + bias."""
    cdef fa_matrix_problem c = describe_matrix(x, x, None, None, bias)
    c.activation = {"identity": FA_IDENTITY, "relu": FA_RELU, "gelu": FA_GELU}[name]
    with nogil:
        status = fa_activate(&c)
    check(status)


def layer_norm(x, residual, weight, bias, double eps):
    """Return the layer norm of x + residual."""
    out = empty(x.shape, x.dtype)
    cdef fa_matrix_problem c = describe_matrix(x, out, residual, weight, bias)
    c.epsilon = eps
    with nogil:
        status = fa_normalize(&c)
    check(status)
    return out


cdef int place_rows(fa_array *to, Array a, tuple shape, int kind) except -1:
    if not a.is_float() or a.kind != kind or not a.has_shape(shape):
        raise ValueError("the parts must be float arrays of one shape and one type")
    to.data, to.type = a.data, <fa_type>a.kind
    to.row, to.column = a.stride(a.ndim), a.stride(a.ndim - 1)


def merge(list outs not None, list lses not None):
    """Return `(out, lse)` from one or more parts, each `(rows, columns)` and `(rows,)`."""
    cdef list parts = [(read("outs", x), read("lses", y)) for x, y in zip(outs, lses, strict=True)]
    cdef Array part, log
    part, log = next(iter(parts))
    cdef fa_merge_problem c
    memset(&c, 0, sizeof(c))
    c.parts, c.rows, c.columns = len(parts), part.size(2), part.size(1)

    cdef Array memory = allocate((2 * c.parts, sizeof(fa_array)), FA_BOOL, False)
    cdef fa_array *arrays = <fa_array *>memory.data
    cdef int kind = part.kind, sums = FA_FLOAT64 if kind == FA_FLOAT64 else FA_FLOAT32
    for i in range(c.parts):
        part, log = parts[i]
        place_rows(&arrays[i], part, (c.rows, c.columns), kind)
        place_rows(&arrays[c.parts + i], log, (c.rows,), sums)
    c.outs, c.lses = arrays, arrays + c.parts

    cdef Array out = allocate((c.rows, c.columns), kind, False)
    cdef Array lse = allocate((c.rows,), sums, False)
    place_rows(&c.out, out, out.shape, kind)
    place_rows(&c.lse, lse, lse.shape, sums)
    prepare_runner(&c.runner, None, c.rows * c.columns >= THREADED_ELEMENTS)
    with nogil:
        status = fa_merge(&c)
    check(status)
    return out.owner, lse.owner
