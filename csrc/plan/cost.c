// What work costs, in multiply-adds. The estimates steer threads, and never a result's bits.
#include "plan/parts.h"

enum { INSTRUCTION_COST = 4 };  // of a score program, for one pair: a load, an operation, a store

static atomic_bool shares_small_work;

void fa_share_small_work(bool always) { shares_small_work = always; }

int fa_threads_for(double cost, int most) {
    if (cost >= (double)most * THREAD_COST || shares_small_work) return most;
    return (int)fa_max(1, (int64_t)(cost / THREAD_COST));
}

static double block_cost(const fa_problem *p, double rows, double keys) {
    int64_t score = p->features * (p->additive.data ? TANH_COST : 1);
    double pair = (double)(score + EXPONENTIAL_FEATURES + p->value_features);
    if (p->program) pair += INSTRUCTION_COST * p->program->length;
    if (p->arithmetic == FA_FLOAT64) pair *= 2;
    return (rows + READING_ROWS) * (keys + STARTING_KEYS) * pair;
}

bool fa_worth_threads(const fa_problem *p) {
    if (!p->kv_heads) return false;
    double units = (double)fa_batch_size(&p->batch) * (double)p->kv_heads;
    double rows = (double)(p->picked ? p->picked_count : p->queries) * (double)fa_group_size(p);
    double cost = units * block_cost(p, rows, (double)p->keys);
    return fa_threads_for(cost * BACKWARD_COST, 2) > 1;
}

// How many of the work item's keys one of its rows sees.
static int64_t keys_seen(const fa_sequence *s, const fa_work_item *item, int64_t number,
                         bool masked) {
    fa_row row = {.query = number / fa_group_size(s->problem), .end = s->keys};
    if (masked) fa_describe_rows(s, 0, number, 1, &row);
    return fa_kept_keys(s, &row, fa_max(row.first, item->first_key),
                        fa_min(row.end, item->end_key));
}

double fa_item_cost(const fa_plan *plan, const fa_subject *subject, const fa_work_item *item) {
    const fa_problem *p = plan->problem;
    double rows = (double)item->rows;
    double full = block_cost(p, rows, (double)(item->end_key - item->first_key));
    bool banded = (p->has_left || p->has_right || fa_has_row_runs(p)) && !p->picked;
    // A mask has to be read, which only pays where threads share much work.
    bool masked = (p->masks[0].data || p->masks[1].data) && subject->own && p->runner.threads > 1 &&
                  full * (double)plan->units >= THREAD_COST;
    if (!item->rows || !(banded || masked)) return full;

    int64_t samples = item->rows <= fa_group_size(p) ? 1 : SAMPLED_ROWS;
    double keys = 0;
    for (int64_t i = 0; i < samples; i++) {
        int64_t row = item->first_row + (int64_t)(((double)i + 0.5) / (double)samples * rows);
        keys += (double)keys_seen(&subject->sequence, item, row, masked);
    }
    return block_cost(p, rows, keys / (double)samples);
}
