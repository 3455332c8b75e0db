// Includes the instruction set that a unit is compiled for, which units.py names in FA_SIMD. Its
// header in simd/ defines the vector operations, and these sizes for the float kernels:
//
//   SCORE_ROWS, SCORE_VECTORS     the register block of the scores: keys by vectors of rows
//   VALUE_ROWS, VALUE_VECTORS     that of the weighted values: rows by vectors of features
//   TILE_KEYS                     keys in a prefill tile
//   BACKWARD_ROWS, BACKWARD_KEYS  the backward tile
//   DECODE_ROWS                   the most rows that always go to the decode kernel
//   VECTOR_REGISTERS
#ifndef FASTATTN_KERNEL_COMMON_TARGET_H
#define FASTATTN_KERNEL_COMMON_TARGET_H

#ifndef FA_SIMD  // for a header that is read alone, as by an editor
#define FA_SIMD "simd/generic.h"
#endif
#include FA_SIMD

// The rows whose scores are computed together: see kernel/common/tile.h.
enum { PANEL_ROWS = SCORE_VECTORS * LANES };

#endif
