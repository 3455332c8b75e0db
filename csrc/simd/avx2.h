// AVX2 with FMA and F16C.
#include <immintrin.h>

#define VECTOR_BYTES 32
#define STEERS_COMPILER
#define TESTS_LANES
#define UNSIGNED_BYTES 1
#if defined(__AVXVNNI__) || defined(__AVX512VNNI__)
#define SHORT_SUMS 0
#define STEERS_INT8
#define STEERS_INT16
#else
#define SHORT_SUMS 1
#define CROSSED_SUMS 1
#endif
#include "simd/integers.h"
#include "simd/vector.h"

// Twelve of the sixteen registers accumulate.
enum { SCORE_ROWS = 4, SCORE_VECTORS = 3, VALUE_ROWS = 6, VALUE_VECTORS = 2 };
enum { TILE_KEYS = 128, BACKWARD_ROWS = 48, BACKWARD_KEYS = 96, DECODE_ROWS = FA_DOUBLE ? 4 : 8 };
enum { VECTOR_REGISTERS = 16 };

#if FA_DOUBLE
INLINE vec splat(real x) { return _mm256_set1_pd(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_pd(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm256_max_pd(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm256_min_pd(a, b); }
INLINE vec square_root(vec x) { return _mm256_sqrt_pd(x); }
#else
INLINE vec splat(real x) { return _mm256_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm256_min_ps(a, b); }
INLINE vec square_root(vec x) { return _mm256_sqrt_ps(x); }
#endif

// Left to itself, GCC moves sums between registers, and loads operands twice.
INLINE vec accumulate(vec a, vec b, vec sum) {
#if FA_DOUBLE
    __asm__ volatile("vfmadd231pd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#else
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
#endif
    return sum;
}

INLINE bool any_lane(bits mask) { return !_mm256_testz_si256((__m256i)mask, (__m256i)mask); }

INLINE vec in_order(vec x) {
    __asm__ volatile("" : "+x"(x));
    return x;
}

INLINE void exchange(vec *a, vec *b, int bytes) {
    __m256 x = (__m256)*a, y = (__m256)*b;
    if (bytes == 16) {
        *a = (vec)_mm256_permute2f128_ps(x, y, 0x20);
        *b = (vec)_mm256_permute2f128_ps(x, y, 0x31);
    } else if (bytes == 8) {
        *a = (vec)_mm256_shuffle_ps(x, y, 0x44);
        *b = (vec)_mm256_shuffle_ps(x, y, 0xee);
    } else {
        *a = (vec)_mm256_blend_ps(x, _mm256_moveldup_ps(y), 0xaa);
        *b = (vec)_mm256_blend_ps(_mm256_movehdup_ps(x), y, 0xaa);
    }
}

INLINE words widen_8_bits(const void *from) {
    return (words)_mm256_cvtepu8_epi32(_mm_loadl_epi64(from));
}
INLINE words widen_16_bits(const void *from) {
    return (words)_mm256_cvtepu16_epi32(_mm_loadu_si128(from));
}
INLINE floats widen_float16(const void *from) { return _mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE void narrow_float16(void *to, floats x) {
    _mm_storeu_si128(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

INLINE signed_words round_to_integers(floats x) { return (signed_words)_mm256_cvtps_epi32(x); }

INLINE void narrow_int16(void *to, signed_words x) {
    __m128i low = _mm256_castsi256_si128((__m256i)x);
    __m128i high = _mm256_extracti128_si256((__m256i)x, 1);
    _mm_storeu_si128(to, _mm_packs_epi32(low, high));
}

INLINE __m256i pack_in_order(signed_words first, signed_words second) {
    return _mm256_permute4x64_epi64(_mm256_packs_epi32((__m256i)first, (__m256i)second), 0xd8);
}

INLINE void narrow_int16_pair(void *to, signed_words first, signed_words second) {
    _mm256_storeu_si256(to, pack_in_order(first, second));
}

INLINE void narrow_int8_pair(void *to, signed_words first, signed_words second) {
    __m256i both = pack_in_order(first, second);
    __m128i high = _mm256_extracti128_si256(both, 1);
    _mm_storeu_si128(to, _mm_packs_epi16(_mm256_castsi256_si128(both), high));
}

INLINE words join_int16(signed_words first, signed_words second) {
    return (words)_mm256_blend_epi16((__m256i)first, (__m256i)((words)second << 16), 0xaa);
}

INLINE signed_words multiply_int16(words a, words b) {
    return (signed_words)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

#if !SHORT_SUMS
INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    __asm__("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    return dot_int8(a, b, partial);
}

INLINE vec accumulate_int8(vec a, vec b, vec sum) {
    __asm__ volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}

INLINE vec accumulate_int16(vec a, vec b, vec sum) {
    __asm__ volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
}
#else
INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    __asm__("vpaddd %1, %0, %0" : "+x"(sum) : "x"(multiply_int16(a, b)));
    return sum;
}

INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    words pairs = (words)_mm256_maddubs_epi16((__m256i)a, (__m256i)b);
    return dot_int16(pairs, (words){0} + 0x00010001, sum);
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)b);
    __asm__("vpaddw %1, %0, %0" : "+x"(partial) : "x"(pairs));
    return partial;
}
#endif
