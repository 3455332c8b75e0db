// What a worker holds during a forward pass, in either kernel.
#ifndef FASTATTN_KERNEL_COMMON_WORKSPACE_H
#define FASTATTN_KERNEL_COMMON_WORKSPACE_H

#include "kernel/decode/space.h"
#include "kernel/gemm/gemm.h"
#include "kernel/kv/view.h"
#include "kernel/mask/tile_iterator.h"
#include "kernel/prefill/quantized_space.h"
#include "kernel/softmax/state.h"
#include "plan/plan.h"

typedef struct {
    int64_t number;
    fa_task task;
    fa_sequence sequence;
    kv_view kv;
} claimed_task;

// A worker's scratch, and the work item that it is working on.
typedef struct {
    fa_worker *worker;
    const fa_plan *plan;
    const fa_problem *problem;
    const claimed_task *now, *next;  // `next` is NULL if it is not known yet
    int kv_heads, head_rows;         // its rows are head_rows of each KV head in turn
    int row_count, out_stride;
    decode_space decode;
    gemm_context gemm;
    // The prefill kernel's operands, in the memory of `queries`, `keys` and `values`.
    operand panels, packed_keys, packed_values;
    int64_t packed_first;  // the first key in packed_keys and packed_values
    real deferred_scale;   // 1, or the factor of `panels`, which the entry's softmax then applies
    quantized_space integers;
    program_space program;
    bool nan_safe;     // keep values that are not finite out of the product
    bool looks_ahead;  // the problem is too large to be in cache already
    bool from_memory;  // its keys and values are too large for any cache
    fa_row *rows;
    fa_band *bands;  // one for each panel
    bool *started;   // a panel's `out` has been written
    real *queries, *keys, *values, *scores, *bias, *spare, *value_row;
    void *states[2];
    char *saved;  // the tiles of an attention map
    prefetch_queue prefetch;
} workspace;

INLINE tile tile_of(const workspace *w, int first_row, int rows, const fa_band *band) {
    return (tile){.sequence = &w->now->sequence,
                  .rows = w->rows + first_row,
                  .band = band,
                  .row_count = rows,
                  .key_step = 2,
                  .scores = w->scores,
                  .bias = w->bias,
                  .spare = w->spare,
                  .program = &w->program};
}

// The tiles of the work item's rows, in panels of `panel_rows`, over the keys first..end.
INLINE tile_iterator tiles_of(const workspace *w, int panel_rows, int64_t first, int64_t end,
                              int tile_keys) {
    return iterate_tiles(&w->now->sequence, w->rows, w->row_count, w->bands, panel_rows, first, end,
                         tile_keys);
}

#endif
