# Describes a call to KVCache.attend.

cdef extern from "sequence.h" nogil:
    int64_t fa_batch_size(const fa_batch *)
    void fa_unravel(const fa_batch *, int64_t, int64_t *)
    char *fa_entry(const fa_array *, const fa_batch *, const int64_t *)
    int64_t fa_integer(const fa_array *, const fa_batch *, const int64_t *, int64_t)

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
    starts = np_zeros(c.batch + 1, DTYPES[FA_INT64])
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
