#include "avx2.h"

#if FA_DOUBLE
#define KERNELS fa_avx2_float64
#else
#define KERNELS fa_avx2_float32
#endif
#include "../kernel/kernels.h"
