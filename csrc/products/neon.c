// Integer products on NEON, with or without the dot product.
#include "../targets/neon.h"

#include "../kernel/integer_products.h"
