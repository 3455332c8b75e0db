// Runs the AVX-512 targets on a CPU that has only AVX2. Compile them with this header forced in.
// SIMDe supplies most intrinsics. Those that its version 0.7.4 lacks follow Intel's pseudocode.
#include <immintrin.h>
#include <stdint.h>

#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#define EMULATED static inline __attribute__((always_inline))

typedef uint8_t bytes_16 __attribute__((vector_size(16)));
typedef uint16_t halves_16 __attribute__((vector_size(32)));
typedef uint32_t words_16 __attribute__((vector_size(64)));

typedef union {
    __m512 whole;
    __m256 floats[2];
    halves_16 halves[2];
} two_parts;

#undef _mm512_shuffle_f32x4
#define _mm512_shuffle_f32x4 simde_mm512_shuffle_f32x4

#undef _mm512_cvtepu8_epi32
#define _mm512_cvtepu8_epi32(x) ((__m512i) __builtin_convertvector((bytes_16)(x), words_16))

#undef _mm512_cvtepu16_epi32
#define _mm512_cvtepu16_epi32(x) ((__m512i) __builtin_convertvector((halves_16)(x), words_16))

#undef _mm512_cvtph_ps
#define _mm512_cvtph_ps emulated_cvtph_ps
EMULATED __m512 emulated_cvtph_ps(__m256i x) {
    __m128i low = _mm256_castsi256_si128(x), high = _mm256_extracti128_si256(x, 1);
    return (two_parts){.floats = {_mm256_cvtph_ps(low), _mm256_cvtph_ps(high)}}.whole;
}

#undef _mm512_cvtps_ph
#define _mm512_cvtps_ph(x, rounding)                                      \
    _mm256_set_m128i(_mm256_cvtps_ph((two_parts){x}.floats[1], rounding), \
                     _mm256_cvtps_ph((two_parts){x}.floats[0], rounding))

// Ties go to even, a denormal becomes zero, and a NaN becomes quiet.
EMULATED halves_16 round_to_bfloat16(__m512 x) {
    words_16 bits = (words_16)x, size = bits & 0x7fffffff;
    words_16 nan = (words_16)(size > 0x7f800000), denormal = (words_16)(size < 0x800000);
    words_16 rounded = (bits + 0x7fff + (bits >> 16 & 1)) & ~(nan | denormal);
    rounded |= (nan & (bits | 0x400000)) | (denormal & bits & 0x80000000);
    return __builtin_convertvector(rounded >> 16, halves_16);
}

#undef _mm512_cvtne2ps_pbh
#define _mm512_cvtne2ps_pbh(high, low) \
    ((two_parts){.halves = {round_to_bfloat16(low), round_to_bfloat16(high)}}.whole)
