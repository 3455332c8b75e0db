// The two products of a few-query tile, run by run. The tile's rows belong to one KV head or to
// several, one after the other. Where tokens come first in memory, all those heads take a stage of
// tokens before any takes the next, so that memory is read in order:
//
//              head 0     head 1     head 2
//   stage 0  |    1    |     2    |     3    |     a stage is some tokens, and a token is one line
//   stage 1  |    4    |     5    |     6    |     of this picture
#ifndef FASTATTN_KERNEL_FEW_PRODUCTS_H
#define FASTATTN_KERNEL_FEW_PRODUCTS_H

#include "state.h"

// The tokens from `first` on that are to be multiplied next, and how.
typedef struct {
    int64_t first;
    run run;  // its count is that of the whole step, which spans several runs if it is packed
    bool in_place, by_features;
} step;

// A step of up to `left` tokens. All but a tile's last end on a whole group of columns, where the
// product needs that.
INLINE step next_step(const workspace *w, side which, int64_t first, int left) {
    const few_space *few = &w->few;
    reading how = few->sides[which];
    if (few->stage_keys && !how.by_features) left = (int)fa_min(left, few->stage_keys);
    step s = {first, run_at(&w->now->source, which, first, left), how.in_place, how.by_features};
    if (s.run.format) {
        bool offered = which == KEYS ? !!s.run.format->score : !!s.run.format->add_values;
        s.in_place = offered && s.run.count == w->problem->paging.page_keys;
        s.by_features = false;
        return s;
    }
    if (!s.in_place || !s.run.floats.row) {  // a missing page has no strides
        s.in_place = false;
        // Packing joins runs, unless the next one may be coded.
        if (w->problem->paging.coding == FA_UNCODED) s.run.count = (int)fa_min(left, FA_FEW_KEYS);
        return s;
    }
    if (which == VALUES) return s;
    bool may_end_anywhere = !s.by_features || padded(left) <= s.run.room;
    if (s.run.count == left && may_end_anywhere) return s;
    s.in_place = s.run.count >= DOT_GROUP;
    s.run.count = s.in_place ? s.run.count & -DOT_GROUP : (int)fa_min(left, DOT_GROUP);
    return s;
}

// Points a product's `b` at the step's tokens of one head, which it packs if need be.
INLINE void find_operand(thin_product *p, const workspace *w, side which, const step *s, int head) {
    const matrix *m = &s->run.floats;
    if (s->in_place) {
        p->b = m->data + head * s->run.head;
        p->b_type = m->type;
        p->b_row = s->by_features ? m->column : m->row;
        return;
    }
    source from = later_head(w->now->source, head);
    real *to = which == KEYS ? w->keys : w->values;
    int stride = s->by_features ? padded(s->run.count) + LANES : padded(m->columns);
    if (s->by_features)
        pack_by_features(to, stride, &from, which, s->first, s->run.count);
    else
        pack_tokens(by_rows(to, stride), &from, which, s->first, s->run.count);
    p->b = (const char *)to;
    p->b_type = REAL_TYPE;
    p->b_row = stride * (ptrdiff_t)sizeof(real);
}

// A product for the rows of one head. A row that is computed twice is in both places.
INLINE thin_product product_for(const workspace *w, int head, const real *a, ptrdiff_t a_row,
                                real *c, ptrdiff_t c_row) {
    bool twice = w->few.pass_rows > w->head_rows;
    return (thin_product){.a = a + head * w->head_rows * a_row,
                          .c = c + head * w->head_rows * c_row,
                          .a_row = twice ? 0 : a_row,
                          .c_row = twice ? 0 : c_row,
                          .rows = w->few.pass_rows};
}

// Writes the dot products of the piece's rows with `count` keys, to scores[row * stride + key].
static void multiply_keys(const workspace *w, int64_t first, int count, real *scores,
                          ptrdiff_t stride, pacer *pace) {
    int features = (int)w->problem->features;
    for (int done = 0; done < count;) {
        step s = next_step(w, KEYS, first + done, count - done);
        real *to = scores + done;
        done += s.run.count;
        if (s.run.format && s.in_place) {
            FA_ASSERT(w->kv_heads == 1 && stride == FA_FEW_KEYS);
            s.run.format->score(s.run.page, w->queries, w->row_count, to, pace);
            continue;
        }
        for (int head = 0; head < w->kv_heads; head++) {
            thin_product p = product_for(w, head, w->queries, padded(features), to, stride);
            find_operand(&p, w, KEYS, &s, head);
            p.count = s.run.count;
            p.depth = s.by_features ? features : padded(features);
            p.stack = w->few.stack;
            p.level = w->head_rows * stride;
            (s.by_features ? combine : dot)(&p, pace);
        }
    }
}

// Puts zeros for the packed values that are not finite.
static void clean_values(const workspace *w, const step *s, const thin_product *p) {
    packed values = by_rows(w->values, p->b_row / (ptrdiff_t)sizeof(real));
    if (s->by_features)
        keep_finite(values, p->count, s->run.count, 1);
    else
        keep_finite(values, s->run.count, p->count, 1);
}

// Leaves in few.sums the weighted values of the tile's keys first..end, counted from its first.
// With `clean`, values that are not finite count as zeros.
static void multiply_weights(const workspace *w, const tile *t, int first, int end, bool clean,
                             pacer *pace) {
    const few_space *few = &w->few;
    memset(few->sums, 0, sizeof(real) * (size_t)t->row_count * (size_t)few->sums_row);
    for (int done = first; done < end;) {
        step s = next_step(w, VALUES, t->first_key + done, end - done);
        const real *weights = t->scores + done;
        done += s.run.count;
        if (s.run.format && s.in_place) {
            s.run.format->add_values(s.run.page, weights, t->row_count, few->sums, pace);
            continue;
        }
        s.in_place &= !clean;
        for (int head = 0; head < w->kv_heads; head++) {
            thin_product p = product_for(w, head, weights, t->stride, few->sums, few->sums_row);
            find_operand(&p, w, VALUES, &s, head);
            p.count = (int)w->problem->value_features;
            p.depth = s.by_features ? padded(s.run.count) : s.run.count;
            p.adds = true;
            if (clean) clean_values(w, &s, &p);
            (s.by_features ? dot : combine)(&p, pace);
        }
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
