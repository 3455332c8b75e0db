// Turns tokens of a KV view into prefetch requests.
#ifndef FASTATTN_KERNEL_KV_REQUESTS_H
#define FASTATTN_KERNEL_KV_REQUESTS_H

#include "kernel/common/prefetch.h"
#include "kernel/kv/view.h"

// The memory of a run, for it and the next KV heads up to `heads` in all.
INLINE prefetch_request memory_of(const kv_view *from, const run *r, side which, int heads) {
    if (r->format) {  // the keys bring their values along
        int bytes = (int)from->problem->paging.quantized_bytes;
        return (prefetch_request){(uintptr_t)r->page.data, bytes, bytes, which == KEYS, 0};
    }
    matrix m = r->floats;
    bool transposed = lies_by_features(m);
    ptrdiff_t step = transposed ? m.row : m.column;
    int64_t bytes = ((transposed ? r->count : m.columns) - 1) * step + (heads - 1) * r->head +
                    fa_type_size(m.type);
    bool sparse = step < 0 || step > heads * CACHE_LINE || (heads > 1 && r->head < 0);
    if (sparse || bytes > WHOLE_TILE_BYTES) return (prefetch_request){0};
    return (prefetch_request){(uintptr_t)m.data, transposed ? m.column : m.row, (int)bytes,
                              transposed ? m.columns : r->count, 0};
}

// Whether fetching the keys fetches the values too, as when they are the keys' first features.
INLINE bool values_within_keys(const kv_view *from) {
    const fa_problem *p = from->problem;
    bool same_start = from->pages ? p->paging.k_origin == p->paging.v_origin
                                  : from->sides[KEYS].data == from->sides[VALUES].data;
    return same_start && p->k.row == p->v.row && p->value_features <= p->features;
}

INLINE side last_side_to_fetch(const kv_view *from) {
    return from->problem->value_features && !values_within_keys(from) ? VALUES : KEYS;
}

// For the prefill kernel: asks for the memory of `count` tokens, which may be 0 or less.
static void prefetch_tokens(prefetch_queue *prefetch, const kv_view *from, int64_t first,
                            int64_t count) {
    for (int which = (int)last_side_to_fetch(from); which >= KEYS; which--) {
        for (int done = 0; done < count && prefetch->count < MOST_REQUESTS;) {
            run r = run_at(from, (side)which, first + done, (int)count - done);
            push_request(prefetch, by_cache_lines(memory_of(from, &r, (side)which, 1)));
            done += r.count;
        }
    }
}

// Into how many streams to cut each of some runs, to fill sets of `streams`. Many fill them anyway.
INLINE int count_cuts(int runs, int streams) {
    if (runs >= 2 * streams) return 1;
    if (runs % 2 == 0 && streams % 2 == 0) streams /= 2;
    if (runs % 3 == 0 && streams % 3 == 0) streams /= 3;
    return streams;
}

// For the decode kernel: lists the memory of `count` tokens, run by run.
OUTLINE void list_runs(prefetch_schedule *schedule, const kv_view *from, side which, int heads,
                       int64_t first, int count, int cuts) {
    for (int done = 0; done < count;) {
        run r = run_at(from, which, first + done, count - done);
        prefetch_request memory = memory_of(from, &r, which, heads);
        if (memory.rows) add_request(schedule, memory, cuts);
        done += r.count;
    }
}

// Whether the tokens of a run, with `heads` KV heads, are contiguous.
INLINE bool lies_densely(const kv_view *from, side which, int heads) {
    matrix m = from->sides[which];
    ptrdiff_t bytes = m.columns * fa_type_size(m.type);
    bool heads_follow = heads == 1 || head_stride(from->problem, which) == bytes;
    return m.column == fa_type_size(m.type) && heads_follow && m.row == heads * bytes;
}

// Whether a page holds several KV heads contiguously, one head after the other.
INLINE bool heads_share_pages(const kv_view *from, side which, int heads) {
    const fa_problem *p = from->problem;
    return heads > 1 && from->pages && lies_densely(from, which, 1) &&
           head_stride(p, which) == p->paging.page_keys * from->sides[which].row;
}

// As list_runs, in a multiple of `streams`. This runs for every tile, so dense tokens take a short
// cut.
INLINE void list_tokens(prefetch_schedule *schedule, const kv_view *from, side which, int heads,
                        int64_t first, int count, int streams) {
    FA_ASSERT(count > 0);
    ptrdiff_t row = from->sides[which].row;
    bool dense = lies_densely(from, which, heads);
    if (dense && !from->pages) {
        add_contiguous(schedule, (uintptr_t)(from->sides[which].data + first * row), count * row,
                       streams);
        return;
    }
    if (!from->pages) {
        list_runs(schedule, from, which, heads, first, count, streams);
        return;
    }
    page_iterator page = pages_of(from, first, count);
    int pages = count_pages(&page);
    int cuts = count_cuts(pages, streams);
    bool whole = heads_share_pages(from, which, heads);
    if (!(dense || whole) || !has_pages(&page, pages) || page_is_quantized(&page, 0)) {
        list_runs(schedule, from, which, heads, first, count, cuts);
        return;
    }
    for (; page.count; next_page(&page)) {
        if (whole)
            add_contiguous(schedule, floats_in_page(&page, which, from->kv_head),
                           heads * head_stride(from->problem, which), cuts);
        else
            add_contiguous(schedule, first_token(from, which, &page), page.count * row, cuts);
    }
}

// In a KVCache, a head's values follow its keys in each page. A decode tile of whole pages is then
// a few long streams, which memory gives faster than short ones. False if it is not such a tile.
INLINE bool list_whole_pages(prefetch_schedule *schedule, const kv_view *from, int64_t first,
                             int count) {
    enum { PAGES = FA_DECODE_KEYS / FA_PAGE_TOKENS };
    const fa_problem *p = from->problem;
    const fa_paging *paging = &p->paging;
    if (!from->pages || count != FA_DECODE_KEYS || paging->page_keys != FA_PAGE_TOKENS)
        return false;
    bool follow = paging->v_origin - paging->k_origin == (uintptr_t)(FA_PAGE_TOKENS * p->k.row) &&
                  p->k.head == FA_PAGE_TOKENS * (p->k.row + p->v.row) && p->k.row > 0 &&
                  p->v.row > 0;
    page_iterator page = pages_of(from, first, count);
    bool quantized = page_is_quantized(&page, 0);
    if (!follow || !has_pages(&page, PAGES) || quantized != page_is_quantized(&page, PAGES - 1))
        return false;
    UNROLLED(i, PAGES) {
        uintptr_t start = quantized ? head_in_page(&page, from->kv_head)
                                    : floats_in_page(&page, KEYS, from->kv_head);
        add_contiguous(schedule, start, quantized ? paging->quantized_bytes : p->k.head,
                       STREAMS / PAGES);
        next_page(&page);
    }
    return true;
}

#endif
