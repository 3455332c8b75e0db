// Looks at the sequences, has each cut into work items, and numbers the tasks.
#include <stdlib.h>
#include <string.h>

#include "plan/parts.h"

static bool varies(const fa_array *array, const fa_batch *batch) {
    for (int axis = 0; array->data && axis < batch->axes; axis++)
        if (array->batch[axis] && batch->sizes[axis] > 1) return true;
    return false;
}

static bool entries_differ(const fa_problem *p) {
    const fa_batch *batch = &p->batch;
    if (p->paging.lists && fa_batch_size(batch) > 1) return true;
    if (fa_has_row_runs(p) && varies(&p->structure->entries, batch)) return true;
    return varies(&p->kv_lengths, batch) || varies(&p->q_lengths, batch) ||
           varies(&p->offsets, batch) || varies(&p->masks[0], batch) || varies(&p->masks[1], batch);
}

// Whether sequences that differ get work items of their own. Planning takes time for each, so they
// share those of a sequence without padding where that does no harm.
static bool plans_each(const fa_plan *plan) {
    const fa_problem *p = plan->problem;
    if (plan->pass == FA_PASS_BACKWARD) {
        // The order of sums across tasks must follow from the shapes alone.
        if (fa_wants_bias_gradient(p) || fa_units_share_a_gradient(p)) return false;
    } else if (fa_lengths_change_bits(plan)) {
        return true;
    }
    double units = (double)fa_batch_size(&p->batch) * (double)p->kv_heads;
    return p->runner.threads > 1 && units < (double)AMPLE_UNITS * p->runner.threads;
}

static void open_subject(fa_subject *subject, const fa_plan *plan, int64_t number) {
    const fa_problem *p = plan->problem;
    fa_sequence *s = &subject->sequence;
    fa_open_sequence(s, p, &plan->mask_index, number);
    if (!subject->own) {
        s->live_queries = s->queries;
        s->live_keys = s->keys;
        if (!p->offsets.data) s->offset = s->keys - (p->folded ? 1 : s->queries);
    }
    int64_t queries = p->picked ? p->picked_count : fa_clamp(s->live_queries, 0, s->queries);
    subject->whole = (fa_work_item){.sequence = number,
                                    .rows = queries * fa_group_size(p),
                                    .end_key = s->live_keys,
                                    .parts = 1,
                                    .kv_heads = 1};
    subject->whole.cost = fa_item_cost(plan, subject, &subject->whole);
}

void fa_keys_in_reach(const fa_subject *subject, int64_t step, int64_t *first, int64_t *end) {
    const fa_sequence *s = &subject->sequence;
    int64_t unused;
    fa_query_band(s, 0, first, &unused);
    fa_query_band(s, subject->whole.rows / fa_group_size(s->problem) - 1, &unused, end);
    *first = *first / step * step;
    *end = fa_max(*end, *first);
}

bool fa_add_item(fa_plan *plan, const fa_work_item *item) {
    if (fa_cancelled(plan->planner)) return false;
    if (plan->count == plan->capacity) {
        fa_work_item *larger = malloc(2 * (size_t)plan->count * sizeof *larger);
        if (!larger) return false;
        memcpy(larger, plan->items, (size_t)plan->count * sizeof *larger);
        if (plan->items != plan->first_items) free(plan->items);
        plan->items = larger;
        plan->capacity *= 2;
    }
    plan->items[plan->count++] = *item;
    plan->most_rows = fa_max(plan->most_rows, item->rows * item->kv_heads);
    plan->most_keys = fa_max(plan->most_keys, item->end_key - item->first_key);
    if (!item->first_row) plan->unit_keys += (double)(item->end_key - item->first_key);
    plan->most_kv_heads = (int)fa_max(plan->most_kv_heads, item->kv_heads);
    return true;
}

// The backward pass relies on this order for work items of one rank, which share no pages there.
static int by_rank(const void *left, const void *right) {
    const fa_work_item *a = left;
    const fa_work_item *b = right;
    if (a->rank != b->rank) return a->rank > b->rank ? -1 : 1;
    if (a->shared_pages != b->shared_pages) return a->shared_pages < b->shared_pages ? -1 : 1;
    if (a->shared_pages && a->first_key != b->first_key)
        return a->first_key < b->first_key ? -1 : 1;
    if (a->sequence != b->sequence) return a->sequence < b->sequence ? -1 : 1;
    if (a->first_row != b->first_row) return a->first_row < b->first_row ? -1 : 1;
    return (a->first_key > b->first_key) - (a->first_key < b->first_key);
}

// Chooses the thread count, and lists the work items of the first `sequences` sequences.
static bool cut_sequences(fa_plan *plan, int64_t sequences, bool own) {
    const fa_problem *p = plan->problem;
    bool backward = plan->pass == FA_PASS_BACKWARD;
    fa_subject subject;
    subject.own = own;
    double total = 0;
    for (int64_t number = 0; p->runner.threads > 1 && number < sequences; number++) {
        if (fa_cancelled(plan->planner)) return false;
        open_subject(&subject, plan, number);
        total += subject.whole.cost * (double)plan->units;
    }
    if (total)
        plan->threads = fa_threads_for(total * (backward ? BACKWARD_COST : 1), p->runner.threads);
    subject.share = total / plan->threads;
    for (int64_t number = 0; number < sequences; number++) {
        if (number && fa_cancelled(plan->planner)) return false;
        open_subject(&subject, plan, number);
        if (!(backward ? fa_cut_backward : fa_cut_forward)(plan, &subject)) return false;
    }
    return true;
}

bool fa_make_plan(fa_plan *plan, const fa_problem *p, const fa_kernels *kernels, fa_pass pass,
                  fa_worker *planner) {
    memset(plan, 0, offsetof(fa_plan, first_items));
    plan->problem = p;
    plan->kernels = kernels;
    plan->pass = pass;
    plan->planner = planner;
    plan->threads = 1;
    // Both passes of training make the same scores, so a lower precision serves neither.
    plan->gemm = fa_choose_gemm(p, kernels, pass == FA_PASS_FORWARD ? p->precision : FA_HIGHEST);
    plan->items = plan->first_items;
    plan->capacity = sizeof plan->first_items / sizeof *plan->items;
    int64_t entries = fa_batch_size(&p->batch);
    if (!entries || !p->heads) return true;

    bool differ = p->query_starts || entries_differ(p);
    bool each = p->query_starts || (differ && plans_each(plan));
    int64_t sequences = each ? entries : 1;
    plan->units = entries / sequences * p->kv_heads;
    if (!fa_make_mask_index(&plan->mask_index, p, pass == FA_PASS_BACKWARD, planner)) return false;
    // Where sums follow the work items, those must be the same beside any other batch entries.
    bool fixed = pass == FA_PASS_BACKWARD && fa_wants_bias_gradient(p);
    if (!cut_sequences(plan, sequences, each || !(differ || fixed))) return false;
    if (plan->count > 1) qsort(plan->items, (size_t)plan->count, sizeof *plan->items, by_rank);
    if (__builtin_mul_overflow(plan->count, plan->units, &plan->tasks)) return false;

    // Where a token's heads lie side by side, all heads of a sequence run close together.
    bool heads_together = p->query_starts || plan->most_kv_heads > 1;
    plan->wave = each && heads_together ? plan->units : plan->threads;
    if (pass == FA_PASS_BACKWARD) return fa_order_backward(plan);
    if (!plan->record_bytes) return true;
    plan->records = calloc(plan->record_bytes, 1);
    return plan->records;
}

void fa_release_plan(fa_plan *plan) {
    if (plan->items != plan->first_items) free(plan->items);
    fa_release_mask_index(&plan->mask_index);
    free(plan->records);
    free(plan->progress);
    free(plan->d_bias_copies);
}

// Units run in waves, which keeps their keys in cache, and the last wave takes the remainder.
// Within a wave the heaviest work items come first, so that threads finish together. With five
// units, two work items and waves of two, the task numbers are:
//
//              unit 0   1 | 2   3   4
//   work item 0         0   1 | 4   5   6
//   work item 1         2   3 | 7   8   9
fa_task fa_find_task(const fa_plan *plan, int64_t number) {
    FA_ASSERT(0 <= number && number < plan->tasks);
    const fa_work_item *first = plan->items;
    if (plan->count == 1 && first->kv_heads == 1 && !first->record_bytes &&
        plan->pass != FA_PASS_BACKWARD) {
        // Each unit is one task. These may be so small that the divisions below would show.
        int64_t kv_heads = plan->problem->kv_heads;
        return (fa_task){.item = first,
                         .sequence = first->sequence + number / kv_heads,
                         .kv_head = number % kv_heads,
                         .kv_heads = 1};
    }
    int64_t last_wave = fa_max(plan->units / plan->wave - 1, 0);
    int64_t wave = fa_min(number / (plan->wave * plan->count), last_wave);
    int64_t first_unit = wave * plan->wave;
    int64_t width = wave == last_wave ? plan->units - first_unit : plan->wave;
    int64_t place = number - first_unit * plan->count;
    int64_t unit = first_unit + place % width;

    int64_t kv_heads = plan->problem->kv_heads;
    int64_t entry = unit / kv_heads;
    const fa_work_item *item = &plan->items[place / width];
    fa_task task = {.item = item,
                    .sequence = item->sequence + entry,
                    .kv_head = unit % kv_heads,
                    .kv_heads = 1,
                    .spacing = width};
    if (item->kv_heads > 1) {
        bool leads = task.kv_head % item->kv_heads == 0;
        task.kv_heads = leads ? (int)fa_min(item->kv_heads, kv_heads - task.kv_head) : 0;
    }
    if (item->record_bytes) {
        int64_t index = entry * fa_blocks(kv_heads, item->kv_heads) + task.kv_head / item->kv_heads;
        task.record = plan->records + item->record + (size_t)index * item->record_bytes;
    }
    return task;
}
