// Functions of vectors: reductions, transposes, and the exponential and its relatives.
// fit_polynomials.py makes the coefficients and prints their worst errors.
#ifndef FASTATTN_KERNEL_COMMON_VECTOR_MATH_H
#define FASTATTN_KERNEL_COMMON_VECTOR_MATH_H

#include <stddef.h>

#include "kernel/common/target.h"

INLINE void transpose(vec block[LANES]) {
    UNROLLED(level, LANE_BITS)
        UNROLLED(i, LANES) {
            int step = 1 << level;
            if (!(i & step)) exchange(&block[i], &block[i | step], step * (int)sizeof(real));
        }
}

// Lane i is lane order[i] of a and b in a row. Clang finds the instruction for a constant order.
INLINE vec shuffled(vec a, vec b, bits order) {
#ifdef __clang__
    vec x = {0};
    UNROLLED(i, LANES) x[i] = (order[i] < LANES ? a : b)[order[i] % LANES];
    return x;
#else
    return __builtin_shuffle(a, b, order);
#endif
}

// Lane i of the result is x[order[i]].
INLINE vec permuted(vec x, bits order) {
#ifdef __clang__
    vec result = {0};
    UNROLLED(i, LANES) result[i] = x[order[i]];
    return result;
#else
    return __builtin_shuffle(x, order);
#endif
}

// Lane i of the result is the sum of the lanes of block[i], which is overwritten.
INLINE vec sum_each(vec block[LANES]) {
    UNROLLED(round, LANE_BITS)
        UNROLLED(i, LANES) {
            // Single elements go last, when few vectors are left: they cost the most to exchange.
            int step = 1 << (round + 1) % LANE_BITS, merged = (2 << round) - 2;
            if (i & (step | merged)) continue;
            exchange(&block[i], &block[i | step], step * (int)sizeof(real));
            block[i] += block[i | step];
        }
    return block[0];
}

// Every lane of the result holds the sum, or the maximum, of the lanes of x.
INLINE vec reduce(vec x, bool to_maximum) {
    UNROLLED(level, LANE_BITS) {
        vec other = x;
        exchange(&x, &other, (int)sizeof(real) << level);
        x = to_maximum ? maximum(x, other) : x + other;
    }
    return x;
}

INLINE vec sum_lanes(vec x) { return reduce(x, false); }
INLINE vec max_lanes(vec x) { return reduce(x, true); }

INLINE vec sign_of(vec x) { return (vec)((bits)x & (bits)splat((real)-0.0)); }
INLINE vec absolute(vec x) { return (vec)((bits)x & ~(bits)splat((real)-0.0)); }
INLINE bits is_finite(vec x) { return (bits)(absolute(x) <= splat(REAL_MAX)); }

// The coefficients of P, lowest first, where 2^f = 1 + f P(f) for |f| <= 1/2.
#if FA_DOUBLE
// Relative error of 2^f - 1: 1.8e-17.
static const real EXPM1_TERMS[] = {
    0.69314718055994529,    0.24022650695910097,    0.055504108664821236,   0.0096181291076070652,
    0.0013333558146531657,  0.00015403530441481254, 1.5252733701187798e-05, 1.3215442723893502e-06,
    1.0178121311590996e-07, 7.0725617657050794e-09, 4.4455352198295515e-10};
#define EXP_TERMS EXPM1_TERMS
enum { FRACTION_BITS = 52, EXPONENT_BIAS = 1023, EXP_FLOOR = -709 };
#else
// Relative error of 2^f: 9.1e-8. Of 2^f - 1, with one more term: 1.1e-8.
static const real EXP_TERMS[] = {0.693146978f, 0.240222421f, 0.0555073377f, 0.00967151315f,
                                 0.00132647198f};
static const real EXPM1_TERMS[] = {0.693147188f,   0.240226498f,   0.0555035743f,
                                   0.00961823753f, 0.00133907354f, 0.000154035027f};
enum { FRACTION_BITS = 23, EXPONENT_BIAS = 127, EXP_FLOOR = -88 };
#endif

enum { CHAINS = 4 };  // the most vectors that the functions below take at once

#define POLYNOMIAL(terms, ...) polynomial(terms, (int)(sizeof terms / sizeof(real)), __VA_ARGS__)
INLINE void polynomial(const real *terms, int size, int count, const vec x[], vec sum[]) {
    UNROLLED(i, count) sum[i] = splat(terms[size - 1]);
    UNROLLED(term, size - 1)
        UNROLLED(i, count) sum[i] = in_order(fmadd(sum[i], x[i], splat(terms[size - 2 - term])));
}

// Writes e^(rate x) as power * 2^f, for rate x <= 0 and power = 2^n. Adding `shift` rounds to the
// integer n, and leaves its biased exponent in the low bits. At EXP_FLOOR those are 0, so 2^n is 0.
// The exponentials take several vectors through each step together, because one alone is a long
// chain of latencies.
INLINE void split_exponent(int count, const vec x[], real rate, vec power[], vec f[]) {
    vec log2e = splat((real)1.4426950408889634 * rate), floor = splat(EXP_FLOOR / rate);
    vec shift = splat((real)((real_bits)3 << (FRACTION_BITS - 1)) + EXPONENT_BIAS);
    UNROLLED(i, count) f[i] = in_order(rate > 0 ? maximum(floor, x[i]) : minimum(floor, x[i]));
    UNROLLED(i, count) power[i] = in_order(fmadd(f[i], log2e, shift));
    UNROLLED(i, count) f[i] = in_order(fmadd(f[i], log2e, shift - power[i]));
    UNROLLED(i, count) power[i] = (vec)((bits)power[i] << FRACTION_BITS);
}

// e^x for x <= 0. Exactly 1 at 0, exactly 0 from EXP_FLOOR down, and NaN for NaN: that is why it
// multiplies by 2^n, where adding n to the exponent bits could turn a NaN finite.
INLINE void exp_neg_each(int count, vec x[]) {
    vec f[CHAINS], power[CHAINS];
    split_exponent(count, x, 1, power, f);
    POLYNOMIAL(EXP_TERMS, count, f, x);
    UNROLLED(i, count) x[i] = in_order(fmadd(x[i], f[i], splat(1)));
    UNROLLED(i, count) x[i] *= power[i];
}

INLINE vec exp_neg(vec x) {
    exp_neg_each(1, &x);
    return x;
}

// tanh |x| = -t / (t + 2) with t = e^(-2 |x|) - 1, which keeps its relative accuracy near 0.
INLINE void tanh_each(int count, vec x[]) {
    vec t[CHAINS], f[CHAINS], power[CHAINS];
    UNROLLED(i, count) t[i] = absolute(x[i]);
    split_exponent(count, t, -2, power, f);
    POLYNOMIAL(EXPM1_TERMS, count, f, t);
    UNROLLED(i, count) t[i] = in_order(fmadd(t[i] * f[i], power[i], power[i] - splat(1)));
    UNROLLED(i, count) x[i] = (vec)((bits)absolute(t[i] / (t[i] + splat(2))) | (bits)sign_of(x[i]));
}

// x times the normal distribution function.
#if FA_DOUBLE
INLINE vec gelu(vec x) {
    for (int i = 0; i < LANES; i++) x[i] *= erfc(x[i] * -0.70710678118654752) / 2;
    return x;
}
#else
// The tail beyond x >= 0 is e^(-x^2 / 2) t P(t), with t = 1 / (1 + x / 4), within 5.7e-8 relative.
INLINE vec gelu(vec x) {
    static const real terms[] = {0.0997974837f, 0.0985168026f, 0.103746978f,
                                 0.0329267944f, 0.201760844f,  -0.205786916f,
                                 0.296125094f,  -0.152810938f, 0.0257238284f};
    vec t = splat(4) / (absolute(x) + splat(4)), tail;
    POLYNOMIAL(terms, 1, &t, &tail);
    tail *= exp_neg(x * x * splat(-0.5f)) * t;
    return x * WHERE(x < splat(0), tail, splat(1) - tail);
}
#endif

// Replaces `count` vectors of scores, `stride` apart, by e^(score - max). Returns their sum.
INLINE vec exponentiate(real *at, ptrdiff_t stride, int count, vec max) {
    vec sum = splat(0), x[CHAINS];
    for (; count >= CHAINS; count -= CHAINS, at += CHAINS * stride) {
        UNROLLED(i, CHAINS) x[i] = load(at + i * stride) - max;
        exp_neg_each(CHAINS, x);
        UNROLLED(i, CHAINS) store(at + i * stride, x[i]);
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    for (; count; count--, at += stride) {
        x[0] = exp_neg(load(at) - max);
        store(at, x[0]);
        sum += x[0];
    }
    return sum;
}

// The lane-wise maximum of `max` and `count` vectors, `stride` apart.
INLINE vec largest(const real *at, ptrdiff_t stride, int count, vec max) {
    vec part[CHAINS] = {max, max, max, max};
    for (; count >= CHAINS; count -= CHAINS, at += CHAINS * stride)
        UNROLLED(i, CHAINS) part[i] = maximum(part[i], load(at + i * stride));
    for (; count; count--, at += stride) part[0] = maximum(part[0], load(at));
    return maximum(maximum(part[0], part[1]), maximum(part[2], part[3]));
}

#endif
