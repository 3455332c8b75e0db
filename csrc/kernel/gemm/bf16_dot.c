// bfloat16 products by a vector instruction that multiplies pairs, such as vdpbf16ps.
#define KR 2
#define NR SCORE_VECTORS

#include "kernel/gemm/bf16.h"
#include "kernel/gemm/microkernel.h"

static void multiply_pairs(prefetch_queue *prefetch, const pair_product *p) {
    multiply((block_shape){SCORE_ROWS, SCORE_VECTORS, BFLOAT16_PAIRS}, vector_args(p), prefetch);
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
