// A forward task: rows of one KV head, against its keys or one chunk of them.
#ifndef FASTATTN_KERNEL_FORWARD_H
#define FASTATTN_KERNEL_FORWARD_H

#include "few.h"
#include "many.h"
#include "weights.h"

static size_t lay_out_forward(workspace *w, const fa_plan *plan, char *scratch) {
    const fa_problem *p = plan->problem;
    arena a = {scratch, 0};
    int64_t panels = fa_blocks(fa_max(plan->most_rows, FA_FEW_ROWS + 1), PANEL_ROWS);
    int64_t few_rows = fa_round_up(fa_min(plan->most_rows, MOST_TILE_ROWS), CODED_PASS_ROWS);
    lay_out_few(&w->few, p, few_rows, &a);
    int64_t tile_size = fa_max(TILE_KEYS * PANEL_ROWS, (few_rows + 1) * FA_FEW_KEYS);
    size_t keys_size = packed_size((int)fa_max(TILE_KEYS, FA_FEW_KEYS), p->features);
    size_t values_size = (size_t)fa_max((int64_t)blocks_size(TILE_KEYS, p->value_features),
                                        (int64_t)packed_size(FA_FEW_KEYS, p->value_features));
    w->rows = TAKE(&a, fa_row, plan->most_rows);
    w->bands = TAKE(&a, fa_band, panels);
    w->started = TAKE(&a, bool, panels);
    w->scores = TAKE(&a, real, tile_size);
    w->queries = TAKE(&a, real, panels * panel_size(p->features));
    w->states[0] = take(&a, state_bytes(p, plan->most_rows));
    w->values = TAKE(&a, real, values_size);
    w->keys = TAKE(&a, real, keys_size);
    w->bias = TAKE(&a, real, tile_size);
    w->spare = TAKE(&a, real, tile_size);
    w->line = TAKE(&a, real, padded(p->value_features));
    w->states[1] = take(&a, plan->chunked ? state_bytes(p, plan->most_rows) : 0);
    w->kept = take(&a, kept_bytes(plan));
    lay_out_products(&w->products, plan, &a);
    return a.used;
}

static size_t forward_scratch(const fa_plan *plan) {
    workspace w;
    return lay_out_forward(&w, plan, NULL);
}

// The rows that share a band: a panel of the many-query kernel, or all of the other's.
INLINE int panel_rows(const workspace *w) {
    return w->now->task.piece->few ? w->row_count : PANEL_ROWS;
}

static void attend_once(workspace *w, state s, int64_t first, int64_t end) {
    int step = panel_rows(w);
    int panels = (int)fa_blocks(w->row_count, step);
    clear_state(w, s);
    memset(w->started, 0, (size_t)panels);
    (w->now->task.piece->few ? attend_few : attend_many)(w, s, first & -2, end);
    for (int panel = 0; panel < panels; panel++) {
        size_t size = (size_t)fa_min(step, w->row_count - panel * step) * (size_t)w->out_stride;
        if (!w->started[panel])
            memset(s.out + (ptrdiff_t)panel * step * w->out_stride, 0, size * sizeof(real));
    }
}

// The state of the piece's rows over the keys first..end alone.
//
// Clean inputs pay for one look at the result. If that is not finite, a hidden value may be the
// cause, and the worker is careful from then on: other pieces are likely to be padded alike, and
// care changes no bit of a finite result.
static void attend(workspace *w, state s, int64_t first, int64_t end) {
    attend_once(w, s, first, end);
    if (w->careful || !fa_may_hide(w->problem)) return;
    if (all_finite(s.out, (ptrdiff_t)w->row_count * w->out_stride)) return;
    w->careful = true;
    attend_once(w, s, first, end);
}

// Finds the piece's rows, and the keys that any of them can see.
static void describe_piece(workspace *w, int64_t *first, int64_t *end) {
    const fa_task *task = &w->now->task;
    const fa_piece *piece = task->piece;
    w->kv_heads = task->kv_heads;
    w->head_rows = (int)piece->rows;
    w->row_count = w->kv_heads * w->head_rows;
    FA_ASSERT(w->kv_heads == 1 || piece->few);
    int step = panel_rows(w);
    *first = piece->end_key;
    *end = 0;
    for (int row = 0; row < w->head_rows; row += step) {
        fa_band *band = &w->bands[row / step];
        *band = fa_describe_rows(&w->now->sequence, task->kv_head, piece->first_row + row,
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
    *first = fa_max(*first, piece->first_key);
    *end = fa_min(*end, piece->end_key);
}

// Leaves one chunk's state in its record. The task that finishes last merges them all, in order.
static bool join_chunks(workspace *w, state total) {
    const fa_task *task = &w->now->task;
    char *record = task->record;
    char *states = record + FA_RECORD_HEADER;
    size_t size = state_bytes(w->problem, w->row_count);
    memcpy(states + (size_t)task->piece->part * size, w->states[0], size);
    if (atomic_fetch_add((atomic_int *)record, 1) + 1 < task->piece->parts) return false;
    memcpy(w->states[0], states, size);
    for (int part = 1; part < task->piece->parts; part++)
        merge_states(w, total, state_at(states + (size_t)part * size, w->row_count));
    return true;
}

static void run_piece(workspace *w) {
    const fa_piece *piece = w->now->task.piece;
    int64_t first, end;
    describe_piece(w, &first, &end);
    (piece->few ? start_few : start_many)(w);

    state total = state_at(w->states[0], w->row_count);
    if (w->problem->weights.data) {
        clear_state(w, total);
        write_weights(w, total, first, end);
        return;
    }
    int64_t stop = piece->first_key + piece->chunk_keys;
    attend(w, total, first, fa_min(stop, end));
    for (; stop < end; stop += piece->chunk_keys) {
        if (stop + piece->chunk_keys <= first) continue;
        state part = state_at(w->states[1], w->row_count);
        attend(w, part, fa_max(stop, first), fa_min(stop + piece->chunk_keys, end));
        merge_states(w, total, part);
    }
    if (piece->parts > 1 && !join_chunks(w, total)) return;
    write_results(w, total);
}

// Claims a task, and describes it in `a`. NULL when none is left.
static const assignment *claim(assignment *a, fa_worker *worker) {
    const fa_plan *plan = worker->job->context;
    do {
        a->number = fa_claim(worker);
        if (a->number < 0) return NULL;
        a->task = fa_find_task(plan, a->number);
    } while (!a->task.kv_heads);
    fa_open_sequence(&a->sequence, plan->problem, &plan->survey, a->task.sequence);
    a->source = source_of(&a->sequence, a->task.kv_head);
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
    w.problem = p;
    w.out_stride = padded(p->value_features);
    w.wishes.count = 0;
    w.wishes.hurry = 0;
    w.careful = false;
    double units = (double)(p->key_starts ? 1 : fa_batch_size(&p->batch)) * (double)p->kv_heads;
    double keys = (double)plan->units * plan->unit_keys;
    double elements = (units * (double)p->queries + keys) * (double)p->features;
    double bytes = keys * (double)(p->features + p->value_features) * sizeof(real);
    w.looks_ahead = elements > CACHED_ELEMENTS;
    w.from_memory = bytes > UNCACHED_BYTES;
    int64_t last_early = plan->tasks - LATE_TASKS * plan->most_kv_heads * (plan->threads - 1);
    assignment slots[2];
    w.now = claim(slots, worker);
    while (w.now) {
        assignment *other = w.now == slots ? slots + 1 : slots;
        w.next = w.now->number < last_early ? claim(other, worker) : NULL;
        run_piece(&w);
        w.now = w.next ? w.next : claim(other, worker);
    }
}

#endif
