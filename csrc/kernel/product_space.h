// The products that a call uses, and their part of a worker's scratch.
#ifndef FASTATTN_KERNEL_PRODUCT_SPACE_H
#define FASTATTN_KERNEL_PRODUCT_SPACE_H

#include "../plan.h"
#include "loader.h"

typedef struct {
    bool pairs;  // multiply in bfloat16 pairs
} product_space;

// Chooses the products of a forward pass, and takes their scratch.
static void lay_out_products(product_space *space, const fa_plan *plan, arena *scratch) {
    const fa_problem *p = plan->problem;
    (void)scratch;
    space->pairs = HAS_PAIRS && plan->pass == FA_PASS_FORWARD && p->q.type == FA_BFLOAT16 &&
                   p->k.type == FA_BFLOAT16 && p->v.type == FA_BFLOAT16 && p->features % 2 == 0;
}

#endif
