// The vector layer and the sizes of the portable target.
#ifndef FASTATTN_TARGETS_GENERIC_H
#define FASTATTN_TARGETS_GENERIC_H

#include "../simd/generic.h"

// Without FMA a product needs a register of its own, which leaves room for eight sums.
enum { SCORE_ROWS = 4, SCORE_VECTORS = 2, VALUE_ROWS = 4, VALUE_VECTORS = 2 };
enum { TILE_KEYS = 128, BACKWARD_ROWS = 48, BACKWARD_KEYS = 48, HANDOVER_ROWS = 4 };
enum { VECTOR_REGISTERS = 16 };

#endif
