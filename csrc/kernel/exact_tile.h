// One tile of the many-query kernel, with exact products.
#ifndef FASTATTN_KERNEL_EXACT_TILE_H
#define FASTATTN_KERNEL_EXACT_TILE_H

#include "state.h"
#include "strips.h"

// The keys and values that all panels share, from key `first` on.
typedef struct {
    int64_t first;
    packed keys, values;
    bool non_finite;  // careful mode has put zeros in place of some values
} tokens;

INLINE real *panel_queries(const workspace *w, int panel) {
    return w->queries + panel * panel_size(w->problem->features);
}

// The part of a state that belongs to one panel.
INLINE state panel_state(const workspace *w, state s, int panel) {
    ptrdiff_t row = panel * PANEL_ROWS;
    return (state){s.max + row, s.sum + row, s.out + row * w->out_stride};
}

// Scaled queries would no longer be bfloat16, so pairs take the scale after the product.
INLINE bool scales_after(const workspace *w) { return w->products.exact->numbers > 1; }

INLINE int rows_in_panel(const workspace *w, int panel) {
    return (int)fa_min(PANEL_ROWS, w->row_count - panel * PANEL_ROWS);
}

INLINE void load_panel(const workspace *w, int panel) {
    const fa_problem *p = w->problem;
    matrix q = queries_of(&p->q, &w->now->sequence, p->features);
    int count = rows_in_panel(w, panel);
    ptrdiff_t offsets[PANEL_ROWS];
    find_rows(offsets, &p->q, w->rows + panel * PANEL_ROWS, count);
    real scale = scales_after(w) ? 1 : early_scale(p);
    pack_transposed(panel_queries(w, panel), PANEL_ROWS, &q, offsets, count, scale);
}

// The product of all a tile's keys with all its rows.
INLINE product exact_scores(const workspace *w, int panel, const tile *t, const tokens *o) {
    product p;
    p.a = o->keys.data + (t->first_key - o->first) * o->keys.row;
    p.a_row = o->keys.row;
    p.b = (const char *)(panel_queries(w, panel) + t->rows_above);
    p.c = t->scores;
    p.c_row = PANEL_ROWS;
    p.rows = t->keys;
    p.vectors = padded(t->row_count) / LANES;
    p.depth = (int)w->problem->features;
    p.column = 0;
    p.scaling.of_values = false;
    return p;
}

// Turns a panel's scores into weights, and finds the decay of what came before them.
OUTLINE void weigh_panel(const tile *t, real *row_max, real *row_sum, real *decay) {
    for (int r = 0; r < t->row_count; r += LANES) {
        vec max = largest(t->scores + r, PANEL_ROWS, t->keys, load(row_max + r));
        store(decay + r, exp_neg(load(row_max + r) - max));
        store(row_max + r, max);
        vec sum = exponentiate(t->scores + r, PANEL_ROWS, t->keys, max);
        store(row_sum + r, fmadd(load(row_sum + r), load(decay + r), sum));
    }
}

// For values that are read in place, `b_step` apart.
OUTLINE void multiply_unpacked_values(const product *shape, wish_list *wishes) {
    product p = *shape;
    p.a_row = 1;
    p.a_step = PANEL_ROWS;
    multiply((form){VALUE_ROWS, VALUE_VECTORS, REAL_TYPE, REALS}, p, wishes);
}

// Advances a panel's state by a tile of final scores.
static void absorb_scores(workspace *w, state s, int panel, const tile *t, const tokens *o) {
    const fa_products *products = w->products.exact;
    if (o->non_finite) remember_scores(t);
    real decay[PANEL_ROWS];
    weigh_panel(t, s.max, s.sum, decay);
    if (w->problem->dropout) drop(t, t->scores);

    product p;
    p.a = t->scores;
    p.c = s.out;
    p.c_row = w->out_stride;
    p.rows = t->row_count;
    p.depth = t->keys;
    p.add = w->started[panel];
    p.decay = decay;
    p.column = 0;
    p.scaling.of_values = true;
    int skipped = (int)(t->first_key - o->first);
    set_blocks(&p, o->values, scales_after(w) ? skipped / 2 : skipped, w->out_stride);
    p.b_step = o->values.row * (ptrdiff_t)sizeof(real);
    bool by_blocks = o->values.row == BLOCK_COLUMNS;
    (by_blocks ? products->multiply_values : multiply_unpacked_values)(&p, &w->wishes);
    w->started[panel] = true;
    if (o->non_finite) add_non_finite(w, t, s.out);
}

// The part of a panel's state that belongs to a tile with only some of its rows.
static state trimmed_state(workspace *w, state s, int panel, const tile *t) {
    size_t size = (size_t)rows_in_panel(w, panel) * (size_t)w->out_stride;
    if (!w->started[panel]) memset(s.out, 0, size * sizeof(real));
    w->started[panel] = true;
    ptrdiff_t row = t->rows_above;
    return (state){s.max + row, s.sum + row, s.out + row * w->out_stride};
}

static void absorb_at_once(workspace *w, state s, int panel, const tile *t, const tokens *o) {
    if (t->rows_above || t->rows_below) s = trimmed_state(w, s, panel, t);
    product scores = exact_scores(w, panel, t, o);
    w->products.exact->multiply_scores(&scores, &w->wishes);
    if (scales_after(w)) multiply_tile(*t, t->scores, early_scale(w->problem));
    adjust_scores(t);
    absorb_scores(w, s, panel, t, o);
}

// `s` is the panel's state.
static void absorb_tile(workspace *w, state s, int panel, const tile *t, const tokens *o) {
    tile strips[SCORE_VECTORS];
    int count = cut_strips(strips, t);
    if (!count) absorb_at_once(w, s, panel, t, o);
    for (int i = 0; i < count; i++)
        if (strips[i].keys) absorb_at_once(w, s, panel, &strips[i], o);
}

#endif
