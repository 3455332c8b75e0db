// bfloat16 products by a vector instruction that multiplies pairs, such as vdpbf16ps.
#define KR 2
#define NR SCORE_VECTORS

#include "kernel/gemm/bf16.h"
#include "kernel/gemm/microkernel.h"

static void multiply_pairs(prefetch_queue *prefetch, const pair_product *p) {
    gemm_args args = {.a = p->a,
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
    multiply((block_shape){SCORE_ROWS, SCORE_VECTORS, BFLOAT16_PAIRS}, args, prefetch);
}

const fa_gemm ENTRY = {
    .name = "bfloat16 dot products",
    .mr = SCORE_ROWS,
    .nr = PANEL_ROWS,
    .kr = KR,
    .tile_keys = TILE_KEYS,
    .backward_keys = BACKWARD_KEYS,
    .operand_bytes = 2,
    .calls = &BF16_CALLS,
};
