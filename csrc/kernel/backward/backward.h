// A backward task owns a block of keys with their dk and dv. It recomputes the weights tile by
// tile, in five products, and adds to dq in the order of the keys, which fixes every bit.
#ifndef FASTATTN_KERNEL_BACKWARD_BACKWARD_H
#define FASTATTN_KERNEL_BACKWARD_BACKWARD_H

#include "kernel/backward/tile_gradients.h"
#include "kernel/mask/tile_iterator.h"

static void prefetch_block(gradient_space *g, int64_t first_row) {
    const fa_problem *p = g->problem;
    const fa_array *arrays[] = {&p->dq, &p->q, &p->d_out, &p->out};
    g->prefetch.count = 0;
    for (int i = 0; first_row >= 0 && i < 4; i++)
        if (arrays[i]->data)
            prefetch_rows(&g->prefetch, arrays[i], &g->sequence, g->task.kv_head, first_row,
                          BACKWARD_ROWS, 0, i < 2 ? p->features : p->value_features);
}

// The sums for dq go on from what earlier keys have left there, so that the size of a block of keys
// changes no bit. A dq of a wider type cannot be carried in scratch, and is added to instead.
static void load_dq(gradient_space *g, const matrix *dq, const ptrdiff_t *offsets) {
    if (dq->type == REAL_TYPE)
        pack(by_rows(g->dq, g->key_stride), dq, offsets, g->row_count);
    else
        memset(g->dq, 0, sizeof(real) * (size_t)g->row_count * (size_t)g->key_stride);
    sums_from_rows(&g->gemm, g->dq, g->row_count, dq->columns);
}

static void store_dq(gradient_space *g, const matrix *dq, const ptrdiff_t *offsets) {
    sums_to_rows(&g->gemm, g->dq, g->row_count, dq->columns);
    if (dq->type == REAL_TYPE) {
        unpack(dq, offsets, g->row_count, g->dq, g->key_stride, NULL);
        return;
    }
    for (int r = 0; r < g->row_count; r++)
        add_row(dq->type, (char *)dq->data + offsets[r], dq->column,
                g->dq + (ptrdiff_t)r * g->key_stride, dq->columns, 1);
}

// Whether a Mask has short runs that move with the query, as a neighbourhood's do. Each panel then
// needs so few of the block's keys that it is worth a tile of its own.
static bool panels_differ(const gradient_space *g, const fa_band *band) {
    bool has_panels = (int)BACKWARD_ROWS > (int)PANEL_ROWS && g->row_count > PANEL_ROWS;
    if (!band->gaps || !has_panels) return false;
    const fa_row *top = &g->rows[0];
    const fa_row *bottom = &g->rows[g->row_count - 1];
    int64_t limit = top->first + BACKWARD_ROWS;
    bool moves =
        bottom->first - top->first >= PANEL_ROWS || top->first - bottom->first >= PANEL_ROWS;
    return moves && fa_next_hidden(top->runs, top->first, limit) < limit;
}

// One block of rows against the task's keys. `next_row` starts the block to prefetch, or is
// negative. False if cancelled.
static bool backward_rows(gradient_space *g, int64_t first_row, int64_t next_row) {
    const fa_problem *p = g->problem;
    fa_band band =
        fa_describe_rows(&g->sequence, g->task.kv_head, first_row, g->row_count, g->rows);
    if (band.first >= g->end_key || band.end <= g->first_key) return true;
    if (fa_cancelled(g->worker)) return false;
    tile_iterator tiles =
        iterate_tiles(&g->sequence, g->rows, g->row_count, &band, BACKWARD_ROWS, g->first_key,
                      g->end_key, g->plan->gemm.entry->backward_keys);
    if (next_key(&tiles) >= g->end_key) return true;
    load_rows(g);
    prefetch_block(g, next_row);
    bool shares = p->dq.data || fa_wants_bias_gradient(p) || fa_has_table_gradients(p->program);
    if (shares && !wait_for_earlier(&g->order, g->task.item->part, g->rows[0].query)) return false;

    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix dq = {0};
    if (p->dq.data) {
        dq = queries_of(&p->dq, &g->sequence, p->features);
        find_rows(offsets, &p->dq, g->rows, g->row_count);
        load_dq(g, &dq, offsets);
    }
    tile panel = {.sequence = &g->sequence,
                  .band = &band,
                  .key_step = key_step_of(g->plan->gemm.entry),
                  .is_exact = true,
                  .rows_across = true,
                  .stride = BACKWARD_ROWS,
                  .scores = g->weights,
                  .bias = g->bias,
                  .spare = g->spare,
                  .cap_slopes = g->cap_slopes,
                  .program = &g->program.forward};
    int step = panels_differ(g, &band) ? PANEL_ROWS : BACKWARD_ROWS;
    while (next_tile(&tiles)) {
        for (int row = 0; row < g->row_count; row += step) {
            panel.rows = g->rows + row;
            panel.row_count = (int)fa_min(step, g->row_count - row);
            tile t;
            for (int64_t from = tiles.first; open_part(&t, &panel, &from, tiles.end);)
                backward_tile(g, &t);
        }
    }
    if (p->dq.data) store_dq(g, &dq, offsets);
    return true;
}

static void add_to_keys(const gradient_space *g, const fa_array *gradient, const real *sums,
                        int columns, real factor) {
    if (!gradient->data) return;
    char *to = fa_by_key(gradient, &g->sequence, g->task.kv_head);
    for (int64_t key = g->first_key; key < g->end_key; key++, sums += padded(columns))
        add_row(gradient->type, to + key * gradient->row, gradient->column, sums, columns, factor);
}

// The first row of the last block before row `end` that may see the task's keys. Negative if the
// work item has none.
static int64_t block_before(const gradient_space *g, int64_t end) {
    int64_t group = g->problem->heads / g->problem->kv_heads;
    int64_t queries = fa_queries_before(&g->sequence, g->task.kv_head, g->first_key, g->end_key,
                                        fa_blocks(end, group));
    int64_t first = fa_round_up(fa_min(queries * group, end), BACKWARD_ROWS) - BACKWARD_ROWS;
    return first >= g->task.item->first_row ? first : -1;
}

// Rows go from last to first: under a causal mask every block of keys starts at the last row.
static void backward_keys(gradient_space *g) {
    const fa_problem *p = g->problem;
    const fa_work_item *item = g->task.item;
    FA_ASSERT(item->first_row % BACKWARD_ROWS == 0 &&
              g->first_key % g->plan->gemm.entry->backward_keys == 0);
    int64_t group = p->heads / p->kv_heads;
    int64_t end_row = item->first_row + item->rows;
    load_keys(g);
    for (int64_t first = block_before(g, end_row), next; first >= 0; first = next) {
        g->row_count = (int)fa_min(BACKWARD_ROWS, end_row - first);
        publish_progress(&g->order, fa_blocks(first + g->row_count, group));
        next = block_before(g, first);
        if (!backward_rows(g, first, next)) return;
    }
    publish_progress(&g->order, 0);

    // The work item above has the same keys, and the sums of a bias may be shared by those between.
    bool has_sums = g->d_bias[0].data || g->d_bias[1].data || fa_has_table_gradients(p->program);
    int64_t earlier = item->first_row ? item->parts : has_sums ? item->part : 0;
    if (!wait_for_earlier(&g->order, earlier, ALL_DONE)) return;
    add_to_keys(g, &p->dk, g->dk, (int)p->features, 1);
    add_to_keys(g, &p->dv, g->dv, (int)p->value_features, (real)(1 / (1 - p->dropout)));
    for (int part = 0; part < 2; part++)
        flush_bias_sums(&g->d_bias[part], &g->sequence, g->task.kv_head, part);
    for (int i = 0; p->program && i < p->program->table_count; i++)
        flush_table_gradient(&g->program.tables[i], &p->program->tables[i], &g->sequence,
                             g->task.kv_head, g->first_key, g->end_key - g->first_key);
}

// A sink's gradient is minus the sum over rows of its weight times delta. One task does them all.
static void backward_sinks(gradient_space *g) {
    const fa_problem *p = g->problem;
    fa_sequence *s = &g->sequence;
    for (int64_t number = 0; number < fa_batch_size(&p->batch); number++) {
        fa_open_sequence(s, p, NULL, number);
        for (int64_t head = 0; head < p->heads; head++) {
            vec sink = splat(read_by_head(&p->sinks, s, &(fa_row){.head = head}));
            double total = 0;
            for (int64_t first = 0; first < s->queries; first += BACKWARD_ROWS) {
                if (fa_cancelled(g->worker)) return;
                g->row_count = (int)fa_min(BACKWARD_ROWS, s->queries - first);
                for (int r = 0; r < g->row_count; r++)
                    g->rows[r] = (fa_row){.query = first + r, .head = head};
                load_row_sums(g);
                for (int r = 0; r < g->row_count; r++)
                    if (g->inverse_sum[r] != 0)
                        total -=
                            exp_neg(sink - splat(g->max[r]))[0] * g->inverse_sum[r] * g->delta[r];
            }
            char *to = fa_entry(&p->d_sinks, &p->batch, s->index) + head * p->d_sinks.head;
            add_number(p->d_sinks.type, to, total);
        }
    }
}

static void backward_task(gradient_space *g, int64_t number) {
    g->task = fa_find_task(g->plan, number);
    join_reduction(&g->order, number, &g->task);
    fa_open_sequence(&g->sequence, g->problem, &g->plan->mask_index, g->task.sequence);
    g->first_key = g->task.item->first_key;
    g->end_key = fa_min(g->task.item->end_key, g->sequence.live_keys);
    if (g->first_key < g->end_key) backward_keys(g);
    publish_progress(&g->order, ALL_DONE);
}

// A worker claims a run of tasks, which is usually one. The sinks' claim is long, so it is first.
static void backward(fa_worker *worker) {
    const fa_plan *plan = worker->job->context;
    gradient_space g = {.worker = worker, .plan = plan, .problem = plan->problem};
    g.order = (ordered_reduction){.worker = worker, .plan = plan};
    lay_out_backward(&g, plan, worker->scratch);
    fa_problem with_copy;
    if (plan->d_bias_copies) {
        with_copy = *plan->problem;
        g.problem = &with_copy;
    }
    for (int64_t claimed; (claimed = fa_claim(worker)) >= 0;) {
        int64_t run = claimed - (worker->job->tasks - plan->runs);
        if (run < 0) {
            backward_sinks(&g);
            continue;
        }
        if (plan->d_bias_copies)
            with_copy.d_bias.data = plan->d_bias_copies + (size_t)run * plan->d_bias_bytes;
        int64_t end = fa_min((run + 1) * plan->run_tasks, plan->tasks);
        for (int64_t number = run * plan->run_tasks; number < end && !fa_cancelled(worker);
             number++)
            backward_task(&g, number);
    }
}

#endif
