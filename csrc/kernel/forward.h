// A forward task: rows of one KV head, or in decode of several, against their keys or one KV split.
#ifndef FASTATTN_KERNEL_FORWARD_H
#define FASTATTN_KERNEL_FORWARD_H

#include "kernel/decode/attention_map.h"
#include "kernel/decode/decode.h"
#include "kernel/prefill/prefill.h"
#include "kernel/softmax/results.h"

static size_t lay_out_forward(workspace *w, const fa_plan *plan, char *scratch) {
    const fa_problem *p = plan->problem;
    arena a = {scratch, 0};
    int64_t panels = fa_blocks(fa_max(plan->most_rows, FA_DECODE_ROWS + 1), PANEL_ROWS);
    int64_t decode_rows = fa_round_up(fa_min(plan->most_rows, MOST_TILE_ROWS), QUANTIZED_PASS_ROWS);
    lay_out_decode(&w->decode, p, decode_rows, &a);
    const fa_gemm *entry = plan->gemm.entry;
    int tile_keys = (int)fa_max(entry->tile_keys, TILE_KEYS);
    int64_t tile_size = fa_max(tile_keys * PANEL_ROWS, (decode_rows + 1) * FA_DECODE_KEYS);
    w->rows = TAKE(&a, fa_row, plan->most_rows);
    w->bands = TAKE(&a, fa_band, panels);
    w->started = TAKE(&a, bool, panels);
    w->scores = TAKE(&a, real, tile_size);
    // The float entry and the decode kernel use the operands' memory too.
    w->panels =
        take_operand(&a, entry, PANELS, panels * PANEL_ROWS, p->features,
                     float_operand_size(PANELS, (int)fa_max(panels * PANEL_ROWS, decode_rows + 1),
                                        (int)p->features));
    w->states[0] = take(&a, state_bytes(p, plan->most_rows));
    size_t values_size = (size_t)fa_max((int64_t)blocks_size(tile_keys, p->value_features),
                                        (int64_t)packed_size(FA_DECODE_KEYS, p->value_features));
    w->packed_values =
        take_operand(&a, entry, SUMMED_TOKENS, tile_keys, p->value_features, values_size);
    w->packed_keys = take_operand(&a, entry, SCORED_TOKENS, tile_keys, p->features,
                                  packed_size((int)fa_max(tile_keys, FA_DECODE_KEYS), p->features));
    w->queries = w->panels.memory;
    w->values = w->packed_values.memory;
    w->keys = w->packed_keys.memory;
    w->gemm = take_context(&a, entry, p, &w->prefetch);
    w->bias = TAKE(&a, real, tile_size);
    w->spare = TAKE(&a, real, tile_size);
    w->value_row = TAKE(&a, real, padded(p->value_features));
    w->states[1] = take(&a, plan->has_splits ? state_bytes(p, plan->most_rows) : 0);
    w->saved = take(&a, saved_bytes(plan));
    w->program = lay_out_program(&a, p->program, 0);
    lay_out_quantized(&w->integers, plan, &a);
    return a.used;
}

static size_t forward_scratch(const fa_plan *plan) {
    workspace w;
    return lay_out_forward(&w, plan, NULL);
}

// The rows that share a band: a panel in prefill, and all of them in decode.
INLINE int panel_rows(const workspace *w) {
    return w->now->task.item->decode ? w->row_count : PANEL_ROWS;
}

static void attend_once(workspace *w, state s, int64_t first, int64_t end) {
    int step = panel_rows(w);
    int panels = (int)fa_blocks(w->row_count, step);
    clear_state(s, w->row_count);
    memset(w->started, 0, (size_t)panels);
    (w->now->task.item->decode ? run_decode : run_prefill)(w, s, first, end);
    for (int panel = 0; panel < panels; panel++) {
        size_t size = (size_t)fa_min(step, w->row_count - panel * step) * (size_t)w->out_stride;
        if (!w->started[panel])
            memset(s.out + (ptrdiff_t)panel * step * w->out_stride, 0, size * sizeof(real));
    }
}

// The state of the work item's rows over the keys first..end alone.
//
// Clean inputs pay for one look at the result. If that is not finite, a hidden value may be the
// cause, and the worker stays in NaN-safe mode from then on: other work items are likely to be
// padded alike, and that mode changes no bit of a finite result.
static void attend(workspace *w, state s, int64_t first, int64_t end) {
    attend_once(w, s, first, end);
    if (w->nan_safe || !fa_may_hide(w->problem)) return;
    if (all_finite(s.out, (ptrdiff_t)w->row_count * w->out_stride)) return;
    w->nan_safe = true;
    attend_once(w, s, first, end);
}

// Finds the work item's rows, and the keys that any of them can see.
static void describe_item(workspace *w, int64_t *first, int64_t *end) {
    const fa_task *task = &w->now->task;
    const fa_work_item *item = task->item;
    w->kv_heads = task->kv_heads;
    w->head_rows = (int)item->rows;
    w->row_count = w->kv_heads * w->head_rows;
    FA_ASSERT(w->kv_heads == 1 || item->decode);
    int step = panel_rows(w);
    *first = item->end_key;
    *end = 0;
    for (int row = 0; row < w->head_rows; row += step) {
        fa_band *band = &w->bands[row / step];
        *band = fa_describe_rows(&w->now->sequence, task->kv_head, item->first_row + row,
                                 (int)fa_min(step, w->head_rows - row), w->rows + row);
        if (band->first >= band->end) continue;
        *first = fa_min(*first, band->first);
        *end = fa_max(*end, band->end);
    }
    // KV heads share a task only if their rows see the same keys.
    for (int row = w->head_rows; row < w->row_count; row++) {
        w->rows[row] = w->rows[row - w->head_rows];
        w->rows[row].head += w->problem->heads / w->problem->kv_heads;
    }
    *first = fa_max(*first, item->first_key);
    *end = fa_min(*end, item->end_key);
}

// Leaves one KV split's state in its record. The task that finishes last merges them all, in order.
static bool join_splits(workspace *w, state total) {
    const fa_task *task = &w->now->task;
    char *record = task->record;
    char *states = record + FA_RECORD_HEADER;
    size_t size = state_bytes(w->problem, w->row_count);
    memcpy(states + (size_t)task->item->part * size, w->states[0], size);
    if (atomic_fetch_add((atomic_int *)record, 1) + 1 < task->item->parts) return false;
    memcpy(w->states[0], states, size);
    for (int part = 1; part < task->item->parts; part++)
        merge_states(total, state_at(states + (size_t)part * size, w->problem, w->row_count),
                     w->row_count);
    return true;
}

static void run_item(workspace *w) {
    const fa_work_item *item = w->now->task.item;
    int64_t first, end;
    describe_item(w, &first, &end);
    (item->decode ? start_decode : start_prefill)(w);

    state total = state_at(w->states[0], w->problem, w->row_count);
    if (w->problem->weights.data) {
        clear_state(total, w->row_count);
        write_weights(w, total, first, end);
        return;
    }
    int64_t stop = item->first_key + item->split_keys;
    attend(w, total, first, fa_min(stop, end));
    for (; stop < end; stop += item->split_keys) {
        if (stop + item->split_keys <= first) continue;
        state part = state_at(w->states[1], w->problem, w->row_count);
        attend(w, part, fa_max(stop, first), fa_min(stop + item->split_keys, end));
        merge_states(total, part, w->row_count);
    }
    if (item->parts > 1 && !join_splits(w, total)) return;
    write_results(w, total);
}

// Claims a task, and describes it in `a`. NULL when none is left.
static const claimed_task *claim(claimed_task *a, fa_worker *worker) {
    const fa_plan *plan = worker->job->context;
    do {
        a->number = fa_claim(worker);
        if (a->number < 0) return NULL;
        a->task = fa_find_task(plan, a->number);
    } while (!a->task.kv_heads);
    fa_open_sequence(&a->sequence, plan->problem, &plan->mask_index, a->task.sequence);
    a->kv = kv_view_of(&a->sequence, a->task.kv_head);
    return a;
}

// A worker claims its next task early, to prefetch for it, except near the end, where that would
// leave other threads idle.
static void forward(fa_worker *worker) {
    const fa_plan *plan = worker->job->context;
    const fa_problem *p = plan->problem;
    workspace w;
    lay_out_forward(&w, plan, worker->scratch);
    w.worker = worker;
    w.plan = plan;
    w.problem = p;
    w.out_stride = padded(p->value_features);
    w.prefetch.count = 0;
    w.prefetch.rate = 0;
    w.nan_safe = false;
    double units = (double)(p->key_starts ? 1 : fa_batch_size(&p->batch)) * (double)p->kv_heads;
    double keys = (double)plan->units * plan->unit_keys;
    double elements = (units * (double)p->queries + keys) * (double)p->features;
    double bytes = keys * (double)(p->features + p->value_features) * sizeof(real);
    w.looks_ahead = elements > CACHED_ELEMENTS;
    w.from_memory = bytes > UNCACHED_BYTES;
    int64_t last_early = plan->tasks - LATE_TASKS * plan->most_kv_heads * (plan->threads - 1);
    claimed_task slots[2];
    w.now = claim(slots, worker);
    while (w.now) {
        claimed_task *other = w.now == slots ? slots + 1 : slots;
        w.next = w.now->number < last_early ? claim(other, worker) : NULL;
        run_item(&w);
        w.now = w.next ? w.next : claim(other, worker);
    }
}

#endif
