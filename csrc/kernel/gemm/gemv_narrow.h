// Products of the decode kernel on tokens so narrow that a vector holds several whole ones. They
// give the bits of score_narrow and combine_narrow, with no transposed copy in memory.
//
// A block is LANES tokens, which fill as many vectors as a token has features. With 4 features and
// 8 lanes, where each digit is one element of that token:
//
//   as they lie     | 00001111 | 22223333 | 44445555 | 66667777 |
//   by features     | 02461357 | 02461357 | 02461357 | 02461357 |
#ifndef FASTATTN_KERNEL_GEMM_GEMV_NARROW_H
#define FASTATTN_KERNEL_GEMM_GEMV_NARROW_H

#include "kernel/gemm/gemv.h"

// Whole blocks of tokens, end to end. The features are a power of two, and fewer than the lanes.
typedef struct {
    const char *data;
    fa_type type;
    int features, count;
} dense_tokens;

enum { MOST_DENSE_FEATURES = LANES / 2 };

// Calls an INLINE function with the type and the features as constant first arguments.
#define WITH_DENSE_SHAPE(tokens, function, ...) \
    UNROLLED(shift, LANE_BITS)                  \
        if ((tokens).features == 1 << shift)    \
    WITH_IN_PLACE_TYPE((tokens).type, function, 1 << shift, tokens, __VA_ARGS__)

// Turns a block as it lies into a vector for each feature.
INLINE void split_features(int features, vec *block) {
    UNROLLED(level, LANE_BITS - 1)
        UNROLLED(i, features) {
            const int step = 1 << level;
            if (step < features && !(i & step))
                exchange(&block[i], &block[i | step], step * (int)sizeof(real));
        }
}

// Puts the lanes of such a vector in the order of their tokens.
INLINE vec in_token_order(int features, vec x) {
    const int per_vector = LANES / features;
    bits order = {0};
    UNROLLED(j, LANES) order[j] = (real_bits)(j % per_vector * features + j / per_vector);
    return permuted(x, order);
}

INLINE void score_dense_as(fa_type type, int features, dense_tokens keys, const real *queries,
                           int rows, real *scores, ptrdiff_t stride, prefetch_cursor *cursor) {
    const ptrdiff_t size = LANES * fa_type_size(type);
    for (int j = 0; j < keys.count; j += LANES, keys.data += features * size) {
        vec block[MOST_DENSE_FEATURES];
        UNROLLED(i, features) block[i] = load_as(type, keys.data + i * size);
        split_features(features, block);
        for (int r = 0; r < rows; r++) {
            prefetch_along(cursor, LANES * VECTOR_BYTES);
            const real *query = queries + r * LANES;
            vec sum = splat(query[0]) * block[0];
            UNROLLED(c, features)
                if (c) sum = fmadd(splat(query[c]), block[c], sum);
            store(scores + r * stride + j, in_token_order(features, sum));
        }
    }
}

// The scores of some rows, in whole vectors. Each query is one vector.
static void score_dense(dense_tokens keys, const real *queries, int rows, real *scores,
                        ptrdiff_t stride, prefetch_cursor *shared) {
    prefetch_cursor cursor = *shared;
    WITH_DENSE_SHAPE(keys, score_dense_as, queries, rows, scores, stride, &cursor);
    *shared = cursor;
}

// Here the weights are spread over the tokens as they lie, and only the sums are split.
INLINE void combine_dense_as(fa_type type, int features, dense_tokens values, const real *weights,
                             real *out, prefetch_cursor *cursor) {
    const ptrdiff_t size = LANES * fa_type_size(type);
    vec sums[LANES];
    UNROLLED(i, LANES) sums[i] = splat(0);
    for (int j = 0; j < values.count; j += LANES, values.data += features * size) {
        prefetch_along(cursor, LANES * VECTOR_BYTES);
        vec all = load(weights + j);
        UNROLLED(i, features) {
            bits order = {0};
            UNROLLED(lane, LANES) order[lane] = (real_bits)((i * LANES + lane) / features);
            sums[i] = fmadd(permuted(all, order), load_as(type, values.data + i * size), sums[i]);
        }
    }
    split_features(features, sums);
    UNROLLED(c, features) sums[c] = in_token_order(features, sums[c]);
    store(out, sum_each(sums));
}

// One row's weighted values, as one vector.
static void combine_dense(dense_tokens values, const real *weights, real *out,
                          prefetch_cursor *shared) {
    prefetch_cursor cursor = *shared;
    WITH_DENSE_SHAPE(values, combine_dense_as, weights, out, &cursor);
    *shared = cursor;
}

#endif
