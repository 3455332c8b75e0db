// The layout of one head of a coded page. It is the same on every target, and pickles hold it.
//
// Keys are a matrix [feature][token], and values a matrix [token][feature]. So in both a *line*
// runs across the axis that attention keeps, and lines are summed over. Each line has its scale:
//
//   number = centre + step * (code - middle)        middle = (2^bits - 1) / 2
//
//   keys    | centres, float32  | steps, bfloat16 | gap | words [features / depth][tokens] |
//   values  | centres, bfloat16 | steps, bfloat16 | gap | words [tokens / depth][features] | gap |
//
// Gaps are zeros up to the next cache line. The keys' centres are wider because some models add a
// large constant to all keys. A 32-bit word holds one column of `depth` lines, in such an order
// that its even codes, and its odd ones, are each of consecutive lines:
//
//   bit     31                             0
//   int8   |   3   |   1   |   2   |   0   |
//   int4   | 7 | 3 | 6 | 2 | 5 | 1 | 4 | 0 |
#ifndef FASTATTN_CODING_H
#define FASTATTN_CODING_H

#include "paging.h"
#include "sequence.h"
#include "tuning/cache.h"

// Numbers from this magnitude up are refused, so that no range or decoded number overflows.
#define FA_CODED_LIMIT 0x1p126

// Offsets are in bytes from the start of the head.
typedef struct {
    int lines, columns;
    fa_type centre_type;
    ptrdiff_t centres, steps, words, end;
} fa_coded_matrix;

static inline int fa_code_bits(fa_coding coding) { return coding == FA_CODED_INT8 ? 8 : 4; }
static inline int fa_word_depth(fa_coding coding) { return 32 / fa_code_bits(coding); }

// The lowest bit of a line's code in its word.
static inline int fa_code_shift(fa_coding coding, int line) {
    int half = fa_word_depth(coding) / 2;
    return (line % half * 2 + line / half % 2) * fa_code_bits(coding);
}

static inline fa_coded_matrix fa_lay_out_coded(fa_coding coding, ptrdiff_t start, int lines,
                                               int columns, fa_type centre_type) {
    fa_coded_matrix m = {.lines = lines, .columns = columns, .centre_type = centre_type};
    ptrdiff_t words = fa_blocks(lines, fa_word_depth(coding)) * columns;
    m.centres = start;
    m.steps = m.centres + lines * fa_type_size(centre_type);
    m.words = (m.steps + lines * fa_type_size(FA_BFLOAT16) + 63) & -64;
    m.end = (m.words + 4 * words + 63) & -64;
    return m;
}

static inline fa_coded_matrix fa_coded_keys(fa_coding coding, int features) {
    return fa_lay_out_coded(coding, 0, features, FA_PAGE_TOKENS, FA_FLOAT32);
}

static inline fa_coded_matrix fa_coded_values(fa_coding coding, int features, int value_features) {
    ptrdiff_t start = fa_coded_keys(coding, features).end;
    return fa_lay_out_coded(coding, start, FA_PAGE_TOKENS, value_features, FA_BFLOAT16);
}

#endif
