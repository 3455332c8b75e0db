// The products of bfloat16 operands, for every unit that multiplies them. Sums are float32. A
// product of two such numbers is exact, so only the tiles of weights and of their gradients are
// rounded.
// A unit's file defines KR, and NR: the vectors in its block of sums. It includes this. It then
// defines multiply_pairs, and an entry with BF16_CALLS.
#ifndef FASTATTN_KERNEL_GEMM_BF16_H
#define FASTATTN_KERNEL_GEMM_BF16_H

#include "kernel/gemm/bf16_pack.h"
#include "kernel/gemm/pairs.h"
#include "tuning/gemm.h"

// The scratch holds one of these at a time: staged rows, a rounded tile, or sums that are
// reordered.
static size_t bf16_scratch_size(int most_features) {
    return (size_t)fa_max((int64_t)staging_size(most_features),
                          MOST_TILE_KEYS * MOST_TILE_ROWS / 2);
}

static void bf16_scores(gemm_context *c, const gemm_tile *t, const operand *tokens,
                        const operand *panels) {
    multiply_pairs(c->prefetch,
                   &(pair_product){.a = tokens->layout.data + t->key * tokens->layout.row,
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
    regroup_a(by_rows(to, stride), padded(t->keys), (int)stride);
}

static void bf16_to_keys(gemm_context *c, const gemm_tile *t, const operand *rows, real *sums) {
    round_by_keys(c->scratch, t);
    multiply_pairs(c->prefetch, &(pair_product){.a = c->scratch,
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

// A tile is rounded to [vector of rows][word][LANES] for `to_rows`. This is the first axis' stride.
INLINE ptrdiff_t rounded_stride(const gemm_tile *t) { return vector_words(t->keys) * LANES; }

// It puts zeros for the keys that the tile lacks.
static void round_by_rows(real *rounded, const gemm_tile *t) {
    for (int row = 0; row < t->rows; row += LANES) {
        real *to = rounded + row / LANES * rounded_stride(t);
        const real *from = t->data + row;
        real *end = to + depth_words(t->keys) * LANES;
        for (int key = 0; key < t->keys; key += 2, from += 2 * t->stride, to += LANES)
            store_words(to, round_to_pairs(load(from),
                                           key + 1 < t->keys ? load(from + t->stride) : splat(0)));
        for (; to < end; to += LANES) store(to, splat(0));
        regroup_b(end - depth_words(t->keys) * LANES, depth_words(t->keys));
    }
}

// The sums of `to_rows` lie as [vector of rows][feature][LANES], so that the tile needs no
// transpose. This decays those of one vector of rows.
INLINE void decay_sums(real *sums, int features, vec decay) {
    if (!any_lane((bits)(decay != splat(1)))) return;
    for (real *end = sums + padded(features) * LANES; sums < end; sums += CHAINS * LANES)
        UNROLLED(i, CHAINS) store(sums + i * LANES, load(sums + i * LANES) * decay);
}

// The product of the rounded tile in the scratch, for `rows` of its rows from `first` on.
INLINE void add_weighted(gemm_context *c, const gemm_tile *t, int first, int rows,
                         const operand *tokens, real *sums, bool add) {
    int features = padded(tokens->features);
    multiply_pairs(c->prefetch, &(pair_product){.a = tokens->memory + t->key / 2,
                                                .b = c->scratch + first / LANES * rounded_stride(t),
                                                .c = sums + (ptrdiff_t)first * features,
                                                .a_row = tokens->layout.row,
                                                .b_vector = rounded_stride(t),
                                                .c_row = LANES,
                                                .c_vector = features * LANES,
                                                .rows = features,
                                                .vectors = padded(rows) / LANES,
                                                .depth = depth_words(t->keys),
                                                .add = add});
}

static void bf16_to_rows(gemm_context *c, const gemm_tile *t, const operand *tokens, real *sums,
                         bool add, const real *decay) {
    round_by_rows(c->scratch, t);
    for (int row = 0; add && decay && row < t->rows; row += LANES)
        decay_sums(sums + (ptrdiff_t)row * padded(tokens->features), tokens->features,
                   load(decay + row));
    add_weighted(c, t, 0, t->rows, tokens, sums, add);
}

// Writes the words of 2^(raw * rate + offset), for one vector of rows. Returns their unrounded sum.
INLINE vec round_weights(real *to, const real *raw, ptrdiff_t stride, int keys, vec rate,
                         vec offset) {
    real *end = to + depth_words(keys) * LANES;
    vec sum = splat(0), x[CHAINS];
    for (int key = 0; key < keys; key += CHAINS, raw += CHAINS * stride, to += CHAINS / 2 * LANES) {
        UNROLLED(i, CHAINS) x[i] = fmadd(load(raw + i * stride), rate, offset);
        rough_exp2_each(x);
        UNROLLED(i, CHAINS / 2) store_words(to + i * LANES, round_to_pairs(x[2 * i], x[2 * i + 1]));
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    for (; to < end; to += LANES) store(to, splat(0));
    regroup_b(end - depth_words(keys) * LANES, depth_words(keys));
    return sum;
}

// One multiply-add scales a score and takes the maximum off. That would lose the differences of
// large scores, so those rows first have their top score subtracted. Returns what was.
INLINE vec subtract_large(real *raw, ptrdiff_t stride, int keys, vec top, vec top_score) {
    bits large =
        (bits)(absolute(top_score) > splat(LARGEST_ROUGH_SCORE)) & (bits)(top != splat(-INFINITY));
    if (!any_lane(large)) return splat(0);
    for (int key = 0; key < keys; key++, raw += stride)
        store(raw, load(raw) - blend(large, top, splat(0)));
    return blend(large, top_score, splat(0));
}

// Each NR vectors of rows are multiplied as soon as they are ready, so that the unit works beside
// the next ones' softmax.
static void bf16_softmax_to_rows(gemm_context *c, const gemm_tile *t, real factor,
                                 const operand *tokens, const state *s, bool add) {
    FA_ASSERT(t->stride == PANEL_ROWS && factor > 0);
    const vec log2e = splat(1.44269504f);
    for (int row = 0; row < t->rows; row += LANES) {
        real *raw = t->data + row;
        for (int key = t->keys; key % CHAINS; key++)
            store(raw + key * PANEL_ROWS, splat(-INFINITY));
        softmax rows = load_softmax(*s, row);
        vec top = largest(raw, PANEL_ROWS, t->keys, splat(-INFINITY));
        vec max = maximum(rows.max, top * splat(factor));
        vec taken = subtract_large(raw, PANEL_ROWS, t->keys, top, top * splat(factor));
        vec offset = minimum(splat(REAL_MAX), (taken - max) * log2e);
        vec sum = round_weights(c->scratch + row / LANES * rounded_stride(t), raw, PANEL_ROWS,
                                t->keys, splat(factor) * log2e, offset);
        vec decay = softmax_update(&rows, max, sum, FUSED);
        store_softmax(*s, row, rows);
        if (add) decay_sums(from_state_row(*s, row).out, tokens->features, decay);

        int first = row - row % (NR * LANES);
        if (row + LANES >= fa_min(t->rows, first + NR * LANES))
            add_weighted(c, t, first, row + LANES - first, tokens, s->out, add);
    }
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

static const gemm_calls BF16_CALLS = {
    .operand_size = bf16_operand_size,
    .scratch_size = bf16_scratch_size,
    .pack_panel = pack_bf16_panel,
    .pack_summed_rows = pack_bf16_rows,
    .pack_scored_tokens = pack_bf16_scored,
    .pack_summed_tokens = pack_bf16_summed,
    .scores = bf16_scores,
    .to_keys = bf16_to_keys,
    .to_rows = bf16_to_rows,
    .softmax_to_rows = bf16_softmax_to_rows,
    .reorder_sums = reorder_bf16_sums,
};

#endif
