// What the files of the planner share.
#ifndef FASTATTN_PLAN_PARTS_H
#define FASTATTN_PLAN_PARTS_H

#include "plan/plan.h"
#include "tuning/plan.h"

// A sequence as the planner sees it.
typedef struct {
    fa_sequence sequence;
    bool own;            // its lengths and masks are its own, and it does not stand in for others
    fa_work_item whole;  // all its rows and keys, for one KV head
    double share;        // one thread's part of the whole problem's cost
} fa_subject;

static inline int64_t fa_group_size(const fa_problem *p) { return p->heads / p->kv_heads; }

// The size of the i-th of `parts` nearly equal parts of `total`.
static inline int64_t fa_even_part(int64_t total, int64_t parts, int64_t i) {
    return total / parts + (i < total % parts);
}

// cost.c
double fa_item_cost(const fa_plan *plan, const fa_subject *subject, const fa_work_item *item);
int fa_threads_for(double cost, int most);

// plan.c
// The keys that positions leave to any of a sequence's rows, from a multiple of `step` on.
void fa_keys_in_reach(const fa_subject *subject, int64_t step, int64_t *first, int64_t *end);
// This, and each function below that adds to a plan, is false when out of memory or cancelled.
bool fa_add_item(fa_plan *plan, const fa_work_item *item);

// forward.c
bool fa_uses_decode(const fa_kernels *kernels, const fa_gemm *entry, int64_t rows, int64_t keys);
bool fa_lengths_change_bits(const fa_plan *plan);
bool fa_cut_forward(fa_plan *plan, const fa_subject *subject);

// backward.c
bool fa_units_share_a_gradient(const fa_problem *problem);
bool fa_cut_backward(fa_plan *plan, const fa_subject *subject);
bool fa_order_backward(fa_plan *plan);

#endif
