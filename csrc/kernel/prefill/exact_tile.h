// One tile of the prefill kernel, on the call's entry: scores, softmax, and weighted values.
#ifndef FASTATTN_KERNEL_PREFILL_EXACT_TILE_H
#define FASTATTN_KERNEL_PREFILL_EXACT_TILE_H

#include "kernel/prefill/strips.h"
#include "kernel/softmax/dropout.h"
#include "kernel/softmax/nan_safe.h"

INLINE int rows_in_panel(const workspace *w, int panel) {
    return (int)fa_min(PANEL_ROWS, w->row_count - panel * PANEL_ROWS);
}

INLINE void load_panel(workspace *w, int panel) {
    const fa_problem *p = w->problem;
    matrix q = queries_of(&p->q, &w->now->sequence, p->features);
    int count = rows_in_panel(w, panel);
    ptrdiff_t offsets[PANEL_ROWS];
    find_rows(offsets, &p->q, w->rows + panel * PANEL_ROWS, count);
    w->gemm.calls->pack_panel(&w->gemm, &w->panels, panel * PANEL_ROWS, &q, offsets, count,
                              early_scale(p));
}

INLINE gemm_tile in_operands(const workspace *w, const tile *t) {
    return (gemm_tile){t->scores,
                       PANEL_ROWS,
                       t->keys,
                       t->row_count,
                       (int)(t->first_key - w->packed_first),
                       (int)(t->rows - w->rows)};
}

// Turns a tile's scores into weights, and finds the decay of what came before them.
OUTLINE void softmax_panel(const tile *t, const state *s, real *decay) {
    for (int r = 0; r < t->row_count; r += LANES) {
        vec max = largest(t->scores + r, PANEL_ROWS, t->keys, load(s->max + r));
        vec sum = exponentiate(t->scores + r, PANEL_ROWS, t->keys, max);
        softmax rows = load_softmax(*s, r);
        store(decay + r, softmax_update(&rows, max, sum, FUSED));
        store_softmax(*s, r, rows);
    }
}

// Advances the state of a tile's rows by its scores, which are final but for w->deferred_scale.
// `values` start at key w->packed_first.
static void accumulate_scores(workspace *w, state s, int panel, const tile *t,
                              const operand *values) {
    const gemm_calls *calls = w->gemm.calls;
    gemm_tile weights = in_operands(w, t);
    if (values->had_non_finite) remember_scores(t);
    if (calls->softmax_to_rows && !w->problem->dropout) {
        calls->softmax_to_rows(&w->gemm, &weights, w->deferred_scale, values, &s,
                               w->started[panel]);
    } else {
        real decay[PANEL_ROWS];
        softmax_panel(t, &s, decay);
        if (w->problem->dropout) drop(t, t->scores);
        calls->to_rows(&w->gemm, &weights, values, s.out, w->started[panel], decay);
    }
    w->started[panel] = true;
    if (!values->had_non_finite) return;
    sums_to_rows(&w->gemm, s.out, t->row_count, values->features);
    add_non_finite(w, t, s.out);
    sums_from_rows(&w->gemm, s.out, t->row_count, values->features);
}

// The part of a panel's state that belongs to a tile with only some of its rows.
static state trimmed_state(workspace *w, state s, int panel, const tile *t) {
    size_t size = (size_t)padded(rows_in_panel(w, panel)) * (size_t)s.stride;
    if (!w->started[panel]) memset(s.out, 0, size * sizeof(real));
    w->started[panel] = true;
    return from_state_row(s, t->rows_above);
}

static void accumulate_at_once(workspace *w, state s, int panel, const tile *t) {
    if (t->rows_above || t->rows_below) s = trimmed_state(w, s, panel, t);
    gemm_tile scores = in_operands(w, t);
    w->gemm.calls->scores(&w->gemm, &scores, &w->packed_keys, &w->panels);
    if (w->deferred_scale == 1) scale_tile(t, t->scores, w->panels.factor);
    adjust_scores(t);
    accumulate_scores(w, s, panel, t, &w->packed_values);
}

// `s` is the panel's state.
static void accumulate_tile(workspace *w, state s, int panel, const tile *t) {
    tile strips[SCORE_VECTORS];
    int count = cut_strips(strips, t);
    if (!count) accumulate_at_once(w, s, panel, t);
    for (int i = 0; i < count; i++)
        if (strips[i].keys) accumulate_at_once(w, s, panel, &strips[i]);
}

#endif
