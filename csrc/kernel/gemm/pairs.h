// The one product that a unit for bfloat16 must define.
#ifndef FASTATTN_KERNEL_GEMM_PAIRS_H
#define FASTATTN_KERNEL_GEMM_PAIRS_H

#include "kernel/gemm/gemm.h"

// c[m][n] = a[m][word] . b[word][n], or +=. The lanes of a vector are neighbours in n. A unit may
// round `rows` up to a multiple of LANES, or of KR if that is less. `depth` counts words, in whole
// steps.
typedef struct {
    const real *a, *b;
    real *c;
    ptrdiff_t a_row, b_vector, c_row, c_vector;
    int rows, vectors, depth;
    bool add;
} pair_product;

static void multiply_pairs(prefetch_queue *prefetch, const pair_product *p);

#endif
