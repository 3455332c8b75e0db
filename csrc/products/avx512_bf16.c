// bfloat16 pairs on AVX-512 with BF16.
#define HAS_PAIRS 1
#include "../targets/avx512.h"

#include "../kernel/pairs.h"
