// The few-query kernel, whose work is to read the keys and values. Features lie across the lanes,
// each key is read once for all the rows, and half types are widened on their way into registers.
#ifndef FASTATTN_KERNEL_FEW_H
#define FASTATTN_KERNEL_FEW_H

#include "state.h"

enum {
    KEY_GROUP = LANES > 8 ? LANES : 8,  // keys whose dot products are summed across lanes together
    FEW_SUMS = VALUE_ROWS * VALUE_VECTORS >= 16 ? 16 : 8,
};

// For dot products the scaled queries lie as [four rows][vector of features][row], which one
// pointer walks through. For additive scores they lie row by row, and w follows them.
static void start_few(workspace *w) {
    const fa_problem *p = w->problem;
    matrix q = queries_of(&p->q, &w->now->sequence, p->features);
    ptrdiff_t offsets[FA_FEW_ROWS], stride = padded(p->features);
    find_rows(offsets, &p->q, w->rows, w->row_count);
    pack(by_rows(p->additive.data ? w->queries : w->keys, stride), &q, offsets, w->row_count);
    if (p->additive.data) {
        matrix weights = {p->additive.data, p->additive.type, 0, p->additive.column, q.columns};
        pack(by_rows(w->queries + FA_FEW_ROWS * stride, stride), &weights, NULL, 1);
        return;
    }
    vec scale = splat(early_scale(p));
    for (int r = 0; r < w->row_count; r++)
        for (ptrdiff_t c = 0; c < stride; c += LANES)
            store(w->queries + (r & -4) * stride + 4 * c + r % 4 * LANES,
                  load(w->keys + r * stride + c) * scale);
}

// Rows go four at a time, and the last one or two alone. Three are computed as four.
INLINE int rows_at_once(int left) { return left > 2 ? 4 : left; }
INLINE int row_passes(int rows) { return (rows + 3) / 4; }

// One row alone outruns main memory, until the CPU drops its prefetches and it stalls. Computing it
// as two keeps a pace that memory can follow, which is 6% faster and changes no bit.
INLINE int computed_rows(const workspace *w) {
    bool outruns = w->from_memory && VECTOR_BYTES > 16 && w->now->source.k.type == REAL_TYPE;
    return w->row_count + (w->row_count == 1 && outruns);
}

// A group of keys, whose rows are whole vectors.
typedef struct {
    const real *queries;
    const char *keys;
    ptrdiff_t key_stride;
    int features;
    real *scores;
} dot_problem;

INLINE void dot_step(fa_type type, int rows, int keys, vec sums[4][8], const real *queries,
                     const char *key, ptrdiff_t stride) {
    vec q[4];
    UNROLLED(r, rows) q[r] = load(queries + r * LANES);
    UNROLLED(j, keys) {
        vec x = load_as(type, key + j * stride);
        UNROLLED(r, rows) sums[r][j] = accumulate(x, q[r], sums[r][j]);
    }
}

INLINE void dot_group(fa_type type, int rows, int keys, dot_problem d, pacer *pace) {
    const ptrdiff_t size = LANES * fa_type_size(type);
    const int unroll = 8 / keys;
    vec partial[4][KEY_GROUP];
    for (int first = 0; first < KEY_GROUP; first += keys) {
        vec sums[4][8];
        UNROLLED(r, rows)
            UNROLLED(j, keys) sums[r][j] = splat(0);
        const char *key = d.keys + first * d.key_stride;
        const real *q = d.queries;
        int left = d.features;
        for (; left >= unroll * LANES;
             left -= unroll * LANES, q += unroll * 4 * LANES, key += unroll * size) {
            keep_pace(pace, 8);
            UNROLLED(i, unroll)
                dot_step(type, rows, keys, sums, q + i * 4 * LANES, key + i * size, d.key_stride);
            OPAQUE(key);
        }
        if (left) keep_pace(pace, keys * left / LANES);
        for (; left; left -= LANES, q += 4 * LANES, key += size)
            dot_step(type, rows, keys, sums, q, key, d.key_stride);
        UNROLLED(r, rows)
            UNROLLED(j, keys) partial[r][first + j] = sums[r][j];
    }
    UNROLLED(r, rows)
        UNROLLED(part, KEY_GROUP / LANES) {
            vec block[LANES];
            UNROLLED(j, LANES) block[j] = partial[r][part * LANES + j];
            store(d.scores + r * FA_FEW_KEYS + part * LANES, sum_each(block));
        }
}

INLINE void dot_keys_as(fa_type type, dot_problem d, int keys, int rows, pacer *shared) {
    pacer pace = *shared;
    for (int key = 0; key < keys; key += KEY_GROUP) {
        for (int r = 0; r < rows; r += 4) {
            dot_problem part = d;
            part.queries += (ptrdiff_t)r * d.features, part.keys += key * d.key_stride;
            part.scores += r * FA_FEW_KEYS + key;
            // Long keys go two at a time, because memory rewards reading them nearly in order.
            UNROLLED(i, 3) {
                if (rows_at_once(rows - r) != 1 << i) continue;
                if (i < 2 && d.features <= 4 * LANES)
                    dot_group(type, 1 << i, 8 >> i, part, &pace);
                else
                    dot_group(type, 1 << i, 2, part, &pace);
            }
        }
    }
    *shared = pace;
}

// The types that are read in place. Any other goes through the loader.
INLINE bool reads_in_place(matrix m) {
    bool fast_type =
        m.type == REAL_TYPE || (!FA_DOUBLE && (m.type == FA_FLOAT16 || m.type == FA_BFLOAT16));
    return fast_type && m.column == fa_type_size(m.type) && m.columns % LANES == 0;
}

#define WITH_IN_PLACE_TYPE(type, function, ...)                           \
    (FA_DOUBLE || (type) == REAL_TYPE ? function(REAL_TYPE, __VA_ARGS__)  \
     : (type) == FA_FLOAT16           ? function(FA_FLOAT16, __VA_ARGS__) \
                                      : function(FA_BFLOAT16, __VA_ARGS__))

OUTLINE void dot_keys(fa_type type, const dot_problem *d, int keys, int rows, pacer *pace) {
    WITH_IN_PLACE_TYPE(type, dot_keys_as, *d, keys, rows, pace);
}

// Bahdanau's score: the sum over features of w * tanh(q + k).
OUTLINE void additive_keys(dot_problem d, int keys, int rows) {
    const real *weights = d.queries + (ptrdiff_t)FA_FEW_ROWS * d.features;
    for (int r = 0; r < rows; r++, d.queries += d.features, d.scores += FA_FEW_KEYS) {
        for (int first = 0; first < keys; first += LANES) {
            vec sums[LANES];
            for (int j = 0; j < LANES; j += 2) {
                const real *key = (const real *)d.keys + (ptrdiff_t)(first + j) * d.features;
                vec sum[2] = {splat(0), splat(0)}, x[2];
                for (int c = 0; c < d.features; c += LANES) {
                    UNROLLED(i, 2) x[i] = load(d.queries + c) + load(key + i * d.features + c);
                    tanh_each(2, x);
                    UNROLLED(i, 2) sum[i] = fmadd(load(weights + c), x[i], sum[i]);
                }
                UNROLLED(i, 2) sums[j + i] = sum[i];
            }
            store(d.scores + first, sum_each(sums));
        }
    }
}

// Whole groups of keys are read in place if they can be. The rest are packed and padded.
static void score_few(workspace *w, const tile *t, pacer *pace) {
    matrix k = from_row(w->now->source.k, t->first_key);
    bool additive = w->problem->additive.data;
    int in_place = reads_in_place(k) && !additive ? t->keys & -KEY_GROUP : 0,
        rest = t->keys - in_place;
    dot_problem d = {w->queries, k.data, k.row, padded(k.columns), t->scores};
    if (in_place) dot_keys(k.type, &d, in_place, computed_rows(w), pace);
    if (rest) {
        k = from_row(k, in_place);
        d.keys = (const char *)w->keys, d.key_stride = d.features * (ptrdiff_t)sizeof(real);
        d.scores += in_place;
        pack(by_rows(w->keys, d.features), &k, NULL, rest);
        memset(w->keys + (ptrdiff_t)rest * d.features, 0,
               (size_t)((-rest & (KEY_GROUP - 1)) * d.key_stride));
        if (additive)
            additive_keys(d, rest, t->row_count);
        else
            dot_keys(REAL_TYPE, &d, rest, t->row_count, pace);
    }
    adjust_scores(t);
}

// Turns each row's scores into weights, and finds the decay of what came before them.
OUTLINE void weigh_rows(const tile *t, state s, real *decay) {
    int vectors = padded(t->keys) / LANES;
    for (int r = 0; r < t->row_count; r++) {
        real *scores = t->scores + r * FA_FEW_KEYS;
        vec before = splat(s.max[r]), max = max_lanes(largest(scores, LANES, vectors, before));
        vec sum = exponentiate(scores, LANES, vectors, max);
        decay[r] = exp_neg(before - max)[0];
        s.max[r] = max[0], s.sum[r] = s.sum[r] * decay[r] + sum_lanes(sum)[0];
    }
}

INLINE void add_value_rows(fa_type type, int rows, product p, int row, pacer *pace) {
    UNROLLED(halvings, 4) {
        const int vectors = MOST_BLOCK_VECTORS >> halvings;
        if (rows * vectors > FEW_SUMS) continue;
        for (; p.vectors >= vectors; p.vectors -= vectors, p.c += vectors * LANES) {
            multiply_block((form){rows, vectors, type, false}, p, row, pace);
            p.b += vectors * LANES * fa_type_size(type);
        }
    }
}

INLINE void add_values_as(fa_type type, product p, pacer *shared) {
    pacer pace = *shared;
    p.a_row = FA_FEW_KEYS, p.a_step = 1;
    for (int r = 0; r < p.rows; r += 4)
        UNROLLED(i, 3)
            if (rows_at_once(p.rows - r) == 1 << i) add_value_rows(type, 1 << i, p, r, &pace);
}

OUTLINE void add_values(fa_type type, const product *p, pacer *pace) {
    WITH_IN_PLACE_TYPE(type, add_values_as, *p, pace);
}

static void absorb_values(workspace *w, state s, const tile *t, const real *decay, pacer *pace) {
    matrix v = from_row(w->now->source.v, t->first_key);
    bool non_finite = false;
    if (w->careful || !reads_in_place(v)) {
        packed values = by_rows(w->values, w->out_stride);
        pack(values, &v, NULL, t->keys);
        non_finite = w->careful && keep_finite(values, t->keys, v.columns, 1);
        v.data = (const char *)w->values, v.type = REAL_TYPE,
        v.row = w->out_stride * (ptrdiff_t)sizeof(real);
    }
    product p = {.a = t->scores,
                 .b = v.data,
                 .b_step = v.row,
                 .c = s.out,
                 .c_row = w->out_stride,
                 .rows = computed_rows(w),
                 .vectors = w->out_stride / LANES,
                 .depth = t->keys,
                 .add = w->started[0],
                 .decay = decay};
    add_values(v.type, &p, pace);
    w->started[0] = true;
    if (non_finite) add_non_finite(w, t, s.out);
}

INLINE tile few_tile(const workspace *w) {
    tile t = tile_of(w, 0, w->row_count, w->bands);
    t.stride = FA_FEW_KEYS;
    return t;
}

// Fetches the tile after `t` while `t` is worked on. A step is one vector of keys or values.
static pacer pace_after(const workspace *w, const walk *path, const tile *t) {
    const assignment *a = w->now;
    int64_t first = next_key(path), end = fa_min(w->bands->end, a->task.piece->end_key);
    if (first >= end && w->next) {
        a = w->next;
        fa_query_band(&a->sequence, 0, &first, &end);
        first = fa_max(first, a->task.piece->first_key), end = a->sequence.live_keys;
    }
    int64_t keys = w->looks_ahead ? fa_min(t->keys, end - first) : 0;
    int64_t steps = (int64_t)t->keys * row_passes(t->row_count) *
                    (padded(a->source.k.columns) + w->out_stride) / LANES;
    return make_pacer(region_of(a->source.k, first, keys), region_of(a->source.v, first, keys),
                      steps);
}

// Without values, as for attention_weights, it finds only the maxima and sums.
static void attend_few(workspace *w, state s, int64_t first, int64_t end) {
    tile t = few_tile(w);
    walk path = walk_of(w, FA_FEW_ROWS, first, end, FA_FEW_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        if (!open_tile(&t, path.first, path.end)) continue;
        pacer pace = pace_after(w, &path, &t);
        real decay[FA_FEW_ROWS] = {0};
        score_few(w, &t, &pace);
        if (w->careful) remember_scores(&t);
        weigh_rows(&t, s, decay);
        if (w->problem->dropout) drop(&t, t.scores);
        if (w->out_stride) absorb_values(w, s, &t, decay, &pace);
    }
}

// Scores the keys once more, now that the sums are known. Row r is the piece's r-th.
static void write_weights(workspace *w, state s) {
    const fa_problem *p = w->problem;
    const fa_task *task = &w->now->task;
    int64_t group = p->heads / p->kv_heads;
    row_values factors;
    ptrdiff_t offsets[FA_FEW_ROWS];
    close_rows(w, s, 0, w->row_count, factors);
    bool any_nan = false;
    for (int r = 0; r < w->row_count; r++) {
        fa_row place = {.query = (task->piece->first_row + r) / group, .head = w->rows[r].head};
        offsets[r] = fa_row_offset(&p->weights, &place);
        factors[r] = s.sum[r] == 0 ? 0 : 1 / s.sum[r], any_nan |= factors[r] != factors[r];
    }
    tile t = few_tile(w);
    // A row that is NaN is so at its hidden keys too.
    if (any_nan) memset(t.scores, 0, sizeof(real) * FA_FEW_ROWS * FA_FEW_KEYS);
    for (int64_t key = 0; any_nan && key < p->keys && !fa_cancelled(w->worker);
         key += FA_FEW_KEYS) {
        matrix to = queries_of(&p->weights, &w->now->sequence, fa_min(FA_FEW_KEYS, p->keys - key));
        to.data += key * to.column;
        unpack(&to, offsets, t.row_count, t.scores, t.stride, factors);
    }
    walk path = walk_of(w, FA_FEW_ROWS, w->bands->first & -2, w->bands->end, FA_FEW_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        if (!open_tile(&t, path.first, path.end)) continue;
        pacer pace = pace_after(w, &path, &t);
        score_few(w, &t, &pace);
        EACH_VECTOR(t) store(t.scores + at, exp_neg(load(t.scores + at) - splat(s.max[line])));
        matrix to = queries_of(&p->weights, &w->now->sequence, t.keys);
        to.data += t.first_key * to.column;
        unpack(&to, offsets, t.row_count, t.scores, t.stride, factors);
    }
}

#endif
