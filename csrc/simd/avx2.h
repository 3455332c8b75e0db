// AVX2 with FMA and F16C.
#include <immintrin.h>

#define VECTOR_BYTES 32
#define STEERS_COMPILER
#include "vector.h"

#if FA_DOUBLE
INLINE vec splat(real x) { return _mm256_set1_pd(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_pd(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm256_max_pd(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm256_min_pd(a, b); }
#else
INLINE vec splat(real x) { return _mm256_set1_ps(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE vec maximum(vec a, vec b) { return _mm256_max_ps(a, b); }
INLINE vec minimum(vec a, vec b) { return _mm256_min_ps(a, b); }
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

INLINE vec in_order(vec x) {
    __asm__ volatile("" : "+x"(x));
    return x;
}

INLINE void exchange(vec *a, vec *b, int bytes) {
    __m256 x = (__m256)*a, y = (__m256)*b;
    if (bytes == 16) {
        *a = (vec)_mm256_permute2f128_ps(x, y, 0x20), *b = (vec)_mm256_permute2f128_ps(x, y, 0x31);
    } else if (bytes == 8) {
        *a = (vec)_mm256_shuffle_ps(x, y, 0x44), *b = (vec)_mm256_shuffle_ps(x, y, 0xee);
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
