// Attention maps, which the few-query kernel makes.
#ifndef FASTATTN_KERNEL_WEIGHTS_H
#define FASTATTN_KERNEL_WEIGHTS_H

#include "few.h"

// Writes `keys` columns of a tile to the map of weights, each row times its factor.
INLINE void write_to_map(const workspace *w, const tile *t, int64_t first_key, int64_t keys,
                         const ptrdiff_t *offsets, const real *factors) {
    matrix to = queries_of(&w->problem->weights, &w->now->sequence, keys);
    to.data += first_key * to.column;
    unpack(&to, offsets, t->row_count, t->scores, t->stride, factors);
}

// Scores the keys once more, now that the sums are known. Row r is the piece's r-th.
static void write_weights(workspace *w, state s) {
    const fa_problem *p = w->problem;
    FA_ASSERT(w->kv_heads == 1);
    int64_t group = p->heads / p->kv_heads;
    row_values factors;
    ptrdiff_t offsets[MOST_TILE_ROWS];
    close_rows(w, s, 0, w->row_count, factors);
    bool any_nan = false;
    for (int r = 0; r < w->row_count; r++) {
        int64_t query = (w->now->task.piece->first_row + r) / group;
        offsets[r] = fa_row_offset(&p->weights, &(fa_row){.query = query, .head = w->rows[r].head});
        factors[r] = s.sum[r] == 0 ? 0 : 1 / s.sum[r];
        any_nan |= isnan(factors[r]);
    }
    tile t = few_tile(w);
    if (any_nan) {  // such a row is NaN at its hidden keys too
        memset(t.scores, 0, sizeof(real) * (size_t)(t.row_count * t.stride));
        for (int64_t key = 0; key < p->keys && !fa_cancelled(w->worker); key += FA_FEW_KEYS)
            write_to_map(w, &t, key, fa_min(FA_FEW_KEYS, p->keys - key), offsets, factors);
    }
    walk path = walk_of(w, w->row_count, w->bands->first & -2, w->bands->end, FA_FEW_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        if (!open_tile(&t, path.first, path.end)) continue;
        score_few(w, &path, &t);
        EACH_VECTOR(t) store(t.scores + at, exp_neg(load(t.scores + at) - splat(s.max[line])));
        write_to_map(w, &t, t.first_key, t.keys, offsets, factors);
    }
}

#endif
