// What the prefill kernel prefetches while it works on a tile.
#ifndef FASTATTN_KERNEL_PREFILL_LOOKAHEAD_H
#define FASTATTN_KERNEL_PREFILL_LOOKAHEAD_H

#include "kernel/common/workspace.h"
#include "kernel/kv/requests.h"

INLINE int tile_keys(const workspace *w) { return w->gemm.entry->tile_keys; }

static void prefetch_tile(workspace *w, const claimed_task *a, int64_t first, int64_t end) {
    prefetch_tokens(&w->prefetch, &a->kv, first, fa_min(tile_keys(w), end - first));
}

// During the last few tiles: the memory for this work item's results, and the next work item's
// first inputs.
static void prefetch_next_item(workspace *w) {
    const fa_problem *p = w->problem;
    const claimed_task *a = w->next;
    if (a) {
        const fa_work_item *item = a->task.item;
        int64_t first, end;
        fa_query_band(&a->sequence, item->first_row / (p->heads / p->kv_heads), &first, &end);
        prefetch_tile(w, a, fa_max(first, item->first_key), a->sequence.live_keys);
        prefetch_rows(&w->prefetch, &p->q, &a->sequence, a->task.kv_head, item->first_row,
                      item->rows, 0, p->features);
    }
    a = w->now;
    prefetch_rows(&w->prefetch, &p->out, &a->sequence, a->task.kv_head, a->task.item->first_row,
                  w->row_count, 0, p->value_features);
}

// The bias of the panel that follows, or of the first panel in the next tile.
static void prefetch_bias(workspace *w, int row, int64_t key, int64_t end) {
    if (row >= w->row_count) {
        row = 0;
        key += tile_keys(w);
    }
    const claimed_task *a = w->now;
    if (key < end && w->problem->bias.row)
        prefetch_rows(&w->prefetch, &w->problem->bias, &a->sequence, a->task.kv_head,
                      a->task.item->first_row + row, fa_min(PANEL_ROWS, w->row_count - row), key,
                      fa_min(tile_keys(w), end - key));
}

// About how many micro-kernels a tile takes.
INLINE int64_t micro_kernels(const workspace *w, int64_t keys) {
    const fa_gemm *entry = w->gemm.entry;
    return w->row_count * (keys + w->out_stride) / (entry->mr * entry->nr);
}

// What is prefetched over the tiles of one KV split.
typedef struct {
    bool has_next_item;  // it has been requested
    int lasting;         // requests that outlive a tile, at the bottom of the queue
} lookahead;

// Call as each tile starts.
INLINE void look_ahead(workspace *w, lookahead *ahead, const tile_iterator *tiles) {
    int64_t left = tiles->limit - tiles->first;
    ahead->lasting = (int)fa_min(ahead->lasting, w->prefetch.count);
    w->prefetch.count = ahead->lasting;
    if (w->looks_ahead && !ahead->has_next_item && left <= 4 * tile_keys(w)) {
        prefetch_next_item(w);
        ahead->has_next_item = true;
        ahead->lasting = w->prefetch.count;
    }
    prefetch_tile(w, w->now, next_key(tiles), tiles->limit);
    if (w->prefetch.count)
        set_rate(&w->prefetch, ahead->lasting, fa_blocks(left, tile_keys(w)),
                 micro_kernels(w, tiles->end - tiles->first));
}

#endif
