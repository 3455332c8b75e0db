# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True, cpow=True
# cython: auto_pickle=False, binding=False, infer_types=True
"""Checks a call, describes it to the C core, allocates its results, and releases the GIL.

`options` is a dict, by the names in options.pxi.
"""

cimport cython

import os
import sys
import threading

import numpy as np

from . import _arrays, _machine

include "_cython/declarations.pxi"
include "_cython/arrays.pxi"
include "_cython/running.pxi"
include "_cython/problem.pxi"
include "_cython/options.pxi"
include "_cython/masks.pxi"
include "_cython/paged.pxi"
include "_cython/cache.pxi"
include "_cython/elementwise.pxi"
include "_cython/merge.pxi"
include "_cython/vjp.pxi"

MOST_FEATURES = <int>FA_MAX_FEATURES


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
    for name, gradient in wanted.items():
        kind = summing_kind(p, name, gradient)
        total = gradient if gradient.kind == kind else allocate(gradient.shape, kind, False)
        overwrite(total, None, c.runner)
        totals[name] = total
        if name in inputs_of(p, "bias"):
            place_bias_gradient(p, name, total)
        elif name == "sinks":
            p.broadcast("d_sinks", &c.d_sinks, total, True, False, False)
        else:
            p.place(&c.dq if name == "q" else &c.dk if name == "k" else &c.dv, total, True)
    if wanted and not (<Array>p.inputs["out"]).is_empty():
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
    for name, x in (("q", dq), ("k", dk), ("v", dv), ("bias", d_bias), ("sinks", d_sinks)):
        if x is None:
            continue
        for part, array in zip(inputs_of(p, name), split_gradient(p, name, x), strict=True):
            if array is not None:
                wanted[part] = p.take_result(f"the gradient of {part}", array, p.inputs[part].shape, -1)
    run_backward(p, out, stats, d_out, d_lse, wanted)


def outline(q, k, v, dict options not None):
    """Check a call without running it. Return the shape and the type of its result."""
    cdef Problem p = describe(q, k, v, from_dict(options), True)
    return p.shape_with(p.c.value_features), dtype_of(p.kind)


def share_small_work(bint always):
    """For tests: use every thread, however small the call."""
    fa_share_small_work(always)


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
