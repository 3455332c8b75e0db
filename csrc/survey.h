// What a call learns about its masks and its bias, once, for all the heads and tasks that share it.
#ifndef FASTATTN_SURVEY_H
#define FASTATTN_SURVEY_H

#include <stdatomic.h>

#include "pool.h"
#include "sequence.h"

// Tasks fill summaries as they need them. Each starts as zeros, and threads that work one out at
// the same time store the same words.
typedef atomic_uint_least64_t fa_summary;

typedef struct {
    int64_t first, end;
} fa_stretch;

struct fa_survey {
    // Arrays [head][query] of summaries, or no data. One summary for each row of an array mask,
    // which sequence.c reads, and two for each row of an array bias, which kernel/faint.h does.
    fa_array masks[2], bias;
    fa_summary *magnitudes;  // one for each KV head of each batch entry, if there is an array bias

    // For the backward pass, a Mask by keys. Each of its matrices has a list for each group of
    // FA_GROUP_KEYS keys: the stretches of queries that keep one of them, in order.
    //
    //   lists       | matrix 0: group 0, group 1, ... | matrix 1: ... |     [head], a row of groups
    //                              |first |end
    //   stretches   | ...          | 0..8 | 96..120 | ...
    fa_array lists;  // of fa_stretch
    fa_stretch *stretches;
};

// `survey` starts as zeros. False when out of memory, or if the planner's job is cancelled. Release
// it either way.
bool fa_make_survey(fa_survey *survey, const fa_problem *problem, bool backward,
                    fa_worker *planner);
void fa_release_survey(fa_survey *survey);

// Skips back over queries that see none of the keys first_key..end_key in this KV head. Returns a
// number from 0 to `query`, from which on no query below `query` sees any. Needs a backward survey.
int64_t fa_queries_before(const fa_sequence *s, int64_t kv_head, int64_t first_key, int64_t end_key,
                          int64_t query);

#endif
