// The functions that program/operations.h names, for any argument: NaN and infinities too.
#ifndef FASTATTN_KERNEL_PROGRAM_FUNCTIONS_H
#define FASTATTN_KERNEL_PROGRAM_FUNCTIONS_H

#include "kernel/common/pack.h"

#define ZERO splat(0)
#define ONE splat(1)
#define IF(condition, x) ((vec)((bits)(condition) & (bits)(x)))  // and otherwise 0

// From here up, every number is an integer.
#define ALL_INTEGERS splat((real)((real_bits)1 << FRACTION_BITS))

INLINE vec with_sign(vec size, vec x) { return (vec)((bits)size | (bits)sign_of(x)); }
INLINE vec signum(vec x) { return IF(x > ZERO, ONE) - IF(x < ZERO, ONE); }
INLINE vec larger(vec a, vec b) { return WHERE(a != a, a, maximum(a, b)); }
INLINE vec smaller(vec a, vec b) { return WHERE(a != a, a, minimum(a, b)); }

// The part of `d` that goes to x, of the larger of x and `other`. Equal numbers get half each.
INLINE vec share(vec d, vec x, vec other) {
    return WHERE(x < other, ZERO, WHERE(x == other, d * splat((real)0.5), d));
}

// Ties go to the even integer.
INLINE vec nearest(vec x) {
    vec size = absolute(x);
    return WHERE(size < ALL_INTEGERS, with_sign(size + ALL_INTEGERS - ALL_INTEGERS, x), x);
}

INLINE vec round_down(vec x) {
    vec near = nearest(x);
    return near - IF(near > x, ONE);
}

INLINE vec as(fa_type type, vec x) {
    char stored[VECTOR_BYTES];
    store_as(type, stored, x);
    return load_as(type, stored);
}

// exp_neg also serves above 0, until its power of two is infinite.
INLINE vec exponential(vec x) { return exp_neg(minimum(splat(1 - EXP_FLOOR), x)); }
INLINE vec sigmoid(vec x) { return ONE / (ONE + exponential(-x)); }

INLINE vec hyperbolic_tangent(vec x) {
    tanh_each(1, &x);
    return x;
}

// x = 2^n m with m near 1, and log m = 2 (s + s^3 / 3 + s^5 / 5 + ...) for s = (m - 1) / (m + 1).
INLINE vec logarithm(vec x) {
    static const real terms[] = {2,
                                 (real)2 / 3,
                                 (real)2 / 5,
                                 (real)2 / 7,
                                 (real)2 / 9,
                                 (real)2 / 11,
                                 (real)2 / 13,
                                 (real)2 / 15,
                                 (real)2 / 17,
                                 (real)2 / 19};
    bits exponent =
        ((bits)x + ((bits)ONE - (bits)splat((real)0.70710678118654752))) >> FRACTION_BITS;
    vec m = (vec)((bits)x - (exponent << FRACTION_BITS) + (bits)ONE);
    vec n = (vec)(exponent | (bits)ALL_INTEGERS) - (ALL_INTEGERS + splat(EXPONENT_BIAS));
    vec s = (m - ONE) / (m + ONE), square = s * s, series;
    polynomial(terms, FA_DOUBLE ? 10 : 5, 1, &square, &series);
    vec result = fmadd(n, splat((real)0.69314718055994531), s * series);
    bits ordinary = (bits)(x >= splat(FA_DOUBLE ? (real)DBL_MIN : FLT_MIN)) & is_finite(x);
    if (!any_lane(~ordinary)) return result;
    vec extreme = WHERE(x > ONE, x, WHERE(x >= ZERO, splat(-INFINITY), splat(NAN)));
    return blend(ordinary, result, extreme);
}

// The second term gives back what rounding 1 + x has lost.
INLINE vec logarithm_1p(vec x) {
    vec sum = ONE + x;
    return logarithm(sum) + IF(absolute(x) < splat((real)0.5), (x - (sum - ONE)) * (ONE / sum));
}

// The normal distribution function, which is y / x, plus x times its density.
INLINE vec gelu_slope(vec x, vec y) {
    vec below = WHERE(absolute(x) < splat((real)1e-20), splat((real)0.5), y / x);
    return fmadd(x * splat((real)0.39894228040143268), exp_neg(x * x * splat((real)-0.5)), below);
}

#endif
