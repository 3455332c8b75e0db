#include "avx512.h"

#if FA_DOUBLE
#define KERNELS fa_avx512_float64
#else
#define KERNELS fa_avx512_float32
#endif
#include "../kernel/kernels.h"
