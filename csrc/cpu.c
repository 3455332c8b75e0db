// Which targets this CPU can run, and which one is in use.
#include <string.h>

#include "plan.h"

typedef struct {
    const char *name;
    bool (*runs_here)(void);
    bool by_default;
    const fa_kernels *float32, *float64;
} target;

static bool always(void) { return true; }

extern const fa_kernels fa_generic_float32, fa_generic_float64;

#if defined(__x86_64__)
#include <cpuid.h>

extern const fa_kernels fa_avx2_float32, fa_avx2_float64;
extern const fa_kernels fa_avx512_float32, fa_avx512_float64, fa_avx512_bf16_float32;

typedef struct {
    unsigned a, b, c, d;
} registers;

static registers cpuid(unsigned leaf, unsigned subleaf) {
    registers r = {0};
    __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
    return r;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

// The register sets that the operating system saves.
static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_avx2(void) {
    return has_all(cpuid(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
           has_all(saved_state(), 0x06) && has_all(cpuid(7, 0).b, bit_AVX2);
}

#ifdef FA_EMULATE_AVX512  // the tests build these targets on AVX2, through SIMDe
static bool has_avx512(void) { return has_avx2(); }
static bool has_avx512_bf16(void) { return has_avx2(); }
#else
static bool has_avx512(void) {
    return has_avx2() && has_all(saved_state(), 0xe6) &&
           has_all(cpuid(7, 0).b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}

static bool has_avx512_bf16(void) {
    return has_avx512() && cpuid(7, 0).a >= 1 && has_all(cpuid(7, 1).a, 1 << 5);
}
#endif

#elif defined(__aarch64__)
extern const fa_kernels fa_neon_float32, fa_neon_float64;
#endif

// From worst to best.
static const target targets[] = {
    {"generic", always, true, &fa_generic_float32, &fa_generic_float64},
#if defined(__x86_64__)
    {"avx2", has_avx2, true, &fa_avx2_float32, &fa_avx2_float64},
    {"avx512", has_avx512, true, &fa_avx512_float32, &fa_avx512_float64},
    // Only on request: it has not been timed, and the dot product is said to be slow on Intel.
    {"avx512-bf16", has_avx512_bf16, false, &fa_avx512_bf16_float32, &fa_avx512_float64},
#elif defined(__aarch64__)
    {"neon", always, true, &fa_neon_float32, &fa_neon_float64},
#endif
};

enum { TARGETS = sizeof targets / sizeof *targets };

static const target *usable[TARGETS + 1];
static _Atomic(const target *) selected;

void fa_init(void) {
    for (int i = 0, count = 0; i < TARGETS; i++) {
        if (!targets[i].runs_here()) continue;
        usable[count++] = &targets[i];
        if (targets[i].by_default) selected = &targets[i];
    }
    fa_pool_init();
}

const char *fa_target_name(int index) {
    return index < TARGETS && usable[index] ? usable[index]->name : NULL;
}

bool fa_select_target(const char *name) {
    for (int i = 0; usable[i]; i++) {
        if (strcmp(usable[i]->name, name)) continue;
        selected = usable[i];
        return true;
    }
    return false;
}

const char *fa_selected_target(void) { return atomic_load(&selected)->name; }

const fa_kernels *fa_kernels_for(fa_type arithmetic) {
    const target *chosen = selected;
    return arithmetic == FA_FLOAT64 ? chosen->float64 : chosen->float32;
}
