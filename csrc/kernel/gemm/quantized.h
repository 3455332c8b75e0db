// The interface to the products of the lower precisions: integer.c, whose words hold 2 int16 or 4
// int8, and bf16_split.c.
//
// They are no entry of gemm.h, because their numbers share scales or means. So they stand in for
// the float entry only on blocks in which nothing is hidden, and take their operands from it.
#ifndef FASTATTN_KERNEL_GEMM_QUANTIZED_H
#define FASTATTN_KERNEL_GEMM_QUANTIZED_H

#include "kernel/common/vector_math.h"
#include "kernel/gemm/microkernel.h"
#include "runtime/kernel_sets.h"
#include "tuning/gemm.h"

// Integer products round keys and values in blocks, which start at multiples of BLOCK_KEYS.
enum { BLOCK_KEYS = TILE_KEYS % 64 ? TILE_KEYS : 64, TILE_BLOCKS = TILE_KEYS / BLOCK_KEYS };

// A panel of queries, or some keys or values, in words. A word holds neighbours along the axis that
// the product sums over. These are the integers' layouts, and bf16_split.c has its own.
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

// The mean of a block's vectors, `stride` apart.
INLINE vec block_mean(const real *at, ptrdiff_t stride) {
    vec sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (int key = 0; key < BLOCK_KEYS; key += 4)
        UNROLLED(i, 4) sums[i] += load(at + (key + i) * stride);
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) * splat(1.0f / BLOCK_KEYS);
}

// Exact products round too, and more so with a large mean key. Only they can repeat that rounding,
// so it counts as error, as if it came from a step of 2^-23 of the mean's length.
#define EXACT_STEP_SQUARE 0x1p-46f

// Fills in the means of a block of keys, and returns their squared length.
INLINE real find_mean_key(quantized_operand *to, packed from, int features) {
    vec length = splat(0);
    for (int c = 0; c < features; c += LANES) {
        vec mean = block_mean(from.data + c, from.row);
        store(to->means + c, mean);
        length = fmadd(mean, mean, length);
    }
    return sum_lanes(length)[0];
}

// Which of the LANES keys from `first` on are sinks.
INLINE bits sinks_among(const quantized_operand *keys, int first) {
    bits found = {0};
    for (int i = 0; i < keys->sink_count; i++)
        found |= (bits)(lane_numbers() == splat((real)(keys->sinks[i] - first)));
    return found;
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
    real *weights;  // [word][PANEL_ROWS], or wherever the softmax points it
    real weight_steps[PANEL_ROWS];
    real weight_starts[PANEL_ROWS];  // for crossed sums
    real weight_sums[PANEL_ROWS];    // before rounding; not finite if a score is NaN or infinity
} block_scores;

// Packs `count` queries, keys or values. False if these products cannot stand for them.
// Queries come as a panel, keys by_rows and values by_blocks.
typedef bool packer(quantized_operand *to, packed from, int count, int features);

typedef void multiplier(const gemm_args *, prefetch_queue *);

struct fa_quantized_gemm {
    int (*words_for)(int count);   // that a query, a key or a feature of the values takes
    real most_error;               // of a score
    real most_row_error;           // of a row's result, over its length
    int fewest_rows, fewest_keys;  // that pay for quantizing
    packer *pack_queries, *pack_keys, *pack_values;
    // `depth` counts numbers. c[key][row] from keys in a, and from b: a panel's words, plus
    // `column`.
    multiplier *multiply_scores;
    void (*softmax)(block_scores *);
    // c[row][feature] from weights in a, and values in b.
    multiplier *multiply_values;
};

#endif
