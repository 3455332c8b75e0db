// The table of quantized storage formats. Arrays of floats are read by pack.h.
#ifndef FASTATTN_KERNEL_KV_FORMATS_H
#define FASTATTN_KERNEL_KV_FORMATS_H

#include "kernel/gemm/gemv_quantized.h"
#include "kernel/kv/page_format.h"
#include "kernel/kv/quantized_page.h"

// Products that only the float32 kernels have.
#if FA_DOUBLE
#define IN_FLOAT32(function) NULL
#else
#define IN_FLOAT32(function) function
#endif

static const page_format PAGE_FORMATS[] = {
    [FA_UNQUANTIZED] = {0},
    [FA_QUANTIZED_INT8] = {pack_int8_keys, pack_int8_values, IN_FLOAT32(score_int8),
                           IN_FLOAT32(add_int8_values)},
    [FA_QUANTIZED_INT4] = {pack_int4_keys, pack_int4_values, IN_FLOAT32(score_int4),
                           IN_FLOAT32(add_int4_values)},
};

#endif
