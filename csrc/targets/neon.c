#include "../simd/neon.h"

// 24 of the 32 registers accumulate.
enum { SCORE_ROWS = 6, SCORE_VECTORS = 4, VALUE_ROWS = 6, VALUE_VECTORS = 4 };
enum { TILE_KEYS = 96, BACKWARD_ROWS = 48, BACKWARD_KEYS = 48, HANDOVER_ROWS = FA_DOUBLE ? 4 : 8 };

#if FA_DOUBLE
#define KERNELS fa_neon_float64
#else
#define KERNELS fa_neon_float32
#endif
#include "../kernel/kernels.h"
