// Dropout, by a hash of each pair's place, so that both passes drop the same weights.
#ifndef FASTATTN_KERNEL_SOFTMAX_DROPOUT_H
#define FASTATTN_KERNEL_SOFTMAX_DROPOUT_H

#include "kernel/common/tile.h"

// One step of the SplitMix64 generator.
INLINE uint64_t mix(uint64_t z) {
    z += UINT64_C(0x9e3779b97f4a7c15);
    z = (z ^ z >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    z = (z ^ z >> 27) * UINT64_C(0x94d049bb133111eb);
    return z ^ z >> 31;
}

// Zeroes the entries of `values`, shaped like the tile, that dropout drops. reference.py has the
// same hash: a 64-bit key from (seed, batch, head, query), then 32-bit rounds on the key's number.
OUTLINE void drop(const tile *shape, real *values) {
    const tile t = *shape;
    const fa_problem *p = t.sequence->problem;
    const real_bits low_32 = 0xffffffff;
    const real_bits threshold = (real_bits)(p->dropout * (1 << 24));
    uint64_t entry = mix(mix(p->seed) + (uint64_t)t.sequence->number);
    real_bits lows[MOST_TILE_ROWS], highs[MOST_TILE_ROWS];
    for (int r = 0; r < padded(t.row_count); r++) {
        const fa_row *row = tile_row(t, r);
        uint64_t key = mix(mix(entry + (uint64_t)row->head) + (uint64_t)row->query);
        lows[r] = (uint32_t)(key + (uint64_t)t.first_key * 0x9e3779b9);
        highs[r] = (uint32_t)(key >> 32);
    }
    bits lane_steps = {0};
    UNROLLED(i, LANES) lane_steps[i] = (real_bits)i * 0x9e3779b9;
    EACH_VECTOR(t) {
        bits x = t.rows_across ? (bits)load(lows + lane) + (real_bits)outer * 0x9e3779b9
                               : lane_steps + (lows[outer] + (real_bits)lane * 0x9e3779b9);
        x &= low_32;
        x = (x ^ x >> 16) * 0x7feb352d & low_32;
        x ^= t.rows_across ? (bits)load(highs + lane) : (bits){0} + highs[outer];
        x = (x ^ x >> 15) * 0x846ca68b & low_32;
        store(values + at, (vec)((bits)load(values + at) & (bits)(x >> 8 >= threshold)));
    }
}

#endif
