// Packs operands as words of two bfloat16 numbers, which are neighbours along the product's depth.
// Every product is  c[m][n] += a[m][word] . b[word][n],  so there are two forms:
//
//   operand         is   layout                                      a word pairs
//   SCORED_TOKENS   a    [token][word], often where they lie         features
//   PANELS          b    [vector of rows][word][LANES]               features
//   SUMMED_TOKENS   a    [feature][word]                             tokens
//   SUMMED_ROWS     b    [vector of features][word][LANES]           rows
//
// `layout.row` is the stride of the first axis. The includer defines KR, the depth step.
#ifndef FASTATTN_KERNEL_GEMM_BF16_PACK_H
#define FASTATTN_KERNEL_GEMM_BF16_PACK_H

#include "kernel/gemm/pairs.h"

#ifndef KR  // for a header that is read alone
#define KR 2
#define NR 1
#endif

enum {
    PAIRED = 2 * LANES,  // numbers in a vector of words, and the most rows that are packed at once
    LINE_WORDS = CACHE_LINE / sizeof(real),
};
_Static_assert(PAIRED % KR == 0 && !FA_DOUBLE, "whole vectors of words are whole depth steps");

// The words for `count` numbers: in whole vectors, and in whole depth steps.
INLINE int vector_words(int count) { return (int)fa_round_up(count, PAIRED) / 2; }
INLINE int depth_words(int count) { return (int)fa_round_up(count, KR) / 2; }

// The extra cache line keeps the rows from sharing cache sets.
INLINE ptrdiff_t summed_token_stride(int capacity) { return vector_words(capacity) + LINE_WORDS; }

// A tile that starts in the middle may take a whole depth step past the last row.
INLINE ptrdiff_t summed_row_stride(int capacity) { return vector_words(capacity + KR) * LANES; }

static size_t bf16_operand_size(operand_role role, int capacity, int features) {
    if (role == SUMMED_TOKENS)
        return (size_t)(2 * vector_words(features) * summed_token_stride(capacity));
    if (role == SUMMED_ROWS)
        return (size_t)(padded(features) / LANES * summed_row_stride(capacity));
    return (size_t)(2 * vector_words(capacity)) * (size_t)vector_words(features);
}

// Up to PAIRED tokens or rows, each as dense bfloat16. Those past the last are NULL.
typedef struct {
    const char *at[PAIRED];
    int features;
} source_rows;

// Rows that do not lie so are staged: first as `real`, and then narrowed in place.
INLINE packed staging(gemm_context *c, int features) {
    return by_rows(c->scratch, 2 * vector_words(features));
}
INLINE size_t staging_size(int features) {
    return (size_t)PAIRED * (size_t)(2 * vector_words(features));
}

static void narrow_staged(source_rows *to, packed staged, int count) {
    for (int i = 0; i < count; i++) {
        real *row = staged.data + i * staged.row;
        for (int c = 0; c < to->features; c += LANES)
            store_as(FA_BFLOAT16, row + c / 2, load(row + c));
        to->at[i] = (const char *)row;
    }
}

INLINE bool is_dense_bf16(matrix m) { return m.type == FA_BFLOAT16 && m.column == 2; }

INLINE void end_source(source_rows *to, int count) {
    for (int i = count; i < PAIRED; i++) to->at[i] = NULL;
}

static void find_source_rows(gemm_context *c, source_rows *to, const matrix *from,
                             const ptrdiff_t *offsets, int count) {
    to->features = from->columns;
    end_source(to, count);
    if (is_dense_bf16(*from)) {
        for (int i = 0; i < count; i++) to->at[i] = from->data + offsets[i];
        return;
    }
    pack(staging(c, to->features), from, offsets, count);
    narrow_staged(to, staging(c, to->features), count);
}

static void find_source_tokens(gemm_context *c, source_rows *to, const kv_view *from, side which,
                               int64_t first, int count) {
    to->features = from->sides[which].columns;
    end_source(to, count);
    int found = 0;
    while (found < count) {
        run r = run_at(from, which, first + found, count - found);
        if (r.format || !is_dense_bf16(r.floats)) break;
        for (int i = 0; i < r.count; i++) to->at[found++] = r.floats.data + i * r.floats.row;
    }
    if (found == count) return;
    pack_tokens(staging(c, to->features), from, which, first, count);
    narrow_staged(to, staging(c, to->features), count);
}

// Up to `most` features of row i, from `feature` on, and then zeros.
INLINE words load_source(const source_rows *from, int i, int feature, int most) {
    if (!from->at[i]) return (words){0};
    const char *at = from->at[i] + 2 * feature;
    int count = from->features - feature;
    if (__builtin_expect(count < most, 0)) return load_halves(at, count);
    return most == PAIRED ? load_words(at) : load_halves(at, most);
}

// Puts 0 for numbers that are not finite, and notes those in `found`.
INLINE words finite_pairs(words x, words *found) {
    words special = (words)(((shorts)x & 0x7f80) == 0x7f80);
    *found |= special;
    return x & ~special;
}

// The numbers keep their bits, so all of a factor is left for the sums.
static void pack_bf16_panel(gemm_context *c, operand *to, int first, const matrix *from,
                            const ptrdiff_t *offsets, int rows, real factor) {
    to->factor = factor;
    to->layout = by_rows(to->memory, vector_words(to->features) * LANES);
    for (int row = 0; row < rows; row += LANES) {
        source_rows source;
        find_source_rows(c, &source, from, offsets + row, (int)fa_min(LANES, rows - row));
        real *at = to->memory + (first + row) / LANES * to->layout.row;
        for (int feature = 0; feature < to->features; feature += PAIRED, at += LANES * LANES) {
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = (vec)load_source(&source, i, feature, PAIRED);
            store_transposed(at, LANES, block, 1);
            regroup_b(at, LANES);
        }
    }
}

static void pack_bf16_rows(gemm_context *c, operand *to, const matrix *from,
                           const ptrdiff_t *offsets, int rows, pack_options how) {
    to->factor = how.factor;
    to->layout = by_rows(to->memory, summed_row_stride(to->capacity));
    words found = {0};
    for (int row = 0; row < rows + KR - 2; row += PAIRED) {
        source_rows source;
        find_source_rows(c, &source, from, offsets + fa_min(row, rows),
                         (int)fa_clamp(rows - row, 0, PAIRED));
        real *at = to->memory + row / 2 * LANES;
        for (int feature = 0; feature < to->features; feature += LANES, at += to->layout.row) {
            for (int word = 0; word < LANES; word++) {
                words low = load_source(&source, 2 * word, feature, LANES);
                words high = load_source(&source, 2 * word + 1, feature, LANES);
                words x = widen_16_bits(&low) | widen_16_bits(&high) << 16;
                store_words(at + word * LANES, how.keep_finite ? finite_pairs(x, &found) : x);
            }
            regroup_b(at, LANES);
        }
    }
    to->had_non_finite = any_lane((bits)found);
}

// Tokens stay where they lie if the products read nothing past them. For many uses they must also
// be dense and start on cache lines.
static void pack_bf16_scored(gemm_context *c, operand *to, const kv_view *from, side which,
                             int64_t first, int count, pack_options how) {
    matrix m;
    if (!REGROUPS && tokens_in_place(&m, from, which, first, count) && is_dense_bf16(m) &&
        m.columns % KR == 0 && count % KR == 0) {
        bool usable = ((uintptr_t)m.data | (uintptr_t)m.row) % sizeof(real) == 0;
        bool ideal = m.row == 2 * m.columns && (uintptr_t)m.data % (2 * KR) == 0;
        to->layout = by_rows((real *)m.data, m.row / (ptrdiff_t)sizeof(real));
        if (usable && (ideal || how.few_uses)) return;
    }
    to->layout = by_rows(to->memory, vector_words(to->features));
    real *at = to->memory;
    for (int token = 0; token < count; token += PAIRED) {
        source_rows source;
        find_source_tokens(c, &source, from, which, first + token,
                           (int)fa_min(PAIRED, count - token));
        for (int i = 0; i < PAIRED; i++)
            for (int feature = 0; feature < to->features; feature += PAIRED, at += LANES)
                store_words(at, load_source(&source, i, feature, PAIRED));
        regroup_a(by_rows(at - PAIRED * to->layout.row, to->layout.row), PAIRED,
                  (int)to->layout.row);
    }
}

// PAIRED tokens by PAIRED features. Shifts pair the even features of two tokens, and then the odd.
INLINE void pack_summed_block(real *to, ptrdiff_t stride, const source_rows *from, int feature,
                              bool keep_finite, words *found) {
    for (int odd = 0; odd < 2; odd++) {
        vec block[LANES];
        UNROLLED(i, LANES) {
            words low = load_source(from, 2 * i, feature, PAIRED);
            words high = load_source(from, 2 * i + 1, feature, PAIRED);
            block[i] = (vec)(odd ? low >> 16 | (high & 0xffff0000) : (low & 0xffff) | high << 16);
        }
        if (keep_finite)
            UNROLLED(i, LANES) block[i] = (vec)finite_pairs((words)block[i], found);
        store_transposed(to + odd * stride, 2 * stride, block, 1);
    }
    regroup_a(by_rows(to, stride), PAIRED, LANES);
}

static void pack_bf16_summed(gemm_context *c, operand *to, const kv_view *from, side which,
                             int64_t first, int count, pack_options how) {
    ptrdiff_t stride = summed_token_stride(to->capacity);
    to->factor = how.factor;
    to->layout = by_rows(to->memory, stride);
    words found = {0};
    for (int token = 0; token < count; token += PAIRED) {
        source_rows source;
        find_source_tokens(c, &source, from, which, first + token,
                           (int)fa_min(PAIRED, count - token));
        for (int feature = 0; feature < to->features; feature += PAIRED) {
            prefetch_step(c->prefetch);  // with few rows, packing is most of the work
            pack_summed_block(to->memory + feature * stride + token / 2, stride, &source, feature,
                              how.keep_finite, &found);
        }
    }
    to->had_non_finite = any_lane((bits)found);
}

#endif
