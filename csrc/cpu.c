// Which targets this CPU can run, and which one is in use. units.py defines FA_HAS_NAME for each
// target that was built.
#include <string.h>

#include "products.h"
#include "tuning/products.h"

typedef struct {
    const char *name;
    bool (*runs_here)(void);
    const fa_kernels *float32, *float64;
    const fa_products *int8, *int16, *pairs;
    bool on_request;  // never the default
} target;

static bool always(void) { return true; }

extern const fa_kernels fa_generic_float32, fa_generic_float64;

#if defined(__x86_64__)
#include <cpuid.h>

extern const fa_kernels fa_avx2_float32, fa_avx2_float64, fa_avx512_float32, fa_avx512_float64;
extern const fa_products fa_avx2_int8, fa_avx2_int16, fa_avx2_vnni_int8, fa_avx2_vnni_int16;
extern const fa_products fa_avx512_int8, fa_avx512_vnni_int8, fa_avx512_vnni_int16;
extern const fa_products fa_avx512_bf16_pairs;

// Bits that older compilers' cpuid.h lacks: in ECX of leaf 7.0, and in EAX of leaf 7.1.
enum { AVX512_VNNI = 1 << 11, AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };
// The register sets that the operating system must save.
enum { AVX_STATE = 0x06, AVX512_STATE = 0xe6 };

#define MAYBE_UNUSED static __attribute__((unused))

typedef struct {
    unsigned a, b, c, d;
} registers;

static registers cpuid(unsigned leaf, unsigned subleaf) {
    registers r = {0};
    __get_cpuid_count(leaf, subleaf, &r.a, &r.b, &r.c, &r.d);
    return r;
}

static bool has_all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

static unsigned saved_state(void) {
    unsigned low, high;
    __asm__ volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
    return low;
}

static bool has_avx2(void) {
    return has_all(cpuid(1, 0).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C) &&
           has_all(saved_state(), AVX_STATE) && has_all(cpuid(7, 0).b, bit_AVX2);
}

MAYBE_UNUSED bool has_newer(unsigned wanted) {
    return cpuid(7, 0).a >= 1 && has_all(cpuid(7, 1).a, wanted);
}

MAYBE_UNUSED bool has_avx512(void) {
    return has_avx2() && has_all(saved_state(), AVX512_STATE) &&
           has_all(cpuid(7, 0).b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
}

MAYBE_UNUSED bool has_avx512_bf16(void) { return has_avx512() && has_newer(AVX512_BF16); }

MAYBE_UNUSED bool has_avx512_vnni(void) {
    return has_avx512() && has_all(cpuid(7, 0).c, AVX512_VNNI);
}

#ifdef FA_VNNI_PREFIX  // see simd/avx2.h
MAYBE_UNUSED bool has_avx2_vnni(void) { return has_avx512_vnni(); }
#else
MAYBE_UNUSED bool has_avx2_vnni(void) { return has_avx2() && has_newer(AVX_VNNI); }
#endif

// AMD's cores before Zen 3, and Hygon's, start one integer multiplication a cycle and two FMAs.
static bool int16_is_slow(void) {
    enum { HYGON = 0x6f677948, ZEN_3_FAMILY = 0x19 };
    unsigned vendor = cpuid(0, 0).b;
    unsigned version = cpuid(1, 0).a;
    unsigned family = (version >> 8 & 0xf) + (version >> 20 & 0xff);
    return (vendor == signature_AMD_ebx || vendor == HYGON) && family < ZEN_3_FAMILY;
}

#else
static bool int16_is_slow(void) { return true; }
#endif

#if defined(__aarch64__)
extern const fa_kernels fa_neon_float32, fa_neon_float64;
extern const fa_products fa_neon_int8, fa_neon_dot_int8;
#endif

#if defined(FA_HAS_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>

static bool has_neon_dot(void) {
    enum { ASIMDDP = 1 << 20 };
    return getauxval(AT_HWCAP) & ASIMDDP;
}
#elif defined(FA_HAS_NEON_DOT) && defined(__APPLE__)
static bool has_neon_dot(void) { return true; }  // as every Mac with an Arm core has
#elif defined(FA_HAS_NEON_DOT)
static bool has_neon_dot(void) { return false; }
#endif

#define KERNELS_OF(name) .float32 = &fa_##name##_float32, .float64 = &fa_##name##_float64

// From worst to best.
static const target targets[] = {
    {"generic", always, KERNELS_OF(generic)},
#ifdef FA_HAS_AVX2
    {"avx2", has_avx2, KERNELS_OF(avx2), .int8 = &fa_avx2_int8, .int16 = &fa_avx2_int16},
#endif
#ifdef FA_HAS_AVX2_VNNI
    {"avx2-vnni", has_avx2_vnni, KERNELS_OF(avx2), .int8 = &fa_avx2_vnni_int8,
     .int16 = &fa_avx2_vnni_int16},
#endif
#ifdef FA_HAS_AVX512
    {"avx512", has_avx512, KERNELS_OF(avx512), .int8 = &fa_avx512_int8},
#endif
#ifdef FA_HAS_AVX512_VNNI
    {"avx512-vnni", has_avx512_vnni, KERNELS_OF(avx512), .int8 = &fa_avx512_vnni_int8,
     .int16 = &fa_avx512_vnni_int16},
#endif
#ifdef FA_HAS_AVX512_BF16
    // It rounds the weights, and the bfloat16 dot product is said to be slow on Intel.
    {"avx512-bf16", has_avx512_bf16, KERNELS_OF(avx512), .int8 = &fa_avx512_int8,
     .pairs = &fa_avx512_bf16_pairs, .on_request = true},
#endif
#ifdef FA_HAS_NEON
    {"neon", always, KERNELS_OF(neon), .int8 = &fa_neon_int8},
#endif
#ifdef FA_HAS_NEON_DOT
    {"neon-dot", has_neon_dot, KERNELS_OF(neon), .int8 = &fa_neon_dot_int8},
#endif
};

enum { TARGETS = sizeof targets / sizeof *targets };

static target usable[TARGETS];
static int usable_count;
static _Atomic(const target *) selected;

void fa_init(void) {
    usable_count = 0;
    for (int i = 0; i < TARGETS; i++) {
        if (!targets[i].runs_here()) continue;
        target *found = &usable[usable_count++];
        *found = targets[i];
        if (int16_is_slow()) found->int16 = NULL;
        if (!found->on_request) selected = found;
    }
    fa_pool_init();
}

const char *fa_target_name(int index) { return index < usable_count ? usable[index].name : NULL; }

bool fa_select_target(const char *name) {
    for (int i = 0; i < usable_count; i++) {
        if (strcmp(usable[i].name, name)) continue;
        selected = &usable[i];
        return true;
    }
    return false;
}

const char *fa_selected_target(void) { return atomic_load(&selected)->name; }

const fa_kernels *fa_kernels_for(fa_type arithmetic) {
    const target *chosen = selected;
    return arithmetic == FA_FLOAT64 ? chosen->float64 : chosen->float32;
}

static int integer_bits(const target *chosen, fa_precision precision) {
    if (precision == FA_LOW && chosen->int8) return 8;
    return precision != FA_HIGHEST && chosen->int16 ? 16 : 0;
}

int fa_integer_bits(fa_precision precision) { return integer_bits(selected, precision); }

static bool suits_integers(int64_t features) {
    return features >= FEWEST_INTEGER_FEATURES && features <= MOST_INTEGER_FEATURES;
}

fa_product_choice fa_choose_products(const fa_problem *p, const fa_kernels *kernels) {
    const target *chosen = selected;
    // The kernels are float64's, or another thread has just selected another target.
    if (kernels != chosen->float32) return (fa_product_choice){0};

    int bits = integer_bits(chosen, p->precision);
    if (suits_integers(p->features) && suits_integers(p->value_features)) {
        if (bits == 8) return (fa_product_choice){.integers = {chosen->int8, chosen->int16}};
        if (bits == 16) return (fa_product_choice){.integers = {chosen->int16}};
    }
    bool in_pairs = p->q.type == FA_BFLOAT16 && p->k.type == FA_BFLOAT16 &&
                    p->v.type == FA_BFLOAT16 && p->features % 2 == 0;
    return (fa_product_choice){.pairs = in_pairs ? chosen->pairs : NULL};
}
