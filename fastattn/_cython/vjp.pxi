# What attention_vjp keeps between its two passes.

cdef extern from "fastattn.h" nogil:
    ctypedef struct fa_strided:
        const char *data
        int axes, item_bytes
        int64_t sizes[MOST_DIMS]
        ptrdiff_t strides[MOST_DIMS]

    fa_status fa_checksum(const fa_strided *, const fa_runner *, uint64_t *)


cdef uint64_t checksum(Array a, const fa_runner *runner) except? 0:
    cdef fa_strided view
    cdef uint64_t total = a.kind
    view.data, view.axes, view.item_bytes = a.data, a.ndim, a.itemsize
    for i in range(a.ndim):
        view.sizes[i], view.strides[i] = a.sizes[i], a.strides[i]
        total = (total * 1000003 + a.sizes[i]) * 1000003 + a.stride(a.ndim - i)
    with nogil:
        status = fa_checksum(&view, runner, &total)
    check(status)
    return total


cdef uint64_t checksum_of_keys(Problem p, const fa_array *x, int64_t features) except? 0:
    """Of the keys or values before `kv_lengths`. Later ones are never read."""
    cdef fa_batch distinct = p.c.batch
    cdef fa_strided view
    cdef fa_status status = FA_OK
    cdef uint64_t total = x.type
    cdef int64_t entry
    cdef int64_t index[FA_MAX_AXES]
    for axis in range(distinct.axes):
        if not x.batch[axis] and not p.c.kv_lengths.batch[axis]:
            distinct.sizes[axis] = min(distinct.sizes[axis], 1)
    view.axes, view.item_bytes = 3, ITEM_SIZES[<int>x.type]
    view.sizes[0], view.sizes[2] = p.c.kv_heads, features
    view.strides[0], view.strides[1], view.strides[2] = x.head, x.row, x.column
    for entry in range(fa_batch_size(&distinct)):
        fa_unravel(&distinct, entry, index)
        view.data = fa_entry(x, &distinct, index)
        view.sizes[1] = min(max(fa_integer(&p.c.kv_lengths, &distinct, index, 0), 0), p.c.keys)
        with nogil:
            status = fa_checksum(&view, &p.c.runner, &total)
        check(status)
        if PyErr_CheckSignals():
            check(FA_INTERRUPTED)
    return total


cdef dict fingerprints(Problem p):
    """For each argument, a value that differs once it has changed."""
    cdef fa_problem *c = &p.c
    cdef dict found = {"scale, softcap, dropout or window": (c.scale, c.softcap, c.dropout, c.has_left, c.left, c.has_right, c.right)}
    for name, a in p.inputs.items():
        if c.kv_lengths.data and name == "k":
            found[name] = a.shape, checksum_of_keys(p, &c.k, c.features)
        elif c.kv_lengths.data and name == "v":
            found[name] = a.shape, checksum_of_keys(p, &c.v, c.value_features)
        elif name != "structure":
            found[name] = checksum(a, &c.runner)
    return found


@cython.final
cdef class SavedCall:
    """A forward pass, from which gradients can be taken. It copies no input, but notices a change."""

    cdef object q, k, v
    cdef dict options, inputs
    cdef Array unrounded, stats  # the result in the type of the sums; each row's maximum and sum
    cdef object result_checksum  # None unless `unrounded` is the caller's too

    def __cinit__(self, q, k, v, dict options not None):
        self.q, self.k, self.v, self.options = q, k, v, options

    def forward(self):
        cdef Problem p = describe(self.q, self.k, self.v, from_dict(self.options), True)
        self.run(p)
        self.inputs = fingerprints(p)
        if p.kind == p.c.arithmetic:
            self.result_checksum = checksum(self.unrounded, &p.c.runner)
            return self.unrounded.owner
        cdef Array out = allocate(self.unrounded.shape, p.kind, False)
        overwrite(out, self.unrounded, p.c.runner)
        return out.owner

    cdef int run(self, Problem p) except -1:
        cdef Array out = allocate(p.shape_with(p.c.value_features), p.c.arithmetic, False)
        cdef Array stats = allocate(p.shape_with(2), p.c.arithmetic, False)
        run_forward(p, out, None, stats)
        self.unrounded, self.stats, self.result_checksum = out, stats, None

    def gradients(self, d_out, names):
        """Return a dict of new arrays: the gradients of the inputs with these names."""
        cdef Problem p = describe(self.q, self.k, self.v, from_dict(self.options), True)
        cdef dict now = fingerprints(p)
        if now != self.inputs:
            changed = [name for name in now if self.inputs is None or now[name] != self.inputs.get(name)]
            raise ValueError(
                f"{' and '.join(changed)} changed after attention_vjp, but the pullback needs the "
                "inputs as they were: change them after it, or pass copies"
            )
        if self.result_checksum is not None and self.result_checksum != checksum(self.unrounded, &p.c.runner):
            self.run(p)  # the caller has written to the result
        cdef dict wanted = {
            part: allocate(p.inputs[part].shape, (<Array>p.inputs[part]).kind, False)
            for name in names for part in inputs_of(p, name)
        }
        run_backward(p, self.unrounded, self.stats, d_out, None, wanted)
        return {name: join_gradient(p, name, [wanted[part].numpy() for part in inputs_of(p, name)]) for name in names}
