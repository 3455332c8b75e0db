// Integer products on AVX2, with or without AVX-VNNI.
#include "../targets/avx2.h"

#include "../kernel/integer_products.h"
