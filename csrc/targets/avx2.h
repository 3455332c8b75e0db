// The vector layer and the sizes of the AVX2 targets.
#ifndef FASTATTN_TARGETS_AVX2_H
#define FASTATTN_TARGETS_AVX2_H

#include "../simd/avx2.h"

// Twelve of the sixteen registers accumulate.
enum { SCORE_ROWS = 4, SCORE_VECTORS = 3, VALUE_ROWS = 6, VALUE_VECTORS = 2 };
enum { TILE_KEYS = 128, BACKWARD_ROWS = 48, BACKWARD_KEYS = 96, HANDOVER_ROWS = FA_DOUBLE ? 4 : 8 };
enum { VECTOR_REGISTERS = 16 };

#endif
