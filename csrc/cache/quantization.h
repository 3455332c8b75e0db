// The layout of one head of a quantized page. It is the same on every target, and pickles hold it.
//
// Keys are a matrix [feature][token], and values a matrix [token][feature]. So in both a *group*
// runs across the axis that attention keeps, and groups are summed over. Each group has its scale:
//
//   number = centre + step * (code - middle)        middle = (2^bits - 1) / 2
//
//   keys    | centres, float32  | steps, bfloat16 | gap | words [features / depth][tokens] |
//   values  | centres, bfloat16 | steps, bfloat16 | gap | words [tokens / depth][features] | gap |
//
// Gaps are zeros up to the next cache line. The keys' centres are wider because some models add a
// large constant to all keys. A 32-bit word holds one column of `depth` groups, in such an order
// that its even codes, and its odd ones, are each of consecutive groups:
//
//   bit     31                             0
//   int8   |   3   |   1   |   2   |   0   |
//   int4   | 7 | 3 | 6 | 2 | 5 | 1 | 4 | 0 |
#ifndef FASTATTN_CACHE_QUANTIZATION_H
#define FASTATTN_CACHE_QUANTIZATION_H

#include "cache/paging.h"
#include "plan/sequence.h"
#include "tuning/cache.h"

// Numbers from this magnitude up are refused, so that no range or decoded number overflows.
#define FA_QUANTIZED_LIMIT 0x1p126

// Offsets are in bytes from the start of the head.
typedef struct {
    int groups, columns;
    fa_type centre_type;
    ptrdiff_t centres, steps, words, end;
} fa_quantized_matrix;

static inline int fa_code_bits(fa_quantization quantization) {
    return quantization == FA_QUANTIZED_INT8 ? 8 : 4;
}
static inline int fa_word_depth(fa_quantization quantization) {
    return 32 / fa_code_bits(quantization);
}

// The lowest bit of a group's code in its word.
static inline int fa_code_shift(fa_quantization quantization, int group) {
    int half = fa_word_depth(quantization) / 2;
    return (group % half * 2 + group / half % 2) * fa_code_bits(quantization);
}

static inline fa_quantized_matrix fa_lay_out_quantized(fa_quantization quantization,
                                                       ptrdiff_t start, int groups, int columns,
                                                       fa_type centre_type) {
    fa_quantized_matrix m = {.groups = groups, .columns = columns, .centre_type = centre_type};
    ptrdiff_t words = fa_blocks(groups, fa_word_depth(quantization)) * columns;
    m.centres = start;
    m.steps = m.centres + groups * fa_type_size(centre_type);
    m.words = (m.steps + groups * fa_type_size(FA_BFLOAT16) + 63) & -64;
    m.end = (m.words + 4 * words + 63) & -64;
    return m;
}

static inline fa_quantized_matrix fa_quantized_keys(fa_quantization quantization, int features) {
    return fa_lay_out_quantized(quantization, 0, features, FA_PAGE_TOKENS, FA_FLOAT32);
}

static inline fa_quantized_matrix fa_quantized_values(fa_quantization quantization, int features,
                                                      int value_features) {
    ptrdiff_t start = fa_quantized_keys(quantization, features).end;
    return fa_lay_out_quantized(quantization, start, FA_PAGE_TOKENS, value_features, FA_BFLOAT16);
}

#endif
