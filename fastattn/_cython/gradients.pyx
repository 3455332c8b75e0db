"""The backward pass, and what attention_vjp keeps for it."""

cimport cython
from libc.stdint cimport int64_t, uint64_t

from .arrays cimport Array, ITEM_SIZES, allocate, operand
from .attention cimport describe, run_forward
from .c_api cimport (
    FA_FLOAT64, FA_FORKED, FA_GRID_BIAS, FA_HIGHEST, FA_INTERRUPTED, FA_MAX_AXES, FA_OK, FA_RELATIVE_BIAS,
    fa_array, fa_backward, fa_batch, fa_batch_size, fa_checksum, fa_entry, fa_integer, fa_problem, fa_runner,
    fa_status, fa_strided, fa_unravel,
)
from .elementwise cimport overwrite
from .masks cimport bias_kind, bias_parts, place_bias_part, structure_of
from .options cimport from_dict
from .problem cimport PACKED, Problem
from .program cimport Program
from .python_api cimport PyErr_CheckSignals
from .runtime cimport check

from .._biases import GridBias, RelativeBias, StructuredBias


cdef tuple inputs_of(Problem p, str name):
    """The names of the arrays that make up an argument. Only a structured bias has others."""
    return bias_parts(bias_kind(p)) if name == "bias" else (name,)


cdef tuple split_gradient(Problem p, str name, object x):
    """The arrays that take the gradients of an argument's inputs."""
    if name != "bias" or not bias_kind(p):
        return (x,)
    return x._parts() if isinstance(x, StructuredBias) else tuple(x)


cdef object join_gradient(Problem p, str name, list arrays):
    if name != "bias" or not bias_kind(p):
        return arrays[0]
    return (RelativeBias if bias_kind(p) == FA_RELATIVE_BIAS else GridBias)._from_parts(*arrays)


cdef int place_bias_gradient(Problem p, str name, Array total) except -1:
    if name == "bias":
        return p.broadcast("d_bias", &p.c.d_bias, total, True, True, True)
    cdef int part = inputs_of(p, "bias").index(name)
    place_bias_part(p, f"the gradient of {name}", &structure_of(p).d_parts[part], total)


# Rounding grows with the root of a sum's length. Up to here it stays under 1e-6 in float32.
cdef int64_t MOST_FLOAT32_ADDITIONS = 128


cdef int summing_kind(Problem p, str name, Array gradient) except -1:
    """The type in which to sum a gradient: float64 where it is broadcast so far that float32 would drift."""
    cdef fa_problem *c = &p.c
    cdef double terms = 1, elements = 1
    for axis in range(c.batch.axes if p.form != PACKED or name == "sinks" else 0):
        terms *= c.batch.sizes[axis]
    for axis in range(gradient.ndim):
        elements *= gradient.sizes[axis]
    if name == "q":
        terms *= <double>c.heads * c.queries * c.features
    elif name == "k" or name == "v":
        terms *= <double>c.kv_heads * c.keys * gradient.size(1)
    elif name == "sinks":
        terms *= c.heads
    elif bias_kind(p) == FA_GRID_BIAS:  # as large as q, so a grid's own side counts for less
        terms *= <double>c.heads * c.queries * max(gradient.size(1), c.keys // 8)
    else:
        terms *= <double>c.heads * c.queries * c.keys
    return FA_FLOAT64 if terms > elements * MOST_FLOAT32_ADDITIONS else c.arithmetic


cdef int take_by_row(Problem p, str name, object x, fa_array *to, int64_t columns) except -1:
    cdef Array a = operand(name, x)
    if not a.has_shape(p.shape_with(columns)):
        raise ValueError(f"{name} has shape {a.shape}, but must have shape {p.shape_with(columns)}")
    p.inputs[name] = a
    p.place(to, a, columns != 0)


cdef int run_backward(Problem p, out, stats, d_out, d_lse, dict wanted) except -1:
    """Overwrite the Arrays in `wanted`, which are named after their inputs."""
    cdef fa_problem *c = &p.c
    c.precision = FA_HIGHEST
    take_by_row(p, "d_out", d_out, &c.d_out, c.value_features)
    take_by_row(p, "out", out, &c.out, c.value_features)
    take_by_row(p, "stats", stats, &c.stats, 2)
    if d_lse is not None:
        take_by_row(p, "d_lse", d_lse, &c.d_lse, 0)

    # The kernels add, in their own type or in float64.
    cdef Array gradient, total
    cdef dict totals = {}
    cdef tuple of_bias = inputs_of(p, "bias")
    for name, gradient in wanted.items():
        kind = summing_kind(p, name, gradient)
        total = gradient if gradient.kind == kind else allocate(gradient.shape, kind, False)
        overwrite(total, None, c.runner)
        totals[name] = total
        if name in of_bias:
            place_bias_gradient(p, name, total)
        elif name == "sinks":
            p.broadcast("d_sinks", &c.d_sinks, total, True, False, False)
        else:
            p.place(&c.dq if name == "q" else &c.dk if name == "k" else &c.dv, total, True)
    for gradient in (<Program>p.program).gradients if c.program else ():
        if gradient is not None:
            gradient.numpy().fill(0)
    if (wanted or c.program != NULL) and not (<Array>p.inputs["out"]).is_empty():
        with nogil:
            status = fa_backward(c)
        if status == FA_FORKED:  # the sums are half made: start again from zero
            return run_backward(p, out, stats, d_out, d_lse, wanted)
        check(status)
    for name, gradient in wanted.items():
        if totals[name] is not gradient:
            overwrite(gradient, totals[name], c.runner)


def backward(q, k, v, dict options not None, out, stats, d_out, d_lse, dq, dk, dv, d_bias, d_sinks):
    """Overwrite gradients that the caller has allocated. Any of them, and `d_lse`, may be None."""
    cdef Problem p = describe(q, k, v, from_dict(options), True)
    cdef dict wanted = {}
    for name, title, x in (("q", "the gradient of q", dq), ("k", "the gradient of k", dk), ("v", "the gradient of v", dv)):
        if x is not None:
            wanted[name] = p.take_result(title, x, (<Array>p.inputs[name]).shape, -1)
    for name, x in (("bias", d_bias), ("sinks", d_sinks)):
        if x is None:
            continue
        for part, array in zip(inputs_of(p, name), split_gradient(p, name, x), strict=True):
            if array is not None:
                wanted[part] = p.take_result(f"the gradient of {part}", array, p.inputs[part].shape, -1)
    run_backward(p, out, stats, d_out, d_lse, wanted)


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
        if p.c.dropout:
            self.options["seed"] = p.c.seed  # both passes must drop the same weights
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
