// A hidden NaN among the values would enter their product as 0 * NaN. So NaN-safe mode multiplies
// with zeros in place of values that are not finite, and then adds those to the rows that see them.
#ifndef FASTATTN_KERNEL_SOFTMAX_NAN_SAFE_H
#define FASTATTN_KERNEL_SOFTMAX_NAN_SAFE_H

#include "kernel/common/workspace.h"

// In NaN-safe mode, `spare` keeps the scores for add_non_finite.
INLINE void remember_scores(const tile *t) {
    memcpy(t->spare, t->scores, sizeof(real) * (size_t)(tile_height(*t) * t->stride));
}

// `scores` has the shape of the tile.
INLINE bool sees(const tile *t, const real *scores, int row, int key) {
    return scores[t->rows_across ? key * t->stride + row : row * t->stride + key] != -INFINITY;
}

INLINE bool is_seen(const tile *t, const real *scores, int key) {
    for (int row = 0; row < t->row_count; row++)
        if (sees(t, scores, row, key)) return true;
    return false;
}

// Adds what is not finite in one key's value, in w->value_row, to the rows first..end that see the
// key.
INLINE void add_non_finite_value(const workspace *w, const tile *t, int key, int first, int end,
                                 real *out) {
    for (int c = 0; c < w->out_stride; c += LANES) {
        vec x = load(w->value_row + c);
        if (!any_lane(~is_finite(x))) continue;
        for (int row = first; row < end; row++) {
            real *at = out + (ptrdiff_t)row * w->out_stride + c;
            if (sees(t, t->spare, row, key)) store(at, load(at) + blend(is_finite(x), splat(0), x));
        }
    }
}

// `out` holds the results of the tile's rows, row by row.
OUTLINE void add_non_finite(const workspace *w, const tile *t, real *out) {
    int rows = t->row_count / w->kv_heads;
    for (int key = 0; key < t->keys; key++) {
        if (!is_seen(t, t->spare, key)) continue;
        for (int head = 0; head < w->kv_heads; head++) {
            kv_view from = later_head(w->now->kv, head);
            pack_tokens(by_rows(w->value_row, 0), &from, VALUES, t->first_key + key, 1);
            add_non_finite_value(w, t, key, head * rows, (head + 1) * rows, out);
        }
    }
}

#endif
