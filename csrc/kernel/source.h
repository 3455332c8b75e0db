// A source owns where the keys and values of one KV head live, and how they are stored. It can
// always pack tokens, it offers runs of them where they lie, and it says what to prefetch.
//
//   a plain array   |------------------------ one run ------------------------|
//   pages           | coded run | coded run | float run | float run | float run |
//
// A float run is a matrix [token][feature] with any strides. Two orders can be read by vectors:
//
//   by tokens       t0: f0 f1 f2 ...   t1: f0 f1 f2 ...      most arrays, and KVCache
//   by features     f0: t0 t1 t2 ...   f1: t0 t1 t2 ...      K kept as (D, S)
#ifndef FASTATTN_KERNEL_SOURCE_H
#define FASTATTN_KERNEL_SOURCE_H

#include "formats.h"
#include "loader.h"
#include "prefetch.h"

typedef enum { KEYS, VALUES } side;

typedef struct {
    const fa_problem *problem;
    const fa_page_list *pages;  // NULL for plain arrays
    int64_t kv_head;
    matrix sides[2];  // with pages, they have no `data`
} source;

// Tokens that lie together.
typedef struct {
    int count;
    matrix floats;
    ptrdiff_t head;             // bytes to the same floats of the next KV head
    const page_format *format;  // NULL, or the tokens are those of `page` from `first` on
    coded_page page;
    int first;
} run;

INLINE source source_of(const fa_sequence *s, int64_t kv_head) {
    const fa_problem *p = s->problem;
    source from = {.problem = p, .kv_head = kv_head};
    from.sides[KEYS] = (matrix){NULL, p->k.type, p->k.row, p->k.column, (int)p->features};
    from.sides[VALUES] = (matrix){NULL, p->v.type, p->v.row, p->v.column, (int)p->value_features};
    if (p->paging.lists) {
        from.pages = &p->paging.lists[s->number];
    } else {
        from.sides[KEYS].data = fa_by_key(&p->k, s, kv_head);
        if (p->v.data) from.sides[VALUES].data = fa_by_key(&p->v, s, kv_head);
    }
    return from;
}

INLINE ptrdiff_t head_stride(const fa_problem *p, side which) {
    return which == KEYS ? p->k.head : p->v.head;
}

// The source of the KV head that comes `heads` later.
INLINE source later_head(source from, int heads) {
    from.kv_head += heads;
    for (side which = KEYS; which <= VALUES; which++)
        if (from.sides[which].data)
            from.sides[which].data += heads * head_stride(from.problem, which);
    return from;
}

INLINE bool is_coded(const source *from, int64_t token) {
    return from->pages && token < from->pages->coded_end * from->problem->paging.page_keys;
}

// Whether the sequence before this one, in the batch, has a token in the same page.
INLINE bool shares_with_previous(const source *from, int64_t token) {
    const fa_paging *paging = &from->problem->paging;
    if (!from->pages || from->pages == paging->lists) return false;
    const fa_page_list *own = from->pages;
    const fa_page_list *previous = own - 1;
    int64_t place = token / paging->page_keys - own->first;
    if (previous->first != own->first || place < 0) return false;
    return place < fa_min(own->count, previous->count) &&
           own->entries[place] == previous->entries[place];
}

// Where a head's keys or values start in a float page.
INLINE uintptr_t start_in_page(const source *from, side which, uintptr_t entry) {
    const fa_paging *paging = &from->problem->paging;
    uintptr_t page = which == KEYS ? paging->k_origin + entry * (uintptr_t)paging->k_step
                                   : paging->v_origin + entry * (uintptr_t)paging->v_step;
    return page + (uintptr_t)(from->kv_head * head_stride(from->problem, which));
}

// Completes a run, which has its type and strides, from the page that holds token `first`.
static void find_in_pages(run *r, const source *from, side which, int64_t first) {
    static const double zero;
    const fa_paging *paging = &from->problem->paging;
    int64_t number = first / paging->page_keys;
    int64_t within = first % paging->page_keys;
    r->count = (int)fa_min(r->count, paging->page_keys - within);

    int64_t place = number - from->pages->first;
    if (place < 0 || place >= from->pages->count) {
        r->floats = (matrix){(const char *)&zero, r->floats.type, 0, 0, r->floats.columns};
        r->head = 0;
        return;
    }
    uintptr_t entry = (uintptr_t)from->pages->entries[place];
    if (number < from->pages->coded_end) {
        r->format = &PAGE_FORMATS[paging->coding];
        r->page = (coded_page){(const char *)entry + from->kv_head * paging->coded_bytes,
                               from->sides[KEYS].columns, from->sides[VALUES].columns};
        r->first = (int)within;
        return;
    }
    r->floats.data = (const char *)start_in_page(from, which, entry) + within * r->floats.row;
}

// The run that starts at token `first`, of at most `most` tokens.
INLINE run run_at(const source *from, side which, int64_t first, int most) {
    FA_ASSERT(first >= 0 && most > 0);
    run r;  // an initialiser would clear all of it, slowly
    r.count = most;
    r.floats = from->sides[which];
    r.head = head_stride(from->problem, which);
    r.format = NULL;
    r.page = (coded_page){0};
    r.first = 0;
    if (from->pages)
        find_in_pages(&r, from, which, first);
    else
        r.floats = from_row(r.floats, first);
    return r;
}

// The entries of the pages that hold some tokens.
typedef struct {
    const int64_t *entries;  // NULL if one of them is missing
    int count;
    int64_t within;  // the place of the first token in its page
} page_span;

INLINE page_span span_of(const source *from, int64_t first, int count) {
    int64_t page_keys = from->problem->paging.page_keys;
    int64_t place = first / page_keys - from->pages->first;
    page_span span = {.within = first % page_keys};
    span.count = (int)fa_blocks(span.within + count, page_keys);
    if (place >= 0 && place + span.count <= from->pages->count)
        span.entries = from->pages->entries + place;
    return span;
}

// The few-query kernel finds tokens in groups of this many, which are evenly spaced.
enum { GROUP = LANES > 8 ? LANES : 8 };

// Writes the address of each group of `count` tokens, and returns the end of what it wrote.
INLINE uintptr_t *list_groups(uintptr_t *to, uintptr_t start, ptrdiff_t stride, int count) {
    for (; count > 0; count -= GROUP, start += GROUP * (uintptr_t)stride) *to++ = start;
    return to;
}

// Lists the groups of up to `count` float tokens, until a page ends within a group. Returns the
// number of tokens, which is 0 if one is in no page.
INLINE int find_groups(uintptr_t *to, const source *from, side which, int64_t first, int count) {
    FA_ASSERT(!is_coded(from, first));
    ptrdiff_t row = from->sides[which].row;
    if (!from->pages) {
        list_groups(to, (uintptr_t)(from->sides[which].data + first * row), row, count);
        return count;
    }
    page_span span = span_of(from, first, count);
    int64_t page_keys = from->problem->paging.page_keys;
    int found = 0;
    for (int page = 0; span.entries && page < span.count && found % GROUP == 0; page++) {
        int tokens = (int)fa_min(count - found, page_keys - span.within);
        uintptr_t start = start_in_page(from, which, (uintptr_t)span.entries[page]);
        to = list_groups(to, start + (uintptr_t)(span.within * row), row, tokens);
        found += tokens;
        span.within = 0;
    }
    return found;
}

// Converts `count` tokens, from `first` on, to rows of `real`. It always works.
static void pack_tokens(packed to, const source *from, side which, int64_t first, int count) {
    for (int done = 0; done < count;) {
        run r = run_at(from, which, first + done, count - done);
        if (!r.format)
            pack(to, &r.floats, NULL, r.count);
        else if (which == KEYS)
            r.format->pack_keys(to, r.page, r.first, r.count);
        else
            r.format->pack_values(to, r.page, r.first, r.count);
        to.data += r.count * to.row;
        done += r.count;
    }
}

INLINE void pack_keys(packed to, const source *from, int64_t first, int count) {
    pack_tokens(to, from, KEYS, first, count);
}

INLINE void pack_values(packed to, const source *from, int64_t first, int count) {
    pack_tokens(to, from, VALUES, first, count);
}

// Converts float tokens to [feature][token], padded with zeros to whole vectors. Each feature
// needs room for one vector more.
static void pack_by_features(real *to, ptrdiff_t stride, const source *from, side which,
                             int64_t first, int count) {
    FA_ASSERT(stride >= count + LANES);
    int features = from->sides[which].columns;
    for (int done = 0; done < count;) {
        run r = run_at(from, which, first + done, count - done);
        FA_ASSERT(!r.format);
        matrix turned = {r.floats.data, r.floats.type, r.floats.column, r.floats.row, r.count};
        pack(by_rows(to + done, stride), &turned, NULL, features);
        done += r.count;
    }
    for (int c = 0; count % LANES && c < features; c++) store(to + c * stride + count, splat(0));
}

// These offer the tokens where they lie, if they are one matrix of floats, in any order.
INLINE bool tokens_in_place(matrix *m, const source *from, side which, int64_t first, int count) {
    run r = run_at(from, which, first, count);
    *m = r.floats;
    return !r.format && r.count == count;
}

INLINE bool keys_in_place(matrix *k, const source *from, int64_t first, int count) {
    return tokens_in_place(k, from, KEYS, first, count);
}

INLINE bool values_in_place(matrix *v, const source *from, int64_t first, int count) {
    return tokens_in_place(v, from, VALUES, first, count);
}

INLINE ptrdiff_t magnitude(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }

// Whether a feature's tokens lie closer together than a token's features do.
INLINE bool lies_by_features(matrix m) {
    if (m.columns == 1) return m.row == fa_type_size(m.type);
    return m.row && magnitude(m.row) < magnitude(m.column);
}

// The memory of a run, for it and the next KV heads up to `heads` in all.
INLINE region memory_of(const source *from, const run *r, side which, int heads) {
    if (r->format) {  // the keys bring their values along
        int bytes = (int)from->problem->paging.coded_bytes;
        return (region){(uintptr_t)r->page.data, bytes, bytes, which == KEYS, 0};
    }
    matrix m = r->floats;
    bool turned = lies_by_features(m);
    ptrdiff_t step = turned ? m.row : m.column;
    int64_t bytes =
        ((turned ? r->count : m.columns) - 1) * step + (heads - 1) * r->head + fa_type_size(m.type);
    bool sparse = step < 0 || step > heads * CACHE_LINE || (heads > 1 && r->head < 0);
    if (sparse || bytes > WHOLE_TILE_BYTES) return (region){0};
    return (region){(uintptr_t)m.data, turned ? m.column : m.row, (int)bytes,
                    turned ? m.columns : r->count, 0};
}

// Whether fetching the keys fetches the values too, as when they are the keys' first features.
INLINE bool values_within_keys(const source *from) {
    const fa_problem *p = from->problem;
    bool same_start = from->pages ? p->paging.k_origin == p->paging.v_origin
                                  : from->sides[KEYS].data == from->sides[VALUES].data;
    return same_start && p->k.row == p->v.row && p->value_features <= p->features;
}

INLINE side last_side_to_fetch(const source *from) {
    return from->problem->value_features && !values_within_keys(from) ? VALUES : KEYS;
}

// For the many-query kernel: asks for the memory of `count` tokens, which may be 0 or less.
static void wish_for_tokens(wish_list *wishes, const source *from, int64_t first, int64_t count) {
    for (int which = (int)last_side_to_fetch(from); which >= KEYS; which--) {
        for (int done = 0; done < count && wishes->count < MOST_REGIONS;) {
            run r = run_at(from, (side)which, first + done, (int)count - done);
            wish_for(wishes, by_lines(memory_of(from, &r, (side)which, 1)));
            done += r.count;
        }
    }
}

// Into how many strands to cut each of some runs, to fill legs of `strands`. Many fill them anyway.
INLINE int count_cuts(int runs, int strands) {
    if (runs >= 2 * strands) return 1;
    if (runs % 2 == 0 && strands % 2 == 0) strands /= 2;
    if (runs % 3 == 0 && strands % 3 == 0) strands /= 3;
    return strands;
}

// For the few-query kernel: lists the memory of `count` tokens, run by run.
OUTLINE void list_runs(itinerary *route, const source *from, side which, int heads, int64_t first,
                       int count, int cuts) {
    for (int done = 0; done < count;) {
        run r = run_at(from, which, first + done, count - done);
        region memory = memory_of(from, &r, which, heads);
        if (memory.rows)
            add_rows(route, memory.row, memory.stride, memory.bytes, memory.rows, cuts);
        done += r.count;
    }
}

// Whether the tokens of a run, with `heads` KV heads, are one stretch of memory.
INLINE bool lies_densely(const source *from, side which, int heads) {
    matrix m = from->sides[which];
    ptrdiff_t bytes = m.columns * fa_type_size(m.type);
    bool heads_follow = heads == 1 || head_stride(from->problem, which) == bytes;
    return m.column == fa_type_size(m.type) && heads_follow && m.row == heads * bytes;
}

// Whether a page holds several KV heads as one stretch of memory, one head after the other.
INLINE bool heads_share_pages(const source *from, side which, int heads) {
    const fa_problem *p = from->problem;
    return heads > 1 && from->pages && lies_densely(from, which, 1) &&
           head_stride(p, which) == p->paging.page_keys * from->sides[which].row;
}

// The same, in a multiple of `strands`. This runs for every tile, so dense tokens take a short cut.
INLINE void list_tokens(itinerary *route, const source *from, side which, int heads, int64_t first,
                        int count, int strands) {
    FA_ASSERT(count > 0);
    ptrdiff_t row = from->sides[which].row;
    bool dense = lies_densely(from, which, heads);
    if (dense && !from->pages) {
        add_stretch(route, (uintptr_t)(from->sides[which].data + first * row), count * row,
                    strands);
        return;
    }
    page_span span = from->pages ? span_of(from, first, count) : (page_span){.count = 1};
    int cuts = count_cuts(span.count, strands);
    if (span.entries && heads_share_pages(from, which, heads)) {
        for (int page = 0; page < span.count; page++)
            add_stretch(route, start_in_page(from, which, (uintptr_t)span.entries[page]),
                        heads * head_stride(from->problem, which), cuts);
        return;
    }
    if (!dense || !span.entries || is_coded(from, first)) {
        list_runs(route, from, which, heads, first, count, cuts);
        return;
    }
    for (int page = 0; page < span.count; page++) {
        int tokens = (int)fa_min(count, from->problem->paging.page_keys - span.within);
        uintptr_t start = start_in_page(from, which, (uintptr_t)span.entries[page]);
        add_stretch(route, start + (uintptr_t)(span.within * row), tokens * row, cuts);
        count -= tokens;
        span.within = 0;
    }
}

#endif
