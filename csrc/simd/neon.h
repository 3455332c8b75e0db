// NEON on 64-bit Arm.
#include <arm_neon.h>

#define VECTOR_BYTES 16
#ifndef __clang__
#define STEERS_COMPILER
#define STEERS_INT8
#endif
#define UNSIGNED_BYTES 0
#ifdef __ARM_FEATURE_DOTPROD
#define SHORT_SUMS 0
#else
#define SHORT_SUMS 1
#endif
#ifdef FA_MMLA  // units.py sets it
#define HAS_PAIRS
#define HAS_MMLA
#endif
#include "simd/integers.h"
#include "simd/vector.h"

// 24 of the 32 registers accumulate.
enum { SCORE_ROWS = 6, SCORE_VECTORS = 4, VALUE_ROWS = 6, VALUE_VECTORS = 4 };
enum { TILE_KEYS = 96, BACKWARD_ROWS = 48, BACKWARD_KEYS = 48, DECODE_ROWS = FA_DOUBLE ? 4 : 8 };
enum { VECTOR_REGISTERS = 32 };

#if FA_DOUBLE
INLINE vec splat(real x) { return vdupq_n_f64(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f64(c, b, a); }
INLINE vec maximum(vec a, vec b) { return vmaxq_f64(a, b); }
INLINE vec minimum(vec a, vec b) { return vminq_f64(a, b); }
INLINE vec square_root(vec x) { return vsqrtq_f64(x); }
#else
INLINE vec splat(real x) { return vdupq_n_f32(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, b, a); }
INLINE vec maximum(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec minimum(vec a, vec b) { return vminq_f32(a, b); }
INLINE vec square_root(vec x) { return vsqrtq_f32(x); }
#endif

#ifdef STEERS_COMPILER
// Left to itself, GCC moves all the loads of a loop to its top, and spills sums to make room.
INLINE vec in_order(vec x) {
    __asm__ volatile("" : "+w"(x));
    return x;
}

INLINE vec accumulate(vec a, vec b, vec sum) { return in_order(fmadd(a, b, sum)); }
#endif

INLINE void exchange(vec *a, vec *b, int bytes) {
    if (bytes == 8) {
        uint64x2_t x = (uint64x2_t)*a, y = (uint64x2_t)*b;
        *a = (vec)vtrn1q_u64(x, y);
        *b = (vec)vtrn2q_u64(x, y);
    } else {
        uint32x4_t x = (uint32x4_t)*a, y = (uint32x4_t)*b;
        *a = (vec)vtrn1q_u32(x, y);
        *b = (vec)vtrn2q_u32(x, y);
    }
}

INLINE words widen_8_bits(const void *from) {
    uint32_t four;
    memcpy(&four, from, sizeof four);
    return (words)vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(four))));
}
INLINE words widen_16_bits(const void *from) {
    return (words)vmovl_u16(vreinterpret_u16_u8(vld1_u8(from)));
}
INLINE floats widen_float16(const void *from) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(from)));
}
INLINE void narrow_float16(void *to, floats x) {
    vst1_u8(to, vreinterpret_u8_f16(vcvt_f16_f32(x)));
}

INLINE signed_words round_to_integers(floats x) { return vcvtnq_s32_f32(x); }

INLINE void narrow_int16(void *to, signed_words x) {
    vst1_u8(to, vreinterpret_u8_s16(vmovn_s32(x)));
}

INLINE void narrow_int16_pair(void *to, signed_words first, signed_words second) {
    vst1q_u8(to, (uint8x16_t)vuzp1q_s16((int16x8_t)first, (int16x8_t)second));
}

INLINE void narrow_int8_pair(void *to, signed_words first, signed_words second) {
    vst1_s8(to, vmovn_s16(vuzp1q_s16((int16x8_t)first, (int16x8_t)second)));
}

INLINE words join_int16(signed_words first, signed_words second) {
    return (words)vtrn1q_s16((int16x8_t)first, (int16x8_t)second);
}

INLINE signed_words multiply_int16(words a, words b) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    return vpaddq_s32(low, vmull_high_s16((int16x8_t)a, (int16x8_t)b));
}

INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    return (signed_words)((words)sum + (words)multiply_int16(a, b));
}

#if !SHORT_SUMS
INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    return vdotq_s32(sum, (int8x16_t)b, (int8x16_t)a);
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    return dot_int8(a, b, partial);
}
#else
INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
    int16x8_t high = vmull_high_s8((int8x16_t)a, (int8x16_t)b);
    return vpadalq_s16(sum, vpaddq_s16(low, high));
}

// A widening multiplication takes half a register, so the even bytes go before the odd ones. In a
// micro-kernel, each operand is sorted once for all its products.
INLINE int8x16_t even_bytes_first(words x) {
    const uint8x16_t order = {0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15};
    return vqtbl1q_s8((int8x16_t)x, order);
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    int8x16_t x = even_bytes_first(a);
    int8x16_t y = even_bytes_first(b);
    int16x8_t even = vmlal_s8((int16x8_t)partial, vget_low_s8(x), vget_low_s8(y));
    return (signed_words)vmlal_high_s8(even, x, y);
}
#endif

#ifdef STEERS_INT8
INLINE vec accumulate_int8(vec a, vec b, vec sum) {
#if SHORT_SUMS
    __asm__ volatile("smlal %0.8h, %1.8b, %2.8b\n\tsmlal2 %0.8h, %1.16b, %2.16b"
                     : "+&w"(sum)
                     : "w"(even_bytes_first((words)a)), "w"(even_bytes_first((words)b)));
#else
    __asm__ volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(b), "w"(a[0]));
#endif
    return sum;
}
#endif

#ifdef HAS_MMLA
INLINE vec fmadd_pairs(vec a, vec b, vec c) {
    return vbfdotq_f32(c, vreinterpretq_bf16_f32(a), vreinterpretq_bf16_f32(b));
}

INLINE words round_in_order(vec first, vec second) {
    return vreinterpretq_u32_bf16(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(first), second));
}

INLINE words round_to_pairs(vec low, vec high) {
    const uint8x16_t in_turn = {0, 1, 8, 9, 2, 3, 10, 11, 4, 5, 12, 13, 6, 7, 14, 15};
    return (words)vqtbl1q_u8((uint8x16_t)round_in_order(low, high), in_turn);
}

// Takes the lanes of both in turn.
INLINE void interleave(vec *a, vec *b) {
    vec low = vzip1q_f32(*a, *b);
    *b = vzip2q_f32(*a, *b);
    *a = low;
}

// kernel/gemm/mmla.h describes these two. As assembly they stay in order, and so no sum is spilled.
// bfmmla takes denormals for zero, and rounds each addition to odd, whatever the thread's state.
INLINE vec mmla_pairs(vec a, vec b, vec sum) {
    __asm__ volatile("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}

INLINE vec mmla_int8(vec a, vec b, vec sum) {
    __asm__ volatile("smmla %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(a), "w"(b));
    return sum;
}
#endif
