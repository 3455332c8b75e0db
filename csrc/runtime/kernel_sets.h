// Which matrix multiplications a call uses.
#ifndef FASTATTN_RUNTIME_KERNEL_SETS_H
#define FASTATTN_RUNTIME_KERNEL_SETS_H

#include "runtime/kernels.h"

enum { FA_INTEGER_WIDTHS = 2 };

typedef struct {
    const fa_gemm *entry;
    // The integer products that the precision allows, coarsest first. The rest are NULL.
    const fa_quantized_gemm *integers[FA_INTEGER_WIDTHS];
    const fa_matrix_unit *unit;  // NULL, or what those need
} fa_gemm_choice;

// It follows from the types, the precision and the CPU's identity, never from a timing.
fa_gemm_choice fa_choose_gemm(const fa_problem *problem, const fa_kernels *kernels,
                              fa_precision precision);

// Names the products of a long call whose inputs have this type, on the selected kernel set.
const char *fa_arithmetic_name(fa_type type, fa_precision precision);

// The width of the integers that serve a precision on the selected kernel set, or 0 if none do.
int fa_integer_bits(fa_precision precision);

#endif
