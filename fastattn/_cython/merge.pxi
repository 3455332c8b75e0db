# Joins results over disjoint sets of keys.

cdef extern from "fastattn.h" nogil:
    ctypedef struct fa_merge_problem:
        fa_runner runner
        int64_t parts, rows, columns
        const fa_array *outs
        const fa_array *lses
        fa_array out, lse

    fa_status fa_merge(const fa_merge_problem *)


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
