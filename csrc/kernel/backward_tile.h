// The scratch and operands of a backward task, and the five products of one tile.
#ifndef FASTATTN_KERNEL_BACKWARD_TILE_H
#define FASTATTN_KERNEL_BACKWARD_TILE_H

#include "../plan.h"
#include "bias_gradient.h"
#include "source.h"
#include "turns.h"
#include "walk.h"

enum { BACKWARD_PANELS = BACKWARD_ROWS / PANEL_ROWS };

typedef struct {
    fa_worker *worker;
    const fa_plan *plan;
    const fa_problem *problem;
    fa_task task;
    fa_sequence sequence;
    int64_t first_key, end_key;
    turns order;
    int key_stride, value_stride;
    wish_list wishes;

    // The block of keys.
    real *keys, *values, *dk, *dv;
    bias_sums d_bias[2];
    packed scaled_keys;

    // The block of rows.
    fa_row rows[BACKWARD_ROWS];
    int row_count;
    real *query_panels, *d_out_panels, *dq;
    packed scaled_queries, d_out;
    real *max, *inverse_sum, *delta;

    real *weights, *d_scores, *bias, *spare, *cap_slopes;
} gradient_space;

static size_t lay_out_backward(gradient_space *g, const fa_plan *plan, char *scratch) {
    const fa_problem *p = plan->problem;
    arena a = {scratch, 0};
    int keys = (int)plan->most_keys;
    g->key_stride = padded(p->features);
    g->value_stride = padded(p->value_features);
    size_t key_size = (size_t)keys * (size_t)g->key_stride;
    size_t value_size = (size_t)keys * (size_t)g->value_stride;
    g->keys = TAKE(&a, real, key_size);
    g->dk = TAKE(&a, real, key_size);
    g->values = TAKE(&a, real, value_size);
    g->dv = TAKE(&a, real, value_size);
    g->scaled_keys = by_blocks(TAKE(&a, real, blocks_size(keys, p->features)), keys);
    for (int part = 0; part < 2; part++) g->d_bias[part] = lay_out_bias_sums(&a, p, part, keys);
    g->query_panels = TAKE(&a, real, BACKWARD_PANELS * panel_size(p->features));
    g->d_out_panels = TAKE(&a, real, BACKWARD_PANELS * panel_size(p->value_features));
    g->dq = TAKE(&a, real, BACKWARD_ROWS * g->key_stride);
    g->scaled_queries =
        by_blocks(TAKE(&a, real, blocks_size(BACKWARD_ROWS, p->features)), BACKWARD_ROWS);
    g->d_out =
        by_blocks(TAKE(&a, real, blocks_size(BACKWARD_ROWS, p->value_features)), BACKWARD_ROWS);
    real **by_row[] = {&g->max, &g->inverse_sum, &g->delta};
    for (int i = 0; i < 3; i++) *by_row[i] = TAKE(&a, real, BACKWARD_ROWS);
    real **tiles[] = {&g->weights, &g->d_scores, &g->bias, &g->spare, &g->cap_slopes};
    for (int i = 0; i < 5; i++) *tiles[i] = TAKE(&a, real, BACKWARD_ROWS * padded(BACKWARD_KEYS));
    return a.used;
}

static size_t backward_scratch(const fa_plan *plan) {
    gradient_space g;
    return lay_out_backward(&g, plan, NULL);
}

INLINE void load_panels(real *to, const matrix *from, const ptrdiff_t *offsets, int rows,
                        real factor) {
    for (int first = 0; first < rows; first += PANEL_ROWS, to += panel_size(from->columns))
        pack_transposed(to, PANEL_ROWS, from, offsets + first,
                        (int)fa_min(PANEL_ROWS, rows - first), factor);
}

// Loads d_out, and for each row its maximum, its sum, and delta = d_out . out - d_lse.
static void load_row_sums(gradient_space *g) {
    const fa_problem *p = g->problem;
    const fa_sequence *s = &g->sequence;
    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix d_out = queries_of(&p->d_out, s, p->value_features);
    matrix out = queries_of(&p->out, s, p->value_features);
    // The panels' memory holds `out` first.
    packed results = by_rows(g->d_out_panels, g->value_stride);
    find_rows(offsets, &p->out, g->rows, g->row_count);
    pack(results, &out, offsets, g->row_count);
    find_rows(offsets, &p->d_out, g->rows, g->row_count);
    pack(g->d_out, &d_out, offsets, g->row_count);
    const char *stats = fa_by_query(&p->stats, s);
    for (int r = 0; r < g->row_count; r++) {
        vec products = splat(0);
        for (int c = 0; c < d_out.columns; c += LANES) {
            // The result of a row that sees no key is 0, and then its d_out may hold anything.
            vec result = load(results.data + r * results.row + c);
            products = fmadd(WHERE(result == splat(0), result, load(packed_at(g->d_out, r, c))),
                             result, products);
        }
        g->delta[r] = sum_lanes(products)[0];
        if (p->d_lse.data)
            g->delta[r] -= read_one(
                &p->d_lse, fa_by_query(&p->d_lse, s) + fa_row_offset(&p->d_lse, &g->rows[r]));
        const char *at = stats + fa_row_offset(&p->stats, &g->rows[r]);
        real sum = read_one(&p->stats, at + p->stats.column);
        g->max[r] = read_one(&p->stats, at);
        g->inverse_sum[r] = sum == 0 ? 0 : 1 / sum;
    }
    load_panels(g->d_out_panels, &d_out, offsets, g->row_count, (real)(1 / (1 - p->dropout)));
}

// Takes what is not finite out of d_out, and makes the visible weights of those rows NaN instead.
// So it reaches dv of the keys that they see, and no other.
static void confine_d_out(gradient_space *g) {
    int columns = (int)g->problem->value_features;
    if (!keep_finite(g->d_out, g->row_count, columns, 1)) return;
    for (int r = 0; r < g->row_count; r++) {
        const real *row = g->d_out_panels + r / PANEL_ROWS * panel_size(columns) + r % PANEL_ROWS;
        for (int c = 0; c < columns; c++)
            if (!isfinite(row[c * PANEL_ROWS])) g->inverse_sum[r] = NAN;
    }
}

// Operands that multiply d_scores lose what is not finite, which hidden entries would let in as
// 0 * NaN. A visible one has made its row's d_scores NaN already.
static void load_queries(gradient_space *g) {
    const fa_problem *p = g->problem;
    ptrdiff_t offsets[BACKWARD_ROWS];
    matrix q = queries_of(&p->q, &g->sequence, p->features);
    find_rows(offsets, &p->q, g->rows, g->row_count);
    load_panels(g->query_panels, &q, offsets, g->row_count, early_scale(p));
    pack(g->scaled_queries, &q, offsets, g->row_count);
    keep_finite(g->scaled_queries, g->row_count, q.columns, early_scale(p));
}

static void load_keys(gradient_space *g) {
    const fa_problem *p = g->problem;
    int count = (int)(g->end_key - g->first_key);
    source from = source_of(&g->sequence, g->task.kv_head);
    pack_keys(by_rows(g->keys, g->key_stride), &from, g->first_key, count);
    pack_values(by_rows(g->values, g->value_stride), &from, g->first_key, count);
    pack_keys(g->scaled_keys, &from, g->first_key, count);
    keep_finite(g->scaled_keys, count, (int)p->features, early_scale(p));
    memset(g->dk, 0, sizeof(real) * (size_t)count * (size_t)g->key_stride);
    memset(g->dv, 0, sizeof(real) * (size_t)count * (size_t)g->value_stride);
    if (p->d_bias.data && !p->d_bias.row) g->d_bias[0].origin = g->first_key;
}

// Turns scores into weights, and the weights' gradient into the scores', for `count` keys.
INLINE void differentiate_keys(int count, real *scores, real *d_scores, vec max, vec inverse,
                               vec delta) {
    vec x[CHAINS];
    UNROLLED(i, count) x[i] = load(scores + i * BACKWARD_ROWS) - max;
    exp_neg_each(count, x);
    UNROLLED(i, count) {
        int at = i * BACKWARD_ROWS;
        vec weight = x[i] * inverse;
        bits visible = (bits)(load(scores + at) != splat(-INFINITY));
        store(scores + at, (vec)((bits)weight & visible));
        store(d_scores + at, (vec)((bits)(weight * (load(d_scores + at) - delta)) & visible));
    }
}

OUTLINE void differentiate(const gradient_space *g, int first_row, int rows, int keys) {
    real *scores = g->weights;
    real *d_scores = g->d_scores;
    for (int lane = 0; lane < rows; lane += LANES) {
        vec max = load(g->max + first_row + lane);
        vec inverse = load(g->inverse_sum + first_row + lane);
        vec delta = load(g->delta + first_row + lane);
        int at = lane;
        int left = keys;
        for (; left >= CHAINS; left -= CHAINS, at += CHAINS * BACKWARD_ROWS)
            differentiate_keys(CHAINS, scores + at, d_scores + at, max, inverse, delta);
        for (; left; left--, at += BACKWARD_ROWS)
            differentiate_keys(1, scores + at, d_scores + at, max, inverse, delta);
    }
}

// c[key][feature] += tile[key][row] b[row][feature]
OUTLINE void multiply_by_key(const product *shape, wish_list *wishes) {
    product p = *shape;
    p.a_row = BACKWARD_ROWS;
    p.a_step = 1;
    p.b_step = BLOCK_COLUMNS * sizeof(real);
    p.add = true;
    p.decay = NULL;
    multiply((form){VALUE_ROWS, VALUE_VECTORS, REAL_TYPE, false}, p, wishes);
}

// c[row][feature] += tile[key][row] b[key][feature]
OUTLINE void multiply_by_row(const product *shape, wish_list *wishes) {
    product p = *shape;
    p.add = true;
    p.decay = NULL;
    multiply_values_as(false, BACKWARD_ROWS, p, wishes);
}

// c[key][row] = lines[key] . panels[row], for a tile whose rows start at `row` of the panels.
INLINE void multiply_panels(gradient_space *g, const tile *t, real *c, const real *lines,
                            const real *panels, int row, int64_t features) {
    product p = {.a = lines + (t->first_key - g->first_key) * padded(features),
                 .a_row = padded(features),
                 .c_row = BACKWARD_ROWS,
                 .rows = t->keys,
                 .depth = (int)features};
    for (int done = 0; done < t->row_count; done += p.vectors * LANES) {
        int panel = (row + done) / PANEL_ROWS;
        int lane = (row + done) % PANEL_ROWS;
        p.b = (const char *)(panels + panel * panel_size(features) + lane);
        p.c = c + done;
        p.vectors = padded(t->row_count - done) / LANES;
        if (lane) p.vectors = (int)fa_min(p.vectors, (PANEL_ROWS - lane) / LANES);
        multiply_scores(&p, &g->wishes);
    }
}

// The tile has some of the block's rows, from a whole number of vectors on.
static void backward_tile(gradient_space *g, const tile *t) {
    const fa_problem *p = g->problem;
    ptrdiff_t key = t->first_key - g->first_key;
    int row = (int)(t->rows - g->rows);
    multiply_panels(g, t, g->weights, g->keys, g->query_panels, row, p->features);
    adjust_scores(t);
    multiply_panels(g, t, g->d_scores, g->values, g->d_out_panels, row, p->value_features);
    if (p->dropout) drop(t, g->d_scores);
    differentiate(g, row, t->row_count, t->keys);
    if (p->dropout) drop(t, g->weights);
    if (fa_wants_bias_gradient(p)) add_bias_gradient(g->d_bias, t, g->d_scores);
    if (late_scale(p) != 1) multiply_tile(*t, g->d_scores, late_scale(p));
    if (p->softcap) {
        EACH_VECTOR(*t) {
            vec x = load(g->d_scores + at);
            store(g->d_scores + at, WHERE(x == splat(0), x, x * load(g->cap_slopes + at)));
        }
    }

    product dv = {.a = g->weights,
                  .c = g->dv + key * g->value_stride,
                  .c_row = g->value_stride,
                  .rows = t->keys,
                  .depth = t->row_count};
    product dk = {.a = g->d_scores,
                  .c = g->dk + key * g->key_stride,
                  .c_row = g->key_stride,
                  .rows = t->keys,
                  .depth = t->row_count};
    product dq = {.a = g->d_scores,
                  .c = g->dq + (ptrdiff_t)row * g->key_stride,
                  .c_row = g->key_stride,
                  .rows = t->row_count,
                  .depth = t->keys};
    dv = with_blocks(dv, g->d_out, row, g->value_stride);
    dk = with_blocks(dk, g->scaled_queries, row, g->key_stride);
    dq = with_blocks(dq, g->scaled_keys, (int)key, g->key_stride);
    if (p->dv.data) multiply_by_key(&dv, &g->wishes);
    if (p->dk.data) multiply_by_key(&dk, &g->wishes);
    if (p->dq.data) multiply_by_row(&dq, &g->wishes);
}

#endif
