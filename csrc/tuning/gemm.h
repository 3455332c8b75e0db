// Where integer and bfloat16 products are used, and what they may cost in accuracy.
#ifndef FASTATTN_TUNING_GEMM_H
#define FASTATTN_TUNING_GEMM_H

enum {
    // With fewer features the products are too small a part of the work. With more, a panel no
    // longer fits the cache, and a sum of 8-bit products could leave its 32 bits.
    FEWEST_INTEGER_FEATURES = 8,
    MOST_INTEGER_FEATURES = 1024,
    // Rounding a key and its value costs what about 30 rows save on them in 8 bits, and 60 in 16.
    FEWEST_INT8_ROWS = 48,
    FEWEST_INT16_ROWS = 96,
    // Likewise, rounding a query pays from this many keys that its whole panel sees.
    FEWEST_INT8_KEYS = 64,
    FEWEST_INT16_KEYS = 192,
    // Threads share a sequence's rows in work items of at least this many, if that leaves none
    // idle.
    INTEGER_ITEM_ROWS = 128,
    // Each work item rounds the keys and values anew, so work items have this many times the rows.
    INTEGER_ITEM_FACTOR = 3,
    // A panel that sees this many keys pays for sorting its rows, which costs as much as ten do.
    SORTING_KEYS = 640,
    // Features whose 8-bit products share two 16-bit sums. More would need coarser steps.
    SHORT_RUN_FEATURES = 64,
    // More sinks than this in a block cost as much as multiplying all its values exactly.
    MOST_SINKS = 16,
};

enum {
    // From this many rows of a KV head on, decoding is bound by arithmetic, so a bfloat16 call
    // takes the prefill kernel.
    FEWEST_BFLOAT16_ROWS = 16,
    // 8-bit integers outrun bfloat16 products only on a sequence with this many rows and keys, and
    // with twice as many if it is causal: its diagonal is then computed in float32.
    INT8_OVER_BFLOAT16 = 512,
    // Each tile of keys loads, decays and stores its rows' sums once, which on AMX should cost
    // about as much as the products of 64 keys. The backward pass has two tiles of scores to keep
    // in cache.
    AMX_TILE_KEYS = 128,
    AMX_BACKWARD_KEYS = 64,
};

// Beyond this scale, or its inverse, a bfloat16 call multiplies in float32.
#define MOST_BFLOAT16_SCALE 1e6

// The most that rounding may be expected to move a row's scores on a block, as a root mean square.
// The logarithm of the row's sum moves by that much at most, and its result by about three
// quarters of it, which leaves room for the rounding of weights and values.
#define MOST_INT8_SCORE_ERROR 3.9e-2f
#define MOST_INT16_SCORE_ERROR 1.7e-3f

// A key whose squared length, or step, passes this many times its block's mean is likely to have
// most of the weight. The excess counts several times, since all rows then share that key's error.
#define OUTLYING_KEY_SQUARE 2.5f
#define OUTLYING_KEY_MARGIN 4.0f

// The ceilings. A row whose estimated error, over its length, is larger is computed again.
#define MOST_INT8_ROW_ERROR 4e-2f
#define MOST_INT16_ROW_ERROR 2e-3f

// How much of the scores' variance counts in that estimate. It is an upper bound, and dividing by
// the sum of the weights cancels a part of it; more would have rows of real models computed twice.
#define SCORE_ERROR_SHARE 0.35f
// The same in a block whose values stay exact. There one long value may carry all of the error.
#define OUTLIER_SCORE_ERROR_SHARE 2.0f

// A block's values share their steps, so one that is this many times as long as most of the others
// would take their bits. Such a block is multiplied exactly.
#define OUTLYING_VALUE 8.0f

// An attention sink has most of the weight and next to no value, so the result is made of what
// rounding would lose. A value that is this many times shorter than its block's root mean square is
// taken for one, and its key is multiplied exactly. That spares the rows a second pass.
#define DRAINED_VALUE 2.5f

// Up to here, float32's rounding of a block's top score moves its weights by under 2e-5.
#define LARGEST_ROUGH_SCORE 200.0f

// A row's maximum, once passed, is set this much too high, so that results are seldom rescaled.
#define MAXIMUM_MARGIN 4.0f

#endif
