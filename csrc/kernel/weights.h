// Attention maps, which the few-query kernel makes. A piece keeps every tile that it has weighed,
// until the rows' sums are known:
//
//   | kept_tile | weights[row][FA_FEW_KEYS] | kept_tile | weights ... |
#ifndef FASTATTN_KERNEL_WEIGHTS_H
#define FASTATTN_KERNEL_WEIGHTS_H

#include "few.h"

typedef struct {
    _Alignas(64) row_values max;  // the weights are e^(score - max), for the maximum so far
    int64_t first_key;
    int keys;
} kept_tile;

INLINE size_t kept_tile_bytes(int64_t rows) {
    return sizeof(kept_tile) + sizeof(real) * (size_t)rows * FA_FEW_KEYS;
}

static size_t kept_bytes(const fa_plan *plan) {
    if (!plan->problem->weights.data) return 0;
    return (size_t)fa_blocks(plan->most_keys, FA_FEW_KEYS) * kept_tile_bytes(plan->most_rows);
}

// Weighs the keys first..end. Returns the end of the tiles that it has kept.
static char *keep_tiles(workspace *w, state s, int64_t first, int64_t end) {
    char *next = w->kept;
    const tile rows = few_tile(w);
    walk path = walk_of(w, w->row_count, first & -2, end, FA_FEW_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        tile t;
        if (!open_tile(&t, &rows, path.first, path.end)) continue;
        FA_ASSERT(next < w->kept + kept_bytes(w->worker->job->context));
        kept_tile *kept = (kept_tile *)next;
        row_values unused_decay;
        t.scores = (real *)(kept + 1);
        score_few(w, &path, &t);
        weigh_rows(&t, s, unused_decay);
        memcpy(kept->max, s.max, sizeof(real) * (size_t)padded(w->row_count));
        kept->first_key = t.first_key;
        kept->keys = t.keys;
        next += kept_tile_bytes(w->row_count);
    }
    return next;
}

// Writes some columns of the piece's rows to the map, each row times its factor.
static void write_to_map(const workspace *w, const real *from, int64_t first_key, int64_t keys,
                         const ptrdiff_t *offsets, const real *factors) {
    matrix to = queries_of(&w->problem->weights, &w->now->sequence, keys);
    to.data += first_key * to.column;
    unpack(&to, offsets, w->row_count, from, FA_FEW_KEYS, factors);
}

// The map starts as zeros, but a row that is NaN is so at its hidden keys too.
static void fill_nan_rows(workspace *w, const ptrdiff_t *offsets, const real *factors) {
    if (all_finite(factors, padded(w->row_count))) return;
    int64_t keys = w->problem->keys;
    memset(w->scores, 0, sizeof(real) * (size_t)w->row_count * FA_FEW_KEYS);
    for (int64_t key = 0; key < keys && !fa_cancelled(w->worker); key += FA_FEW_KEYS)
        write_to_map(w, w->scores, key, fa_min(FA_FEW_KEYS, keys - key), offsets, factors);
}

// `s` is an empty state. Row r of the piece is the r-th of its rows in the map, whatever its query.
static void write_weights(workspace *w, state s, int64_t first, int64_t end) {
    const fa_problem *p = w->problem;
    FA_ASSERT(w->kv_heads == 1 && w->now->task.piece->few);
    const char *kept_end = keep_tiles(w, s, first, end);

    row_values inverse_sums, factors;
    ptrdiff_t offsets[MOST_TILE_ROWS];
    close_rows(w, s, 0, w->row_count, factors);
    for (int r = 0; r < padded(w->row_count); r++)
        inverse_sums[r] = r >= w->row_count || s.sum[r] == 0 ? 0 : 1 / s.sum[r];
    for (int r = 0; r < w->row_count; r++) {
        int64_t query = (w->now->task.piece->first_row + r) / (p->heads / p->kv_heads);
        offsets[r] = fa_row_offset(&p->weights, &(fa_row){.query = query, .head = w->rows[r].head});
    }
    fill_nan_rows(w, offsets, inverse_sums);

    for (const char *at = w->kept; at < kept_end; at += kept_tile_bytes(w->row_count)) {
        const kept_tile *kept = (const kept_tile *)at;
        for (int r = 0; r < w->row_count; r += LANES) {
            vec decay = exp_neg(load(kept->max + r) - load(s.max + r));
            store(factors + r, decay * load(inverse_sums + r));
        }
        write_to_map(w, (const real *)(kept + 1), kept->first_key, kept->keys, offsets, factors);
    }
}

#endif
