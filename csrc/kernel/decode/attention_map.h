// Attention maps, which the decode kernel makes. A work item saves the weights of every tile,
// until the rows' sums are known:
//
//   | saved_tile | weights[row][FA_DECODE_KEYS] | saved_tile | weights ... |
#ifndef FASTATTN_KERNEL_DECODE_ATTENTION_MAP_H
#define FASTATTN_KERNEL_DECODE_ATTENTION_MAP_H

#include "kernel/decode/decode.h"
#include "kernel/softmax/results.h"

typedef struct {
    _Alignas(64) row_values max;  // the weights are e^(score - max), for the maximum so far
    int64_t first_key;
    int keys;
} saved_tile;

INLINE size_t saved_tile_bytes(int64_t rows) {
    return sizeof(saved_tile) + sizeof(real) * (size_t)rows * FA_DECODE_KEYS;
}

static size_t saved_bytes(const fa_plan *plan) {
    if (!plan->problem->weights.data) return 0;
    return (size_t)fa_blocks(plan->most_keys, FA_DECODE_KEYS) * saved_tile_bytes(plan->most_rows);
}

// Finds the weights of the keys first..end. Returns the end of the tiles that it has saved.
static char *save_tiles(workspace *w, state s, int64_t first, int64_t end) {
    char *next = w->saved;
    const tile rows = decode_tile(w);
    tile_iterator tiles = tiles_of(w, w->row_count, first & -2, end, FA_DECODE_KEYS);
    while (next_tile(&tiles) && !fa_cancelled(w->worker)) {
        tile t;
        if (!open_tile(&t, &rows, tiles.first, tiles.end)) continue;
        FA_ASSERT(next < w->saved + saved_bytes(w->plan));
        saved_tile *saved = (saved_tile *)next;
        row_values unused_decay;
        t.scores = (real *)(saved + 1);
        score_decode_tile(w, &tiles, &t);
        softmax_rows(&t, s, unused_decay);
        memcpy(saved->max, s.max, sizeof(real) * (size_t)padded(w->row_count));
        saved->first_key = t.first_key;
        saved->keys = t.keys;
        next += saved_tile_bytes(w->row_count);
    }
    return next;
}

// Writes some columns of the work item's rows to the map, each row times its factor.
static void write_to_map(const workspace *w, const real *from, int64_t first_key, int64_t keys,
                         const ptrdiff_t *offsets, const real *factors) {
    matrix to = queries_of(&w->problem->weights, &w->now->sequence, keys);
    to.data += first_key * to.column;
    unpack(&to, offsets, w->row_count, from, FA_DECODE_KEYS, factors);
}

// The map starts as zeros, but a row that is NaN is so at its hidden keys too.
static void fill_nan_rows(workspace *w, const ptrdiff_t *offsets, const real *factors) {
    if (all_finite(factors, padded(w->row_count))) return;
    int64_t keys = w->problem->keys;
    memset(w->scores, 0, sizeof(real) * (size_t)w->row_count * FA_DECODE_KEYS);
    for (int64_t key = 0; key < keys && !fa_cancelled(w->worker); key += FA_DECODE_KEYS)
        write_to_map(w, w->scores, key, fa_min(FA_DECODE_KEYS, keys - key), offsets, factors);
}

// `s` is an empty state. Row r of the work item is the r-th of its rows in the map, whatever its
// query.
static void write_weights(workspace *w, state s, int64_t first, int64_t end) {
    const fa_problem *p = w->problem;
    FA_ASSERT(w->kv_heads == 1 && w->now->task.item->decode);
    const char *saved_end = save_tiles(w, s, first, end);

    row_values inverse_sums, factors;
    ptrdiff_t offsets[MOST_TILE_ROWS];
    close_rows(w, s, 0, w->row_count, factors);
    for (int r = 0; r < w->row_count; r += LANES) {
        bits is_row = (bits)(lane_numbers() < splat((real)(w->row_count - r)));
        store(inverse_sums + r,
              blend(is_row, softmax_finish(load_softmax(s, r), splat(1)), splat(0)));
    }
    for (int r = 0; r < w->row_count; r++) {
        int64_t query = (w->now->task.item->first_row + r) / (p->heads / p->kv_heads);
        offsets[r] = fa_row_offset(&p->weights, &(fa_row){.query = query, .head = w->rows[r].head});
    }
    fill_nan_rows(w, offsets, inverse_sums);

    for (const char *at = w->saved; at < saved_end; at += saved_tile_bytes(w->row_count)) {
        const saved_tile *saved = (const saved_tile *)at;
        for (int r = 0; r < w->row_count; r += LANES) {
            vec decay = exp_neg(load(saved->max + r) - load(s.max + r));
            store(factors + r, decay * load(inverse_sums + r));
        }
        write_to_map(w, (const real *)(saved + 1), saved->first_key, saved->keys, offsets, factors);
    }
}

#endif
