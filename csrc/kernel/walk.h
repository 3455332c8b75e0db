// A walk owns which tiles some rows visit. Every kernel and both prefetchers follow it.
#ifndef FASTATTN_KERNEL_WALK_H
#define FASTATTN_KERNEL_WALK_H

#include "scores.h"

typedef struct {
    int64_t first, end;  // the keys of the current tile
    int64_t limit;       // where the walk ends
    int tile_keys;       // no tile crosses a multiple of this
} walk;

// A walk over the keys first..end, for rows whose panels have these bands. `first` is even.
INLINE walk start_walk(const fa_sequence *s, const fa_row *rows, int row_count,
                       const fa_band *bands, int panels, int64_t first, int64_t end,
                       int tile_keys) {
    (void)s, (void)rows, (void)row_count, (void)bands, (void)panels;
    return (walk){first, first, end, tile_keys};
}

// Where the tile after the current one starts. It may lie past the limit.
INLINE int64_t next_key(const walk *path) { return path->end; }

// Moves to the next tile, or to the first. False when there is none.
INLINE bool advance(walk *path) {
    path->first = next_key(path);
    path->end = fa_min(path->limit, (path->first / path->tile_keys + 1) * path->tile_keys);
    return path->first < path->limit;
}

// Places a tile on the keys of first..end that its rows can see. False if there are none.
// It starts on an even key, which keeps bfloat16 pairs together.
INLINE bool open_tile(tile *t, int64_t first, int64_t end) {
    first = fa_max(first, t->band->first), end = fa_min(end, t->band->end);
    if (first >= end) return false;
    t->first_key = first & -2, t->keys = (int)(end - t->first_key), t->biased = false;
    return !(t->sequence->problem->bias.data || t->band->holes[0] || t->band->holes[1]) ||
           load_bias(t);
}

// Whether every row of an open tile is known to see every one of its keys. A bias may still hold
// -inf: `biased` tells whether there is one.
INLINE bool tile_is_whole(const tile *t) {
    const fa_band *band = t->band;
    if (band->holes[0] || band->holes[1]) return false;
    return band->common_first <= t->first_key && t->first_key + t->keys <= band->common_end;
}

#endif
