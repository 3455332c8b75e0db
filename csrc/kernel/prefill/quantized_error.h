// Estimates how far integer products have moved each row's result.
//
// What rounding adds to a result is in proportion to the values, so it swamps a result that is far
// smaller than they are: one whose weight lies on a small value, or whose terms cancel. That shows
// only when the row is complete. So each row sums the variance that its blocks add, and a row whose
// result is too small for that sum is computed again, exactly. With weights p and values v:
//
//   rounding of   adds the variance
//   scores        sum of p^2 |v|^2, times the variance of a score
//   values        sum of p^2,       times that of a value
//   weights       sum of |v - mean|^2, times that of a weight
#ifndef FASTATTN_KERNEL_PREFILL_QUANTIZED_ERROR_H
#define FASTATTN_KERNEL_PREFILL_QUANTIZED_ERROR_H

#include "kernel/prefill/exact_tile.h"

static void clear_errors(workspace *w) {
    for (int row = 0; row < w->row_count; row += LANES) {
        store(w->integers.variances + row, splat(0));
        store(w->integers.variance_maxima + row, splat(-REAL_MAX));
    }
}

// The variances of a vector of rows, on the scale of weights that are taken against `max`.
INLINE vec variances_at(const quantized_space *space, int row, vec max) {
    vec before = load(space->variance_maxima + row);
    if (!any_lane((bits)(max != before))) return load(space->variances + row);
    vec decay = exp_neg(before - max);
    return load(space->variances + row) * decay * decay;
}

INLINE void add_variances(quantized_space *space, int row, vec max, vec added) {
    store(space->variances + row, variances_at(space, row, max) + added);
    store(space->variance_maxima + row, max);
}

// What a block with integer weights adds to a vector of rows, where the top score weighs 1.
INLINE vec variance_of_block(const block_scores *b, int lane, const quantized_operand *values) {
    // The sum of the squared weights, from their sum. This is right for one weight and for equal
    // ones, and near for normally distributed scores.
    vec sum = load(b->weight_sums + lane);
    vec squares = fmadd(fmadd(sum, splat(0.75f / BLOCK_KEYS), splat(0.25f)), sum, splat(0.75f));
    vec each = fmadd(load(b->variances + lane), splat(SCORE_ERROR_SHARE * values->value_length),
                     splat(values->value_variance));
    vec step = load(b->weight_steps + lane);
    return fmadd(squares, each, step * step * splat(values->spread * (1.0f / 12)));
}

// For a block whose scores alone were rounded. `b->raw` holds its weights, as the state has them.
static void add_score_variances(workspace *w, state s, int panel, const block_scores *b,
                                const real *lengths) {
    for (int lane = 0; lane < b->rows; lane += LANES) {
        vec sums[CHAINS] = {splat(0), splat(0), splat(0), splat(0)};
        if (!any_lane((bits)load(b->variances + lane))) continue;
        for (int key = 0; key < BLOCK_KEYS; key += CHAINS)
            UNROLLED(i, CHAINS) {
                vec weight = load(b->raw + (key + i) * PANEL_ROWS + lane);
                sums[i] = fmadd(weight * weight, splat(lengths[key + i]), sums[i]);
            }
        vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        add_variances(&w->integers, panel * PANEL_ROWS + lane, load(s.max + lane),
                      sum * load(b->variances + lane) * splat(OUTLIER_SCORE_ERROR_SHARE));
    }
}

// Marks the rows of a panel whose results are too small for their errors. False if there are none.
// A result that is not finite is never marked.
static bool mark_inexact_rows(workspace *w, state s, int panel) {
    quantized_space *space = &w->integers;
    real most = space->entries[0]->most_row_error;
    int end = panel * PANEL_ROWS + rows_in_panel(w, panel);
    bits any = {0};
    for (int row = panel * PANEL_ROWS; row < end; row += LANES) {
        vec squares[LANES];
        UNROLLED(i, LANES) squares[i] = splat(0);
        for (int c = 0; c < w->out_stride; c += LANES)
            UNROLLED(i, LANES) {
                vec x = load(s.out + (ptrdiff_t)(row + i) * w->out_stride + c);
                squares[i] = fmadd(x, x, squares[i]);
            }
        vec limit = sum_each(squares) * splat(most * most);
        bits marked = (bits)(variances_at(space, row, load(s.max + row)) > limit) &
                      (bits)(lane_numbers() < splat((real)(end - row)));
        store(space->inexact_rows + row, blend(marked, splat(1), splat(0)));
        any |= marked;
    }
    return any_lane(any);
}

#endif
