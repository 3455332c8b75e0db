// Turns a work item's final state into its results.
#ifndef FASTATTN_KERNEL_SOFTMAX_RESULTS_H
#define FASTATTN_KERNEL_SOFTMAX_RESULTS_H

#include "kernel/common/workspace.h"

// Adds the sinks to up to MOST_TILE_ROWS rows, and finds the factors that normalise their weights.
static void close_rows(const workspace *w, state s, int first, int count, real *factors) {
    const fa_problem *p = w->problem;
    row_values sinks;
    for (int r = 0; p->sinks.data && r < padded(count); r++)
        sinks[r] = r < count ? read_by_head(&p->sinks, &w->now->sequence, &w->rows[first + r]) : 0;
    for (int r = 0; r < count; r += LANES) {
        softmax rows = load_softmax(s, first + r);
        vec factor = splat(1);
        if (p->sinks.data) {
            softmax sink = {load(sinks + r), splat(1)};
            factor = softmax_merge(&rows, sink, maximum(rows.max, sink.max), FUSED).own;
            store_softmax(s, first + r, rows);
        }
        if (p->dropout) factor *= splat((real)(1 / (1 - p->dropout)));
        store(factors + r, softmax_finish(rows, factor));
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
    bool saves = p->stats.data && w->plan->pass != FA_PASS_DECODE_ONLY;
    for (int r = 0; saves && r < w->row_count; r++) {
        char *at = fa_by_query(&p->stats, sequence) + fa_row_offset(&p->stats, &w->rows[r]);
        memcpy(at, &s.max[r], sizeof(real));
        memcpy(at + p->stats.column, &s.sum[r], sizeof(real));
    }
}

#endif
