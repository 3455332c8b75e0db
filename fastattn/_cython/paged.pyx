"""Describes keys and values that lie in pages."""

from libc.stddef cimport ptrdiff_t
from libc.stdint cimport int64_t, uintptr_t

from .arrays cimport Array, ITEM_SIZES, allocate, integers, nothing, operand, read
from .attention cimport run_attention, take_options
from .c_api cimport FA_INT64, FA_MAX_FEATURES, fa_array, fa_page_list
from .options cimport BIAS, CU_SEQLENS_Q, KEY_MASK, LAYOUT, MASK, Options, from_dict, tokens_first
from .problem cimport Form, HLD, LHD, PACKED, Problem

import numpy as np

from .. import _arrays

cdef class Pages:
    """The pages of a batch of sequences. `owner` keeps them and their lists alive and unchanged."""


cdef Array stand_in(Pages pages, Form form, int kind, int64_t features):
    """An array with the shape of the keys or values, all of whose strides are 0."""
    cdef Array a = Array.__new__(Array)
    a.data, a.kind, a.itemsize = <char *>nothing, kind, ITEM_SIZES[kind]
    a.ndim = 3 if form == PACKED else 4
    a.sizes[0] = pages.batch
    a.sizes[a.ndim - 3] = pages.kv_heads if form == HLD else pages.keys
    a.sizes[a.ndim - 2] = pages.keys if form == HLD else pages.kv_heads
    a.sizes[a.ndim - 1] = features
    return a


cdef void place_page(fa_array *to, const ptrdiff_t *strides) noexcept:
    to.head, to.row, to.column = strides[0], strides[1], strides[2]


cdef Problem describe_pages(q, Pages pages, Options options, bint has_values):
    """Describe the operands, which broadcast as in `attention`. The options are still to be taken.

    If that makes more batch entries than there are sequences, the caller must repeat the lists.
    """
    cdef Problem p = Problem.__new__(Problem)
    if options.get(CU_SEQLENS_Q) is not None:
        p.form = PACKED
    else:
        p.form = LHD if options.has(LAYOUT) and tokens_first(options.get(LAYOUT)) else HLD
    k = stand_in(pages, p.form, pages.k_kind, pages.features)
    v = stand_in(pages, p.form, pages.v_kind, pages.value_features)
    p.take_operands(q, k, v, has_values)
    place_page(&p.c.k, pages.k_strides)
    place_page(&p.c.v, pages.v_strides)
    p.c.paging = pages.c
    if p.form == PACKED:
        starts = _arrays.boundaries("cu_seqlens_q", integers("cu_seqlens_q", options.get(CU_SEQLENS_Q)), p.c.queries)
        if len(starts) != pages.batch + 1:
            raise ValueError(
                f"cu_seqlens_q has {len(starts)} entries, but must have {pages.batch + 1}: "
                "one more than there are sequences"
            )
        p.c.batch.axes, p.c.batch.sizes[0] = 1, pages.batch
        p.c.query_starts = p.hold_integers("cu_seqlens_q", starts)
        p.c.key_starts = p.hold_integers("cu_seqlens_k", np.arange(pages.batch + 1, dtype=np.int64) * pages.keys)
    return p


# The rest serves attention_paged, whose caller owns the pages.

cdef Array take_page_array(str name, object x, bint transposed):
    cdef Array a = read(name, x)
    if not a.is_float():
        raise TypeError(f"{name} is {a.type_name()}, but must be a float array")
    if a.ndim != 4 or not a.size(3 if transposed else 2) or not 1 <= a.size(1) <= FA_MAX_FEATURES:
        axes = "(pages, P, Hkv, D)" if transposed else "(pages, Hkv, P, D)"
        raise ValueError(
            f"{name} has shape {a.shape}, but must be {axes}, with P at least 1 and D from 1 to {FA_MAX_FEATURES}"
        )
    return a


cdef object needed_entries(object table, int64_t batch, int64_t width):
    """Return a private int64 copy of the columns of the table that the longest sequence needs."""
    if isinstance(table, (list, tuple)):
        _arrays.check_int64("page_table", table)
    entries = read("page_table", table).numpy()
    if entries.size and entries.dtype.kind not in "iu":
        raise TypeError(f"page_table must hold integers, not {entries.dtype}")
    if entries.ndim != 2 or len(entries) != batch or entries.shape[1] < width:
        raise ValueError(
            f"page_table has shape {entries.shape}, but must have a row for each of the {batch} "
            f"sequences, and at least the {width} columns that kv_lengths needs"
        )
    return entries[:, :width].astype(np.int64, order="C")


cdef int list_pages(Pages pages, object table, Array lengths, int64_t page_count) except -1:
    """Give each sequence its list, after checking every entry that a kernel may read."""
    cdef const int64_t *keys = <const int64_t *>lengths.data
    cdef int64_t b, i, page_keys = pages.c.page_keys
    for b in range(pages.batch):
        if keys[b] < 0:
            raise ValueError(f"kv_lengths holds {keys[b]}, but no length may be negative")
        pages.keys = max(pages.keys, keys[b])
    cdef int64_t width = pages.keys // page_keys + (pages.keys % page_keys > 0)
    cdef Array entries = read("page_table", needed_entries(table, pages.batch, width))
    cdef Array memory = allocate((pages.batch, sizeof(fa_page_list) // 8), FA_INT64, False)
    cdef fa_page_list *lists = <fa_page_list *>memory.data
    for b in range(pages.batch):
        lists[b].entries = <const int64_t *>entries.data + b * width
        lists[b].count = keys[b] // page_keys + (keys[b] % page_keys > 0)
        lists[b].first = lists[b].quantized_end = 0
        for i in range(lists[b].count):
            if not 0 <= lists[b].entries[i] < page_count:
                raise ValueError(
                    f"page_table[{b}, {i}] is {lists[b].entries[i]}, but sequence {b} needs that "
                    f"entry, so it must be one of the {page_count} pages"
                )
    pages.c.lists, pages.owner = lists, (entries, memory)


cdef Pages callers_pages(Array k, Array v, bint transposed):
    cdef Pages pages = Pages.__new__(Pages)
    cdef int heads = 2 if transposed else 3, tokens = 3 if transposed else 2
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"k_pages has shape {k.shape} and v_pages has shape {v.shape}, but only their last axes may differ"
        )
    pages.k_kind, pages.v_kind = k.kind, v.kind
    pages.kv_heads, pages.c.page_keys = k.size(heads), k.size(tokens)
    pages.features, pages.value_features = k.size(1), v.size(1)
    pages.k_strides[:] = [k.stride(heads), k.stride(tokens), k.stride(1)]
    pages.v_strides[:] = [v.stride(heads), v.stride(tokens), v.stride(1)]
    pages.c.k_origin, pages.c.k_step = <uintptr_t>k.data, k.stride(4)
    pages.c.v_origin, pages.c.v_step = <uintptr_t>v.data, v.stride(4)
    return pages


cdef int check_paged_queries(Array q, Array k, Pages pages, Options options, bint transposed) except -1:
    cdef bint packed = options.get(CU_SEQLENS_Q) is not None
    if q.ndim != (3 if packed else 4):
        axes = "(batch, L, H, D)" if transposed else "(batch, H, L, D)"
        raise ValueError(f"q has shape {q.shape}, but must be {axes}, or (tokens, H, D) with cu_seqlens_q")
    cdef int64_t heads = q.size(2 if packed or transposed else 3)
    if q.size(1) != pages.features or (heads % pages.kv_heads if pages.kv_heads else heads):
        raise ValueError(
            f"q has shape {q.shape} and k_pages has shape {k.shape}, but their last axes must be "
            f"equal, and the {pages.kv_heads} heads of k_pages must divide the {heads} of q"
        )
    if packed:
        for name, x in (("mask", options.get(MASK)), ("key_mask", options.get(KEY_MASK)), ("bias", options.get(BIAS))):
            if x is not None:
                raise ValueError(f"{name} needs a 4-D q, so it cannot be given with cu_seqlens_q")


cdef Array lengths_of_sequences(object kv_lengths, Array q, Options options):
    """Return a private copy, with one length for each sequence."""
    lengths = integers("kv_lengths", kv_lengths)
    starts = options.get(CU_SEQLENS_Q)
    batch = q.sizes[0] if starts is None else max(integers("cu_seqlens_q", starts).size - 1, 0)
    if lengths.shape != (batch,):
        if lengths.ndim > 1 or lengths.size != 1:
            counted = "q" if starts is None else "cu_seqlens_q"
            raise ValueError(f"kv_lengths has shape {lengths.shape}, but {counted} has {batch} sequences")
        lengths = lengths.repeat(batch)
    return read("kv_lengths", lengths)


def attention_paged(q, k_pages, v_pages, page_table, kv_lengths, dict given not None):
    """`given` holds the other options. The table and the lengths are copied, then checked."""
    cdef Options options = from_dict(given)
    cdef bint transposed = options.has(LAYOUT) and tokens_first(options.get(LAYOUT))
    cdef Array queries = operand("q", q)
    cdef Array k = take_page_array("k_pages", k_pages, transposed)
    cdef Array v = take_page_array("v_pages", v_pages, transposed)
    cdef Pages pages = callers_pages(k, v, transposed)
    check_paged_queries(queries, k, pages, options, transposed)
    cdef Array lengths = lengths_of_sequences(kv_lengths, queries, options)
    pages.batch = lengths.sizes[0]
    list_pages(pages, page_table, lengths, k.sizes[0])

    cdef Problem p = describe_pages(queries, pages, options, True)
    p.inputs["k_pages"], p.inputs["v_pages"] = k, v  # which `out` must not overlap
    take_options(p, options)
    # After the options, since the queries are known to be each sequence's last tokens.
    p.broadcast("kv_lengths", &p.c.kv_lengths, lengths, False, False, False)
    return run_attention(p, options)
