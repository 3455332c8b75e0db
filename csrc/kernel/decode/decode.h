// The decode kernel, whose work is to read the keys and values. Each is read once for all the
// rows, where it lies if that is possible. Keys lie across the lanes of a tile:
//
//   queries   [row][padded features], scaled
//   scores    [row][key]                        a tile; its scores become its weights
//   sums      [row][padded value features]      the tile's weighted values
#ifndef FASTATTN_KERNEL_DECODE_DECODE_H
#define FASTATTN_KERNEL_DECODE_DECODE_H

#include "kernel/decode/additive.h"
#include "kernel/decode/gemv_table.h"
#include "kernel/decode/lookahead.h"
#include "kernel/softmax/dropout.h"
#include "kernel/softmax/nan_safe.h"

// One row alone outruns main memory, until the CPU drops its prefetches and it stalls. Computing it
// as two keeps a pace that memory can follow, and changes no bit.
INLINE int computed_rows(const workspace *w) {
    bool is_far = reads_memory(w, &w->now->kv, w->now->task.item->first_key);
    bool outruns = is_far && VECTOR_BYTES > 16 && w->problem->k.type == REAL_TYPE;
    return w->head_rows == 1 && outruns ? 2 : w->head_rows;
}

// What the products tell the prefetch cursor for each token of one side.
INLINE int64_t work_of_token(const workspace *w, side which) {
    bool narrow = w->decode.sides[which] == NARROW;
    int passes = narrow ? w->head_rows : count_passes(w->decode.pass_rows);
    int64_t bytes = padded(w->now->kv.sides[which].columns) * (int64_t)sizeof(real);
    return w->kv_heads * passes * bytes;
}

// Sets the work item's rate of prefetching, and whether it goes in stages. Neither changes a bit.
static void plan_reading(workspace *w) {
    const fa_problem *p = w->problem;
    decode_space *decode = &w->decode;
    decode->pass_rows = computed_rows(w);
    for (side which = KEYS; which <= VALUES; which++) {
        decode->sides[which] = decode->preferred[which];
        if (decode->sides[which] != HEAD_MINOR) continue;
        head_minor_args heads = heads_of(w, which, 0, 0);
        if (!suits_heads(&heads)) decode->sides[which] = COPIED;
    }
    decode->ahead_first = 0;
    decode->ahead_end = 0;
    decode->key_work = work_of_token(w, KEYS);
    decode->value_work = work_of_token(w, VALUES);
    int64_t key_bytes = w->kv_heads * p->features * fa_type_size(p->k.type);
    int64_t value_bytes = w->kv_heads * p->value_features * fa_type_size(p->v.type);
    bool lone_row =
        w->head_rows == 1 && !w->from_memory && p->paging.quantization == FA_UNQUANTIZED;
    decode->watched_bytes = lone_row ? key_bytes + value_bytes : 0;
    decode->streams_unaided = !w->from_memory && !p->paging.lists && p->k.row == key_bytes &&
                              p->v.row == value_bytes &&
                              key_bytes + value_bytes <= UNFETCHED_TOKEN_VECTORS * VECTOR_BYTES;
    decode->stage_keys = 0;
    if (p->paging.quantization != FA_UNQUANTIZED) {
        int64_t passes = fa_blocks(w->row_count, QUANTIZED_PASS_ROWS);
        decode->quantized_work = passes * fa_blocks(p->paging.quantized_bytes, p->paging.page_keys);
    } else if ((key_bytes + value_bytes) * FA_DECODE_KEYS > WHOLE_TILE_BYTES) {
        int64_t keys = STAGE_BYTES / fa_max(key_bytes, value_bytes);
        int64_t unit = heads_share_pages(&w->now->kv, KEYS, w->kv_heads)
                           ? fa_max(p->paging.page_keys, GROUP)
                           : GROUP;
        decode->stage_keys = (int)fa_clamp(keys / unit * unit, unit, FA_DECODE_KEYS);
    }
}

static void start_decode(workspace *w) {
    const fa_problem *p = w->problem;
    FA_ASSERT(w->row_count <= MOST_TILE_ROWS);
    plan_reading(w);
    ptrdiff_t stride = padded(p->features);
    ptrdiff_t offsets[MOST_TILE_ROWS];
    matrix q = queries_of(&p->q, &w->now->sequence, p->features);
    find_rows(offsets, &p->q, w->rows, w->row_count);
    pack(by_rows(w->queries, stride), &q, offsets, w->row_count);
    real *end = w->queries + w->row_count * stride;
    if (p->additive.data) {
        matrix factors = {p->additive.data, p->additive.type, 0, p->additive.column, q.columns};
        pack(by_rows(end, stride), &factors, NULL, 1);
        return;
    }
    vec scale = splat(early_scale(p));
    for (real *at = w->queries; at < end; at += LANES) store(at, load(at) * scale);
    if (w->decode.sides[KEYS] == HEAD_MINOR) {
        head_minor_args heads = heads_of(w, KEYS, 0, 0);
        int features = heads.from.columns;
        move_lanes(true, &heads, heads.by_feature, features, w->queries, stride, features);
    }
    for (int head = 0; head < w->kv_heads; head++)
        interleave_queries(w->decode.queries + head * w->decode.pass_rows * stride,
                           w->queries + head * w->head_rows * stride, result_stride(w, stride),
                           w->decode.pass_rows, (int)stride);
}

INLINE tile decode_tile(const workspace *w) {
    tile t = tile_of(w, 0, w->row_count, w->bands);
    t.stride = FA_DECODE_KEYS;
    return t;
}

// An array [feature][token] has only a few cache lines of each feature in one tile, and memory is
// slow to give those. So many tiles are scored at once, and each takes its part of that.
static void score_ahead(workspace *w, const tile *t) {
    decode_space *decode = &w->decode;
    if (t->first_key < decode->ahead_first || t->first_key + t->keys > decode->ahead_end) {
        int64_t end = (t->first_key & -FA_DECODE_KEYS) + AHEAD_KEYS;
        decode->ahead_first = t->first_key;
        decode->ahead_end = fa_min(end, fa_min(w->bands->end, w->now->task.item->end_key));
        int count = (int)(decode->ahead_end - decode->ahead_first);
        prefetch_cursor cursor = prefetch_features(w, t->first_key, count);
        GEMV[w->decode.sides[KEYS]].keys(w, t->first_key, count, decode->ahead, AHEAD_STRIDE,
                                         &cursor);
    }
    const real *from = decode->ahead + (t->first_key - decode->ahead_first);
    EACH_VECTOR(*t) store(t->scores + at, load(from + outer * AHEAD_STRIDE + lane));
}

// Finds the tile's final scores. Returns the prefetch cursor for the rest of the work on it.
static prefetch_cursor score_decode_tile(workspace *w, const tile_iterator *tiles, const tile *t) {
    if (w->decode.ahead) score_ahead(w, t);
    prefetch_cursor cursor = prefetch_during(w, tiles, t);
    if (w->problem->additive.data)
        score_additively(w, t);
    else if (!w->decode.ahead)
        GEMV[w->decode.sides[KEYS]].keys(w, t->first_key, t->keys, t->scores, t->stride, &cursor);
    adjust_scores(t);
    return cursor;
}

// Narrows first..end to the keys of a tile that some row sees. Padding then never enters the
// product, whatever it holds. That changes no bit when values are summed token by token.
static void skip_hidden_ends(const workspace *w, const tile *t, int *first, int *end) {
    if (!t->biased && tile_is_whole(t)) return;
    if (w->decode.sides[VALUES] == NARROW || w->problem->paging.quantization != FA_UNQUANTIZED)
        return;
    while (*first < *end && !is_seen(t, t->scores, *first)) ++*first;
    while (*first < *end && !is_seen(t, t->scores, *end - 1)) --*end;
}

// Turns each row's scores into weights, and finds the decay of what came before them.
OUTLINE void softmax_rows(const tile *t, state s, real *decay) {
    int vectors = padded(t->keys) / LANES;
    for (int r = 0; r < t->row_count; r++) {
        real *scores = t->scores + r * t->stride;
        softmax row = splat_softmax(s, r);
        vec max = max_lanes(largest(scores, LANES, vectors, row.max));
        vec sum = sum_lanes(exponentiate(scores, LANES, vectors, max));
        decay[r] = softmax_update(&row, max, sum, UNFUSED)[0];
        set_softmax(s, r, row);
    }
}

// out = decay * out + sums
static void join_sums(workspace *w, state s, const real *decay) {
    const int features = w->out_stride;
    const bool started = w->started[0];
    for (int r = 0; r < w->row_count; r++) {
        real *out = s.out + (ptrdiff_t)r * w->out_stride;
        const real *sums = w->decode.sums + (ptrdiff_t)r * w->out_stride;
        vec factor = splat(decay[r]);
        for (int c = 0; c < features; c += LANES)
            store(out + c, started ? fmadd(load(out + c), factor, load(sums + c)) : load(sums + c));
    }
    w->started[0] = true;
}

static void accumulate_decode_tile(workspace *w, state s, const tile *t, prefetch_cursor *cursor) {
    int first = 0;
    int end = t->keys;
    skip_hidden_ends(w, t, &first, &end);
    if (first == end) return;
    if (w->nan_safe) remember_scores(t);
    row_values decay;
    softmax_rows(t, s, decay);
    if (w->problem->dropout) drop(t, t->scores);

    const gemv_entry *gemv = &GEMV[w->decode.sides[VALUES]];
    gemv->values(w, t, first, end, false, cursor);
    bool again =
        w->nan_safe && !all_finite(w->decode.sums, (ptrdiff_t)t->row_count * w->out_stride);
    if (again) gemv->values(w, t, first, end, true, cursor);
    join_sums(w, s, decay);
    if (again) add_non_finite(w, t, s.out);
}

static void run_decode(workspace *w, state s, int64_t first, int64_t end) {
    const tile rows = decode_tile(w);
    tile_iterator tiles = tiles_of(w, w->row_count, first & -2, end, FA_DECODE_KEYS);
    while (next_tile(&tiles) && !fa_cancelled(w->worker)) {
        tile t;
        if (!open_tile(&t, &rows, tiles.first, tiles.end)) continue;
        prefetch_cursor cursor = score_decode_tile(w, &tiles, &t);
        accumulate_decode_tile(w, s, &t, &cursor);
    }
}

#endif
