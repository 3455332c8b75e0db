"""The forward pass: describes a call, allocates its results, and releases the GIL.

`options` is a dict, by the names in options.pxd.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy

from .arrays cimport Array, allocate, as_tuple, dtype_of, integers, operand, read, read_integers
from .c_api cimport (
    FA_BOOL, FA_HIGHEST, FA_INT64, FA_NO_MEMORY, FA_RELATIVE_BIAS, fa_array, fa_forward, fa_list_tasks,
    fa_problem, fa_task_report, fa_type, fa_wants_threads,
)
from .masks cimport bias_kind, take_masks
from .options cimport (
    ALIBI_SLOPES, CAUSAL, CU_SEQLENS_K, CU_SEQLENS_Q, KV_LENGTHS, LAYOUT, OPENMP, OUT, Options, PROGRAM,
    Q_OFFSET, RETURN_LSE, SINKS, STATES, THREADS, UNPLACED, W, WINDOW, from_dict, from_tuple, switch, take_numbers,
    take_window, tokens_first,
)
from .problem cimport HEADLESS, HLD, LHD, PACKED, Problem
from .program cimport Program
from .runtime cimport check, prepare_runner

from .. import _arrays

cdef enum:
    SHORT_ARRAY = 4096


cdef int take_integers(Problem p, str name, object x, fa_array *to, int64_t *number) except -1:
    if type(x) is int and -(2**63) <= x < 2**63:
        number[0], to.data, to.type = x, <char *>number, FA_INT64
    else:
        p.broadcast(name, to, read_integers(name, x), False, False, False)


cdef int check_lengths(Problem p) except -1:
    """Refuse kv_lengths outside the keys. NumPy is slow to start, so it gets only larger arrays."""
    cdef Array a = p.inputs.get("kv_lengths")
    cdef int64_t length = p.length
    cdef Py_ssize_t i
    if a is not None and (a.ndim > 1 or a.size(1) > SHORT_ARRAY):
        _arrays.check_range("kv_lengths", a.numpy(), p.c.keys)
        return 0
    for i in range(1 if a is None else a.size(1)):
        if a is not None:
            memcpy(&length, a.data + i * a.stride(1), sizeof(length))
        if not 0 <= length <= p.c.keys:
            _arrays.check_range("kv_lengths", length, p.c.keys)


cdef int take_positions(Problem p, Options options) except -1:
    cdef fa_problem *c = &p.c
    x = options.get(WINDOW)
    if x is not None:
        take_window(c, x)
    uses_positions = x is not None or c.slopes.data != NULL or bias_kind(p) == FA_RELATIVE_BIAS
    if options.has(CAUSAL) and switch("causal", options.get(CAUSAL)):
        c.has_right, c.right, uses_positions = True, 0, True

    x = options.get(KV_LENGTHS)
    if x is not None:
        take_integers(p, "kv_lengths", x, &c.kv_lengths, &p.length)
        check_lengths(p)

    x = options.get(Q_OFFSET)
    if x is not None:
        take_integers(p, "q_offset", x, &c.offsets, &p.offset)
    elif uses_positions and options.has(UNPLACED):
        raise ValueError(
            "q_offset is required, because the queries are not the tokens of the last append: "
            f"pass the position of the first of these {c.queries} in each sequence"
        )
    elif uses_positions and c.kv_lengths.data and c.queries > 1:
        raise ValueError(
            "q_offset is required with kv_lengths and several queries: 0 for a right-padded "
            "batch, kv_lengths - L when the queries are each sequence's last tokens"
        )


cdef Problem describe(q, k, v, Options options, bint has_values):
    cdef Problem p = Problem.__new__(Problem)
    cdef Array w
    if options.has(W):
        p.form = HEADLESS
    elif options.has(CU_SEQLENS_Q):
        p.form = PACKED
    else:
        p.form = LHD if options.has(LAYOUT) and tokens_first(options.get(LAYOUT)) else HLD
    p.take_operands(q, k, v, has_values)
    if p.form == PACKED:
        p.take_boundaries(options.get(CU_SEQLENS_Q), options.get(CU_SEQLENS_K))
    elif p.form == HEADLESS:
        p.inputs["w"] = w = operand("w", options.get(W))
        if w.shape != (p.c.features,):
            raise p.mismatch("q", "w", "w must have one entry for each feature")
        p.c.additive.data, p.c.additive.type, p.c.additive.column = w.data, <fa_type>w.kind, w.stride(1)
    take_options(p, options)
    return p


cdef int take_options(Problem p, Options options) except -1:
    """Take every option but the layout, once the problem has its sizes."""
    take_numbers(&p.c, options)
    take_masks(p, options)
    x = options.get(ALIBI_SLOPES)
    if x is not None:
        p.broadcast("alibi_slopes", &p.c.slopes, operand("alibi_slopes", x), True, False, False)
    x = options.get(SINKS)
    if x is not None:
        p.broadcast("sinks", &p.c.sinks, operand("sinks", x), True, False, False)
    take_positions(p, options)
    if options.get(PROGRAM) is not None:
        (<Program?>options.get(PROGRAM)).join(p)
        p.program = options.get(PROGRAM)
    prepare_runner(&p.c.runner, options.get(THREADS), fa_wants_threads(&p.c))
    p.c.only_to_merge = options.get(STATES) is True
    p.c.runner.openmp = options.get(OPENMP) is True


cdef int run_forward(Problem p, Array out, Array lse, Array stats) except -1:
    if stats is not None and not p.c.only_to_merge:  # a call that needs gradients is exact
        p.c.precision = FA_HIGHEST
    if out.is_empty():
        return 0
    if p.c.value_features:
        p.place(&p.c.out, out, True)
    if lse is not None:
        p.place(&p.c.lse, lse, False)
    if stats is not None:
        p.place(&p.c.stats, stats, True)
    with nogil:
        status = fa_forward(&p.c)
    return check(status)


def attention(q, k, v, dict options not None):
    """Return the result, and with "return_lse" the log-sum-exp too."""
    return attend(q, k, v, from_dict(options))


def attention_in_order(q, k, v, tuple values not None, bytes order not None):
    """The same, with the options that `option_order` has looked up: a dict takes too long."""
    return attend(q, k, v, from_tuple(values, order))


cdef object attend(q, k, v, Options options):
    return run_attention(describe(q, k, v, options, True), options)


cdef object run_attention(Problem p, Options options):
    cdef bint with_lse = options.has(RETURN_LSE) and switch("return_lse", options.get(RETURN_LSE))
    given = options.get(OUT)
    cdef Array out = allocate(p.shape_with(p.c.value_features), p.kind, False) if given is None else p.take_out(given)
    cdef Array lse = allocate(p.shape_with(0), p.c.arithmetic, False) if with_lse else None
    run_forward(p, out, lse, None)
    result = out.owner if given is None else given
    return (result, lse.owner) if with_lse else result


def weights(q, k, dict options not None):
    """Return the attention map of the queries that "rows" picks."""
    return run_weights(describe(q, k, None, from_dict(options), False), options.get("rows"))


cdef object run_weights(Problem p, object rows):
    p.c.precision = FA_HIGHEST
    count = p.c.queries
    if rows is not None:
        rows = _arrays.sliced("rows", rows, count) if isinstance(rows, slice) else rows
        picked = _arrays.indices("rows", integers("rows", rows), count)
        p.c.picked, p.c.picked_count = p.hold_integers("rows", picked), len(picked)
        count = len(picked)
    heads = [p.c.heads] if p.head_axis(p.ndim) else []
    cdef Array out = allocate((*as_tuple(p.c.batch.sizes, p.c.batch.axes), *heads, count, p.c.keys), p.kind, True)
    p.form = HLD if p.form == LHD else p.form
    p.place(&p.c.weights, out, True)
    run_forward(p, out, None, None)
    return out.owner


def forward(q, k, v, dict options not None, out, lse, stats):
    """Fill arrays that the caller has allocated. `lse` and `stats` may be None.

    `out` has the type of the result, or that of the arithmetic, which `backward` prefers.
    """
    cdef Problem p = describe(q, k, v, from_dict(options), True)
    cdef Array result = read("out", out)
    cdef int kind = result.kind if result.kind == p.c.arithmetic else p.kind
    run_forward(
        p,
        p.take_result("out", result, p.shape_with(p.c.value_features), kind),
        None if lse is None else p.take_result("lse", lse, p.shape_with(0), p.c.arithmetic),
        None if stats is None else p.take_result("stats", stats, p.shape_with(2), p.c.arithmetic),
    )


def outline(q, k, v, dict options not None):
    """Check a call without running it. Return the shape and the type of its result."""
    cdef Problem p = describe(q, k, v, from_dict(options), True)
    return p.shape_with(p.c.value_features), dtype_of(p.kind)


def plan(q, k, v, dict options not None, bint of_backward=False):
    """Return the threads that a call would use, and its tasks as dicts, in their order."""
    cdef Problem p = describe(q, k, v, from_dict(options), True)
    cdef int threads
    p.c.runner.interrupted = NULL
    cdef int64_t count = max(fa_list_tasks(&p.c, of_backward, NULL, 0, &threads), 0)
    cdef Array memory = allocate((count, sizeof(fa_task_report)), FA_BOOL, False)
    cdef fa_task_report *reports = <fa_task_report *>memory.data
    if fa_list_tasks(&p.c, of_backward, reports, count, &threads) != count:
        check(FA_NO_MEMORY)
    return threads, [reports[i] for i in range(count)]
