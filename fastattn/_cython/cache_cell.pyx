"""Attends to a KVCache's contents, and orders the changes to them."""

cimport cython
from cpython.ref cimport PyObject
from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t

from .arrays cimport Array, ITEM_SIZES, allocate, dtype_of, operand, read
from .attention cimport run_attention, run_forward, run_weights, take_options
from .c_api cimport (
    FA_FLOAT64, FA_INT64, FA_MAX_AXES, FA_PAGE_TOKENS, fa_array, fa_batch_size, fa_cache, fa_head_bytes,
    fa_integer, fa_page_list, fa_paging_of, fa_problem, fa_unravel,
)
from .cache cimport Contents, cache_form, copy_of_integers
from .options cimport (
    BIAS, CU_SEQLENS_Q, LAYOUT, MASK, Options, Q_OFFSET, UNPLACED, WINDOW, from_dict, from_tuple,
)
from .paged cimport Pages, describe_pages
from .problem cimport PACKED, Problem
from .python_api cimport PyThread_get_thread_ident
from .runtime cimport generation

import threading

import numpy as np

cdef object np_zeros = np.zeros
cdef tuple OPEN_WINDOW = (None, None)


cdef Pages pages_in(Contents contents):
    cdef const fa_cache *c = contents.c
    cdef Pages pages = Pages.__new__(Pages)
    cdef ptrdiff_t size = ITEM_SIZES[<int>c.format.type], head = fa_head_bytes(&c.format, False)
    pages.owner, pages.batch, pages.keys = contents, c.batch, c.longest
    pages.kv_heads, pages.features, pages.value_features = c.format.kv_heads, c.format.features, c.format.value_features
    pages.k_kind = pages.v_kind = c.format.type
    pages.k_strides[:] = [head, size * c.format.features, size]
    pages.v_strides[:] = [head, size * c.format.value_features, size]
    pages.c = fa_paging_of(c)
    return pages


cdef object packed_boundaries(Array q, const fa_cache *c, Options options):
    """Return where each sequence's queries start, as cu_seqlens_q would say."""
    if options.get(MASK) is not None or options.get(BIAS) is not None:
        name = "bias" if options.get(MASK) is None else "mask"
        raise ValueError(f"{name} has an axis of queries, so it cannot be given with layout='packed'")
    if c.appended < 0:
        raise ValueError(
            "layout='packed' takes its lengths from the last append, but the cache is new or has "
            "just been through truncate: append first, or use another layout"
        )
    starts = np_zeros(c.batch + 1, dtype_of(FA_INT64))
    np.cumsum(copy_of_integers(c.counts, c.batch), out=starts[1:])
    if q.ndim != 3 or q.sizes[0] != starts[c.batch]:
        raise ValueError(
            f"q has shape {q.shape}, but must be ({starts[c.batch]}, heads, {c.format.features}): "
            "the tokens of the last append"
        )
    return starts


cdef void give_each_sequence(fa_array *to, const fa_problem *problem, const fa_cache *c, int64_t *numbers) noexcept:
    """The cache's sequences lie along the last batch axis, or its only one is broadcast."""
    to.data, to.type = <char *>numbers, FA_INT64
    to.batch[problem.batch.axes - 1] = sizeof(int64_t) if c.batch > 1 else 0


cdef int repeat_lists(Problem p, const fa_cache *c) except -1:
    """Give each batch entry a list of pages, if the queries have more entries than the cache."""
    cdef int64_t entry, entries = fa_batch_size(&p.c.batch)
    if entries <= c.batch or not p.c.queries or not p.c.heads:
        return 0
    cdef Array memory = allocate((entries, sizeof(fa_page_list) // 8), FA_INT64, False)
    cdef fa_page_list *lists = <fa_page_list *>memory.data
    for entry in range(entries):
        lists[entry] = c.lists[entry % c.batch]
    p.c.paging.lists = lists
    p.inputs["the pages"] = memory


cdef int refuse_freed_keys(Problem p, const fa_cache *c) except -1:
    """A band starts no earlier with each query, so the first query of each entry decides."""
    cdef int64_t entry, offset, freed
    cdef int64_t index[FA_MAX_AXES]
    for entry in range(fa_batch_size(&p.c.batch) if p.c.queries and p.c.heads else 0):
        fa_unravel(&p.c.batch, entry, index)
        offset = fa_integer(&p.c.offsets, &p.c.batch, index, 0)
        freed = c.lists[entry % c.batch].first * FA_PAGE_TOKENS
        if freed and offset < freed + p.c.left:
            raise ValueError(
                f"q_offset holds {offset} for sequence {entry % c.batch}, but sliding_window has "
                f"freed its first {freed} tokens: it must be at least {freed + p.c.left}"
            )


cdef bint is_padded(const fa_cache *c) noexcept:
    cdef int64_t b
    for b in range(c.batch):
        if c.counts[b] != c.appended:
            return True
    return False


cdef Problem describe_cached(q, Contents contents, Options options, bint has_values):
    cdef const fa_cache *c = contents.c
    cdef bint packed = options.has(LAYOUT) and cache_form(options.get(LAYOUT)) == PACKED
    if packed:
        q = operand("q", q)
        boundaries = packed_boundaries(q, c, options)
        options.values[<int>CU_SEQLENS_Q] = <PyObject *>boundaries
        options.owner = (options.owner, boundaries)
    cdef Problem p = describe_pages(q, pages_in(contents), options, has_values)
    p.owner = contents
    repeat_lists(p, c)
    cdef bint newest = packed or p.c.queries == c.appended  # the queries are the last append's
    cdef bint placed = options.get(Q_OFFSET) is not None
    if not newest:
        options.values[<int>UNPLACED] = <PyObject *>None
    if c.format.window and options.get(WINDOW) is None:
        options.values[<int>WINDOW] = <PyObject *>OPEN_WINDOW  # so that positions are required
    take_options(p, options)

    give_each_sequence(&p.c.kv_lengths, &p.c, c, c.lengths)
    if newest and not placed:
        give_each_sequence(&p.c.offsets, &p.c, c, c.starts)
    if newest and not placed and not packed and is_padded(c):
        give_each_sequence(&p.c.q_lengths, &p.c, c, c.counts)
    if c.format.window:
        p.c.left = min(p.c.left, c.format.window - 1) if p.c.has_left else c.format.window - 1
        p.c.has_left = True
        if placed:
            refuse_freed_keys(p, c)
    return p


@cython.final
cdef class Cell:
    """Holds a KVCache's Contents, and lets one thread at a time replace them. Readers take no lock."""

    cdef public Contents contents
    # A reentrant lock that the GIL guards. threading.RLock would add a sixth to a short append.
    cdef unsigned long holder
    cdef int depth
    cdef list waiting  # None, or (thread, the lock that it sleeps on), in order of arrival
    cdef int64_t generation
    cdef bint changing

    def __cinit__(self, Contents contents not None):
        self.contents = contents

    cdef int acquire(self) except -1:
        cdef unsigned long me = PyThread_get_thread_ident()
        if self.generation != generation:  # in a child process, the other threads are gone
            self.generation, self.depth, self.waiting, self.changing = generation, 0, None, False
        if self.depth and self.holder != me:
            return self.wait(me)
        self.holder = me
        self.depth += 1

    cdef int wait(self, unsigned long me) except -1:
        gate = threading.Lock()
        gate.acquire()
        place, queue = (me, gate), []
        if not self.depth:  # an allocation can run a finalizer, and so other threads
            return self.acquire()
        self.waiting = self.waiting or queue
        self.waiting.append(place)
        try:
            gate.acquire()
        except BaseException:
            if self.depth and self.holder == me:
                self.release()
            else:
                self.waiting.remove(place)
            raise

    cdef int release(self) except -1:
        if self.depth == 1 and self.waiting:
            self.holder, gate = self.waiting.pop(0)
            gate.release()
        elif self.depth:  # it is 0 if a signal handler has forked since `acquire`
            self.depth -= 1

    def __enter__(self):
        """Keep other threads' changes out."""
        self.acquire()

    def __exit__(self, *error):
        self.release()

    cdef int begin_change(self) except -1:
        self.acquire()
        if self.changing:  # as a signal handler might
            self.release()
            raise RuntimeError("this KVCache cannot be changed from within one of its own changes")
        self.changing = True

    cdef int end_change(self) except -1:
        self.changing = False
        self.release()

    def append(self, k, v, lengths, layout):
        self.begin_change()
        try:
            self.contents = self.contents.append(k, v, lengths, layout)
        finally:
            self.end_change()

    def truncate(self, lengths):
        self.begin_change()
        try:
            self.contents = self.contents.truncate(lengths)
        finally:
            self.end_change()

    def reorder(self, indices):
        self.begin_change()
        try:
            self.contents = self.contents.reorder(indices)
        finally:
            self.end_change()

    def copy(self):
        return Cell.__new__(Cell, self.contents.copy())

    def attend(self, q, tuple values not None, bytes order not None):
        cdef Options options = from_tuple(values, order)
        return run_attention(describe_cached(q, self.contents, options, True), options)

    def attend_into(self, q, dict given not None):
        """Fill the option "out", which may have any float type no wider than the arithmetic."""
        cdef Problem p = describe_cached(q, self.contents, from_dict(given), True)
        cdef Array out = read("out", given["out"])
        cdef bint fits = out.is_float() and (out.kind != FA_FLOAT64 or p.c.arithmetic == FA_FLOAT64)
        out = p.take_result("out", out, p.shape_with(p.c.value_features), out.kind if fits else p.kind)
        run_forward(p, out, None, None)

    def weights(self, q, dict given not None):
        return run_weights(describe_cached(q, self.contents, from_dict(given), False), given.get("rows"))
