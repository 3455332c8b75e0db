#include "neon.h"

#if FA_DOUBLE
#define KERNELS fa_neon_float64
#else
#define KERNELS fa_neon_float32
#endif
#include "../kernel/kernels.h"
