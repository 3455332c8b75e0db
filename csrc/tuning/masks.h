// Tuning constants of masks and biases. None changes which keys a row sees.
#ifndef FASTATTN_TUNING_MASKS_H
#define FASTATTN_TUNING_MASKS_H

enum {
    // A gap of this many keys costs more to compute than the start of another tile does.
    FA_LONG_GAP = 32,

    // The planner counts this many runs of a row to price it, and extrapolates from there.
    FA_COUNTED_RUNS = 256,

    // A tile at the edge of a band goes strip by strip if that leaves at most this share of its
    // work. With narrower vectors, panels are narrow too, and a strip's product is slow.
    FA_STRIP_PERCENT = 75,
    FA_STRIP_LANES = 16,

    // The backward pass finds the queries that keep a group of this many keys. It reads their
    // list in ranges, and bridges the gaps that could not hold a block of rows.
    FA_GROUP_KEYS = 64,
    FA_BRIDGED_QUERIES = 16,

    // Summaries of an array's rows are kept if they all fit in this many bytes, or if each takes
    // at most this share of its row.
    FA_SUMMARY_BYTES = 1 << 20,
    FA_SUMMARY_SHARE = 100,

    // A bias this low is taken for a mask, and tested for whether its weights must underflow.
    // Programs use -1e4, -1e9 or the lowest finite number.
    FA_NEGLIGIBLE_BIAS = -1000,
    // That test reads every key and value once, which smaller problems do not repay.
    FA_NEGLIGIBLE_ROWS = 48,
    FA_NEGLIGIBLE_KEYS = 64,
};

#endif
