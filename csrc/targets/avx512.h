// The vector layer and the sizes of the AVX-512 targets.
#ifndef FASTATTN_TARGETS_AVX512_H
#define FASTATTN_TARGETS_AVX512_H

#include "../simd/avx512.h"

// 24 of the 32 registers accumulate. A tile of scores and one of values fit in the L1 cache
// together.
enum { SCORE_ROWS = 6, SCORE_VECTORS = 4, VALUE_ROWS = 6, VALUE_VECTORS = 4 };
enum { TILE_KEYS = 64, BACKWARD_ROWS = 64, BACKWARD_KEYS = 48, HANDOVER_ROWS = FA_DOUBLE ? 6 : 8 };
enum { VECTOR_REGISTERS = 32 };

#endif
