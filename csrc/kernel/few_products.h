// The two products of a few-query tile, step by step. The tile's rows belong to one KV head or to
// several, one after the other. Where tokens come first in memory, all those heads take a stage of
// tokens before any takes the next, so that memory is read in order:
//
//              head 0     head 1     head 2
//   stage 0  |    1    |     2    |     3    |     a stage is some tokens, and a token is one line
//   stage 1  |    4    |     5    |     6    |     of this picture
#ifndef FASTATTN_KERNEL_FEW_PRODUCTS_H
#define FASTATTN_KERNEL_FEW_PRODUCTS_H

#include "state.h"

// Some tokens of one side, which are multiplied in one go.
typedef struct {
    int64_t first;
    int count;
    bool in_place;              // few.groups has their addresses for the first head
    const page_format *format;  // NULL, or they are the whole of `page`, which is read in place
    coded_page page;
} step;

// Takes up to `left` tokens, from `first` on.
INLINE step next_step(const workspace *w, side which, int64_t first, int left, bool must_pack) {
    const few_space *few = &w->few;
    const source *from = &w->now->source;
    step s = {.first = first, .count = left};
    if (is_coded(from, first)) {
        run r = run_at(from, which, first, left);
        s.count = r.count;
        s.page = r.page;
        if (r.count == w->problem->paging.page_keys && r.format->score) s.format = r.format;
        return s;
    }
    if (few->stage_keys) s.count = (int)fa_min(s.count, few->stage_keys);
    bool may_stay = few->sides[which] == IN_PLACE && !must_pack;
    int found = may_stay ? find_groups(few->groups, from, which, first, s.count) : 0;
    s.in_place = found;
    // A copy should stay in the L1 cache, unless that would take too little of each feature.
    int most_copied = lies_by_features(from->sides[which]) ? FA_FEW_KEYS : BLOCK_TOKENS;
    s.count = found ? found : (int)fa_min(s.count, most_copied);
    return s;
}

// Points a product at the step's tokens of one head, which it packs if need be.
INLINE void find_operand(thin_product *p, const workspace *w, side which, const step *s, int head) {
    const matrix *m = &w->now->source.sides[which];
    p->groups = w->few.groups;
    p->count = s->count;
    p->features = padded(m->columns);
    if (s->in_place) {
        p->offset = (uintptr_t)(head * head_stride(w->problem, which));
        p->stride = m->row;
        p->type = m->type;
        return;
    }
    source from = later_head(w->now->source, head);
    real *to = which == KEYS ? w->keys : w->values;
    pack_tokens(by_rows(to, p->features), &from, which, s->first, s->count);
    p->stride = p->features * (ptrdiff_t)sizeof(real);
    list_groups(w->few.groups, (uintptr_t)to, p->stride, s->count);
    p->offset = 0;
    p->type = REAL_TYPE;
}

// The stride of a product's results, which drops those of a row that is computed twice.
INLINE ptrdiff_t result_stride(const workspace *w, ptrdiff_t stride) {
    return w->few.pass_rows > w->head_rows ? 0 : stride;
}

INLINE const real *woven_queries(const workspace *w, int head) {
    return w->few.queries + head * w->few.pass_rows * padded(w->problem->features);
}

static void multiply_keys_by_tokens(const workspace *w, int64_t first, int count, real *scores,
                                    ptrdiff_t stride, pacer *pace) {
    thin_product p = {.c_row = result_stride(w, stride), .rows = w->few.pass_rows};
    for (int done = 0; done < count;) {
        step s = next_step(w, KEYS, first + done, count - done, false);
        if (s.format) {
            FA_ASSERT(w->kv_heads == 1 && stride == FA_FEW_KEYS);
            s.format->score(s.page, w->queries, w->row_count, scores + done, pace);
        }
        for (int head = 0; !s.format && head < w->kv_heads; head++) {
            find_operand(&p, w, KEYS, &s, head);
            p.a = woven_queries(w, head);
            p.c = scores + head * w->head_rows * stride + done;
            dot(&p, pace);
        }
        done += s.count;
    }
}

// Whole groups of keys are read feature by feature. Any others are packed, and go token by token.
static void multiply_turned_keys(const workspace *w, int64_t first, int count, real *scores,
                                 ptrdiff_t stride, pacer *pace) {
    turned_product p = {.c_row = result_stride(w, stride),
                        .rows = w->few.pass_rows,
                        .features = (int)w->problem->features,
                        .stack = w->few.stack,
                        .level = PASS_ROWS * stride};
    for (int done = 0; done < count; done += p.count) {
        run r = run_at(&w->now->source, KEYS, first + done, count - done);
        p.count = r.count & -GROUP;
        if (!p.count || !r.floats.row) {  // a missing page has no strides
            p.count = (int)fa_min(count - done, GROUP);
            multiply_keys_by_tokens(w, first + done, p.count, scores + done, stride, pace);
            continue;
        }
        p.feature = r.floats.column;
        p.type = r.floats.type;
        for (int head = 0; head < w->kv_heads; head++) {
            p.a = woven_queries(w, head);
            p.c = scores + head * w->head_rows * stride + done;
            p.keys = r.floats.data + head * r.head;
            dot_turned(p, pace);
        }
    }
}

// It leaves out the sequence's last tokens, if their vectors would reach past its end.
INLINE head_product heads_of(const workspace *w, side which, int64_t first, int count) {
    matrix from = from_row(w->now->source.sides[which], first);
    head_product p = {.from = from,
                      .heads = w->kv_heads,
                      .head_rows = w->head_rows,
                      .head_step = (int)(head_stride(w->problem, which) / fa_type_size(from.type)),
                      .by_feature = w->few.by_feature[which],
                      .by_token = w->few.by_token};
    p.count = (int)fa_clamp(w->now->sequence.live_keys - overhang(&p) - first, 0, count);
    return p;
}

static narrow_tokens pack_narrow(const workspace *w, side which, int head, int64_t first,
                                 int count) {
    source from = later_head(w->now->source, head);
    real *to = which == KEYS ? w->keys : w->values;
    narrow_tokens tokens = {to, FA_FEW_KEYS + LANES, from.sides[which].columns, count};
    pack_by_features(to, tokens.stride, &from, which, first, count);
    return tokens;
}

static void multiply_narrow_keys(const workspace *w, int64_t first, int count, real *scores,
                                 ptrdiff_t stride, pacer *pace) {
    for (int head = 0, row = 0; head < w->kv_heads; head++) {
        narrow_tokens keys = pack_narrow(w, KEYS, head, first, count);
        for (int end = row + w->head_rows; row < end; row++)
            score_narrow(scores + row * stride, w->queries + row * LANES, keys, pace);
    }
}

// Writes the dot products of the piece's rows with `count` keys, to scores[row * stride + key].
INLINE void multiply_keys(const workspace *w, int64_t first, int count, real *scores,
                          ptrdiff_t stride, pacer *pace) {
    if (w->few.sides[KEYS] == NARROW) {
        multiply_narrow_keys(w, first, count, scores, stride, pace);
    } else if (w->few.sides[KEYS] == TURNED) {
        multiply_turned_keys(w, first, count, scores, stride, pace);
    } else if (w->few.by_heads[KEYS]) {
        head_product p = heads_of(w, KEYS, first, count);
        score_heads(&p, scores, stride);
        multiply_keys_by_tokens(w, first + p.count, count - p.count, scores + p.count, stride,
                                pace);
    } else {
        multiply_keys_by_tokens(w, first, count, scores, stride, pace);
    }
}

static void multiply_narrow_values(const workspace *w, const tile *t, bool clean, pacer *pace) {
    for (int head = 0, row = 0; head < w->kv_heads; head++) {
        narrow_tokens values = pack_narrow(w, VALUES, head, t->first_key, t->keys);
        if (clean) keep_finite(by_rows(w->values, values.stride), values.features, t->keys, 1);
        for (int end = row + w->head_rows; row < end; row++)
            store(w->few.sums + row * LANES,
                  combine_narrow(t->scores + row * t->stride, values, pace));
    }
}

// Leaves in few.sums the weighted values of the tile's keys first..end, counted from its first.
// With `clean`, values that are not finite count as zeros.
static void multiply_weights(const workspace *w, const tile *t, int first, int end, bool clean,
                             pacer *pace) {
    const few_space *few = &w->few;
    FA_ASSERT(t->stride == FA_FEW_KEYS && first < end);
    if (few->sides[VALUES] == NARROW) {
        multiply_narrow_values(w, t, clean, pace);
        return;
    }
    thin_product p = {.c_row = result_stride(w, w->out_stride), .rows = few->pass_rows};
    if (few->by_heads[VALUES] && !clean) {
        head_product heads = heads_of(w, VALUES, t->first_key + first, end - first);
        combine_heads(&heads, t->scores + first, few->sums);
        first += heads.count;
        p.resumes = true;
    }
    for (int done = first; done < end; p.resumes = true) {
        step s = next_step(w, VALUES, t->first_key + done, end - done, clean);
        if (s.format)
            s.format->add_values(s.page, t->scores + done, t->row_count, few->sums, p.resumes,
                                 pace);
        for (int head = 0; !s.format && head < w->kv_heads; head++) {
            find_operand(&p, w, VALUES, &s, head);
            if (clean) keep_finite(by_rows(w->values, p.features), s.count, p.features, 1);
            p.a = t->scores + head * w->head_rows * FA_FEW_KEYS + done;
            p.c = few->sums + head * w->head_rows * w->out_stride;
            combine(&p, pace);
        }
        done += s.count;
    }
}

// Bahdanau's score: the sum over features of w * tanh(q + k). w follows the queries.
OUTLINE void score_additively(const workspace *w, const tile *t) {
    ptrdiff_t features = padded(w->problem->features);
    pack_keys(by_rows(w->keys, features), &w->now->source, t->first_key, t->keys);
    memset(w->keys + t->keys * features, 0,
           sizeof(real) * (size_t)((padded(t->keys) - t->keys) * features));
    const real *factors = w->queries + t->row_count * features;
    for (int r = 0; r < t->row_count; r++) {
        const real *query = w->queries + r * features;
        for (int first = 0; first < t->keys; first += LANES) {
            vec sums[LANES];
            for (int j = 0; j < LANES; j += 2) {
                const real *key = w->keys + (first + j) * features;
                vec sum[2] = {splat(0), splat(0)};
                for (int c = 0; c < features; c += LANES) {
                    vec x[2];
                    UNROLLED(i, 2) x[i] = load(query + c) + load(key + i * features + c);
                    tanh_each(2, x);
                    UNROLLED(i, 2) sum[i] = fmadd(load(factors + c), x[i], sum[i]);
                }
                UNROLLED(i, 2) sums[j + i] = sum[i];
            }
            store(t->scores + r * t->stride + first, sum_each(sums));
        }
    }
}

#endif
