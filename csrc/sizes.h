// Small operations on sizes and indices.
#ifndef FASTATTN_SIZES_H
#define FASTATTN_SIZES_H

#include <stdint.h>

static inline int64_t fa_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t fa_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t fa_clamp(int64_t x, int64_t low, int64_t high) {
    return fa_min(fa_max(x, low), high);
}
static inline int64_t fa_blocks(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t fa_round_up(int64_t x, int64_t step) { return fa_blocks(x, step) * step; }

#endif
