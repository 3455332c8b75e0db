// What this CPU and its operating system offer, as a set of bits.
#ifndef FASTATTN_RUNTIME_CPU_H
#define FASTATTN_RUNTIME_CPU_H

typedef enum {
    FA_AVX2 = 1 << 0,  // with FMA and F16C
    FA_AVX_VNNI = 1 << 1,
    FA_AVX512 = 1 << 2,  // F, DQ, BW and VL
    FA_AVX512_VNNI = 1 << 3,
    FA_AVX512_BF16 = 1 << 4,
    FA_NEON_DOT = 1 << 5,

    // These follow from the CPU's identity.
    FA_FAST_INT16 = 1 << 16,  // it multiplies 16-bit integers faster than float32
} fa_cpu_feature;

unsigned fa_cpu_features(void);

#endif
