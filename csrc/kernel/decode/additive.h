// Bahdanau's score: the sum over features of w * tanh(q + k).
#ifndef FASTATTN_KERNEL_DECODE_ADDITIVE_H
#define FASTATTN_KERNEL_DECODE_ADDITIVE_H

#include "kernel/common/workspace.h"

// The factors w follow the work item's queries.
OUTLINE void score_additively(const workspace *w, const tile *t) {
    ptrdiff_t features = padded(w->problem->features);
    pack_tokens(by_rows(w->keys, features), &w->now->kv, KEYS, t->first_key, t->keys);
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
