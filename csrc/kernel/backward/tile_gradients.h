// The five products of one backward tile, and the derivative of the softmax between them.
#ifndef FASTATTN_KERNEL_BACKWARD_TILE_GRADIENTS_H
#define FASTATTN_KERNEL_BACKWARD_TILE_GRADIENTS_H

#include "kernel/backward/operands.h"
#include "kernel/softmax/dropout.h"

// Turns scores into weights, and the weights' gradient into the scores', for `count` keys.
INLINE void differentiate_keys(int count, real *scores, real *d_scores, vec max, vec inverse,
                               vec delta) {
    vec x[CHAINS];
    UNROLLED(i, count) x[i] = load(scores + i * BACKWARD_ROWS) - max;
    exp_neg_each(count, x);
    UNROLLED(i, count) {
        int at = i * BACKWARD_ROWS;
        vec weight = x[i] * inverse;
        bits visible = (bits)(load(scores + at) != splat(-INFINITY));
        store(scores + at, (vec)((bits)weight & visible));
        store(d_scores + at, (vec)((bits)(weight * (load(d_scores + at) - delta)) & visible));
    }
}

OUTLINE void differentiate(const gradient_space *g, int first_row, int rows, int keys) {
    real *scores = g->weights;
    real *d_scores = g->d_scores;
    for (int lane = 0; lane < rows; lane += LANES) {
        vec max = load(g->max + first_row + lane);
        vec inverse = load(g->inverse_sum + first_row + lane);
        vec delta = load(g->delta + first_row + lane);
        int at = lane;
        int left = keys;
        for (; left >= CHAINS; left -= CHAINS, at += CHAINS * BACKWARD_ROWS)
            differentiate_keys(CHAINS, scores + at, d_scores + at, max, inverse, delta);
        for (; left; left--, at += BACKWARD_ROWS)
            differentiate_keys(1, scores + at, d_scores + at, max, inverse, delta);
    }
}

// The tile has some of the block's rows, from a whole number of vectors on.
static void backward_tile(gradient_space *g, const tile *t) {
    const fa_problem *p = g->problem;
    const gemm_calls *calls = g->gemm.calls;
    int key = (int)(t->first_key - g->first_key);
    int row = (int)(t->rows - g->rows);
    gemm_tile weights = {g->weights, BACKWARD_ROWS, t->keys, t->row_count, key, row};
    gemm_tile d_scores = weights;
    d_scores.data = g->d_scores;

    calls->scores(&g->gemm, &weights, &g->scored_keys, &g->query_panels);
    scale_tile(t, g->weights, g->query_panels.factor);
    adjust_scores(t);
    calls->scores(&g->gemm, &d_scores, &g->scored_values, &g->d_out_panels);
    scale_tile(t, g->d_scores, g->d_out_panels.factor);
    if (p->dropout) drop(t, g->d_scores);
    differentiate(g, row, t->row_count, t->keys);
    if (p->dropout) drop(t, g->weights);
    if (fa_wants_bias_gradient(p)) add_bias_gradient(g->d_bias, t, g->d_scores);
    if (p->program) reverse_program(&g->program, t, g->d_scores);
    scale_tile(t, g->d_scores, late_scale(p));
    if (p->softcap) {
        EACH_VECTOR(*t) {
            vec x = load(g->d_scores + at);
            store(g->d_scores + at, WHERE(x == splat(0), x, x * load(g->cap_slopes + at)));
        }
    }

    FA_ASSERT(g->summed_keys.factor == g->summed_queries.factor && g->summed_d_out.factor == 1);
    scale_tile(t, g->d_scores, g->summed_keys.factor);
    if (p->dv.data)
        calls->to_keys(&g->gemm, &weights, &g->summed_d_out,
                       g->dv + (ptrdiff_t)key * g->value_stride);
    if (p->dk.data)
        calls->to_keys(&g->gemm, &d_scores, &g->summed_queries,
                       g->dk + (ptrdiff_t)key * g->key_stride);
    if (p->dq.data)
        calls->to_rows(&g->gemm, &d_scores, &g->summed_keys, g->dq + (ptrdiff_t)row * g->key_stride,
                       true, NULL);
}

#endif
