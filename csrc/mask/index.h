// What a call learns about its masks and its bias, once, for all the heads and tasks that share it.
#ifndef FASTATTN_MASK_INDEX_H
#define FASTATTN_MASK_INDEX_H

#include <stdatomic.h>

#include "plan/sequence.h"
#include "runtime/pool.h"

// Tasks fill summaries as they need them. Each starts as zeros, and threads that work one out at
// the same time store the same words.
typedef atomic_uint_least64_t fa_summary;

typedef struct {
    int64_t first, end;
} fa_range;

struct fa_mask_index {
    // Arrays [head][query] of summaries, or no data. One summary for each row of an array mask,
    // which plan/sequence.c reads, and two for each row of an array bias, which
    // kernel/mask/bias_skipping.h does.
    fa_array masks[2], bias;
    fa_summary *magnitudes;  // one for each KV head of each batch entry, if there is an array bias

    // For the backward pass, a Mask by keys. Each of its matrices has a list for each group of
    // FA_GROUP_KEYS keys: the ranges of queries that keep one of them, in order.
    //
    //   lists       | matrix 0: group 0, group 1, ... | matrix 1: ... |     [head], a row of groups
    //                              |first |end
    //   ranges      | ...          | 0..8 | 96..120 | ...
    fa_array lists;  // of fa_range
    fa_range *ranges;
};

// `mask_index` starts as zeros. False when out of memory, or if the planner's job is cancelled.
// Release it either way.
bool fa_make_mask_index(fa_mask_index *mask_index, const fa_problem *problem, bool backward,
                        fa_worker *planner);
void fa_release_mask_index(fa_mask_index *mask_index);

// Skips back over queries that see none of the keys first_key..end_key in this KV head. Returns a
// number from 0 to `query`, from which on no query below `query` sees any. Needs a backward index.
int64_t fa_queries_before(const fa_sequence *s, int64_t kv_head, int64_t first_key, int64_t end_key,
                          int64_t query);

#endif
