// The one table from a CPU's features to kernels, and which of its rows is in use. units.py builds
// each name that a row mentions, and defines FA_HAS_TARGET for the rows that the compiler can
// build.
#include "runtime/kernel_sets.h"

#include <string.h>

#include "runtime/cpu.h"
#include "tuning/gemm.h"

typedef struct {
    const char *name;
    unsigned needs;    // the features without which it cannot run
    unsigned prefers;  // those without which it is never the default
    const fa_kernels *float32, *float64;
    const fa_gemm *bfloat16;  // for calls whose q, k and v all have that type
    const fa_quantized_gemm *int8, *int16;
    // Split bfloat16 products on the unit of `bfloat16`. They replace the integers where it is
    // granted.
    const fa_quantized_gemm *one_term, *three_terms;
    bool int8_outruns_bfloat16;  // on long sequences
} kernel_set;

extern const fa_kernels fa_generic_float32, fa_generic_float64, fa_avx2_float32, fa_avx2_float64,
    fa_avx512_float32, fa_avx512_float64, fa_neon_float32, fa_neon_float64;
extern const fa_gemm fa_avx512_bf16_dot, fa_amx_tiles, fa_plain_pairs_dot, fa_plain_tiles_tiles,
    fa_neon_mm_mmla;
extern const fa_quantized_gemm fa_avx2_int8, fa_avx2_int16, fa_avx2_vnni_int8, fa_avx2_vnni_int16,
    fa_avx512_int8, fa_avx512_vnni_int8, fa_avx512_vnni_int16, fa_neon_int8, fa_neon_dot_int8,
    fa_neon_mm_int8;
extern const fa_quantized_gemm fa_amx_split1, fa_amx_split3, fa_plain_tiles_split1,
    fa_plain_tiles_split3;

#define KERNELS_OF(name) .float32 = &fa_##name##_float32, .float64 = &fa_##name##_float64
#define INTEGERS_OF(name) .int8 = &fa_##name##_int8, .int16 = &fa_##name##_int16
#define SPLITS_OF(name) .one_term = &fa_##name##_split1, .three_terms = &fa_##name##_split3

// From worst to best.
static const kernel_set SETS[] = {
    {"generic", 0, KERNELS_OF(generic)},
#ifdef FA_HAS_AVX2
    {"avx2", FA_AVX2, KERNELS_OF(avx2), INTEGERS_OF(avx2)},
#endif
#ifdef FA_HAS_AVX2_VNNI
    {"avx2-vnni", FA_AVX_VNNI, KERNELS_OF(avx2), INTEGERS_OF(avx2_vnni)},
#endif
#ifdef FA_HAS_AVX512
    {"avx512", FA_AVX512, KERNELS_OF(avx512), .int8 = &fa_avx512_int8},
#endif
#ifdef FA_HAS_AVX512_VNNI
    {"avx512-vnni", FA_AVX512_VNNI, KERNELS_OF(avx512), INTEGERS_OF(avx512_vnni)},
#endif
#ifdef FA_HAS_AVX512_BF16
    {"avx512-bf16", FA_AVX512_VNNI | FA_AVX512_BF16, .prefers = FA_FAST_PAIRS, KERNELS_OF(avx512),
     INTEGERS_OF(avx512_vnni), .bfloat16 = &fa_avx512_bf16_dot, .int8_outruns_bfloat16 = true},
#endif
#ifdef FA_HAS_AMX
    {"amx", FA_AVX512_VNNI | FA_AVX512_BF16 | FA_AMX, KERNELS_OF(avx512), INTEGERS_OF(avx512_vnni),
     .bfloat16 = &fa_amx_tiles, SPLITS_OF(amx)},
#endif
#ifdef FA_HAS_PLAIN_TILES  // in a test build: the text of the last two, on AVX2
    {"plain-pairs", FA_AVX2, .prefers = FA_NEVER, KERNELS_OF(avx2), INTEGERS_OF(avx2),
     .bfloat16 = &fa_plain_pairs_dot, .int8_outruns_bfloat16 = true},
    {"plain-tiles", FA_AVX2, .prefers = FA_NEVER, KERNELS_OF(avx2), INTEGERS_OF(avx2),
     .bfloat16 = &fa_plain_tiles_tiles, SPLITS_OF(plain_tiles)},
#endif
#ifdef FA_HAS_NEON
    {"neon", 0, KERNELS_OF(neon), .int8 = &fa_neon_int8},
#endif
#ifdef FA_HAS_NEON_DOT
    {"neon-dot", FA_NEON_DOT, KERNELS_OF(neon), .int8 = &fa_neon_dot_int8},
#endif
#ifdef FA_HAS_NEON_MM
    {"neon-mm", FA_NEON_DOT | FA_NEON_MM, .prefers = FA_FAST_MMLA, KERNELS_OF(neon),
     .int8 = &fa_neon_mm_int8, .bfloat16 = &fa_neon_mm_mmla},
#endif
};

enum { SET_COUNT = sizeof SETS / sizeof *SETS };

static kernel_set usable[SET_COUNT];
static int usable_count;
static _Atomic(const kernel_set *) selected;

void fa_init(void) {
    unsigned features = fa_cpu_features();
    usable_count = 0;
    for (const kernel_set *row = SETS; row < SETS + SET_COUNT; row++) {
        if (row->needs & ~features) continue;
        kernel_set *found = &usable[usable_count++];
        *found = *row;
        if (!(features & FA_FAST_INT16)) found->int16 = NULL;
        if (!(found->prefers & ~features)) selected = found;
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
    const kernel_set *set = selected;
    return arithmetic == FA_FLOAT64 ? set->float64 : set->float32;
}

static int integer_bits(const kernel_set *set, fa_precision precision) {
    if (precision == FA_LOW && set->int8) return 8;
    return precision != FA_HIGHEST && (set->int16 || set->three_terms) ? 16 : 0;
}

int fa_integer_bits(fa_precision precision) { return integer_bits(selected, precision); }

static bool suits_integers(int64_t features) {
    return features >= FEWEST_INTEGER_FEATURES && features <= MOST_INTEGER_FEATURES;
}

// Whether only the decode kernel will run, which uses no entry.
static bool only_decodes(const fa_problem *p, const fa_kernels *kernels) {
    if (p->stats.data && !p->only_to_merge) return false;
    return p->additive.data || p->weights.data || p->folded ||
           p->queries * p->heads <= kernels->decode_rows * p->kv_heads;
}

// bfloat16 products take the scale after their sums, which an extreme one leaves out of range.
static bool suits_bfloat16(const fa_problem *p) {
    double scale = p->scale < 0 ? -p->scale : p->scale;
    return p->q.type == FA_BFLOAT16 && p->k.type == FA_BFLOAT16 && p->v.type == FA_BFLOAT16 &&
           scale > 1 / MOST_BFLOAT16_SCALE && scale < MOST_BFLOAT16_SCALE;
}

static bool is_granted(const kernel_set *set) {
    return !(set->needs & FA_AMX) || fa_request_tiles();
}

fa_gemm_choice fa_choose_gemm(const fa_problem *p, const fa_kernels *kernels,
                              fa_precision precision) {
    const kernel_set *set = selected;
    fa_gemm_choice choice = {.entry = kernels->gemm};
    // The kernels may be float64's, or another thread may just have selected another set.
    if (kernels != set->float32 || only_decodes(p, kernels)) return choice;

    int bits = integer_bits(set, precision);
    if (set->bfloat16 && suits_bfloat16(p) && is_granted(set)) {
        choice.entry = set->bfloat16;
        choice.unit = set->bfloat16->unit;
        if (bits != 8 || !set->int8_outruns_bfloat16) return choice;
    }
    if (!bits || !suits_integers(p->features) || !suits_integers(p->value_features)) return choice;
    bool splits = set->one_term && is_granted(set);
    if (splits) choice.unit = set->bfloat16->unit;
    const fa_quantized_gemm *coarse = splits ? set->one_term : set->int8;
    const fa_quantized_gemm *fine = splits ? set->three_terms : set->int16;
    choice.integers[0] = bits == 8 ? coarse : fine;
    choice.integers[1] = bits == 8 ? fine : NULL;
    return choice;
}

const char *fa_arithmetic_name(fa_type type, fa_precision precision) {
    const kernel_set *set = selected;
    if (type == FA_FLOAT64) return set->float64->gemm->name;
    int bits = integer_bits(set, precision);
    bool refused = set->needs & FA_AMX && fa_tiles_were_refused();
    bool integers_win = bits == 8 && set->int8_outruns_bfloat16;
    if (type == FA_BFLOAT16 && set->bfloat16 && !refused && !integers_win)
        return set->bfloat16->name;
    if (bits && set->one_term && !refused)
        return bits == 8 ? "one bfloat16 product" : "three bfloat16 products";
    return bits == 8 ? "8-bit integers" : bits == 16 ? "16-bit integers" : set->float32->gemm->name;
}
