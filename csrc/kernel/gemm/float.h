// Products in `real`, by fused multiply-adds: the entry that every kernel set has.
//
//   PANELS          [panel][feature][PANEL_ROWS]
//   SCORED_TOKENS   [token][feature], often where they lie
//   what is summed  in blocks of columns: see by_blocks
//
// Packing applies the whole factor.
#ifndef FASTATTN_KERNEL_GEMM_FLOAT_H
#define FASTATTN_KERNEL_GEMM_FLOAT_H

#include "kernel/gemm/gemm.h"
#include "kernel/gemm/microkernel.h"

INLINE ptrdiff_t panel_size(int features) { return (ptrdiff_t)padded(features) * PANEL_ROWS; }

INLINE real *float_panel(const operand *panels, int panel) {
    return panels->memory + panel * panel_size(panels->features);
}

static size_t float_operand_size(operand_role role, int capacity, int features) {
    if (role == PANELS) return (size_t)(fa_blocks(capacity, PANEL_ROWS) * panel_size(features));
    if (role == SCORED_TOKENS) return (size_t)capacity * (size_t)padded(features);
    return blocks_size(capacity, features);
}

static size_t float_scratch_size(int most_features) {
    (void)most_features;
    return 0;
}

static void pack_float_panel(gemm_context *c, operand *to, int first, const matrix *from,
                             const ptrdiff_t *offsets, int rows, real factor) {
    (void)c;
    to->factor = 1;
    pack_transposed(float_panel(to, first / PANEL_ROWS), PANEL_ROWS, from, offsets, rows, factor);
}

INLINE void finish_summed(operand *to, int count, pack_options how) {
    FA_ASSERT(how.keep_finite || how.factor == 1);
    to->factor = 1;
    to->had_non_finite =
        how.keep_finite && keep_finite(to->layout, count, to->features, how.factor);
}

static void pack_float_rows(gemm_context *c, operand *to, const matrix *from,
                            const ptrdiff_t *offsets, int rows, pack_options how) {
    (void)c;
    to->layout = by_blocks(to->memory, to->capacity);
    pack(to->layout, from, offsets, rows);
    finish_summed(to, rows, how);
}

// Points `to` at the tokens where they lie, if they are rows of `real`, and dense or `may_gape`.
INLINE bool leave_in_place(operand *to, const kv_view *from, side which, int64_t first, int count,
                           bool may_gape) {
    const ptrdiff_t size = sizeof(real);
    matrix m;
    if (!tokens_in_place(&m, from, which, first, count)) return false;
    to->layout = by_rows((real *)m.data, m.row / size);
    return m.type == REAL_TYPE && m.column == size && (uintptr_t)m.data % size == 0 &&
           (m.row == m.columns * size || (may_gape && m.row % size == 0));
}

// Rows that lie far apart may share a few cache sets, so they are copied for many uses.
static void pack_float_scored(gemm_context *c, operand *to, const kv_view *from, side which,
                              int64_t first, int count, pack_options how) {
    (void)c;
    if (!how.must_copy && leave_in_place(to, from, which, first, count, how.few_uses)) return;
    to->layout = by_rows(to->memory, padded(to->features));
    pack_tokens(to->layout, from, which, first, count);
}

static void pack_float_summed(gemm_context *c, operand *to, const kv_view *from, side which,
                              int64_t first, int count, pack_options how) {
    (void)c;
    bool small = (size_t)count * (size_t)to->features * sizeof(real) <= UNPACKED_VALUE_BYTES;
    bool may_stay = small && to->features % LANES == 0 && !how.must_copy && !how.keep_finite;
    to->factor = 1;
    to->had_non_finite = false;
    if (may_stay && leave_in_place(to, from, which, first, count, false)) return;
    to->layout = by_blocks(to->memory, to->capacity);
    pack_tokens(to->layout, from, which, first, count);
    finish_summed(to, count, how);
}

// c[key][row] from tokens in a, and panels in b.
OUTLINE void multiply_scores(const gemm_args *given, prefetch_queue *prefetch) {
    gemm_args p = *given;
    p.a_step = 1;
    p.b_step = PANEL_ROWS * sizeof(real);
    p.decay = NULL;
    p.b_block = panel_size(p.depth) * (ptrdiff_t)sizeof(real);
    for (int done = 0, features = p.depth; done < features; done += DOT_RUN) {
        gemm_args part = p;
        part.a += done;
        part.b += done * p.b_step;
        part.depth = (int)fa_min(DOT_RUN, features - done);
        part.add = done;
        multiply((block_shape){SCORE_ROWS, SCORE_VECTORS, REALS}, part, prefetch);
    }
}

// For all of a tile's rows, if they lie in one panel or start one.
INLINE gemm_args score_args(const gemm_tile *t, const operand *tokens, const operand *panels) {
    gemm_args p;  // an initialiser would clear all of it, slowly
    p.a = tokens->layout.data + t->key * tokens->layout.row;
    p.a_row = tokens->layout.row;
    p.b = (const char *)(float_panel(panels, (int)((unsigned)t->row / PANEL_ROWS)) +
                         (unsigned)t->row % PANEL_ROWS);
    p.c = t->data;
    p.c_row = t->stride;
    p.rows = t->keys;
    p.vectors = padded(t->rows) / LANES;
    p.depth = panels->features;
    p.column = 0;
    p.scaling.of_values = false;
    return p;
}

static void float_scores(gemm_context *c, const gemm_tile *t, const operand *tokens,
                         const operand *panels) {
    gemm_args p = score_args(t, tokens, panels);
    // A backward tile may start in the middle of a panel, and go on into the next.
    int lane = (int)((unsigned)t->row % PANEL_ROWS);
    if ((int)BACKWARD_ROWS > (int)PANEL_ROWS && lane && lane + t->rows > PANEL_ROWS) {
        gemm_args start = p;
        start.vectors = (PANEL_ROWS - lane) / LANES;
        multiply_scores(&start, c->prefetch);
        p.b = (const char *)float_panel(panels, t->row / PANEL_ROWS + 1);
        p.c += PANEL_ROWS - lane;
        p.vectors -= start.vectors;
    }
    multiply_scores(&p, c->prefetch);
}

// The tile is broadcast, with these strides. They are constants, as is that of `b` where it can be.
INLINE void multiply_summed(gemm_args p, ptrdiff_t a_row, ptrdiff_t a_step, ptrdiff_t b_row,
                            prefetch_queue *prefetch) {
    p.a_row = a_row;
    p.a_step = a_step;
    p.b_step = b_row * (ptrdiff_t)sizeof(real);
    multiply((block_shape){VALUE_ROWS, VALUE_VECTORS, REALS}, p, prefetch);
}

INLINE gemm_args summed_args(const gemm_tile *t, const operand *b, int first, real *sums) {
    gemm_args p;
    p.a = t->data;
    p.c = sums;
    p.c_row = padded(b->features);
    p.add = true;
    p.decay = NULL;
    p.column = 0;
    set_blocks(&p, b->layout, first, b->features);
    return p;
}

static void float_to_keys(gemm_context *c, const gemm_tile *t, const operand *rows, real *sums) {
    FA_ASSERT(t->stride == BACKWARD_ROWS);
    gemm_args p = summed_args(t, rows, t->row, sums);
    p.rows = t->keys;
    p.depth = t->rows;
    multiply_summed(p, BACKWARD_ROWS, 1, BLOCK_COLUMNS, c->prefetch);
}

// These three are apart, so that each gets all the registers.
OUTLINE void sum_packed_values(const gemm_args *p, prefetch_queue *prefetch) {
    multiply_summed(*p, 1, PANEL_ROWS, BLOCK_COLUMNS, prefetch);
}

OUTLINE void sum_values_in_place(const gemm_args *p, ptrdiff_t row, prefetch_queue *prefetch) {
    multiply_summed(*p, 1, PANEL_ROWS, row, prefetch);
}

OUTLINE void sum_backward_keys(const gemm_args *given, prefetch_queue *prefetch) {
    gemm_args p = *given;
    p.add = true;
    p.decay = NULL;
    multiply_summed(p, 1, BACKWARD_ROWS, BLOCK_COLUMNS, prefetch);
}

static void float_to_rows(gemm_context *c, const gemm_tile *t, const operand *tokens, real *sums,
                          bool add, const real *decay) {
    FA_ASSERT(decay ? t->stride == PANEL_ROWS : t->stride == BACKWARD_ROWS && add);
    gemm_args p = summed_args(t, tokens, t->key, sums);
    p.rows = t->rows;
    p.depth = t->keys;
    p.add = add;
    p.decay = decay;
    if (!decay)
        sum_backward_keys(&p, c->prefetch);
    else if (tokens->layout.row == BLOCK_COLUMNS)
        sum_packed_values(&p, c->prefetch);
    else
        sum_values_in_place(&p, tokens->layout.row, c->prefetch);
}

static const gemm_calls FLOAT_CALLS = {
    .operand_size = float_operand_size,
    .scratch_size = float_scratch_size,
    .pack_panel = pack_float_panel,
    .pack_summed_rows = pack_float_rows,
    .pack_scored_tokens = pack_float_scored,
    .pack_summed_tokens = pack_float_summed,
    .scores = float_scores,
    .to_keys = float_to_keys,
    .to_rows = float_to_rows,
};

static const fa_gemm FLOAT_GEMM = {
    .name = FA_DOUBLE ? "float64" : "float32",
    .mr = SCORE_ROWS,
    .nr = PANEL_ROWS,
    .kr = 1,
    .tile_keys = TILE_KEYS,
    .backward_keys = BACKWARD_KEYS,
    .operand_bytes = sizeof(real),
    .calls = &FLOAT_CALLS,
};

#endif
