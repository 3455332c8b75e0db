// What the entry points and the plan know of the kernels, which are compiled for each instruction
// set.
#ifndef FASTATTN_RUNTIME_KERNELS_H
#define FASTATTN_RUNTIME_KERNELS_H

#include "runtime/pool.h"

typedef struct fa_plan fa_plan;

// A way to multiply the matrices of the prefill and backward kernels. This is its geometry, and
// kernel/gemm/gemm.h has its calls.
typedef struct {
    const char *name;  // for show_config
    // The micro-kernel's block of scores: keys by rows. It sets the rate of prefetching.
    int mr, nr;
    // The numbers that one step multiplies: a power of two. Packers pad each depth to it with
    // zeros.
    int kr;
    // The keys of a prefill tile and of a backward one. take_context states their limits.
    int tile_keys, backward_keys;
    int operand_bytes;  // of one packed number
    const struct gemm_calls *calls;
    const fa_matrix_unit *unit;  // NULL if it needs no set-up
} fa_gemm;

// Integer products, which stand in for the float ones on some blocks: kernel/gemm/quantized.h.
typedef struct fa_quantized_gemm fa_quantized_gemm;

// The kernels of an instruction set, for one arithmetic type.
typedef struct {
    const fa_gemm *gemm;  // in that type
    int lanes, panel_rows, backward_rows;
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
