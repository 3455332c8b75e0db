// Masks and biases that are described, not stored pair by pair.
//
// A Mask has a row for each query: the keys that it keeps. A row's entry is three int32s, which
// point into words that any number of rows may share. Its keys are counted from `shift`.
//
//   entry   | offset | count | shift |
//                |
//   words   ...  | start | end | start | end | ...     count >= 0: so many runs, in order and apart
//           ...  | keys 0..31 | keys 32..63 | ...      count < 0: -count words of bits
// Bits go from the lowest up. Unlike the rest of a problem, entries and words may hold anything,
// and may change during a call: what is read from them is clamped before it is used as an index.
#ifndef FASTATTN_MASK_STRUCTURE_H
#define FASTATTN_MASK_STRUCTURE_H

#include "types.h"

typedef enum {
    FA_NO_BIAS,
    FA_RELATIVE_BIAS,  // part 0 is [head][2n + 1], by the key's distance, clipped to -n..n
    FA_GRID_BIAS,      // [head][query][row] + [head][query][column], for keys on a row-major grid
} fa_bias_kind;

typedef struct fa_structure {
    fa_array entries;  // [head][query][3], or no data if there is no Mask
    const int32_t *words;
    int64_t word_count;

    // With one of these, the problem has no `bias` array of its own.
    fa_bias_kind bias_kind;
    fa_array parts[2], d_parts[2];
    int64_t widths[2];  // the parts' last axes
} fa_structure;

#endif
