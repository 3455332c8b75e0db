// The table through which the entry points and the plan reach a target's kernels.
#ifndef FASTATTN_KERNEL_TABLE_H
#define FASTATTN_KERNEL_TABLE_H

#include "pool.h"

typedef struct fa_plan fa_plan;

// What a target offers for one arithmetic type.
typedef struct {
    int panel_rows, tile_keys, backward_rows, backward_keys;
    int most_kv_heads;  // that one task of the few-query kernel can take
    int few_rows;  // the few-query kernel is faster up to here, and twice as far on a long cache
    size_t (*state_bytes)(const fa_problem *, int64_t rows);
    size_t (*forward_scratch)(const fa_plan *), (*backward_scratch)(const fa_plan *);
    void (*forward)(fa_worker *), (*backward)(fa_worker *);
    void (*copy)(fa_worker *), (*activate)(fa_worker *), (*normalize)(fa_worker *);
    void (*merge)(fa_worker *);
    void (*write_pages)(fa_worker *), (*read_pages)(fa_worker *);  // see page_move.h
} fa_kernels;

const fa_kernels *fa_kernels_for(fa_type arithmetic);

#endif
