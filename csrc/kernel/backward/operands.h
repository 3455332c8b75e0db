// The scratch of a backward task, and how its blocks of keys and of rows are loaded.
#ifndef FASTATTN_KERNEL_BACKWARD_OPERANDS_H
#define FASTATTN_KERNEL_BACKWARD_OPERANDS_H

#include "kernel/backward/bias_gradient.h"
#include "kernel/backward/ordered_reduction.h"
#include "kernel/gemm/gemm.h"
#include "kernel/program/reverse.h"
#include "kernel/softmax/scores.h"
#include "plan/plan.h"

typedef struct {
    fa_worker *worker;
    const fa_plan *plan;
    const fa_problem *problem;
    fa_task task;
    fa_sequence sequence;
    int64_t first_key, end_key;
    ordered_reduction order;
    int key_stride, value_stride;
    gemm_context gemm;
    prefetch_queue prefetch;

    // The block of keys.
    operand scored_keys, scored_values, summed_keys;
    real *dk, *dv;
    bias_sums d_bias[2];

    // The block of rows.
    fa_row rows[BACKWARD_ROWS];
    int row_count;
    operand query_panels, d_out_panels, summed_queries, summed_d_out;
    real *dq, *max, *inverse_sum, *delta;
    real *out_row, *d_out_row;

    real *weights, *d_scores, *bias, *spare, *cap_slopes;  // tiles
    reverse_space program;
} gradient_space;

static size_t lay_out_backward(gradient_space *g, const fa_plan *plan, char *scratch) {
    const fa_problem *p = plan->problem;
    const fa_gemm *entry = plan->gemm.entry;
    arena a = {scratch, 0};
    int64_t keys = fa_round_up(plan->most_keys, entry->kr);
    g->key_stride = padded(p->features);
    g->value_stride = padded(p->value_features);
    g->gemm = take_context(&a, entry, p, &g->prefetch);
    g->scored_keys = take_operand(&a, entry, SCORED_TOKENS, keys, p->features, 0);
    g->dk = TAKE(&a, real, keys * g->key_stride);
    g->scored_values = take_operand(&a, entry, SCORED_TOKENS, keys, p->value_features, 0);
    g->dv = TAKE(&a, real, keys * g->value_stride);
    g->summed_keys = take_operand(&a, entry, SUMMED_TOKENS, keys, p->features, 0);
    for (int part = 0; part < 2; part++) g->d_bias[part] = lay_out_bias_sums(&a, p, part, keys);

    g->query_panels = take_operand(&a, entry, PANELS, BACKWARD_ROWS, p->features, 0);
    g->d_out_panels = take_operand(&a, entry, PANELS, BACKWARD_ROWS, p->value_features, 0);
    g->dq = TAKE(&a, real, BACKWARD_ROWS * g->key_stride);
    g->summed_queries = take_operand(&a, entry, SUMMED_ROWS, BACKWARD_ROWS, p->features, 0);
    g->summed_d_out = take_operand(&a, entry, SUMMED_ROWS, BACKWARD_ROWS, p->value_features, 0);
    real **by_row[] = {&g->max, &g->inverse_sum, &g->delta};
    for (int i = 0; i < 3; i++) *by_row[i] = TAKE(&a, real, BACKWARD_ROWS);
    g->out_row = TAKE(&a, real, g->value_stride);
    g->d_out_row = TAKE(&a, real, g->value_stride);
    real **tiles[] = {&g->weights, &g->d_scores, &g->bias, &g->spare, &g->cap_slopes};
    for (int i = 0; i < 5; i++)
        *tiles[i] = TAKE(&a, real, BACKWARD_ROWS * padded(entry->backward_keys));
    g->program = lay_out_reverse(&a, p, entry->backward_keys, keys);
    return a.used;
}

static size_t backward_scratch(const fa_plan *plan) {
    gradient_space g;
    return lay_out_backward(&g, plan, NULL);
}

// Loads each row's maximum, its sum, and delta = d_out . out - d_lse.
static void load_row_sums(gradient_space *g) {
    const fa_problem *p = g->problem;
    const fa_sequence *s = &g->sequence;
    const char *stats = fa_by_query(&p->stats, s);
    matrix d_out = queries_of(&p->d_out, s, p->value_features);
    matrix out = queries_of(&p->out, s, p->value_features);
    // The products must see the same d_out, or their large common part would not cancel.
    bool rounds = !FA_DOUBLE && g->gemm.entry->operand_bytes == 2 && d_out.type != FA_BFLOAT16;
    for (int r = 0; r < g->row_count; r++) {
        const fa_row *row = &g->rows[r];
        const char *results = row_as_real(g->out_row, &out, fa_row_offset(&p->out, row));
        const char *slopes = row_as_real(g->d_out_row, &d_out, fa_row_offset(&p->d_out, row));
        vec products = splat(0);
        for (size_t at = 0; at < (size_t)out.columns * sizeof(real); at += sizeof(vec)) {
            // The result of a row that sees no key is 0, and then its d_out may hold anything.
            vec result = load(results + at);
            vec slope = load(slopes + at);
            if (rounds) slope = (vec)(round_to_bfloat16((floats)slope) << 16);
            products = fmadd(WHERE(result == splat(0), result, slope), result, products);
        }
        g->delta[r] = sum_lanes(products)[0];
        if (p->d_lse.data)
            g->delta[r] -=
                read_one(&p->d_lse, fa_by_query(&p->d_lse, s) + fa_row_offset(&p->d_lse, row));
        const char *at = stats + fa_row_offset(&p->stats, row);
        real sum = read_one(&p->stats, at + p->stats.column);
        g->max[r] = read_one(&p->stats, at);
        g->inverse_sum[r] = sum == 0 ? 0 : 1 / sum;
    }
}

// Packs the block's rows of an array in both forms. What is summed loses what is not finite, which
// hidden pairs would let in as 0 * NaN.
static void pack_rows(gradient_space *g, const fa_array *array, operand *panels, real panel_factor,
                      operand *summed, real summed_factor) {
    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix from = queries_of(array, &g->sequence, panels->features);
    find_rows(offsets, array, g->rows, g->row_count);
    for (int first = 0; first < g->row_count; first += PANEL_ROWS)
        g->gemm.calls->pack_panel(&g->gemm, panels, first, &from, offsets + first,
                                  (int)fa_min(PANEL_ROWS, g->row_count - first), panel_factor);
    g->gemm.calls->pack_summed_rows(&g->gemm, summed, &from, offsets, g->row_count,
                                    (pack_options){.factor = summed_factor, .keep_finite = true});
}

// A visible query or key that is not finite has made its d_scores NaN. Where d_out is not finite,
// the row's visible weights become NaN, so that it reaches dv of the keys that the row sees, and no
// other.
static void load_rows(gradient_space *g) {
    const fa_problem *p = g->problem;
    load_row_sums(g);
    pack_rows(g, &p->d_out, &g->d_out_panels, (real)(1 / (1 - p->dropout)), &g->summed_d_out, 1);
    pack_rows(g, &p->q, &g->query_panels, early_scale(p), &g->summed_queries, early_scale(p));
    matrix d_out = queries_of(&p->d_out, &g->sequence, p->value_features);
    for (int r = 0; g->summed_d_out.had_non_finite && r < g->row_count; r++) {
        const char *row = row_as_real(g->d_out_row, &d_out, fa_row_offset(&p->d_out, &g->rows[r]));
        if (!all_finite(row, d_out.columns)) g->inverse_sum[r] = NAN;
    }
}

static void load_keys(gradient_space *g) {
    const fa_problem *p = g->problem;
    const gemm_calls *calls = g->gemm.calls;
    int count = (int)(g->end_key - g->first_key);
    kv_view from = kv_view_of(&g->sequence, g->task.kv_head);
    pack_options scored = {.factor = 1};
    pack_options summed = {.factor = early_scale(p), .keep_finite = true};
    calls->pack_scored_tokens(&g->gemm, &g->scored_keys, &from, KEYS, g->first_key, count, scored);
    calls->pack_scored_tokens(&g->gemm, &g->scored_values, &from, VALUES, g->first_key, count,
                              scored);
    calls->pack_summed_tokens(&g->gemm, &g->summed_keys, &from, KEYS, g->first_key, count, summed);
    memset(g->dk, 0, sizeof(real) * (size_t)count * (size_t)g->key_stride);
    memset(g->dv, 0, sizeof(real) * (size_t)count * (size_t)g->value_stride);
    if (p->d_bias.data && !p->d_bias.row) g->d_bias[0].origin = g->first_key;
    for (int i = 0; p->program && i < p->program->table_count; i++)
        start_table_gradient(&g->program.tables[i], &g->sequence, g->task.kv_head, g->first_key);
}

#endif
