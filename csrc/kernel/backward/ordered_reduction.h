// The order in which backward tasks add to a gradient that they share. Tasks are claimed in that
// order, so one that is waited for is finished or running.
#ifndef FASTATTN_KERNEL_BACKWARD_ORDERED_REDUCTION_H
#define FASTATTN_KERNEL_BACKWARD_ORDERED_REDUCTION_H

#include "plan/plan.h"

// Progress below any query's: the task has made all its additions, to dk and dv too.
enum { ALL_DONE = -1 };

// One worker's place in the order.
typedef struct {
    fa_worker *worker;
    const fa_plan *plan;
    int64_t number;      // of its task
    int64_t spacing;     // between the tasks that share a gradient with that one
    int64_t unfinished;  // every task before this one is known to be done
} ordered_reduction;

static void join_reduction(ordered_reduction *order, int64_t number, const fa_task *task) {
    order->number = number;
    order->spacing = order->plan->chained ? 1 : task->spacing;
}

// Says that the task has made its additions for all queries from `query` on.
static void publish_progress(ordered_reduction *order, int64_t query) {
    fa_publish(&order->plan->progress[order->number], query);
}

// Waits until the last `items` work items of this unit, or all earlier tasks if units are
// chained, have passed `query`. False if the job is cancelled.
static bool wait_for_earlier(ordered_reduction *order, int64_t items, int64_t query) {
    const fa_plan *plan = order->plan;
    if (plan->d_bias_copies) return true;  // this worker has run all that it could wait for
    while (order->unfinished < order->number &&
           atomic_load(&plan->progress[order->unfinished]) == ALL_DONE)
        order->unfinished++;
    int64_t oldest = plan->chained ? 0 : order->number - items * order->spacing;
    oldest = fa_max(oldest, order->unfinished);
    for (int64_t task = order->number - order->spacing; task >= oldest; task -= order->spacing)
        if (!fa_wait_until_at_most(order->worker, &plan->progress[task], query)) return false;
    return true;
}

#endif
