// Products of the decode kernel on tokens that lie across the lanes, [feature][token]: keys that
// a caller stores in that order, and sides so narrow that a token would leave most lanes empty.
#ifndef FASTATTN_KERNEL_GEMM_GEMV_TRANSPOSED_H
#define FASTATTN_KERNEL_GEMM_GEMV_TRANSPOSED_H

#include "kernel/gemm/gemv.h"

// c[r][j] = sum over i of a[r][i] * keys[i][j], with the bits that `dot` would give.
typedef struct {
    const real *a;  // as for `dot`
    real *c;        // whole vectors
    ptrdiff_t c_row;
    int rows, features;

    const char *keys;   // whole vectors are read
    ptrdiff_t feature;  // bytes from one feature to the next
    int count;
    fa_type type;

    real *stack;      // room for LANE_BITS copies of `c`
    ptrdiff_t level;  // the elements of one such copy
} transposed_gemv_args;

// `dot` sums every LANES-th term in one lane, and then sum_each adds the lanes as a tree:
//
//   ((0 + 2) + (4 + 6)) + ((1 + 3) + (5 + 7))      with 8 lanes
//
// This is the lane of the tree's leaf with a given number.
INLINE int lane_of_leaf(int leaf) { return (leaf << 1 | leaf >> (LANE_BITS - 1)) & (LANES - 1); }

// The terms of one leaf, for `width` vectors of keys from `first` on. Level n of the stack holds a
// finished subtree of 2^n leaves, like bit n of a counter.
INLINE void sum_leaf(fa_type type, int rows, int width, const transposed_gemv_args *p, int leaf,
                     int first, prefetch_cursor *cursor) {
    const ptrdiff_t size = fa_type_size(type);
    int lane = lane_of_leaf(leaf);
    const real *a = p->a + lane;
    const char *keys = p->keys + lane * p->feature + first * size;
    ptrdiff_t stride = LANES * p->feature;
    pass_sums sums;
    clear_sums(rows, width, sums);
    for (int left = p->features - lane; left > 0; left -= LANES) {
        prefetch_along(cursor, width * VECTOR_BYTES);
        MULTIPLY_STEP(sums, rows, width, r, splat(a[r * LANES]), v,
                      load_as(type, keys + v * LANES * size));
        a += rows * LANES;
        keys += stride;
    }
    real *level = p->stack + first;
    for (int carries = leaf; carries & 1; carries >>= 1) {
        UNROLLED(r, rows)
            UNROLLED(v, width) sums[r][v] += load(level + r * p->c_row + v * LANES);
        level += p->level;
    }
    write_sums(rows, width, sums, leaf == LANES - 1 ? p->c + first : level, p->c_row);
}

INLINE void transposed_pass(fa_type type, int rows, const transposed_gemv_args *p,
                            prefetch_cursor *shared) {
    const int width = pass_width(rows);
    prefetch_cursor cursor = *shared;
    for (int leaf = 0; leaf < LANES; leaf++) {
        int first = 0;
        for (; first + width * LANES <= p->count; first += width * LANES)
            sum_leaf(type, rows, width, p, leaf, first, &cursor);
        for (; first < p->count; first += LANES) sum_leaf(type, rows, 1, p, leaf, first, &cursor);
    }
    *shared = cursor;
}

DEFINE_PASSES(TRANSPOSED_PASSES, transposed_pass, transposed_gemv_args);

static void dot_transposed(transposed_gemv_args p, prefetch_cursor *cursor) {
    FA_ASSERT(is_read_in_place(p.type) && p.stack);
    for (int left = p.rows; left; left -= p.rows) {
        p.rows = next_pass_rows(left);
        TRANSPOSED_PASSES[p.rows - 1](&p, cursor);
        p.a += p.rows * padded(p.features);
        p.c += p.rows * p.c_row;
    }
}

// A tile of tokens with fewer features than lanes, [feature][token], padded with zeros.
typedef struct {
    const real *data;
    ptrdiff_t stride;
    int features, count;
} narrow_tokens;

// One row's scores, in whole vectors.
INLINE void score_narrow(real *scores, const real *query, narrow_tokens keys,
                         prefetch_cursor *cursor) {
    for (int j = 0; j < keys.count; j += LANES) {
        prefetch_along(cursor, LANES * VECTOR_BYTES);
        vec sum = splat(query[0]) * load(keys.data + j);
        for (int c = 1; c < keys.features; c++)
            sum = fmadd(splat(query[c]), load(keys.data + c * keys.stride + j), sum);
        store(scores + j, sum);
    }
}

// One row's weighted values, as one vector.
INLINE vec combine_narrow(const real *weights, narrow_tokens values, prefetch_cursor *cursor) {
    vec sums[LANES];
    UNROLLED(c, LANES) sums[c] = splat(0);
    for (int j = 0; j < values.count; j += LANES) {
        prefetch_along(cursor, LANES * VECTOR_BYTES);
        vec weight = load(weights + j);
        UNROLLED(c, LANES - 1) {
            if (c >= values.features) break;
            sums[c] = fmadd(weight, load(values.data + c * values.stride + j), sums[c]);
        }
    }
    return sum_each(sums);
}

#endif
