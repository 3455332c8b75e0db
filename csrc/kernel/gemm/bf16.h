// The products of bfloat16 operands, for every unit that multiplies them. Sums are float32. A
// product of two such numbers is exact, so only the tiles of weights and of their gradients are
// rounded.
//
// A unit's file defines KR and includes this. It then defines multiply_pairs, and an entry with
// BF16_CALLS.
#ifndef FASTATTN_KERNEL_GEMM_BF16_H
#define FASTATTN_KERNEL_GEMM_BF16_H

#include "kernel/common/tile.h"
#include "kernel/gemm/bf16_pack.h"

// c[m][n] = a[m][word] . b[word][n], or +=. The lanes of a vector are neighbours in n. A unit may
// round `rows` up to a multiple of LANES, or of KR if that is less. `depth` counts words, in whole
// steps.
typedef struct {
    const real *a, *b;
    real *c;
    ptrdiff_t a_row, b_vector, c_row, c_vector;
    int rows, vectors, depth;
    bool add;
} pair_product;

static void multiply_pairs(gemm_context *c, const pair_product *p);

// The scratch holds one of these at a time: staged rows, a rounded tile, or sums that are
// reordered.
static size_t bf16_scratch_size(int most_features) {
    return (size_t)fa_max((int64_t)staging_size(most_features),
                          MOST_TILE_KEYS * MOST_TILE_ROWS / 2);
}

static void bf16_scores(gemm_context *c, const gemm_tile *t, const operand *tokens,
                        const operand *panels) {
    multiply_pairs(c, &(pair_product){.a = tokens->layout.data + t->key * tokens->layout.row,
                                      .b = panels->memory + t->row / LANES * panels->layout.row,
                                      .c = t->data,
                                      .a_row = tokens->layout.row,
                                      .b_vector = panels->layout.row,
                                      .c_row = t->stride,
                                      .c_vector = LANES,
                                      .rows = t->keys,
                                      .vectors = padded(t->rows) / LANES,
                                      .depth = depth_words(panels->features)});
}

// Rounds a tile to [key][word], with zeros for the rows and keys that it lacks.
static void round_by_keys(real *to, const gemm_tile *t) {
    ptrdiff_t stride = vector_words(t->rows);
    for (int row = 0; row < t->rows; row += PAIRED) {
        bits low = (bits)(lane_numbers() < splat((real)(t->rows - row)));
        bits high = (bits)(lane_numbers() < splat((real)(t->rows - row - LANES)));
        const real *from = t->data + row;
        const int second = t->rows - row > LANES ? LANES : 0;
        for (int key = 0; key < t->keys; key++, from += t->stride)
            store_words(to + key * stride + row / 2,
                        round_in_order((vec)((bits)load(from) & low),
                                       (vec)((bits)load(from + second) & high)));
    }
    memset(to + t->keys * stride, 0,
           sizeof(real) * (size_t)((2 * depth_words(t->keys) - t->keys) * stride));
}

static void bf16_to_keys(gemm_context *c, const gemm_tile *t, const operand *rows, real *sums) {
    round_by_keys(c->scratch, t);
    multiply_pairs(c, &(pair_product){.a = c->scratch,
                                      .b = rows->memory + t->row / 2 * LANES,
                                      .c = sums,
                                      .a_row = vector_words(t->rows),
                                      .b_vector = rows->layout.row,
                                      .c_row = padded(rows->features),
                                      .c_vector = LANES,
                                      .rows = t->keys,
                                      .vectors = padded(rows->features) / LANES,
                                      .depth = depth_words(t->rows),
                                      .add = true});
}

// Rounds a tile to [vector of rows][word][LANES], with zeros for the keys that it lacks.
static void round_by_rows(real *to, const gemm_tile *t) {
    for (int row = 0; row < t->rows; row += LANES) {
        const real *from = t->data + row;
        real *end = to + depth_words(t->keys) * LANES;
        for (int key = 0; key < t->keys; key += 2, from += 2 * t->stride, to += LANES)
            store_words(to, round_to_pairs(load(from),
                                           key + 1 < t->keys ? load(from + t->stride) : splat(0)));
        for (; to < end; to += LANES) store(to, splat(0));
    }
}

// The sums of `to_rows` lie as [vector of rows][feature][LANES], so that the tile needs no
// transpose.
static void decay_sums(real *sums, int rows, int features, const real *decay) {
    for (int row = 0; row < rows; row += LANES) {
        vec factor = load(decay + row);
        if (!any_lane((bits)(factor != splat(1)))) continue;
        real *at = sums + (ptrdiff_t)row * padded(features);
        for (real *end = at + padded(features) * LANES; at < end; at += CHAINS * LANES)
            UNROLLED(i, CHAINS) store(at + i * LANES, load(at + i * LANES) * factor);
    }
}

static void bf16_to_rows(gemm_context *c, const gemm_tile *t, const operand *tokens, real *sums,
                         bool add, const real *decay) {
    round_by_rows(c->scratch, t);
    if (add && decay) decay_sums(sums, t->rows, tokens->features, decay);
    multiply_pairs(c, &(pair_product){.a = tokens->memory + t->key / 2,
                                      .b = c->scratch,
                                      .c = sums,
                                      .a_row = tokens->layout.row,
                                      .b_vector = depth_words(t->keys) * LANES,
                                      .c_row = LANES,
                                      .c_vector = padded(tokens->features) * LANES,
                                      .rows = padded(tokens->features),
                                      .vectors = padded(t->rows) / LANES,
                                      .depth = depth_words(t->keys),
                                      .add = add});
}

static void reorder_bf16_sums(gemm_context *c, real *sums, int rows, int features, bool back) {
    ptrdiff_t stride = padded(features);
    for (int row = 0; row < rows; row += LANES, sums += LANES * stride) {
        memcpy(c->scratch, sums, sizeof(vec) * (size_t)stride);
        for (ptrdiff_t feature = 0; feature < stride; feature += LANES) {
            const real *from = c->scratch + (back ? feature * LANES : feature);
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = load(from + i * (back ? LANES : stride));
            store_transposed(sums + (back ? feature : feature * LANES), back ? stride : LANES,
                             block, 1);
        }
    }
}

#define BF16_CALLS                                                                  \
    .operand_size = bf16_operand_size, .scratch_size = bf16_scratch_size,           \
    .pack_panel = pack_bf16_panel, .pack_summed_rows = pack_bf16_rows,              \
    .pack_scored_tokens = pack_bf16_scored, .pack_summed_tokens = pack_bf16_summed, \
    .scores = bf16_scores, .to_keys = bf16_to_keys, .to_rows = bf16_to_rows,        \
    .reorder_sums = reorder_bf16_sums

#endif
