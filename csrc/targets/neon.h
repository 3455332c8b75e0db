// The vector layer and the sizes of the NEON targets.
#ifndef FASTATTN_TARGETS_NEON_H
#define FASTATTN_TARGETS_NEON_H

#include "../simd/neon.h"

// 24 of the 32 registers accumulate.
enum { SCORE_ROWS = 6, SCORE_VECTORS = 4, VALUE_ROWS = 6, VALUE_VECTORS = 4 };
enum { TILE_KEYS = 96, BACKWARD_ROWS = 48, BACKWARD_KEYS = 48, HANDOVER_ROWS = FA_DOUBLE ? 4 : 8 };
enum { VECTOR_REGISTERS = 32 };

#endif
