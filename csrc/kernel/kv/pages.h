// The one iterator over the pages that hold some tokens. cache/paging.h has their addressing.
//
//   pages    |   0   |   1   |   2   |
//   tokens        |==|=======|====|         three steps, of which the first has `within` above 0
#ifndef FASTATTN_KERNEL_KV_PAGES_H
#define FASTATTN_KERNEL_KV_PAGES_H

#include "kernel/common/target.h"
#include "plan/sequence.h"

typedef enum { KEYS, VALUES } side;

INLINE ptrdiff_t head_stride(const fa_problem *p, side which) {
    return which == KEYS ? p->k.head : p->v.head;
}

typedef struct {
    const fa_problem *problem;
    const fa_page_list *list;
    int64_t place;   // of the current page in the list, which may lack it
    int64_t within;  // the place of the first token in that page
    int count;       // of the tokens in it, and 0 after the last page
    int left;        // of the tokens from there on
} page_iterator;

INLINE page_iterator iterate_pages(const fa_problem *p, const fa_page_list *list, int64_t first,
                                   int count) {
    int64_t size = p->paging.page_keys;
    int64_t within = first % size;
    return (page_iterator){
        p, list, first / size - list->first, within, (int)fa_min(count, size - within), count};
}

INLINE void next_page(page_iterator *page) {
    page->left -= page->count;
    page->count = (int)fa_min(page->left, page->problem->paging.page_keys);
    page->within = 0;
    page->place++;
}

// From the current one on.
INLINE int count_pages(const page_iterator *page) {
    return (int)fa_blocks(page->within + page->left, page->problem->paging.page_keys);
}

// Whether the list has so many pages, from the current one on.
INLINE bool has_pages(const page_iterator *page, int count) {
    return page->place >= 0 && page->place + count <= page->list->count;
}

// Whether the page that comes `later` pages on is quantized. Those come before all others.
INLINE bool page_is_quantized(const page_iterator *page, int later) {
    return page->list->first + page->place + later < page->list->quantized_end;
}

INLINE uintptr_t page_entry(const page_iterator *page) {
    FA_ASSERT(has_pages(page, 1));
    return (uintptr_t)page->list->entries[page->place];
}

// Where a KV head's keys or values start in the current page, which holds floats.
INLINE uintptr_t floats_in_page(const page_iterator *page, side which, int64_t kv_head) {
    const fa_paging *paging = &page->problem->paging;
    uintptr_t start = which == KEYS
                          ? paging->k_origin + page_entry(page) * (uintptr_t)paging->k_step
                          : paging->v_origin + page_entry(page) * (uintptr_t)paging->v_step;
    return start + (uintptr_t)(kv_head * head_stride(page->problem, which));
}

// Where a KV head starts in the current page, which is quantized.
INLINE uintptr_t head_in_page(const page_iterator *page, int64_t kv_head) {
    return page_entry(page) + (uintptr_t)(kv_head * page->problem->paging.quantized_bytes);
}

#endif
