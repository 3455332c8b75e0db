// Attention and its gradients by the definition, a row at a time, in double precision.
//
// Beside each sum goes the sum of its terms' sizes. A result may be off by that, times the row's
// `error`: a few roundings for each unit of its largest score, since the exponential turns a
// score's absolute error into a weight's relative error.
#include <math.h>

#include "harness.h"

enum { ROUNDINGS = 4 };

// Denormal numbers may count as zero: always in tiles, and elsewhere by the core's float state.
#define DENORMALS_AS_ZERO 1e-33
// The relative error of the exponential of weights that are then rounded to bfloat16.
#define ROUGH_EXPONENTIAL 1.1e-4
// Rounding to odd errs by up to a whole last place, twice as much as rounding to nearest.
#define ROUND_TO_ODD 2

static double read(const fa_problem *p, const fa_array *array, int64_t entry, int64_t head,
                   int64_t row, int64_t column, double otherwise) {
    if (!array->data) return otherwise;
    return get(array->type, element(array, &p->batch, entry, head, row, column));
}

sequence sequence_of(const fa_problem *p, int64_t entry) {
    sequence s = {.entry = entry, .queries = p->queries, .keys = p->keys};
    if (p->query_starts) {
        s.first_query = p->query_starts[entry];
        s.first_key = p->key_starts[entry];
        s.queries = p->query_starts[entry + 1] - s.first_query;
        s.keys = p->key_starts[entry + 1] - s.first_key;
    }
    double length = read(p, &p->kv_lengths, entry, 0, 0, 0, (double)s.keys);
    s.offset = (int64_t)read(p, &p->offsets, entry, 0, 0, 0, length - (double)s.queries);
    return s;
}

// The terms of the bias, of whichever kind, as their sum and the sum of their sizes.
static double bias_of(const fa_problem *p, const sequence *s, int64_t head, int64_t query,
                      int64_t key, double *size) {
    double bias = read(p, &p->bias, s->entry, head, query, key, 0);
    *size = fabs(bias);
    for (int part = 0; part < bias_parts(p); part++) {
        int64_t column = bias_column(p, part, s->offset + query, key);
        double term = read(p, &p->structure->parts[part], s->entry, head, query, column, 0);
        bias += term;
        *size += fabs(term);
    }
    return bias;
}

bool is_visible(const fa_problem *p, const sequence *s, int64_t head, int64_t query, int64_t key) {
    int64_t ahead = key - (s->offset + query);
    double size;
    return !(p->has_left && -ahead > p->left) && !(p->has_right && ahead > p->right) &&
           (double)key < read(p, &p->kv_lengths, s->entry, 0, 0, 0, INFINITY) &&
           (double)query < read(p, &p->q_lengths, s->entry, 0, 0, 0, INFINITY) &&
           read(p, &p->masks[0], s->entry, head, query, key, 1) &&
           read(p, &p->masks[1], s->entry, head, query, key, 1) &&
           mask_keeps(p, s->entry, head, query, key) &&
           bias_of(p, s, head, query, key, &size) != -INFINITY;
}

// What dropout multiplies a weight by.
static double survival(const fa_problem *p, int64_t entry, int64_t head, int64_t query,
                       int64_t key) {
    if (!p->dropout) return 1;
    uint64_t row = split_mix(split_mix(p->seed) + (uint64_t)entry);
    row = split_mix(split_mix(row + (uint64_t)head) + (uint64_t)query);
    uint32_t x = (uint32_t)row + (uint32_t)key * 0x9e3779b9;
    x = (x ^ x >> 16) * 0x7feb352d ^ (uint32_t)(row >> 32);
    x = (x ^ x >> 15) * 0x846ca68b;
    return x >> 8 >= (uint32_t)(p->dropout * 0x1p24) ? 1 / (1 - p->dropout) : 0;
}

typedef struct {
    double value, size;
} sum;

static void add(sum *s, double term, double size) {
    s->value += term;
    s->size += fabs(size);
}

typedef struct {
    int64_t key;
    double score, size, weight, survival, cap_slope;
} visible_key;

// One head of one sequence, and the row of it that is being worked on.
typedef struct {
    const fa_problem *p;
    sequence s;
    int64_t head, kv_head, query;
    double *q, *k, *v, *d_out, *additive;
    visible_key *keys;
    int64_t count;
    double lse, sink_weight, error;
    // With bfloat16 products: the relative error of a weight, or of a score's gradient, as a
    // factor.
    double factor_error;
    sum *row_sums, *dk, *dv;
} workspace;

static void read_rows(const workspace *w, double *to, const fa_array *array, int64_t head,
                      int64_t first, int64_t rows, int64_t columns) {
    for (int64_t row = first; array->data && row < first + rows; row++)
        for (int64_t c = 0; c < columns; c++)
            *to++ = read(w->p, array, w->s.entry, head, row, c, 0);
}

static char *in_row(const workspace *w, const fa_array *array, int64_t row, int64_t column) {
    return element(array, &w->p->batch, w->s.entry, w->head, w->s.first_query + row, column);
}

static void weigh_keys(workspace *w) {
    const fa_problem *p = w->p;
    int64_t entry = w->s.entry;
    read_rows(w, w->q, &p->q, w->head, w->s.first_query + w->query, 1, p->features);
    double sink = read(p, &p->sinks, entry, w->head, 0, 0, -INFINITY), top = sink;
    double slope = read(p, &p->slopes, entry, w->head, 0, 0, 0);
    double largest = p->sinks.data ? fabs(sink) : 0;
    w->count = 0;
    for (int64_t key = 0; key < w->s.keys; key++) {
        if (!is_visible(p, &w->s, w->head, w->query, key)) continue;
        sum score = {0};
        for (int64_t c = 0; c < p->features; c++) {
            double k = w->k[key * p->features + c];
            double term =
                p->additive.data ? w->additive[c] * tanh(w->q[c] + k) : p->scale * w->q[c] * k;
            add(&score, term, term);
        }
        double capped = p->softcap ? tanh(score.value / p->softcap) : 0;
        if (p->softcap) score.value = p->softcap * capped;
        double bias_size;
        double bias = bias_of(p, &w->s, w->head, w->query, key, &bias_size);
        double alibi = -slope * fabs((double)(w->s.offset + w->query - key));
        add(&score, bias + alibi, bias_size + fabs(alibi));
        w->keys[w->count++] = (visible_key){key,
                                            score.value,
                                            score.size,
                                            0,
                                            survival(p, entry, w->head, w->query, key),
                                            1 - capped * capped};
        top = fmax(top, score.value);
    }
    double total = p->sinks.data ? exp(sink - top) : 0;
    for (visible_key *j = w->keys; j < w->keys + w->count; j++) total += exp(j->score - top);
    for (visible_key *j = w->keys; j < w->keys + w->count; j++) {
        j->weight = exp(j->score - top) / total;
        if (j->weight) largest = fmax(largest, j->size);
    }
    w->lse = top + log(total);
    w->sink_weight = total ? exp(sink - top) / total : 0;
    w->error = ROUNDINGS * epsilon_of(p->arithmetic) * (4 + largest);
    if (w->factor_error && selected_set()->rounds_to_odd) w->error *= ROUND_TO_ODD;
    if (w->factor_error) w->error += 2 * ROUGH_EXPONENTIAL;  // in a weight, and in their sum
}

// A reference that is not finite would accept any result.
static void expect_sum(const fa_array *result, char *at, double value, double error) {
    if (!isfinite(value + error)) fail("the reference is %g, within %g", value, error);
    expect(result, at, value, error ? error + DENORMALS_AS_ZERO : 0);
}

static void forward_row(workspace *w, int64_t row) {
    const fa_problem *p = w->p;
    for (visible_key *j = w->keys; p->weights.data && j < w->keys + w->count; j++)
        expect_sum(&p->weights, in_row(w, &p->weights, row, j->key), j->weight,
                   j->weight * w->error);
    for (int64_t c = 0; c < p->value_features; c++) {
        sum out = {0};
        for (visible_key *j = w->keys; j < w->keys + w->count; j++) {
            double term = j->weight * j->survival * w->v[j->key * p->value_features + c];
            add(&out, term, term);
        }
        expect_sum(&p->out, in_row(w, &p->out, row, c), out.value,
                   out.size * (w->error + w->factor_error));
    }
    if (p->lse.data) expect(&p->lse, in_row(w, &p->lse, row, 0), w->lse, w->error);
}

// The stored result counts as an input, with whatever rounding its type gave it.
static void backward_row(workspace *w, int64_t row) {
    const fa_problem *p = w->p;
    int64_t D = p->features, Dv = p->value_features;
    read_rows(w, w->d_out, &p->d_out, w->head, w->s.first_query + row, 1, Dv);
    double d_lse = read(p, &p->d_lse, w->s.entry, w->head, w->s.first_query + row, 0, 0);
    sum delta = {-d_lse, fabs(d_lse)}, *dq = w->row_sums;
    for (int64_t c = 0; c < Dv; c++) {
        double term = w->d_out[c] * get(p->out.type, in_row(w, &p->out, row, c));
        add(&delta, term, term);
    }
    // bfloat16 products round a wider d_out first.
    if (p->d_out.type != FA_BFLOAT16) w->error += w->factor_error;
    for (int64_t c = 0; c < D; c++) dq[c] = (sum){0};
    for (visible_key *j = w->keys; j < w->keys + w->count; j++) {
        sum d_weight = {-delta.value, delta.size};
        for (int64_t c = 0; c < Dv; c++) {
            double kept = j->survival * w->d_out[c], term = kept * w->v[j->key * Dv + c];
            add(&d_weight, term, term);
            add(&w->dv[j->key * Dv + c], j->weight * kept,
                j->weight * kept * (w->error + w->factor_error));
        }
        double d_score = j->weight * d_weight.value, error = j->weight * d_weight.size * w->error;
        if (p->d_bias.data)
            expect_sum(&p->d_bias, in_row(w, &p->d_bias, row, j->key), d_score, error);
        for (int part = 0; part < bias_parts(p); part++) {
            const fa_array *gradient = &p->structure->d_parts[part];
            int64_t column = bias_column(p, part, w->s.offset + row, j->key);
            if (gradient->data)
                expect_sum(gradient, in_row(w, gradient, row, column), d_score, error);
        }
        d_score *= j->cap_slope * p->scale;
        error = fabs(error * p->scale) + fabs(d_score) * w->factor_error;
        for (int64_t c = 0; c < D; c++) {
            add(&dq[c], d_score * w->k[j->key * D + c], error * w->k[j->key * D + c]);
            add(&w->dk[j->key * D + c], d_score * w->q[c], error * w->q[c]);
        }
    }
    for (int64_t c = 0; p->dq.data && c < D; c++)
        expect_sum(&p->dq, in_row(w, &p->dq, row, c), dq[c].value, dq[c].size);
    if (p->d_sinks.data)
        expect_sum(&p->d_sinks, element(&p->d_sinks, &p->batch, w->s.entry, w->head, 0, 0),
                   -w->sink_weight * delta.value, w->sink_weight * delta.size * w->error);
}

static void flush_keys(const workspace *w, const fa_array *gradient, sum *sums, int64_t columns) {
    for (int64_t i = 0; gradient->data && i < w->s.keys * columns; i++) {
        char *at = element(gradient, &w->p->batch, w->s.entry, w->kv_head,
                           w->s.first_key + i / columns, i % columns);
        expect_sum(gradient, at, sums[i].value, sums[i].size);
        sums[i] = (sum){0};
    }
}

#define NEW(type, count) ((type *)test_memory(sizeof(type) * (size_t)(count)))

static void each_row(const fa_problem *p, void (*visit)(workspace *, int64_t)) {
    int64_t D = p->features, Dv = p->value_features;
    workspace w = {.p = p, .keys = NEW(visible_key, p->keys)};
    bool narrow = p->q.type == FA_BFLOAT16 && p->k.type == FA_BFLOAT16 && p->v.type == FA_BFLOAT16;
    if (narrow && selected_set()->has_bfloat16) w.factor_error = epsilon_of(FA_BFLOAT16) / 2;
    w.q = NEW(double, D);
    w.additive = NEW(double, D);
    w.d_out = NEW(double, Dv);
    w.k = NEW(double, D * p->keys);
    w.v = NEW(double, Dv * p->keys);
    w.row_sums = NEW(sum, D);
    w.dk = NEW(sum, p->keys * D);
    w.dv = NEW(sum, p->keys * Dv);
    read_rows(&w, w.additive, &p->additive, 0, 0, 1, D);
    for (int64_t unit = 0; unit < entries_of(&p->batch) * p->kv_heads; unit++) {
        int64_t group = p->heads / p->kv_heads;
        w.s = sequence_of(p, unit / p->kv_heads);
        w.kv_head = unit % p->kv_heads;
        read_rows(&w, w.k, &p->k, w.kv_head, w.s.first_key, w.s.keys, D);
        read_rows(&w, w.v, &p->v, w.kv_head, w.s.first_key, w.s.keys, Dv);
        for (w.head = w.kv_head * group; w.head < (w.kv_head + 1) * group; w.head++) {
            for (int64_t row = 0; row < (p->picked ? p->picked_count : w.s.queries); row++) {
                w.query = p->picked ? p->picked[row] : row;
                weigh_keys(&w);
                visit(&w, row);
            }
        }
        flush_keys(&w, &p->dk, w.dk, D);
        flush_keys(&w, &p->dv, w.dv, Dv);
    }
}

void expect_forward(const fa_problem *p) { each_row(p, forward_row); }
void expect_backward(const fa_problem *p) { each_row(p, backward_row); }
