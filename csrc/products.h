// Which products a call multiplies with. kernel/product_table.h says what products do.
#ifndef FASTATTN_PRODUCTS_H
#define FASTATTN_PRODUCTS_H

#include "fastattn.h"
#include "kernel_table.h"

typedef struct fa_products fa_products;

enum { FA_INTEGER_WIDTHS = 2 };

typedef struct {
    const fa_products *pairs;  // NULL, or what stands in for the kernels' own float products
    // The integer products that the precision allows, coarsest first. The rest are NULL.
    const fa_products *integers[FA_INTEGER_WIDTHS];
} fa_product_choice;

// For a forward pass that saves no state. It depends on the CPU's identity, never on a timing.
fa_product_choice fa_choose_products(const fa_problem *problem, const fa_kernels *kernels);

// The width of the integers that serve a precision on the selected target, or 0 if it is exact.
int fa_integer_bits(fa_precision precision);

#endif
