// NEON on 64-bit Arm.
#include <arm_neon.h>

#define VECTOR_BYTES 16
#ifndef __clang__
#define STEERS_COMPILER
#endif
#include "integers.h"
#include "vector.h"

#if FA_DOUBLE
INLINE vec splat(real x) { return vdupq_n_f64(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f64(c, b, a); }
INLINE vec maximum(vec a, vec b) { return vmaxq_f64(a, b); }
INLINE vec minimum(vec a, vec b) { return vminq_f64(a, b); }
#else
INLINE vec splat(real x) { return vdupq_n_f32(x); }
INLINE vec fmadd(vec a, vec b, vec c) { return vfmaq_f32(c, b, a); }
INLINE vec maximum(vec a, vec b) { return vmaxq_f32(a, b); }
INLINE vec minimum(vec a, vec b) { return vminq_f32(a, b); }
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
        *a = (vec)vtrn1q_u64(x, y), *b = (vec)vtrn2q_u64(x, y);
    } else {
        uint32x4_t x = (uint32x4_t)*a, y = (uint32x4_t)*b;
        *a = (vec)vtrn1q_u32(x, y), *b = (vec)vtrn2q_u32(x, y);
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

INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    int32x4_t low = vmull_s16(vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    int32x4_t high = vmull_high_s16((int16x8_t)a, (int16x8_t)b);
    return (signed_words)((words)sum + (words)vpaddq_s32(low, high));
}

INLINE signed_words dot_int8(words a, words b, signed_words sum) {
#ifdef __ARM_FEATURE_DOTPROD
    return vdotq_s32(sum, (int8x16_t)b, (int8x16_t)a);
#else
    int16x8_t low = vmull_s8(vget_low_s8((int8x16_t)a), vget_low_s8((int8x16_t)b));
    int16x8_t high = vmull_high_s8((int8x16_t)a, (int8x16_t)b);
    return vpadalq_s16(sum, vpaddq_s16(low, high));
#endif
}
