// A tile holds the scores of some rows for a run of keys, in one of two layouts:
//
//   rows across                          keys across
//   key 0   | row 0 | row 1 | ... |      row 0   | key 0 | key 1 | ... |
//   key 1   | row 0 | row 1 | ... |      row 1   | key 0 | key 1 | ... |
//           <------- stride ------>              <------- stride ------>
//
// Code that goes through EACH_VECTOR, of_row and key_numbers serves both.
#ifndef FASTATTN_KERNEL_TILE_H
#define FASTATTN_KERNEL_TILE_H

#include "loader.h"
#include "product.h"

enum { MOST_TILE_ROWS = 64, MOST_TILE_KEYS = 256 };
_Static_assert((int)PANEL_ROWS <= MOST_TILE_ROWS && (int)BACKWARD_ROWS <= MOST_TILE_ROWS,
               "tile rows");

typedef struct {
    const fa_sequence *sequence;
    const fa_row *rows;
    const fa_band *band;
    int64_t first_key;
    int row_count, keys;
    int rows_above, rows_below;  // of the kernel's rows, those that open_part has left out
    bool rows_across;  // [key][row], and otherwise [row][key]; padded to whole vectors both ways
    ptrdiff_t stride;
    real *scores;
    real *bias, *spare;  // scratch of the same shape
    bool biased;         // `bias` holds the bias, with -inf where a mask has a hole
    bool is_exact;       // rows across, with exact products: it may lose rows, and take a bias late
    bool bias_is_late;   // adjust_scores works a structured bias out, and `bias` holds none of it
    bool has_holes;    // a mask may hide keys inside the rows' bands, or the bias is faint at some
    real *cap_slopes;  // NULL, or receives the soft cap's derivative
} tile;

typedef real row_values[MOST_TILE_ROWS];

INLINE int tile_lines(tile t) { return t.rows_across ? t.keys : t.row_count; }
INLINE int tile_lanes(tile t) { return t.rows_across ? t.row_count : t.keys; }

// Runs its body with `line`, `lane` and the offset `at` of each vector of a tile.
#define EACH_VECTOR(t)                                      \
    for (int lane = 0; lane < tile_lanes(t); lane += LANES) \
        for (ptrdiff_t line = 0, at = lane; line < tile_lines(t); line++, at += (t).stride)

INLINE vec of_row(tile t, const real *values, ptrdiff_t line, int lane) {
    return t.rows_across ? load(values + lane) : splat(values[line]);
}

// Counted from the tile's first key.
INLINE vec key_numbers(tile t, ptrdiff_t line, int lane) {
    return t.rows_across ? splat((real)line) : lane_numbers() + splat((real)lane);
}

// Lanes past the last row repeat it.
INLINE const fa_row *tile_row(tile t, int r) {
    return &t.rows[r < t.row_count ? r : t.row_count - 1];
}

#endif
