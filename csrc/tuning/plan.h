// The sizes by which work is cut into tasks. Those marked "bits" are part of the arithmetic: a
// change to one changes results by rounding.
#ifndef FASTATTN_TUNING_PLAN_H
#define FASTATTN_TUNING_PLAN_H

// Costs, in multiply-adds.
enum {
    THREAD_COST = 700000,       // takes about as long as waking a thread
    READING_ROWS = 6,           // reading a key costs as much as this many rows do
    STARTING_KEYS = 8,          // loading and writing a row costs as much as this many keys do
    EXPONENTIAL_FEATURES = 12,  // a weight's exponential costs as much as this many features do
    TANH_COST = 16,             // one feature of an additive score
    BACKWARD_COST = 3,          // a backward pass, in forward passes
    SAMPLED_ROWS = 8,           // rows whose bands price a work item
};

// How finely a thread's share is cut. Small work items even out the finishing times, but each packs
// its operands again.
enum {
    FINE_ITEMS = 16,       // while work items stay efficient
    COARSE_ITEMS = 3,      // even if they do not
    DECODE_ITEMS = 6,      // of the decode kernel, whose KV splits cost next to nothing
    EFFICIENT_ROWS = 128,  // a forward work item that pays for packing each tile
    EFFICIENT_BLOCKS = 2,  // tiles of keys in a backward work item that pays for packing its rows
    AMPLE_UNITS = 32,      // for each thread: they even out by themselves, whatever their lengths
};

// What stays in the L2 cache.
enum {
    ITEM_BYTES = 256 << 10,           // a forward work item's queries and results
    MOST_ROWS = 512,                  // more would gain nothing
    BACKWARD_ITEM_BYTES = 640 << 10,  // a backward work item's keys, values and their gradients
};

// Keys that sequences share stay in the L3 cache up to here. Past it they take turns by KV splits.
enum { SHARED_BYTES = 4 << 20 };

// A backward pass that needs more work items for one sequence is refused as out of memory. Only
// broadcast keys can be so many, and listing them would take seconds.
enum { MOST_SEQUENCE_ITEMS = 1 << 20 };

// The most rows of all KV heads together in one task of the decode kernel.
enum { MOST_SPANNED_ROWS = 64 };

// The forward kernel and its KV splits (bits).
enum {
    LONG_CACHE = 2048,  // keys that come from memory, which the decode kernel reads faster
    DECODE_SPLIT_KEYS = 512,
    SPLIT_TILES = 16,        // of the prefill kernel,
    SPLIT_FEATURES = 256,    // up to this many features of a key and a value; then fewer,
    FEWEST_SPLIT_TILES = 2,  // down to this
    MOST_SPLITS = 64,
    MOST_SPLIT_ROWS = 256,  // more rows than this give threads enough to share
};

// Rows past the last whole vector go to the decode kernel (bits).
enum {
    ODD_ROW_LANES = 8,     // each costs about as much there as this many lanes do in prefill
    SHORT_ROWS = 48,       // under this many, a task of their own doubles that
    MOST_EVEN_ROWS = 640,  // with more, the gain is too small to measure
};

// The backward pass (bits).
enum {
    // A sequence with this many rows for each key has too few blocks of keys to share, so its rows
    // are cut too.
    TALL_RATIO = 4,
    FEWEST_TALL_ROWS = 1024,
    MOST_ROW_CUTS = 64,
    BIAS_BLOCKS = 2,   // tiles of keys in a work item that adds to a bias's gradient, or more
    FIXED_ITEMS = 16,  // where that leaves this many work items
    // Runs of batch entries, each with a copy of a shared bias's gradient.
    FEWEST_RUN_ENTRIES = 4,  // which pay for clearing and adding the copy
    FEWEST_RUNS = 8,
    MOST_RUNS = 64,
    MOST_COPIED_BYTES = 16 << 20,
};

#endif
