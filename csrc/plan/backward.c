// The work items of a backward pass, which are blocks of keys, and the order of their additions.
//
//                 keys
//            +---+---+---+    A work item adds to dq after those to its left have passed the same
//            rows,
//    rows    | 0 | 1 | 2 |    and to dk and dv after the one above it has finished. Only a tall
//            +---+---+---+    sequence has more than one run of rows.
//            | 3 | 4 | 5 |
//            +---+---+---+
#include <stdlib.h>
#include <string.h>

#include "plan/parts.h"

static bool units_share(const fa_problem *p, const fa_array *gradient) {
    if (!gradient || !gradient->data || p->query_starts) return false;
    for (int axis = 0; axis < p->batch.axes; axis++)
        if (!gradient->batch[axis] && p->batch.sizes[axis] > 1) return true;
    return !gradient->head && p->kv_heads > 1;
}

static bool units_share_an_operand(const fa_problem *p) {
    return units_share(p, &p->dq) || units_share(p, &p->dk) || units_share(p, &p->dv);
}

bool fa_units_share_a_gradient(const fa_problem *p) {
    for (int i = 0; p->program && i < p->program->table_count; i++)
        if (fa_units_share_a_table(p, &p->program->tables[i])) return true;
    return units_share_an_operand(p) || units_share(p, fa_bias_gradient(p, 0)) ||
           units_share(p, fa_bias_gradient(p, 1));
}

// The rows of one run: whole queries, and whole tiles. It follows from the padded shape alone.
static int64_t run_rows(const fa_plan *plan, const fa_sequence *s) {
    int64_t group = fa_group_size(plan->problem);
    int64_t rows = s->queries * group;
    // A table's gradient counts on one task for each key.
    if (rows / TALL_RATIO < s->keys || fa_has_table_gradients(plan->problem->program)) return rows;
    int64_t fewest = fa_max(FEWEST_TALL_ROWS, s->keys * TALL_RATIO / 2);
    int64_t wanted = fa_max(fewest, fa_blocks(rows, MOST_ROW_CUTS));
    return fa_round_up(wanted, group * plan->kernels->backward_rows);
}

// Into how many blocks to cut `tiles` tiles of keys, each of which has `runs` runs of rows.
static int64_t count_blocks(const fa_plan *plan, const fa_subject *subject, int64_t tiles,
                            int64_t runs) {
    const fa_problem *p = plan->problem;
    int64_t key_bytes = (3 * p->features + 2 * p->value_features) * fa_type_size(p->arithmetic);
    int64_t most_tiles =
        fa_max(1, BACKWARD_ITEM_BYTES / key_bytes / plan->gemm.entry->backward_keys);
    // These gradients are summed block by block, so their blocks must not depend on the threads.
    if (fa_wants_bias_gradient(p) || fa_has_table_gradients(p->program) ||
        (p->dq.data && p->dq.type != p->arithmetic))
        return fa_blocks(tiles, fa_min(most_tiles, fa_max(BIAS_BLOCKS, tiles / FIXED_ITEMS)));
    int64_t fewest = fa_blocks(tiles, most_tiles);
    if (plan->threads == 1) return fewest;
    double shares = subject->whole.cost / subject->share / (double)runs;
    int64_t fine = fa_min((int64_t)(FINE_ITEMS * shares) + 1, tiles / EFFICIENT_BLOCKS);
    int64_t coarse = fa_min((int64_t)(COARSE_ITEMS * shares) + 1, tiles);
    return fa_max(fewest, fa_max(fine, coarse));
}

bool fa_cut_backward(fa_plan *plan, const fa_subject *subject) {
    const fa_work_item *whole = &subject->whole;
    if (!whole->rows || !whole->end_key) return true;
    int64_t rows = run_rows(plan, &subject->sequence);
    int64_t tile_keys = plan->gemm.entry->backward_keys;
    int64_t first_key = 0;
    int64_t end_key = whole->end_key;
    if (subject->own) fa_keys_in_reach(subject, tile_keys, &first_key, &end_key);
    int64_t tiles = fa_blocks(end_key - first_key, tile_keys);
    if (!tiles) return true;

    fa_work_item item = *whole;
    int64_t runs = fa_blocks(whole->rows, rows);
    item.parts = count_blocks(plan, subject, tiles, runs);
    if (item.parts > MOST_SEQUENCE_ITEMS / runs) return false;
    item.rank = whole->cost;  // one rank keeps a sequence's work items together, and in order
    for (item.first_row = 0; item.first_row < whole->rows; item.first_row += rows) {
        item.rows = fa_min(rows, whole->rows - item.first_row);
        item.end_key = first_key;
        for (item.part = 0; item.part < item.parts; item.part++) {
            int64_t keys = fa_even_part(tiles, item.parts, item.part) * tile_keys;
            item.first_key = item.end_key;
            item.end_key = fa_min(item.first_key + keys, end_key);
            item.cost = fa_item_cost(plan, subject, &item);
            if (!fa_add_item(plan, &item)) return false;
        }
    }
    return true;
}

// The size of d_bias if its elements fill one block of memory from `data` on, and otherwise 0.
static size_t dense_bias_bytes(const fa_problem *p) {
    const fa_array *d_bias = &p->d_bias;
    ptrdiff_t strides[FA_MAX_AXES + 3] = {d_bias->head, d_bias->row, d_bias->column};
    int64_t sizes[FA_MAX_AXES + 3] = {p->heads, p->queries, p->keys};
    memcpy(strides + 3, d_bias->batch, sizeof d_bias->batch);
    memcpy(sizes + 3, p->batch.sizes, sizeof p->batch.sizes);
    ptrdiff_t filled = fa_type_size(d_bias->type);
    ptrdiff_t reach = filled;
    for (int axis = 0; axis < p->batch.axes + 3; axis++) {
        if (strides[axis] < 0) return 0;
        if (strides[axis]) filled *= sizes[axis];
        reach += strides[axis] * (sizes[axis] - 1);
    }
    return filled == reach ? (size_t)reach : 0;
}

// Short tasks that wait for each other stall whenever one thread loses its CPU. So batch entries
// that share nothing but a small bias go in runs, which are independent.
static bool plan_runs(fa_plan *plan) {
    const fa_problem *p = plan->problem;
    if (!plan->tasks || !units_share(p, &p->d_bias) || units_share_an_operand(p)) return true;
    int64_t bytes = (int64_t)dense_bias_bytes(p);
    if (!bytes) return true;
    int64_t entries = fa_batch_size(&p->batch);
    int64_t most = fa_min(MOST_RUNS, MOST_COPIED_BYTES / bytes);
    int64_t runs = fa_min(entries / FEWEST_RUN_ENTRIES, most);
    if (runs < FEWEST_RUNS) return true;
    plan->run_tasks = fa_blocks(entries, runs) * (plan->tasks / entries);
    plan->runs = fa_blocks(plan->tasks, plan->run_tasks);
    plan->d_bias_bytes = (size_t)bytes;
    plan->d_bias_copies = calloc((size_t)plan->runs, plan->d_bias_bytes);
    return plan->d_bias_copies;
}

static void add_copies(char *to, const char *copies, size_t spacing, int64_t count, bool doubles) {
    double total;
    float single;
    memcpy(doubles ? (void *)&total : &single, to, doubles ? sizeof total : sizeof single);
    if (!doubles) total = single;
    for (int64_t i = 0; i < count; i++, copies += spacing)
        total += doubles ? *(const double *)copies : *(const float *)copies;
    single = (float)total;
    memcpy(to, doubles ? (void *)&total : &single, doubles ? sizeof total : sizeof single);
}

void fa_join_runs(const fa_plan *plan) {
    const fa_array *d_bias = &plan->problem->d_bias;
    for (size_t at = 0; at < plan->d_bias_bytes; at += (size_t)fa_type_size(d_bias->type))
        add_copies(d_bias->data + at, plan->d_bias_copies + at, plan->d_bias_bytes, plan->runs,
                   d_bias->type == FA_FLOAT64);
}

bool fa_order_backward(fa_plan *plan) {
    plan->chained = fa_units_share_a_gradient(plan->problem);
    if (plan->chained) plan->wave = 1;  // the order of tasks is then the order of additions
    plan->runs = plan->tasks;
    plan->run_tasks = 1;
    if (!plan_runs(plan)) return false;
    plan->progress = calloc((size_t)plan->tasks + 1, sizeof *plan->progress);
    if (!plan->progress) return false;
    for (int64_t task = 0; task < plan->tasks; task++)
        atomic_init(&plan->progress[task], INT64_MAX);
    return true;
}
