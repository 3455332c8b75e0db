// Products of the decode kernel on arrays in Fortran order, where the heads lie closest together
// and the features furthest apart. Heads go across the lanes, so memory is read in order:
//
//               token 0             token 1
//   feature 0  | h0 h1 ... h11     | h0 h1 ... h11     | ...
//               |- vector 0 -|
//                   |- vector 1 -|      the last vector overlaps the one before
//
// Where a batch's entries lie between the heads, their lanes are computed and thrown away. So are
// those of later tokens, where the heads fill no vector. Sums have the order of `dot` and
// `combine`, and so their bits.
#ifndef FASTATTN_KERNEL_GEMM_GEMV_HEAD_MINOR_H
#define FASTATTN_KERNEL_GEMM_GEMV_HEAD_MINOR_H

#include "kernel/gemm/gemv_transposed.h"

// A *slot* is one vector of heads, for one of each head's rows.
typedef struct {
    matrix from;  // the first head, from the first token on
    int count;    // of tokens
    int heads, head_rows;
    int head_step;    // in elements
    vec *by_feature;  // [slot][feature]: queries, or weighted values
    vec *by_token;    // [slot][FA_DECODE_KEYS]: scores or weights, and then LANE_BITS more such
} head_minor_args;

INLINE int lanes_of_token(const head_minor_args *p) { return (p->heads - 1) * p->head_step + 1; }

INLINE int count_slots(const head_minor_args *p) {
    return padded(lanes_of_token(p)) / LANES * p->head_rows;
}

INLINE bool suits_heads(const head_minor_args *p) {
    return p->heads > 1 && count_slots(p) <= MOST_HEAD_SLOTS;
}

// Into how many later tokens a vector reaches. They must exist.
INLINE int64_t overhang(const head_minor_args *p) {
    int64_t missing = fa_max(LANES - lanes_of_token(p), 0);
    return fa_blocks(missing * fa_type_size(p->from.type), p->from.row);
}

// The element of a token at which a vector starts.
INLINE int start_of_vector(const head_minor_args *p, int vector) {
    return (int)fa_max(0, fa_min(vector * LANES, lanes_of_token(p) - LANES));
}

// Copies `count` numbers of each row, `stride` apart, into its lane of `slots`, or out of it.
INLINE void move_lanes(bool inward, const head_minor_args *p, vec *slots, ptrdiff_t slot_size,
                       real *rows, ptrdiff_t stride, int count) {
    bool has_idle_lanes = p->head_step > 1 || p->heads % LANES;
    for (int slot = 0; inward && has_idle_lanes && slot < count_slots(p); slot++)
        memset(slots + slot * slot_size, 0, sizeof(vec) * (size_t)count);
    for (int head = 0; head < p->heads; head++) {
        int vector = head * p->head_step / LANES;
        int lane = head * p->head_step - start_of_vector(p, vector);
        for (int r = 0; r < p->head_rows; r++, rows += stride) {
            real *at = (real *)(slots + (vector * p->head_rows + r) * slot_size) + lane;
            for (int i = 0; i < count; i++) {
                if (inward)
                    at[i * LANES] = rows[i];
                else
                    rows[i] = at[i * LANES];
            }
        }
    }
}

// The features that are read side by side, and what is done with them.
typedef struct {
    bool for_scores;
    int count, step;
} feature_set;

// One slot, for `tokens` tokens whose first feature starts at `at`. It fetches the next features.
INLINE void multiply_slot(fa_type type, feature_set f, matrix from, const char *at, int tokens,
                          vec *by_feature, vec *by_token) {
    const ptrdiff_t stride = f.step * from.column;
    vec held[HEAD_FEATURES];
    UNROLLED(i, f.count) held[i] = by_feature[i * f.step];
    for (int j = 0; j < tokens; j++, at += from.row) {
        vec other = by_token[j];
        UNROLLED(i, f.count) {
            vec x = load_as(type, at + i * stride);
            fetch((uintptr_t)at + (uintptr_t)((i + f.count) * stride));
            if (f.for_scores)
                other = fmadd(held[i], x, other);
            else
                held[i] = fmadd(other, x, held[i]);
        }
        if (f.for_scores) by_token[j] = other;
    }
    if (!f.for_scores)
        UNROLLED(i, f.count) by_feature[i * f.step] = held[i];
}

INLINE void multiply_set(fa_type type, feature_set f, const head_minor_args *p, int feature,
                         vec *by_token) {
    const matrix from = p->from;
    const int vectors = padded(lanes_of_token(p)) / LANES;
    for (int first = 0; first < p->count; first += HEAD_TOKENS) {
        const char *start = from.data + first * from.row + feature * from.column;
        int tokens = (int)fa_min(HEAD_TOKENS, p->count - first);
        for (int vector = 0, slot = 0; vector < vectors; vector++) {
            const char *at = start + start_of_vector(p, vector) * fa_type_size(type);
            for (int end = slot + p->head_rows; slot < end; slot++)
                multiply_slot(type, f, from, at, tokens,
                              p->by_feature + slot * from.columns + feature,
                              by_token + slot * FA_DECODE_KEYS + first);
        }
    }
}

// Every `step`-th feature from `feature` on.
INLINE void multiply_features(fa_type type, bool for_scores, int step, const head_minor_args *p,
                              int feature, vec *by_token) {
    for (; feature + (HEAD_FEATURES - 1) * step < p->from.columns; feature += HEAD_FEATURES * step)
        multiply_set(type, (feature_set){for_scores, HEAD_FEATURES, step}, p, feature, by_token);
    for (; feature < p->from.columns; feature += step)
        multiply_set(type, (feature_set){for_scores, 1, step}, p, feature, by_token);
}

// `by_feature` holds the queries. The leaves of the sum's tree go on a stack: see
// gemv_transposed.h.
OUTLINE void score_heads(const head_minor_args *p, real *scores, ptrdiff_t stride) {
    FA_ASSERT(is_read_in_place(p->from.type) && suits_heads(p) && p->count <= FA_DECODE_KEYS);
    const ptrdiff_t level = count_slots(p) * FA_DECODE_KEYS;
    vec *top = p->by_token;
    for (int leaf = 0; leaf < LANES; leaf++, top += level) {
        memset(top, 0, sizeof(vec) * (size_t)level);
        WITH_IN_PLACE_TYPE(p->from.type, multiply_features, true, LANES, p, lane_of_leaf(leaf),
                           top);
        for (int carries = leaf; carries & 1; carries >>= 1) {
            top -= level;
            for (ptrdiff_t i = 0; i < level; i++) top[i] += top[level + i];
        }
    }
    move_lanes(false, p, p->by_token, FA_DECODE_KEYS, scores, stride, p->count);
}

// Weights are [row][FA_DECODE_KEYS], and sums [row][padded features].
OUTLINE void combine_heads(const head_minor_args *p, real *weights, real *sums) {
    FA_ASSERT(is_read_in_place(p->from.type) && suits_heads(p) && p->count <= FA_DECODE_KEYS);
    int features = p->from.columns;
    move_lanes(true, p, p->by_token, FA_DECODE_KEYS, weights, FA_DECODE_KEYS, p->count);
    memset(p->by_feature, 0, sizeof(vec) * (size_t)count_slots(p) * (size_t)features);
    WITH_IN_PLACE_TYPE(p->from.type, multiply_features, false, 1, p, 0, p->by_token);
    for (int row = 1; row <= p->heads * p->head_rows; row++)
        store(sums + row * padded(features) - LANES, splat(0));
    move_lanes(false, p, p->by_feature, features, sums, padded(features), features);
}

#endif
