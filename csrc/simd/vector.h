// The vector types, and the operations that GNU C spells the same way on every instruction set.
// An instruction set's header defines VECTOR_BYTES, includes this, and defines what is declared at
// the end. FA_DOUBLE picks the arithmetic type, `real`.
#ifndef FASTATTN_SIMD_VECTOR_H
#define FASTATTN_SIMD_VECTOR_H

#include <float.h>
#include <math.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

// For a header that is read alone, as by an editor.
#ifndef VECTOR_BYTES
#define VECTOR_BYTES 16
#define SHORT_SUMS 0
#endif
#ifndef FA_DOUBLE
#define FA_DOUBLE 0
#endif

#define INLINE static inline __attribute__((always_inline))
#define OUTLINE static __attribute__((noinline))
// A loop over a constant count that must vanish, so that the arrays it indexes become registers.
#ifdef __clang__
#define UNROLLED(i, count) _Pragma("clang loop unroll(full)") for (int i = 0; i < (count); i++)
#else
#define UNROLLED(i, count) _Pragma("GCC unroll 16") for (int i = 0; i < (count); i++)
#endif
// Hides where a pointer came from. Otherwise the compiler computes every address of an unrolled
// loop ahead of it, and runs out of registers.
#define OPAQUE(pointer) __asm__("" : "+r"(pointer))

#if FA_DOUBLE
typedef double real;
typedef uint64_t real_bits;
#define REAL_TYPE FA_FLOAT64
#define REAL_MAX DBL_MAX
#else
typedef float real;
typedef uint32_t real_bits;
#define REAL_TYPE FA_FLOAT32
#define REAL_MAX FLT_MAX
#endif

enum { LANES = VECTOR_BYTES / sizeof(real), FLOAT_LANES = VECTOR_BYTES / sizeof(float) };
enum { LANE_BITS = (LANES > 1) + (LANES > 2) + (LANES > 4) + (LANES > 8) };

typedef real vec __attribute__((vector_size(VECTOR_BYTES)));
typedef real_bits bits __attribute__((vector_size(VECTOR_BYTES)));
typedef float floats __attribute__((vector_size(VECTOR_BYTES)));
typedef uint32_t words __attribute__((vector_size(VECTOR_BYTES)));
typedef int32_t signed_words __attribute__((vector_size(VECTOR_BYTES)));
typedef uint16_t halves __attribute__((vector_size(VECTOR_BYTES / 2)));
typedef real loose_vec __attribute__((vector_size(VECTOR_BYTES), aligned(1), may_alias));

INLINE vec load(const void *from) { return *(const loose_vec *)from; }
INLINE void store(void *to, vec x) { *(loose_vec *)to = x; }

// `condition` is a comparison of vectors.
#define WHERE(condition, yes, no) blend((bits)(condition), yes, no)
INLINE vec blend(bits mask, vec yes, vec no) {
    return (vec)((mask & (bits)yes) | (~mask & (bits)no));
}

// Whether any bit is set.
#ifdef TESTS_LANES
INLINE bool any_lane(bits mask);
#else
INLINE bool any_lane(bits mask) {
    real_bits any = 0;
    UNROLLED(i, LANES) any |= mask[i];
    return any;
}
#endif

INLINE vec lane_numbers(void) {
    vec numbers = {0};
    UNROLLED(i, LANES) numbers[i] = (real)i;
    return numbers;
}

// Every lane is x, bit for bit.
INLINE vec splat(real x);
// a * b + c
INLINE vec fmadd(vec a, vec b, vec c);
// Each gives NaN where b is NaN. Where only a is, either operand will do.
INLINE vec maximum(vec a, vec b);
INLINE vec minimum(vec a, vec b);
INLINE vec square_root(vec x);
// Cuts both into blocks of `bytes`, a constant, and swaps a's odd blocks with b's even ones.
INLINE void exchange(vec *a, vec *b, int bytes);
// These read or write FLOAT_LANES elements, at any alignment.
INLINE words widen_8_bits(const void *from);
INLINE words widen_16_bits(const void *from);
INLINE floats widen_float16(const void *from);
INLINE void narrow_float16(void *to, floats x);

// The first `count` of a vector's 16-bit numbers, and zeros. It reads no others.
#ifdef HAS_PARTIAL_LOADS
INLINE words load_halves(const void *from, int count);
#else
INLINE words load_halves(const void *from, int count) {
    words x = {0};
    memcpy(&x, from, 2 * (size_t)count);
    return x;
}
#endif

// The nearest bfloat16, in the low half of each word.
INLINE words round_to_bfloat16(floats x) {
    words all = (words)x, nan = (words)(x != x), even = all + 0x7fff + (all >> 16 & 1);
    return (even & ~nan) >> 16 | (nan & 0x7fc0);
}

// A pair is two bfloat16 numbers in a word. A set with instructions for them defines HAS_PAIRS.
// Adds both products of each lane's pairs to c.
INLINE vec fmadd_pairs(vec a, vec b, vec c);
// Rounds both vectors, and pairs them lane by lane.
INLINE words round_to_pairs(vec low, vec high);
// Rounds both vectors, and puts all the numbers of the first before those of the second.
INLINE words round_in_order(vec first, vec second);
#ifndef HAS_PAIRS
INLINE vec fmadd_pairs(vec a, vec b, vec c) {
    c = fmadd((vec)((words)a & 0xffff0000), (vec)((words)b & 0xffff0000), c);
    return fmadd((vec)((words)a << 16), (vec)((words)b << 16), c);
}

INLINE words round_to_pairs(vec low, vec high) {
    return round_to_bfloat16((floats)low) | round_to_bfloat16((floats)high) << 16;
}

INLINE words round_in_order(vec first, vec second) {
    halves both[2] = {__builtin_convertvector(round_to_bfloat16((floats)first), halves),
                      __builtin_convertvector(round_to_bfloat16((floats)second), halves)};
    return (words)load(both);
}
#endif

// For float32. The first is x - floor(x), up to and with 1, and the second y * 2^floor(x), which is
// 0 far below. A set may define both itself.
INLINE vec fraction_of(vec x);
INLINE vec times_power_of_two(vec y, vec x);
#ifndef HAS_POWERS
// Adding this rounds to an integer, and leaves that as a biased exponent in the low bits.
#define EXPONENT_SHIFT splat(0x1.8p23f + 127)
INLINE vec shifted_floor(vec x) {
    return maximum(splat(-126.75f), x) - splat(0.5f) + EXPONENT_SHIFT;
}
INLINE vec fraction_of(vec x) {
    return maximum(splat(-126.75f), x) - (shifted_floor(x) - EXPONENT_SHIFT);
}
INLINE vec times_power_of_two(vec y, vec x) { return y * (vec)((words)shifted_floor(x) << 23); }
#endif

// A target that is short of registers may define these two to steer the compiler.
#ifndef STEERS_COMPILER
// fmadd, for a sum that is to stay in its register.
INLINE vec accumulate(vec a, vec b, vec sum) { return fmadd(a, b, sum); }
// x, computed before the next value that passes through here.
INLINE vec in_order(vec x) { return x; }
#else
INLINE vec in_order(vec x);
#endif

#endif
