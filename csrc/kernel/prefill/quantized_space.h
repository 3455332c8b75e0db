// The integer products that a call uses, and their part of a worker's scratch.
#ifndef FASTATTN_KERNEL_PREFILL_QUANTIZED_SPACE_H
#define FASTATTN_KERNEL_PREFILL_QUANTIZED_SPACE_H

#include "kernel/common/arena.h"
#include "kernel/gemm/quantized.h"
#include "plan/plan.h"

// An operand is rounded to integers when a panel first needs it. No copy outlives its tile or
// work item.
typedef struct {
    enum { UNPACKED, PACKED, REFUSED } stage;
    quantized_operand packed;
    int sink_count, sinks[MOST_SINKS];  // values: the block's keys that stay exact
    packed sink_values;
} lazy_operand;

typedef struct {
    // Values always take the coarsest integers. Scores take the coarsest that a row can bear.
    const fa_quantized_gemm *const *entries;
    int widths;                                // how many of those there are
    bool quantizes;                            // the current work item uses them
    lazy_operand *queries[FA_INTEGER_WIDTHS];  // one for each panel
    lazy_operand *keys[FA_INTEGER_WIDTHS];     // one for each block of a tile
    lazy_operand *values;                      // likewise
    real *weights;
    // For each row: the variance of its result, the maximum score that this is scaled by, and
    // whether it is too large. See quantized_error.h.
    real *variances, *variance_maxima, *inexact_rows;
    bool *inexact_panels;
    real *exact_state;  // where such panels are computed again
} quantized_space;

// Takes `count` operands, and arrays of these sizes for each.
static lazy_operand *take_operands(arena *a, int64_t count, quantized_operand shared,
                                   size_t word_count, size_t groups, size_t lengths, size_t means,
                                   size_t runs) {
    lazy_operand *all = TAKE(a, lazy_operand, count);
    for (int64_t i = 0; i < count; i++) {
        quantized_operand one = shared;
        one.words.data = TAKE(a, real, word_count);
        one.steps = TAKE(a, real, groups);
        one.lengths = TAKE(a, real, lengths);
        one.means = TAKE(a, real, means);
        one.starts = TAKE(a, real, runs * groups);
        if (all) all[i].packed = one;
    }
    return all;
}

static void lay_out_integers(quantized_space *space, const fa_plan *plan, arena *a) {
    const fa_problem *p = plan->problem;
    int64_t panels = fa_blocks(plan->most_rows, PANEL_ROWS);
    size_t depth = (size_t)grouped(p->features);
    size_t runs = (size_t)fa_blocks((int64_t)depth, SHORT_RUN_FEATURES);
    quantized_operand shared = {0};
    shared.scratch = TAKE(a, real, packing_scratch(p->features));
    for (int i = 0; i < space->widths; i++) {
        size_t group_words = (size_t)space->entries[i]->words_for((int)p->features);
        space->queries[i] = take_operands(a, panels, shared, group_words * PANEL_ROWS, PANEL_ROWS,
                                          PANEL_ROWS, 0, runs);
        space->keys[i] = take_operands(a, TILE_BLOCKS, shared, group_words * BLOCK_KEYS, BLOCK_KEYS,
                                       0, depth, runs);
    }
    int group_words = space->entries[0]->words_for(BLOCK_KEYS);
    size_t columns = (size_t)padded(p->value_features);
    shared.words = by_blocks(NULL, group_words);
    space->values =
        take_operands(a, TILE_BLOCKS, shared, blocks_size(group_words, p->value_features), columns,
                      BLOCK_KEYS, columns, 1);
    for (int block = 0; block < TILE_BLOCKS; block++) {
        real *sinks = TAKE(a, real, blocks_size(MOST_SINKS, p->value_features));
        if (space->values) space->values[block].sink_values = by_blocks(sinks, MOST_SINKS);
    }
    space->weights = TAKE(a, real, group_words * PANEL_ROWS);
    size_t rows = (size_t)padded(plan->most_rows);
    space->variances = TAKE(a, real, rows);
    space->variance_maxima = TAKE(a, real, rows);
    space->inexact_rows = TAKE(a, real, rows);
    space->inexact_panels = TAKE(a, bool, panels);
    space->exact_state = TAKE(a, real, rows * (2 + columns));
}

// Takes the scratch for the products that the plan has chosen.
INLINE void lay_out_quantized(quantized_space *space, const fa_plan *plan, arena *scratch) {
    const fa_gemm_choice *choice = &plan->gemm;
    space->entries = choice->integers;
    space->widths = 0;
    while (!FA_DOUBLE && space->widths < FA_INTEGER_WIDTHS && choice->integers[space->widths])
        space->widths++;
    if (space->widths) lay_out_integers(space, plan, scratch);
}

#endif
