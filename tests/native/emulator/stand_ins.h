// Forced into every unit on x86-64, so that kernels run which the CPU, or Bochs, would not get.
// The vendor is hidden, since some CPUs of AMD's are given no 16-bit products.
// FA_STAND_IN_BF16: the two bfloat16 instructions are computed by others, after Intel's pseudocode.
// FA_STAND_IN_AVX_VNNI: AVX-VNNI's instructions get AVX-512's encoding, which is all that differs.
#if !defined(__AVX2__)
// These are the portable units. Among them is cpu.c, which must find what is stood in for.
#include <cpuid.h>

static inline int cpuid_with_stand_ins(unsigned leaf, unsigned subleaf, unsigned *a, unsigned *b,
                                       unsigned *c, unsigned *d) {
    enum { AVX_VNNI = 1 << 4, AVX512_BF16 = 1 << 5 };
    int known = __get_cpuid_count(leaf, subleaf, a, b, c, d);
    if (leaf == 0) *b = 0;
    if (leaf == 7 && subleaf == 0 && *a == 0) *a = 1;  // the last subleaf
    if (leaf == 7 && subleaf == 1) *a |= AVX_VNNI | AVX512_BF16;
    return known;
}
#define __get_cpuid_count cpuid_with_stand_ins
#endif

#ifdef FA_STAND_IN_AVX_VNNI
#define FA_VNNI_PREFIX "%{evex%} "
#endif

#if defined(FA_STAND_IN_BF16) && defined(__AVX512BF16__)
#include <immintrin.h>
#include <stdint.h>

typedef uint32_t words_16 __attribute__((vector_size(64)));

// Ties go to even, a denormal becomes zero, and a NaN becomes quiet.
static inline __m256i round_to_bfloat16(__m512 x) {
    words_16 bits = (words_16)x;
    words_16 size = bits & 0x7fffffff;
    words_16 nan = (words_16)(size > 0x7f800000);
    words_16 denormal = (words_16)(size < 0x800000);
    words_16 rounded = (bits + 0x7fff + (bits >> 16 & 1)) & ~(nan | denormal);
    rounded |= (nan & (bits | 0x400000)) | (denormal & bits & 0x80000000);
    return _mm512_cvtepi32_epi16((__m512i)(rounded >> 16));
}

static inline __m512i narrow_to_bfloat16(__m512 high, __m512 low) {
    __m512i lower_half = _mm512_castsi256_si512(round_to_bfloat16(low));
    return _mm512_inserti64x4(lower_half, round_to_bfloat16(high), 1);
}

// The odd number of each pair comes first.
static inline __m512 add_pair_products(__m512 sum, words_16 a, words_16 b) {
    sum = _mm512_fmadd_ps((__m512)(a & 0xffff0000), (__m512)(b & 0xffff0000), sum);
    return _mm512_fmadd_ps((__m512)(a << 16), (__m512)(b << 16), sum);
}

#define _mm512_cvtne2ps_pbh(high, low) narrow_to_bfloat16(high, low)
#define _mm512_dpbf16_ps(sum, a, b) add_pair_products(sum, (words_16)(a), (words_16)(b))
#endif
