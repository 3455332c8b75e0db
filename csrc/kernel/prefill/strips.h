// A strip is one vector of a tile's rows, on the keys that they reach. Where a panel meets the edge
// of a band or a mask, its strips leave out most of what is hidden, and change no bit.
//
//   keys      0       16      32      48      64
//   strip 0   |#.....|
//   strip 1   |########.......|
//   strip 2   |################.......|
//   strip 3   |########################.......|
#ifndef FASTATTN_KERNEL_PREFILL_STRIPS_H
#define FASTATTN_KERNEL_PREFILL_STRIPS_H

#include "kernel/mask/tile_iterator.h"

INLINE bool bias_hides(const tile *strip, int key) {
    return !any_lane((bits)(load(strip->bias + key * strip->stride) != splat(-INFINITY)));
}

// It may have no keys.
INLINE tile strip_of(const tile *t, int lane) {
    tile strip = *t;
    strip.rows += lane;
    strip.row_count = (int)fa_min(LANES, t->row_count - lane);
    strip.rows_above += lane;
    strip.rows_below += t->row_count - lane - strip.row_count;
    strip.bias += lane;

    int64_t band_first = INT64_MAX;
    int64_t band_end = 0;
    for (int r = 0; r < strip.row_count; r++) {
        band_first = fa_min(band_first, strip.rows[r].first);
        band_end = fa_max(band_end, strip.rows[r].end);
    }
    int first = (int)fa_clamp(band_first - t->first_key, 0, t->keys);
    int end = (int)fa_clamp(band_end - t->first_key, first, t->keys);
    while (t->biased && first < end && bias_hides(&strip, first)) first++;
    while (t->biased && first < end && bias_hides(&strip, end - 1)) end--;

    int skipped = first & -cut_step(t);
    strip.first_key += skipped;
    strip.keys = first < end ? (int)fa_min(fa_round_up(end, cut_step(t)), t->keys) - skipped : 0;
    strip.bias += skipped * t->stride;
    return strip;
}

// Cuts an open tile with rows across. Returns the count of strips, or 0 if they would not pay.
INLINE int cut_strips(tile strips[SCORE_VECTORS], const tile *t) {
    if (LANES < (int)FA_STRIP_LANES || t->row_count <= LANES || t->bias_is_late) return 0;
    int64_t common = fa_min(t->band->common_end, t->first_key + t->keys) -
                     fa_max(t->band->common_first, t->first_key);
    if (2 * common > t->keys && !t->has_holes) return 0;
    int count = padded(t->row_count) / LANES;
    int keys = 0;
    for (int i = 0; i < count; i++) {
        strips[i] = strip_of(t, i * LANES);
        keys += strips[i].keys;
    }
    return 100 * keys <= FA_STRIP_PERCENT * count * t->keys ? count : 0;
}

#endif
