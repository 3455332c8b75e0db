// AVX-512, where a call that is all bfloat16 multiplies with the dot-product instruction.
#define HAS_PAIRS 1
#include "../simd/avx512.h"
#include "avx512_sizes.h"

#define KERNELS fa_avx512_bf16_float32
#include "../kernel/kernels.h"
