// What the entry points and the plan know of the kernels, which are compiled for each instruction
// set.
#ifndef FASTATTN_RUNTIME_KERNELS_H
#define FASTATTN_RUNTIME_KERNELS_H

#include "runtime/pool.h"

typedef struct fa_plan fa_plan;

// A way to multiply the matrices of the prefill and backward kernels. This is its geometry, and
// kernel/gemm/gemm.h has its calls.
typedef struct {
    const char *name;
    int mr, nr;  // the micro-kernel's block of sums: keys by rows, for scores
    int kr;      // the numbers that one step multiplies. Packers pad each depth to this, with zeros
    int tile_keys, backward_keys;  // of a tile in each kernel: multiples of kr
    int operand_bytes;             // of one packed number
    const struct gemm_calls *calls;
} fa_gemm;

// Integer products, which stand in for the float ones on some blocks: kernel/gemm/quantized.h.
typedef struct fa_quantized_gemm fa_quantized_gemm;

// The kernels of an instruction set, for one arithmetic type.
typedef struct {
    const fa_gemm *gemm;  // in that type
    int panel_rows, backward_rows;
    int most_kv_heads;  // that one task of the decode kernel can take
    int decode_rows;    // the decode kernel is faster up to here, and twice as far on a long cache
    size_t (*state_bytes)(const fa_problem *, int64_t rows);
    size_t (*forward_scratch)(const fa_plan *), (*backward_scratch)(const fa_plan *);
    void (*forward)(fa_worker *), (*backward)(fa_worker *);
    void (*copy)(fa_worker *), (*activate)(fa_worker *), (*normalize)(fa_worker *);
    void (*merge)(fa_worker *);
    void (*write_pages)(fa_worker *), (*read_pages)(fa_worker *);  // see cache/page_move.h
} fa_kernels;

// Of the selected kernel set.
const fa_kernels *fa_kernels_for(fa_type arithmetic);

#endif
