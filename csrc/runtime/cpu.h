// What this CPU and its operating system offer, as a set of bits.
#ifndef FASTATTN_RUNTIME_CPU_H
#define FASTATTN_RUNTIME_CPU_H

#include <stdbool.h>

typedef enum {
    FA_AVX2 = 1 << 0,  // with FMA and F16C
    FA_AVX_VNNI = 1 << 1,
    FA_AVX512 = 1 << 2,  // F, DQ, BW and VL
    FA_AVX512_VNNI = 1 << 3,
    FA_AVX512_BF16 = 1 << 4,
    FA_NEON_DOT = 1 << 5,
    FA_AMX = 1 << 6,      // with bfloat16. The system may still refuse it: see fa_request_tiles
    FA_NEON_MM = 1 << 7,  // bfmmla and smmla

    // These follow from the CPU's identity.
    FA_FAST_INT16 = 1 << 16,  // it multiplies 16-bit integers faster than float32
    FA_FAST_PAIRS = 1 << 17,  // likewise pairs of bfloat16, on its vector units
    FA_FAST_MMLA = 1 << 18,   // its matrix instructions outrun its FMAs and dot products
    FA_NEVER = 1 << 30,       // no CPU has it
} fa_cpu_feature;

unsigned fa_cpu_features(void);

// Whether this process may use AMX. The first call asks the system, after which Linux refuses small
// signal stacks; so call it only when tiles are needed.
bool fa_request_tiles(void);
// Whether that has been refused. It asks nothing.
bool fa_tiles_were_refused(void);

#endif
