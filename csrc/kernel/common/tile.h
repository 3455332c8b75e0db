// A tile holds the scores of some rows for a run of keys. In prefill and backward the rows lie
// across the lanes: up to a panel of them, or BACKWARD_ROWS. In decode the keys do:
//
//   rows across                          keys across
//   key 0   | row 0 | row 1 | ... |      row 0   | key 0 | key 1 | ... |
//   key 1   | row 0 | row 1 | ... |      row 1   | key 0 | key 1 | ... |
//           <------- stride ------>              <------- stride ------>
//
// Code that goes through EACH_VECTOR, of_row and key_numbers serves both.
#ifndef FASTATTN_KERNEL_COMMON_TILE_H
#define FASTATTN_KERNEL_COMMON_TILE_H

#include "kernel/common/pack.h"

enum { MOST_TILE_ROWS = 64, MOST_TILE_KEYS = 256 };
_Static_assert((int)PANEL_ROWS <= MOST_TILE_ROWS && (int)BACKWARD_ROWS <= MOST_TILE_ROWS,
               "tile rows");

typedef struct {
    const fa_sequence *sequence;
    const fa_row *rows;
    const fa_band *band;
    int64_t first_key;
    int row_count, keys;
    int key_step;                // tiles start at multiples of this: a power of two, from 2 up
    int rows_above, rows_below;  // of the kernel's rows, those that open_part has left out
    bool rows_across;  // [key][row], and otherwise [row][key]; padded to whole vectors both ways
    ptrdiff_t stride;
    real *scores;
    real *bias, *spare;  // scratch of the same shape
    bool biased;         // `bias` holds the bias, with -inf where a mask has a hole
    bool is_exact;       // rows across, with exact products: it may lose rows, and take a bias late
    bool bias_is_late;   // adjust_scores works a structured bias out, and `bias` holds none of it
    bool has_holes;      // a mask or a negligible bias may hide keys inside the rows' bands
    real *cap_slopes;    // NULL, or receives the soft cap's derivative
    const struct program_space *program;  // the scratch of the problem's score program
} tile;

typedef real row_values[MOST_TILE_ROWS];

INLINE int tile_height(tile t) { return t.rows_across ? t.keys : t.row_count; }
INLINE int tile_lanes(tile t) { return t.rows_across ? t.row_count : t.keys; }

// Runs its body for each vector of a tile, with its place on the `outer` axis, its first `lane` on
// the other, and its offset `at`.
#define EACH_VECTOR(t)                                      \
    for (int lane = 0; lane < tile_lanes(t); lane += LANES) \
        for (ptrdiff_t outer = 0, at = lane; outer < tile_height(t); outer++, at += (t).stride)

INLINE vec of_row(tile t, const real *values, ptrdiff_t outer, int lane) {
    return t.rows_across ? load(values + lane) : splat(values[outer]);
}

// Counted from the tile's first key.
INLINE vec key_numbers(tile t, ptrdiff_t outer, int lane) {
    return t.rows_across ? splat((real)outer) : lane_numbers() + splat((real)lane);
}

// Lanes past the last row repeat it.
INLINE const fa_row *tile_row(tile t, int r) {
    return &t.rows[r < t.row_count ? r : t.row_count - 1];
}

#endif
