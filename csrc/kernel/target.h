// What the kernels need of a target: its vector layer from simd/, and these sizes.
//
//   SCORE_ROWS, SCORE_VECTORS     the register block of the score product: keys by vectors of rows
//   INTEGER_SCORE_ROWS            what SCORE_ROWS is for integer products
//   VALUE_ROWS, VALUE_VECTORS     that of the value product: rows by vectors of features
//   TILE_KEYS                     keys in a forward tile
//   BACKWARD_ROWS, BACKWARD_KEYS  the backward tile
//   HANDOVER_ROWS                 the most rows that always go to the few-query kernel
//
// A kernel header that is read alone, as by an editor, gets the portable target.
#ifndef VECTOR_BYTES
#include "../targets/generic.h"
#endif
