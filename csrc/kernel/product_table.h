// The table of products: how the many-query kernel packs and multiplies its operands.
//
//   products         a word holds    compiled in          serve
//   float products   one `real`      every target         whatever the others do not
//   pairs.h          2 bfloat16      products/*_bf16.c    all tiles of a bfloat16 call, on request
//   integer_*.h      2 int16         products/*.c         blocks in which nothing is hidden
//                    4 int8
//
// All take their operands as `real`, from the loader and the source, and multiply with product.h.
#ifndef FASTATTN_KERNEL_PRODUCT_TABLE_H
#define FASTATTN_KERNEL_PRODUCT_TABLE_H

#include "../products.h"
#include "../tuning/products.h"
#include "product.h"

// Integer products round keys and values in blocks, which start at multiples of BLOCK_KEYS.
enum { BLOCK_KEYS = TILE_KEYS % 64 ? TILE_KEYS : 64, TILE_BLOCKS = TILE_KEYS / BLOCK_KEYS };

// A panel of queries, or some keys or values, in words. A word holds neighbours along the axis
// that the product sums over. Integers come with the rest of the fields.
//
//              pairs                  integers               one step for each
//   queries    [word][PANEL_ROWS]     the same               row
//   keys       [key][word]            [word][BLOCK_KEYS]     key
//   values     by_blocks, with a word where `real` has a key, for both      feature
typedef struct {
    packed words;
    real *steps;
    real unit;      // keys and values: a factor of every step
    real *means;    // keys and values: what was taken from each feature before rounding
    real *lengths;  // queries and values: each one's squared Euclidean length
    real *starts;   // [run][line]: takes out what unsigned keys, or crossing, add to a sum
    real key_length, key_step;  // keys: the squares of a typical one's length and step
    // Keys, before packing: those whose scores will be replaced, and so are not typical.
    const int *sinks;
    int sink_count;
    // Values, for rounding_error.h: a typical one's squared length, the variance that rounding adds
    // to it, and the sum of all their squares once they are centred.
    real value_length, value_variance, spread;
    real *scratch;  // for packing: see packing_scratch
} operand;

// Integer products pad features with zeros to whole vectors, and to whole groups of this many.
enum { FEATURE_GROUP = 8 };

INLINE int grouped(int64_t features) { return (int)fa_round_up(padded(features), FEATURE_GROUP); }

INLINE size_t packing_scratch(int64_t features) {
    return (size_t)fa_max(2 * grouped(features), BLOCK_KEYS) * LANES;
}

// A block's scores for one panel, on their way to integer weights. Each array has a lane for each
// row. A score is `raw * steps + offsets`.
typedef struct {
    real *raw;  // [key][PANEL_ROWS]; weighing overwrites it
    int rows;
    _Alignas(VECTOR_BYTES) real steps[PANEL_ROWS];
    real offsets[PANEL_ROWS];
    real variances[PANEL_ROWS];  // what rounding adds to a score
    real tops[PANEL_ROWS];       // the largest of `raw`, and at least -REAL_MAX

    // The results of weighing, on a scale where the top score weighs 1.
    real *weights;  // [word][PANEL_ROWS]
    real weight_steps[PANEL_ROWS];
    real weight_starts[PANEL_ROWS];  // for crossed sums
    real weight_sums[PANEL_ROWS];    // before rounding; not finite if a score is NaN or infinity
} block_scores;

// Packs `count` queries, keys or values. False if these products cannot stand for them.
// Queries come as a panel, keys by_rows and values by_blocks.
typedef bool packer(operand *to, packed from, int count, int features);

struct fa_products {
    int numbers;                                     // in a word
    real most_error;                                 // of a score, for integers
    real most_row_error;                             // of a row's result, over its length
    int fewest_rows, fewest_keys;                    // that pay for rounding, likewise
    packer *pack_queries, *pack_keys, *pack_values;  // NULL for `real`, which needs no packing
    // `depth` counts numbers. c[key][row] from keys in a, and a panel in b.
    void (*multiply_scores)(const product *, wish_list *);
    void (*weigh)(block_scores *);  // integers only: the others keep the kernel's own weights
    // c[row][feature] from weights in a, and values in b.
    void (*multiply_values)(const product *, wish_list *);
};

#endif
