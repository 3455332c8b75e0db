// The one product that a unit for bfloat16 must define, and what else it may.
#ifndef FASTATTN_KERNEL_GEMM_PAIRS_H
#define FASTATTN_KERNEL_GEMM_PAIRS_H

#include "kernel/gemm/gemm.h"
#include "kernel/gemm/microkernel.h"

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

// The same product, for a micro-kernel whose sums lie in vector registers.
INLINE gemm_args vector_args(const pair_product *p) {
    return (gemm_args){.a = p->a,
                       .a_row = p->a_row,
                       .a_step = 1,
                       .b = (const char *)p->b,
                       .b_step = sizeof(vec),
                       .b_vector = p->b_vector,
                       .b_block = SCORE_VECTORS * p->b_vector * (ptrdiff_t)sizeof(real),
                       .c = p->c,
                       .c_row = p->c_row,
                       .c_vector = p->c_vector,
                       .rows = p->rows,
                       .vectors = p->vectors,
                       .depth = p->depth,
                       .add = p->add};
}

// A unit that reads words in another order defines REGROUPS as 1, and these two. They get every a,
// and every vector of a b, once it is packed. Each depth step must stay where it is.
#ifdef REGROUPS
INLINE void regroup_a(packed a, int rows, int depth);
INLINE void regroup_b(real *b, int depth);
#else
#define REGROUPS 0
INLINE void regroup_a(packed a, int rows, int depth) { (void)a, (void)rows, (void)depth; }
INLINE void regroup_b(real *b, int depth) { (void)b, (void)depth; }
#endif

// 2^x for x up to about 0, within 1.1e-4: a twentieth of what rounding to bfloat16 adds. It is
// exact at integers, so a row's top weight is 1.
INLINE void rough_exp2_each(vec x[CHAINS]) {
    static const real terms[] = {1, 0.695424317f, 0.226307844f, 0.0782678386f};
    vec fractions[CHAINS], powers[CHAINS];
    UNROLLED(i, CHAINS) fractions[i] = fraction_of(x[i]);
    POLYNOMIAL(terms, CHAINS, fractions, powers);
    UNROLLED(i, CHAINS) x[i] = times_power_of_two(powers[i], x[i]);
}

#endif
