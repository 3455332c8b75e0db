// AVX-512 F, DQ, BW and VL; and VNNI and BF16, where the flags allow them.
#include <immintrin.h>

#define VECTOR_BYTES 64
#define TESTS_LANES
#define STEERS_INT8
#define HAS_PARTIAL_LOADS
#define HAS_POWERS
#ifdef __AVX512BF16__
#define HAS_PAIRS
#endif
#define UNSIGNED_BYTES 1
#ifdef __AVX512VNNI__
#define SHORT_SUMS 0
#define STEERS_INT16
#else
#define SHORT_SUMS 1
#endif
#include "simd/integers.h"
#include "simd/vector.h"

// 24 of the 32 registers accumulate. A tile of scores and one of values fit in the L1 cache
// together.
enum { SCORE_ROWS = 6, SCORE_VECTORS = 4, VALUE_ROWS = 6, VALUE_VECTORS = 4 };
enum { TILE_KEYS = 64, BACKWARD_ROWS = 64, BACKWARD_KEYS = 48, DECODE_ROWS = FA_DOUBLE ? 6 : 8 };
enum { VECTOR_REGISTERS = 32 };

#if FA_DOUBLE
INLINE vec splat(real x) { return _mm512_set1_pd(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_pd(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm512_max_pd(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm512_min_pd(a, b); }
INLINE vec square_root(vec x) { return _mm512_sqrt_pd(x); }
#else
INLINE vec splat(real x) { return _mm512_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm512_max_ps(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm512_min_ps(a, b); }
INLINE vec square_root(vec x) { return _mm512_sqrt_ps(x); }
#endif

INLINE bool any_lane(bits mask) { return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask); }

INLINE void exchange(vec *a, vec *b, int bytes) {
    __m512 x = (__m512)*a, y = (__m512)*b;
    if (bytes == 32) {
        *a = (vec)_mm512_shuffle_f32x4(x, y, 0x44);
        *b = (vec)_mm512_shuffle_f32x4(x, y, 0xee);
    } else if (bytes == 8) {
        *a = (vec)_mm512_unpacklo_pd((__m512d)x, (__m512d)y);
        *b = (vec)_mm512_unpackhi_pd((__m512d)x, (__m512d)y);
    } else {
        const words by_4 = {0, 16, 2, 18, 4, 20, 6, 22, 8, 24, 10, 26, 12, 28, 14, 30};
        const words by_16 = {0, 1, 2, 3, 16, 17, 18, 19, 8, 9, 10, 11, 24, 25, 26, 27};
        words even = bytes == 4 ? by_4 : by_16, odd = even + (uint32_t)bytes / 4;
        *a = (vec)_mm512_permutex2var_ps(x, (__m512i)even, y);
        *b = (vec)_mm512_permutex2var_ps(x, (__m512i)odd, y);
    }
}

INLINE words widen_8_bits(const void *from) {
    return (words)_mm512_cvtepu8_epi32(_mm_loadu_si128(from));
}
INLINE words widen_16_bits(const void *from) {
    return (words)_mm512_cvtepu16_epi32(_mm256_loadu_si256(from));
}
INLINE floats widen_float16(const void *from) { return _mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE void narrow_float16(void *to, floats x) {
    _mm256_storeu_si256(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE vec fraction_of(vec x) {
    return (vec)_mm512_reduce_ps((__m512)x, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
}
INLINE vec times_power_of_two(vec y, vec x) { return (vec)_mm512_scalef_ps((__m512)y, (__m512)x); }

INLINE words load_halves(const void *from, int count) {
    return (words)_mm512_maskz_loadu_epi16((__mmask32)((UINT64_C(1) << count) - 1), from);
}

#ifdef HAS_PAIRS
INLINE vec fmadd_pairs(vec a, vec b, vec c) {
    return _mm512_dpbf16_ps(c, (__m512bh)a, (__m512bh)b);
}

INLINE words round_in_order(vec first, vec second) {
    return (words)_mm512_cvtne2ps_pbh(second, first);
}

INLINE words round_to_pairs(vec low, vec high) {
    const words order = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    __m512i halves_in_turn = (__m512i)(order | (order + 16) << 16);
    return (words)_mm512_permutexvar_epi16(halves_in_turn, (__m512i)round_in_order(low, high));
}

#endif

INLINE signed_words round_to_integers(floats x) { return (signed_words)_mm512_cvtps_epi32(x); }

INLINE void narrow_int16(void *to, signed_words x) {
    halves low = __builtin_convertvector(x, halves);
    memcpy(to, &low, sizeof low);
}

INLINE void narrow_int16_pair(void *to, signed_words first, signed_words second) {
    narrow_int16(to, first);
    narrow_int16((char *)to + sizeof(halves), second);
}

INLINE void narrow_int8_pair(void *to, signed_words first, signed_words second) {
    typedef int8_t quarters __attribute__((vector_size(FLOAT_LANES)));
    quarters both[2] = {__builtin_convertvector(first, quarters),
                        __builtin_convertvector(second, quarters)};
    memcpy(to, both, sizeof both);
}

INLINE words join_int16(signed_words first, signed_words second) {
    return ((words)first & 0xffff) | (words)second << 16;
}

INLINE signed_words multiply_int16(words a, words b) {
    return (signed_words)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

#if !SHORT_SUMS
// With the intrinsics, GCC copies each sum to another register and back.
INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    return dot_int8(a, b, partial);
}

INLINE vec accumulate_int8(vec a, vec b, vec sum) {
    __asm__ volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE vec accumulate_int16(vec a, vec b, vec sum) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}
#else
INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    return (signed_words)((words)sum + (words)multiply_int16(a, b));
}

INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    words pairs = (words)_mm512_maddubs_epi16((__m512i)a, (__m512i)b);
    return dot_int16(pairs, (words){0} + 0x00010001, sum);
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    return (signed_words)((shorts)partial + (shorts)_mm512_maddubs_epi16((__m512i)a, (__m512i)b));
}

INLINE vec accumulate_int8(vec a, vec b, vec sum) {
    __m512i pairs = _mm512_maddubs_epi16((__m512i)a, (__m512i)b);
    __asm__ volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
    return sum;
}
#endif
