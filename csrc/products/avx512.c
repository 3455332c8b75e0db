// Integer products on AVX-512, with or without VNNI.
#include "../targets/avx512.h"

#include "../kernel/integer_products.h"
