// Tuning constants of the decode kernel. None of them changes a bit of any result.
#ifndef FASTATTN_TUNING_DECODE_H
#define FASTATTN_TUNING_DECODE_H

enum {
    // Places in memory that are fetched side by side. A CPU's own prefetcher follows each of them,
    // which keeps more lines in flight than one stream can have. Six do not lie a power of two
    // apart.
    STREAMS = 6,
    // Each line is asked for again when its stream has gone on this far. A request that the CPU
    // dropped would otherwise stall the next tile for the whole latency of memory.
    REPEAT_VECTORS = 8,
    // With vectors up to this size, keys and values are fetched side by side, and otherwise in
    // turn. The first is faster on Zen 3, and the second on Zen 4.
    SIDE_BY_SIDE_VECTOR_BYTES = 32,
    // Keys and values of a tile up to this size are all fetched during the tile before. Beyond it,
    // two tiles would not fit in the L2 cache, and they are read and fetched in stages.
    WHOLE_TILE_BYTES = 192 << 10,
    STAGE_BYTES = 64 << 10,
    // Rows of a matrix that lie no further apart than this are fetched with the gaps between them.
    NEAR_BYTES = 256,
    // The room of a schedule. What does not fit is left to the CPU's own prefetcher.
    MOST_STREAM_SETS = 256,

    // Keys that are scored at once when an array stores them feature by feature: enough to read a
    // whole page of memory from each feature in turn.
    AHEAD_KEYS = 1024,
    // Tokens that are multiplied at once. They stay in the L1 cache for all features and rows.
    BLOCK_TOKENS = 32,

    // Arrays in Fortran order. This many features are read side by side, while as many more are
    // fetched: they often share a cache set, which has room for eight.
    HEAD_FEATURES = 4,
    HEAD_TOKENS = 16,      // of each, which stay in the L1 cache for all heads and rows
    MOST_HEAD_STEP = 16,   // elements between two heads. With more, gathering them is faster
    MOST_HEAD_SLOTS = 64,  // vectors of heads, times the rows of each

    // One row of a head gains nothing from prefetches if its keys and values are in cache, and they
    // cost a fifth of its time. They are taken to be there while they come this fast.
    CACHED_BYTES_PER_NANOSECOND = 24,

    // Narrow values are read as they lie for up to this many rows. More share a transposed copy.
    MOST_DENSE_ROWS = 4,
    // Keys and values of up to this many vectors for a token, end to end and not in main memory,
    // are
    // left to the CPU's own prefetcher. Listing their next tile would take a fifth of the time.
    UNFETCHED_TOKEN_VECTORS = 2,

    // Pages of up to this many tokens are too short to stream one head at a time.
    SHORT_PAGE_KEYS = 32,

    // The prefill kernel does not pack a tile of values up to this size.
    UNPACKED_VALUE_BYTES = 8 << 10,

    // The last tasks, for each thread, are not claimed ahead of time.
    LATE_TASKS = 4,

    // Problems with fewer elements than this are taken to be in cache, and are not prefetched.
    CACHED_ELEMENTS = 1 << 15,
    // Keys and values of more bytes than this are taken to come from main memory.
    UNCACHED_BYTES = 24 << 20,
};

#endif
