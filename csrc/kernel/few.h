// The few-query kernel, whose work is to read the keys and values. Each is read once for all the
// rows, where it lies if that is possible. Keys lie across the lanes of a tile:
//
//   queries   [row][padded features], scaled
//   scores    [row][key]                        a tile; its scores become its weights
//   sums      [row][padded value features]      the tile's weighted values
#ifndef FASTATTN_KERNEL_FEW_H
#define FASTATTN_KERNEL_FEW_H

#include "few_prefetch.h"
#include "few_products.h"

// One row alone outruns main memory, until the CPU drops its prefetches and it stalls. Computing it
// as two keeps a pace that memory can follow, and changes no bit.
INLINE int computed_rows(const workspace *w) {
    bool is_far = reads_memory(w, &w->now->source, w->now->task.piece->first_key);
    bool outruns = is_far && VECTOR_BYTES > 16 && w->problem->k.type == REAL_TYPE;
    return w->head_rows == 1 && outruns ? 2 : w->head_rows;
}

// What the products tell the pacer for each token of one side.
INLINE int64_t work_of_token(const workspace *w, side which) {
    bool narrow = w->few.sides[which] == NARROW;
    int passes = narrow ? w->head_rows : count_passes(w->few.pass_rows);
    int64_t bytes = padded(w->now->source.sides[which].columns) * (int64_t)sizeof(real);
    return w->kv_heads * passes * bytes;
}

// Sets the piece's pace, and whether it goes in stages. Neither changes a bit.
static void plan_reading(workspace *w) {
    const fa_problem *p = w->problem;
    few_space *few = &w->few;
    few->pass_rows = computed_rows(w);
    for (side which = KEYS; which <= VALUES; which++) {
        few->by_heads[which] = false;
        if (few->sides[which] != BY_HEADS) continue;
        head_product heads = heads_of(w, which, 0, 0);
        few->by_heads[which] = suits_heads(&heads);
    }
    few->ahead_first = 0;
    few->ahead_end = 0;
    few->key_work = work_of_token(w, KEYS);
    few->value_work = work_of_token(w, VALUES);
    int64_t key_bytes = w->kv_heads * p->features * fa_type_size(p->k.type);
    int64_t value_bytes = w->kv_heads * p->value_features * fa_type_size(p->v.type);
    bool lone_row = w->head_rows == 1 && !w->from_memory && p->paging.coding == FA_UNCODED;
    few->watched_bytes = lone_row ? key_bytes + value_bytes : 0;
    few->stage_keys = 0;
    if (p->paging.coding != FA_UNCODED) {
        int64_t passes = fa_blocks(w->row_count, CODED_PASS_ROWS);
        few->coded_work = passes * fa_blocks(p->paging.coded_bytes, p->paging.page_keys);
    } else if ((key_bytes + value_bytes) * FA_FEW_KEYS > WHOLE_TILE_BYTES) {
        int64_t keys = STAGE_BYTES / fa_max(key_bytes, value_bytes);
        int64_t unit = heads_share_pages(&w->now->source, KEYS, w->kv_heads)
                           ? fa_max(p->paging.page_keys, GROUP)
                           : GROUP;
        few->stage_keys = (int)fa_clamp(keys / unit * unit, unit, FA_FEW_KEYS);
    }
}

static void start_few(workspace *w) {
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
    if (w->few.by_heads[KEYS]) {
        head_product heads = heads_of(w, KEYS, 0, 0);
        int features = heads.from.columns;
        move_lanes(true, &heads, heads.by_feature, features, w->queries, stride, features);
    }
    for (int head = 0; head < w->kv_heads; head++)
        weave_queries(w->few.queries + head * w->few.pass_rows * stride,
                      w->queries + head * w->head_rows * stride, result_stride(w, stride),
                      w->few.pass_rows, (int)stride);
}

INLINE tile few_tile(const workspace *w) {
    tile t = tile_of(w, 0, w->row_count, w->bands);
    t.stride = FA_FEW_KEYS;
    return t;
}

// An array [feature][token] has only a few cache lines of each feature in one tile, and memory is
// slow to give those. So many tiles are scored at once, and each takes its part of that.
static void score_ahead(workspace *w, const tile *t) {
    few_space *few = &w->few;
    if (t->first_key < few->ahead_first || t->first_key + t->keys > few->ahead_end) {
        int64_t end = (t->first_key & -FA_FEW_KEYS) + AHEAD_KEYS;
        few->ahead_first = t->first_key;
        few->ahead_end = fa_min(end, fa_min(w->bands->end, w->now->task.piece->end_key));
        int count = (int)(few->ahead_end - few->ahead_first);
        pacer pace = pace_features(w, t->first_key, count);
        multiply_keys(w, t->first_key, count, few->ahead, AHEAD_STRIDE, &pace);
    }
    const real *from = few->ahead + (t->first_key - few->ahead_first);
    EACH_VECTOR(*t) store(t->scores + at, load(from + line * AHEAD_STRIDE + lane));
}

// Finds the tile's final scores. Returns the pacer for the rest of the work on it.
static pacer score_few(workspace *w, const walk *path, const tile *t) {
    if (w->few.ahead) score_ahead(w, t);
    pacer pace = pace_during(w, path, t);
    if (w->problem->additive.data)
        score_additively(w, t);
    else if (!w->few.ahead)
        multiply_keys(w, t->first_key, t->keys, t->scores, t->stride, &pace);
    adjust_scores(t);
    return pace;
}

// Narrows first..end to the keys of a tile that some row sees. Padding then never enters the
// product, whatever it holds. That changes no bit when values are summed token by token.
static void skip_hidden_ends(const workspace *w, const tile *t, int *first, int *end) {
    if (!t->biased && tile_is_whole(t)) return;
    if (w->few.sides[VALUES] == NARROW || w->problem->paging.coding != FA_UNCODED) return;
    while (*first < *end && !is_seen(t, t->scores, *first)) ++*first;
    while (*first < *end && !is_seen(t, t->scores, *end - 1)) --*end;
}

// Turns each row's scores into weights, and finds the decay of what came before them.
OUTLINE void weigh_rows(const tile *t, state s, real *decay) {
    int vectors = padded(t->keys) / LANES;
    for (int r = 0; r < t->row_count; r++) {
        real *scores = t->scores + r * t->stride;
        vec before = splat(s.max[r]);
        vec max = max_lanes(largest(scores, LANES, vectors, before));
        vec sum = exponentiate(scores, LANES, vectors, max);
        decay[r] = exp_neg(before - max)[0];
        s.max[r] = max[0];
        s.sum[r] = s.sum[r] * decay[r] + sum_lanes(sum)[0];
    }
}

// out = decay * out + sums
static void join_sums(workspace *w, state s, const real *decay) {
    const int features = w->out_stride;
    const bool started = w->started[0];
    for (int r = 0; r < w->row_count; r++) {
        real *out = s.out + (ptrdiff_t)r * w->out_stride;
        const real *sums = w->few.sums + (ptrdiff_t)r * w->out_stride;
        vec factor = splat(decay[r]);
        for (int c = 0; c < features; c += LANES)
            store(out + c, started ? fmadd(load(out + c), factor, load(sums + c)) : load(sums + c));
    }
    w->started[0] = true;
}

static void absorb_few(workspace *w, state s, const tile *t, pacer *pace) {
    int first = 0;
    int end = t->keys;
    skip_hidden_ends(w, t, &first, &end);
    if (first == end) return;
    if (w->careful) remember_scores(t);
    row_values decay;
    weigh_rows(t, s, decay);
    if (w->problem->dropout) drop(t, t->scores);

    multiply_weights(w, t, first, end, false, pace);
    bool again = w->careful && !all_finite(w->few.sums, (ptrdiff_t)t->row_count * w->out_stride);
    if (again) multiply_weights(w, t, first, end, true, pace);
    join_sums(w, s, decay);
    if (again) add_non_finite(w, t, s.out);
}

static void attend_few(workspace *w, state s, int64_t first, int64_t end) {
    const tile rows = few_tile(w);
    walk path = walk_of(w, w->row_count, first, end, FA_FEW_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        tile t;
        if (!open_tile(&t, &rows, path.first, path.end)) continue;
        pacer pace = score_few(w, &path, &t);
        absorb_few(w, s, &t, &pace);
    }
}

#endif
