// The running softmax of some rows, and what both forward kernels need to advance it.
#ifndef FASTATTN_KERNEL_STATE_H
#define FASTATTN_KERNEL_STATE_H

#include "../plan.h"
#include "few_space.h"
#include "product_space.h"
#include "source.h"
#include "walk.h"

// Over the keys so far: each row's largest score, its sum of e^(score - max), and the sum of values
// with those weights. With no key the maximum is -REAL_MAX, so that score - max is never NaN.
typedef struct {
    real *max, *sum, *out;
} state;

// In memory:  | max | sum | out[0] | out[1] | ...      the rows are padded to whole vectors
INLINE int state_rows(int64_t rows) { return padded(rows); }

static size_t state_bytes(const fa_problem *p, int64_t rows) {
    return sizeof(real) * (size_t)state_rows(rows) * (size_t)(2 + padded(p->value_features));
}

INLINE state state_at(void *memory, int64_t rows) {
    real *max = memory;
    return (state){max, max + state_rows(rows), max + 2 * state_rows(rows)};
}

typedef struct {
    int64_t number;
    fa_task task;
    fa_sequence sequence;
    source source;
} assignment;

// A worker's scratch, and the piece that it is working on.
typedef struct {
    fa_worker *worker;
    const fa_problem *problem;
    const assignment *now, *next;  // `next` is NULL if it is not known yet
    int kv_heads, head_rows;       // its rows are head_rows of each KV head in turn
    int row_count, out_stride;
    few_space few;
    product_space products;
    bool careful;      // keep values that are not finite out of the product
    bool looks_ahead;  // the problem is too large to be in cache already
    bool from_memory;  // its keys and values are too large for any cache
    fa_row *rows;
    fa_band *bands;  // one for each panel
    bool *started;   // a panel's `out` has been written
    real *queries, *keys, *values, *scores, *bias, *spare, *line;
    void *states[2];
    char *kept;  // the tiles of an attention map
    wish_list wishes;
} workspace;

static void clear_state(const workspace *w, state s) {
    for (int r = 0; r < w->row_count; r += LANES) {
        store(s.max + r, splat(-REAL_MAX));
        store(s.sum + r, splat(0));
    }
}

INLINE tile tile_of(const workspace *w, int first_row, int rows, const fa_band *band) {
    return (tile){.sequence = &w->now->sequence,
                  .rows = w->rows + first_row,
                  .band = band,
                  .row_count = rows,
                  .scores = w->scores,
                  .bias = w->bias,
                  .spare = w->spare};
}

// The walk of the piece's rows, in panels of `panel_rows`, over the keys first..end.
INLINE walk walk_of(const workspace *w, int panel_rows, int64_t first, int64_t end, int tile_keys) {
    return start_walk(&w->now->sequence, w->rows, w->row_count, w->bands, panel_rows, first, end,
                      tile_keys);
}

// In careful mode, `spare` keeps the scores for add_non_finite.
INLINE void remember_scores(const tile *t) {
    memcpy(t->spare, t->scores, sizeof(real) * (size_t)(tile_lines(*t) * t->stride));
}

static bool all_finite(const real *x, ptrdiff_t count) {
    bits zero_if_finite = {0};
    for (ptrdiff_t at = 0; at < count; at += LANES)
        zero_if_finite |= (bits)(load(x + at) - load(x + at));
    return !any_lane(zero_if_finite);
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

// Adds what is not finite in one key's value, in `line`, to the rows first..end that see the key.
INLINE void add_non_finite_value(const workspace *w, const tile *t, int key, int first, int end,
                                 real *out) {
    for (int c = 0; c < w->out_stride; c += LANES) {
        vec x = load(w->line + c);
        if (!any_lane(~is_finite(x))) continue;
        for (int row = first; row < end; row++) {
            real *at = out + (ptrdiff_t)row * w->out_stride + c;
            if (sees(t, t->spare, row, key)) store(at, load(at) + blend(is_finite(x), splat(0), x));
        }
    }
}

// A hidden NaN would enter the product as 0 * NaN. So careful mode multiplies with zeros in place
// of values that are not finite, and this adds those to the rows that see them.
OUTLINE void add_non_finite(const workspace *w, const tile *t, real *out) {
    int rows = t->row_count / w->kv_heads;
    for (int key = 0; key < t->keys; key++) {
        if (!is_seen(t, t->spare, key)) continue;
        for (int head = 0; head < w->kv_heads; head++) {
            source from = later_head(w->now->source, head);
            pack_values(by_rows(w->line, 0), &from, t->first_key + key, 1);
            add_non_finite_value(w, t, key, head * rows, (head + 1) * rows, out);
        }
    }
}

// Adds the keys of `part` to those of `total`.
static void merge_states(const workspace *w, state total, state part) {
    for (int r = 0; r < w->row_count; r++) {
        if (part.sum[r] == 0) continue;  // as if the chunk had been skipped, to the bit
        vec max = maximum(splat(total.max[r]), splat(part.max[r]));
        vec decay = exp_neg(splat(total.max[r]) - max);
        vec weight = exp_neg(splat(part.max[r]) - max);
        total.max[r] = max[0];
        total.sum[r] = total.sum[r] * decay[0] + part.sum[r] * weight[0];
        ptrdiff_t first = (ptrdiff_t)r * w->out_stride;
        for (ptrdiff_t at = first; at < first + w->out_stride; at += LANES)
            store(total.out + at, fmadd(load(total.out + at), decay, load(part.out + at) * weight));
    }
}

// Adds the sinks to up to MOST_TILE_ROWS rows, and finds the factors that normalise their weights.
static void close_rows(const workspace *w, state s, int first, int count, real *factors) {
    const fa_problem *p = w->problem;
    row_values sinks;
    for (int r = 0; p->sinks.data && r < padded(count); r++)
        sinks[r] = r < count ? read_by_head(&p->sinks, &w->now->sequence, &w->rows[first + r]) : 0;
    for (int r = 0; r < count; r += LANES) {
        vec sum = load(s.sum + first + r);
        vec decay = splat(1);
        if (p->sinks.data) {
            vec before = load(s.max + first + r);
            vec max = maximum(before, load(sinks + r));
            decay = exp_neg(before - max);
            sum = fmadd(sum, decay, exp_neg(load(sinks + r) - max));
            store(s.max + first + r, max);
            store(s.sum + first + r, sum);
        }
        if (p->dropout) decay *= splat((real)(1 / (1 - p->dropout)));
        store(factors + r, WHERE(sum == splat(0), splat(0), decay / sum));
    }
}

static void write_results(workspace *w, state s) {
    const fa_problem *p = w->problem;
    const fa_sequence *sequence = &w->now->sequence;
    matrix out = queries_of(&p->out, sequence, p->value_features);
    for (int first = 0; first < w->row_count; first += MOST_TILE_ROWS) {
        int count = (int)fa_min(MOST_TILE_ROWS, w->row_count - first);
        row_values factors;
        ptrdiff_t offsets[MOST_TILE_ROWS];
        close_rows(w, s, first, count, factors);
        find_rows(offsets, &p->out, w->rows + first, count);
        unpack(&out, offsets, count, s.out + (ptrdiff_t)first * w->out_stride, w->out_stride,
               factors);
    }
    for (int r = 0; p->lse.data && r < w->row_count; r++) {
        real lse = (real)(s.max[r] + log(s.sum[r]));
        memcpy(fa_by_query(&p->lse, sequence) + fa_row_offset(&p->lse, &w->rows[r]), &lse,
               sizeof lse);
    }
    bool saves =
        p->stats.data && ((const fa_plan *)w->worker->job->context)->pass != FA_PASS_ONLY_FEW;
    for (int r = 0; saves && r < w->row_count; r++) {
        char *at = fa_by_query(&p->stats, sequence) + fa_row_offset(&p->stats, &w->rows[r]);
        memcpy(at, &s.max[r], sizeof(real));
        memcpy(at + p->stats.column, &s.sum[r], sizeof(real));
    }
}

#endif
