#include "generic.h"

#if FA_DOUBLE
#define KERNELS fa_generic_float64
#else
#define KERNELS fa_generic_float32
#endif
#include "../kernel/kernels.h"
