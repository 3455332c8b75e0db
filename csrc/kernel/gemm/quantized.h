// The interface to integer products, whose words hold 2 int16 or 4 int8.
//
// They are no entry of gemm.h, because their numbers share scales. So they stand in for the float
// entry only on blocks in which nothing is hidden, and take their operands from it.
#ifndef FASTATTN_KERNEL_GEMM_QUANTIZED_H
#define FASTATTN_KERNEL_GEMM_QUANTIZED_H

#include "kernel/gemm/microkernel.h"
#include "runtime/kernel_sets.h"
#include "tuning/gemm.h"

// Integer products round keys and values in blocks, which start at multiples of BLOCK_KEYS.
enum { BLOCK_KEYS = TILE_KEYS % 64 ? TILE_KEYS : 64, TILE_BLOCKS = TILE_KEYS / BLOCK_KEYS };

// A panel of queries, or some keys or values, in words. A word holds neighbours along the axis that
// the product sums over.
//
//              words                                      one step for each
//   queries    [word][PANEL_ROWS]                         row
//   keys       [word][BLOCK_KEYS]                         key
//   values     by_blocks, with a word in place of a key   feature
typedef struct {
    packed words;
    real *steps;
    real unit;      // keys and values: a factor of every step
    real *means;    // keys and values: what was taken from each feature before rounding
    real *lengths;  // queries and values: each one's squared Euclidean length
    real *starts;   // [run][group]: takes out what unsigned keys, or crossing, add to a sum
    real key_length, key_step;  // keys: the squares of a typical one's length and step
    // Keys, before packing: those whose scores will be replaced, and so are not typical.
    const int *sinks;
    int sink_count;
    // Values, for quantized_error.h: a typical one's squared length, the variance that rounding
    // adds to it, and the sum of all their squares once they are centred.
    real value_length, value_variance, spread;
    real *scratch;  // for packing: see packing_scratch
} quantized_operand;

// Integer products pad features with zeros to whole vectors, and to whole groups of this many.
enum { FEATURE_GROUP = 8 };

INLINE int grouped(int64_t features) { return (int)fa_round_up(padded(features), FEATURE_GROUP); }

INLINE size_t packing_scratch(int64_t features) {
    return (size_t)fa_max(2 * grouped(features), BLOCK_KEYS) * LANES;
}

// A block's scores for one panel, on their way to integer weights. Each array has a lane for each
// row. A score is `raw * steps + offsets`.
typedef struct {
    real *raw;  // [key][PANEL_ROWS]; the softmax overwrites it
    int rows;
    _Alignas(VECTOR_BYTES) real steps[PANEL_ROWS];
    real offsets[PANEL_ROWS];
    real variances[PANEL_ROWS];  // what rounding adds to a score
    real tops[PANEL_ROWS];       // the largest of `raw`, and at least -REAL_MAX

    // The results of the softmax, on a scale where the top score weighs 1.
    real *weights;  // [word][PANEL_ROWS]
    real weight_steps[PANEL_ROWS];
    real weight_starts[PANEL_ROWS];  // for crossed sums
    real weight_sums[PANEL_ROWS];    // before rounding; not finite if a score is NaN or infinity
} block_scores;

// Packs `count` queries, keys or values. False if these products cannot stand for them.
// Queries come as a panel, keys by_rows and values by_blocks.
typedef bool packer(quantized_operand *to, packed from, int count, int features);

typedef void multiplier(const gemm_args *, prefetch_queue *);

struct fa_quantized_gemm {
    int numbers;                   // in a word
    real most_error;               // of a score
    real most_row_error;           // of a row's result, over its length
    int fewest_rows, fewest_keys;  // that pay for quantizing
    packer *pack_queries, *pack_keys, *pack_values;
    // `depth` counts numbers. c[key][row] from keys in a, and a panel in b.
    multiplier *multiply_scores;
    void (*softmax)(block_scores *);
    // c[row][feature] from weights in a, and values in b.
    multiplier *multiply_values;
};

#endif
