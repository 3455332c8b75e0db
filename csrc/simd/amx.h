// Intel's tile instructions. Every tile is set up as LANES rows of one vector.
//
// They are written as assembly, because GCC 12 does not know that its intrinsics read memory, and
// deletes the stores that feed them. A tile's number must be a literal.
#ifndef FASTATTN_SIMD_AMX_H
#define FASTATTN_SIMD_AMX_H

#include "kernel/common/target.h"

#define TILE_ZERO(tile) __asm__ volatile("tilezero %%tmm" #tile::)
// `stride` counts bytes.
#define TILE_LOAD(tile, from, stride) \
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm" #tile::"r"(from), "r"(stride) : "memory")
#define TILE_STORE(tile, to, stride) \
    __asm__ volatile("tilestored %%tmm" #tile ", (%0,%1,1)" ::"r"(to), "r"(stride) : "memory")
// c[m][n] += a[m][word] . b[word][n], on pairs of bfloat16. Denormals count as zero.
#define TILE_MULTIPLY(c, a, b) __asm__ volatile("tdpbf16ps %%tmm" #b ", %%tmm" #a ", %%tmm" #c::)

// A configuration is 64 bytes. That of unused tiles is all zeros, and loading it releases them.
INLINE void load_tile_config(const void *from) {
    __asm__ volatile("ldtilecfg (%0)" ::"r"(from) : "memory");
}
INLINE void store_tile_config(void *to) { __asm__ volatile("sttilecfg (%0)" ::"r"(to) : "memory"); }

#endif
