// bfloat16 products by Arm's bfmmla.
#define KR 8  // two steps of the instruction, which regroup_rows lays out together
#define NR SCORE_VECTORS
#define REGROUPS 1

#include "kernel/gemm/bf16.h"
#include "kernel/gemm/mmla.h"

INLINE void regroup_a(packed a, int rows, int depth) { regroup_rows(a, rows, depth); }
INLINE void regroup_b(real *b, int depth) { regroup_lanes(b, LANES, depth); }

static void multiply_pairs(prefetch_queue *prefetch, const pair_product *p) {
    multiply_by_mmla(MMLA_ROWS, BFLOAT16_PAIRS, vector_args(p), prefetch);
}

const fa_gemm ENTRY = {
    .name = "bfloat16 matrix instructions",
    .mr = MMLA_ROWS,
    .nr = MMLA_VECTORS * LANES,
    .kr = KR,
    .tile_keys = TILE_KEYS,
    .backward_keys = BACKWARD_KEYS,
    .operand_bytes = 2,
    .calls = &BF16_CALLS,
};
