// A KV view knows where the keys and values of one KV head lie, and how they are stored. It can
// always pack tokens, and it offers runs of them in place.
//
//   a plain array   |------------------------- one run -------------------------|
//   pages           | quantized run | quantized run | float run | float run |
//
// A float run is a matrix [token][feature] with any strides. Two orders can be read by vectors:
//
//   by tokens       t0: f0 f1 f2 ...   t1: f0 f1 f2 ...      most arrays, and KVCache
//   by features     f0: t0 t1 t2 ...   f1: t0 t1 t2 ...      K kept as (D, S)
#ifndef FASTATTN_KERNEL_KV_VIEW_H
#define FASTATTN_KERNEL_KV_VIEW_H

#include "kernel/common/pack.h"
#include "kernel/kv/formats.h"
#include "kernel/kv/pages.h"

typedef struct {
    const fa_problem *problem;
    const fa_page_list *pages;  // NULL for plain arrays
    int64_t kv_head;
    matrix sides[2];  // with pages, they have no `data`
} kv_view;

// Tokens that lie together.
typedef struct {
    int count;
    matrix floats;
    ptrdiff_t head;             // bytes to the same floats of the next KV head
    const page_format *format;  // NULL, or the tokens are those of `page` from `first` on
    quantized_page page;
    int first;
} run;

INLINE kv_view kv_view_of(const fa_sequence *s, int64_t kv_head) {
    const fa_problem *p = s->problem;
    kv_view from = {.problem = p, .kv_head = kv_head};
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

// The view of the KV head that comes `heads` later.
INLINE kv_view later_head(kv_view from, int heads) {
    from.kv_head += heads;
    for (side which = KEYS; which <= VALUES; which++)
        if (from.sides[which].data)
            from.sides[which].data += heads * head_stride(from.problem, which);
    return from;
}

INLINE bool is_quantized(const kv_view *from, int64_t token) {
    return from->pages && token < from->pages->quantized_end * from->problem->paging.page_keys;
}

INLINE page_iterator pages_of(const kv_view *from, int64_t first, int count) {
    return iterate_pages(from->problem, from->pages, first, count);
}

// The address of the first of a float page's tokens.
INLINE uintptr_t first_token(const kv_view *from, side which, const page_iterator *page) {
    return floats_in_page(page, which, from->kv_head) +
           (uintptr_t)(page->within * from->sides[which].row);
}

// Whether the sequence before this one, in the batch, has a token in the same page.
INLINE bool shares_with_previous(const kv_view *from, int64_t token) {
    if (!from->pages || from->pages == from->problem->paging.lists) return false;
    page_iterator own = pages_of(from, token, 1);
    page_iterator previous = iterate_pages(from->problem, from->pages - 1, token, 1);
    return has_pages(&own, 1) && has_pages(&previous, 1) &&
           page_entry(&own) == page_entry(&previous);
}

// Completes a run, which has its type and strides, from the page that holds token `first`.
static void find_in_pages(run *r, const kv_view *from, side which, int64_t first) {
    static const double zero;
    page_iterator page = pages_of(from, first, r->count);
    r->count = page.count;
    if (!has_pages(&page, 1)) {
        r->floats = (matrix){(const char *)&zero, r->floats.type, 0, 0, r->floats.columns};
        r->head = 0;
    } else if (page_is_quantized(&page, 0)) {
        r->format = &PAGE_FORMATS[from->problem->paging.quantization];
        r->page = (quantized_page){(const char *)head_in_page(&page, from->kv_head),
                                   from->sides[KEYS].columns, from->sides[VALUES].columns};
        r->first = (int)page.within;
    } else {
        r->floats.data = (const char *)first_token(from, which, &page);
    }
}

// The run that starts at token `first`, of at most `most` tokens.
INLINE run run_at(const kv_view *from, side which, int64_t first, int most) {
    FA_ASSERT(first >= 0 && most > 0);
    run r;  // an initialiser would clear all of it, slowly
    r.count = most;
    r.floats = from->sides[which];
    r.head = head_stride(from->problem, which);
    r.format = NULL;
    r.page = (quantized_page){0};
    r.first = 0;
    if (from->pages)
        find_in_pages(&r, from, which, first);
    else
        r.floats = from_row(r.floats, first);
    return r;
}

// The decode kernel finds tokens in groups of this many, which are evenly spaced.
enum { GROUP = LANES > 8 ? LANES : 8 };

// Writes the address of each group of `count` tokens, and returns the end of what it wrote.
INLINE uintptr_t *list_groups(uintptr_t *to, uintptr_t start, ptrdiff_t stride, int count) {
    for (; count > 0; count -= GROUP, start += GROUP * (uintptr_t)stride) *to++ = start;
    return to;
}

// Lists the groups of up to `count` float tokens, until a page is missing or ends within a group.
// Returns the number of tokens.
INLINE int find_groups(uintptr_t *to, const kv_view *from, side which, int64_t first, int count) {
    FA_ASSERT(!is_quantized(from, first));
    ptrdiff_t row = from->sides[which].row;
    if (!from->pages) {
        list_groups(to, (uintptr_t)(from->sides[which].data + first * row), row, count);
        return count;
    }
    int found = 0;
    page_iterator page = pages_of(from, first, count);
    for (; page.count && has_pages(&page, 1) && found % GROUP == 0; next_page(&page)) {
        to = list_groups(to, first_token(from, which, &page), row, page.count);
        found += page.count;
    }
    return found;
}

// Converts `count` tokens, from `first` on, to rows of `real`. It always works.
static void pack_tokens(packed to, const kv_view *from, side which, int64_t first, int count) {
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

// Converts float tokens to [feature][token], padded with zeros to whole vectors. Each feature
// needs room for one vector more.
static void pack_by_features(real *to, ptrdiff_t stride, const kv_view *from, side which,
                             int64_t first, int count) {
    FA_ASSERT(stride >= count + LANES);
    int features = from->sides[which].columns;
    for (int done = 0; done < count;) {
        run r = run_at(from, which, first + done, count - done);
        FA_ASSERT(!r.format);
        matrix transposed = {r.floats.data, r.floats.type, r.floats.column, r.floats.row, r.count};
        pack(by_rows(to + done, stride), &transposed, NULL, features);
        done += r.count;
    }
    for (int c = 0; count % LANES && c < features; c++) store(to + c * stride + count, splat(0));
}

// Offers the tokens where they lie, if they are one matrix of floats, in any order.
INLINE bool tokens_in_place(matrix *m, const kv_view *from, side which, int64_t first, int count) {
    if (!from->pages) {
        *m = from_row(from->sides[which], first);
        return true;
    }
    run r = run_at(from, which, first, count);
    *m = r.floats;
    return !r.format && r.count == count;
}

INLINE ptrdiff_t magnitude(ptrdiff_t stride) { return stride < 0 ? -stride : stride; }

// Whether a feature's tokens lie closer together than a token's features do.
INLINE bool lies_by_features(matrix m) {
    if (m.columns == 1) return m.row == fa_type_size(m.type);
    return m.row && magnitude(m.row) < magnitude(m.column);
}

#endif
