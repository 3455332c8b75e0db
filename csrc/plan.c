#include "plan.h"

#include <stdlib.h>
#include <string.h>

enum {
    THREAD_COST = 700000,     // multiply-adds that take about as long as waking a thread
    PIECE_BYTES = 256 << 10,  // a piece's queries and results stay in the L2 cache
    MOST_ROWS = 512,
    FEW_CHUNK_KEYS = 512,
    LONG_CACHE = 2048,  // keys that come from memory, which the few-query kernel reads faster
    MOST_CHUNKS = 64,
    MOST_CHUNKED_ROWS = 256,  // more rows than this give threads enough to share
};

// How many threads are worth waking for `cost` multiply-adds.
static int threads_for(double cost, int most) {
    return cost >= (double)most * THREAD_COST ? most
                                              : (int)fa_max(1, (int64_t)(cost / THREAD_COST));
}

// In multiply-adds. Reading a key costs about as much as six rows do, and a weight's exponential
// as much as twelve features.
static double tile_cost(const fa_problem *p, double rows, double keys) {
    double features = (double)(p->features * (p->additive.data ? 16 : 1) + p->value_features + 12);
    return (rows + 6) * (keys + 8) * features * (p->arithmetic == FA_FLOAT64 ? 2 : 1);
}

bool fa_worth_threads(const fa_problem *p) {
    if (!p->kv_heads) return false;
    double units = (double)fa_batch_size(&p->batch) * (double)p->kv_heads;
    double rows =
        (double)(p->picked ? p->picked_count : p->queries) * (double)(p->heads / p->kv_heads);
    return threads_for(units * tile_cost(p, rows, (double)p->keys) * 3, 2) > 1;
}

static int64_t row_count(const fa_sequence *s) {
    const fa_problem *p = s->problem;
    return (p->picked ? p->picked_count : s->queries) * (p->heads / p->kv_heads);
}

// Samples a few rows' bands. Masks are not looked at.
static double piece_cost(const fa_sequence *s, const fa_piece *piece) {
    const fa_problem *p = s->problem;
    if (!(p->has_left || p->has_right) || p->picked)
        return tile_cost(p, (double)piece->rows, (double)(piece->end_key - piece->first_key));
    enum { SAMPLES = 8 };
    double keys = 0;
    for (int i = 0; i < SAMPLES; i++) {
        int64_t first, end,
            row = piece->first_row + (int64_t)((i + 0.5) / SAMPLES * (double)piece->rows);
        fa_query_band(s, row / (p->heads / p->kv_heads), &first, &end);
        keys += (double)fa_max(0, fa_min(end, piece->end_key) - fa_max(first, piece->first_key));
    }
    return tile_cost(p, (double)piece->rows, keys / SAMPLES);
}

// Batch entries share their pieces, which are planned for one without padding.
static fa_piece open_whole(const fa_plan *plan, fa_sequence *s, int64_t number) {
    const fa_problem *p = plan->problem;
    fa_open_sequence(s, p, NULL, number);
    if (!p->offsets.data) s->offset = s->keys - s->queries;
    s->live_keys = s->keys;
    fa_piece whole = {.sequence = number, .rows = row_count(s), .end_key = s->keys, .parts = 1};
    whole.cost = piece_cost(s, &whole);
    return whole;
}

static bool add_piece(fa_plan *plan, const fa_piece *piece) {
    if (plan->count == plan->capacity) {
        fa_piece *larger = malloc(2 * (size_t)plan->count * sizeof *larger);
        if (!larger) return false;
        memcpy(larger, plan->pieces, (size_t)plan->count * sizeof *larger);
        if (plan->pieces != plan->first_pieces) free(plan->pieces);
        plan->pieces = larger, plan->capacity *= 2;
    }
    plan->pieces[plan->count++] = *piece;
    plan->most_rows = fa_max(plan->most_rows, piece->rows);
    plan->most_keys = fa_max(plan->most_keys, piece->end_key - piece->first_key);
    return true;
}

// Into how many pieces to cut `steps` panels or tiles. `share` is one thread's part of the problem.
// Small pieces even out the threads' finishing times, but each packs its operands again, so they
// go under `efficient` steps only when threads would otherwise stand idle.
static int64_t count_pieces(const fa_plan *plan, double cost, double share, int64_t steps,
                            int64_t efficient, int64_t most) {
    int64_t pieces = fa_blocks(steps, most);
    if (plan->threads == 1) return pieces;
    int64_t fine = fa_min((int64_t)(16 * cost / share) + 1, steps / efficient);
    int64_t coarse = fa_min((int64_t)(3 * cost / share) + 1, steps);
    return fa_max(pieces, fa_max(fine, coarse));
}

static int64_t chunk_keys(const fa_plan *plan, const fa_piece *whole) {
    int64_t step = whole->few ? FEW_CHUNK_KEYS : 16 * plan->kernels->tile_keys;
    if (whole->rows > MOST_CHUNKED_ROWS || plan->problem->weights.data) return whole->end_key + 1;
    return step * fa_max(1, fa_blocks(whole->end_key, step * MOST_CHUNKS));
}

static bool add_chunks(fa_plan *plan, const fa_sequence *s, fa_piece piece) {
    piece.parts = (int)fa_blocks(s->keys, piece.chunk_keys);
    piece.record = plan->unit_records;
    plan->unit_records += FA_RECORD_HEADER + (size_t)piece.parts * plan->kernels->state_bytes(
                                                                       plan->problem, piece.rows);
    for (; piece.part < piece.parts; piece.part++) {
        piece.first_key = piece.part * piece.chunk_keys;
        piece.end_key = fa_min(s->keys, piece.first_key + piece.chunk_keys);
        piece.rank = piece.cost = piece_cost(s, &piece);
        if (!add_piece(plan, &piece)) return false;
    }
    return true;
}

static bool cut_forward(fa_plan *plan, const fa_sequence *s, fa_piece whole, double share) {
    const fa_problem *p = plan->problem;
    int few_rows = plan->kernels->few_rows * (s->keys >= LONG_CACHE ? 2 : 1);
    whole.few = plan->pass != FA_PASS_STATS &&
                (whole.rows <= few_rows || p->additive.data || p->weights.data);
    if (!whole.rows || (plan->pass == FA_PASS_ONLY_FEW && !whole.few)) return true;
    whole.chunk_keys = chunk_keys(plan, &whole);
    plan->chunked |= s->keys > whole.chunk_keys;

    int64_t step = whole.few ? FA_FEW_ROWS : plan->kernels->panel_rows;
    int64_t steps = fa_blocks(whole.rows, step), pieces = steps;
    if (!whole.few) {
        int64_t row_bytes = (p->features + p->value_features) * fa_type_size(p->arithmetic);
        int64_t most = fa_max(1, fa_min(PIECE_BYTES / row_bytes, MOST_ROWS) / step);
        pieces = count_pieces(plan, whole.cost, share, steps, fa_blocks(128, step), most);
    }
    for (int64_t i = 0, done = 0; i < pieces; i++) {
        fa_piece piece = whole;
        piece.first_row = done * step;
        done += steps / pieces + (i < steps % pieces);
        piece.rows = fa_min(done * step, whole.rows) - piece.first_row;
        piece.rank = piece.cost = pieces == 1 ? whole.cost : piece_cost(s, &piece);
        bool split = plan->threads > 1 && s->keys > piece.chunk_keys &&
                     piece.cost * (piece.few ? 6 : 2) > share;
        if (!(split ? add_chunks(plan, s, piece) : add_piece(plan, &piece))) return false;
    }
    return true;
}

static bool cut_backward(fa_plan *plan, const fa_sequence *s, fa_piece whole, double share) {
    const fa_problem *p = plan->problem;
    if (!whole.rows || !s->keys) return true;
    int64_t step = plan->kernels->backward_keys, steps = fa_blocks(s->keys, step);
    int64_t key_bytes = (3 * p->features + 2 * p->value_features) * fa_type_size(p->arithmetic);
    int64_t most = fa_max(1, PIECE_BYTES * 5 / 2 / key_bytes / step);
    // A broadcast bias is summed block by block, so those blocks must not depend on the threads.
    int64_t pieces = p->d_bias.data ? fa_blocks(steps, fa_min(most, 2))
                                    : count_pieces(plan, whole.cost, share, steps, 2, most);
    for (int64_t i = 0, done = 0; i < pieces; i++) {
        fa_piece piece = whole;
        piece.first_key = done * step;
        done += steps / pieces + (i < steps % pieces);
        piece.end_key = fa_min(done * step, s->keys);
        piece.part = (int)i, piece.rank = whole.cost, piece.cost = piece_cost(s, &piece);
        if (!add_piece(plan, &piece)) return false;
    }
    return true;
}

static int by_rank(const void *left, const void *right) {
    const fa_piece *a = left, *b = right;
    if (a->rank != b->rank) return a->rank > b->rank ? -1 : 1;
    if (a->sequence != b->sequence) return a->sequence < b->sequence ? -1 : 1;
    if (a->first_row != b->first_row) return a->first_row < b->first_row ? -1 : 1;
    return (a->first_key > b->first_key) - (a->first_key < b->first_key);
}

static bool units_share(const fa_problem *p, const fa_array *gradient) {
    if (!gradient->data || p->query_starts) return false;
    for (int axis = 0; axis < p->batch.axes; axis++)
        if (!gradient->batch[axis] && p->batch.sizes[axis] > 1) return true;
    return !gradient->head && p->kv_heads > 1;
}

static bool prepare_backward(fa_plan *plan) {
    const fa_problem *p = plan->problem;
    plan->chained = units_share(p, &p->dq) || units_share(p, &p->dk) || units_share(p, &p->dv) ||
                    units_share(p, &p->d_bias);
    if (plan->chained) plan->wave = 1;  // the order of tasks is then the order of additions
    plan->progress = calloc((size_t)plan->tasks + 1, sizeof *plan->progress);
    if (!plan->progress) return false;
    for (int64_t task = 0; task < plan->tasks; task++)
        atomic_init(&plan->progress[task], INT64_MAX);
    return true;
}

bool fa_make_plan(fa_plan *plan, const fa_problem *p, const fa_kernels *kernels, fa_pass pass) {
    *plan = (fa_plan){.problem = p, .kernels = kernels, .pass = pass, .threads = 1};
    plan->pieces = plan->first_pieces;
    plan->capacity = sizeof plan->first_pieces / sizeof *plan->pieces;
    int64_t entries = fa_batch_size(&p->batch), sequences = p->query_starts ? entries : 1;
    if (!entries || !p->heads) return true;
    plan->units = entries / sequences * p->kv_heads;

    fa_sequence s;
    double total = 0;
    if (p->runner.threads > 1) {
        for (int64_t i = 0; i < sequences; i++)
            total += open_whole(plan, &s, i).cost * (double)plan->units;
        plan->threads = threads_for(total * (pass == FA_PASS_BACKWARD ? 3 : 1), p->runner.threads);
    }
    for (int64_t i = 0; i < sequences; i++) {
        fa_piece whole = open_whole(plan, &s, i);
        double share = total / plan->threads;
        if (!(pass == FA_PASS_BACKWARD ? cut_backward : cut_forward)(plan, &s, whole, share))
            return false;
    }
    if (plan->count > 1) qsort(plan->pieces, (size_t)plan->count, sizeof *plan->pieces, by_rank);
    if (__builtin_mul_overflow(plan->count, plan->units, &plan->tasks)) return false;
    // Packed tokens lie head beside head, so there all heads of a sequence run close together.
    plan->wave = p->query_starts ? plan->units : plan->threads;

    if (plan->unit_records && !(plan->records = calloc((size_t)plan->units, plan->unit_records)))
        return false;
    return fa_summarize_masks(p, plan->summaries) &&
           (pass != FA_PASS_BACKWARD || prepare_backward(plan));
}

void fa_release_plan(fa_plan *plan) {
    if (plan->pieces != plan->first_pieces) free(plan->pieces);
    free(plan->summaries[0].data), free(plan->summaries[1].data);
    free(plan->records), free(plan->progress);
}

// Units run in waves, which keeps their keys in cache, and the last wave takes the remainder.
// Within a wave the heaviest pieces come first, so that threads finish together.
fa_task fa_find_task(const fa_plan *plan, int64_t number) {
    int64_t last = fa_max(plan->units / plan->wave - 1, 0);
    int64_t wave = fa_min(number / (plan->wave * plan->count), last),
            first_unit = wave * plan->wave;
    int64_t width = wave == last ? plan->units - first_unit : plan->wave;
    number -= first_unit * plan->count;
    fa_task task = {.piece = &plan->pieces[number / width],
                    .unit = first_unit + number % width,
                    .spacing = width};
    task.sequence = task.piece->sequence + task.unit / plan->problem->kv_heads;
    task.kv_head = task.unit % plan->problem->kv_heads;
    return task;
}
