// The operations of a score program, with PyTorch's meaning, also at a kink.
//
// A row has a name, a number of operands, the value `y` of the operands `a`, `b` and `c`, and what
// a gradient `d` of that value gives to `a` and to `b`. All are vectors of `real`, in which
// integers and truth values are exact. The functions are those of kernel/program/functions.h.
#ifndef FASTATTN_PROGRAM_OPERATIONS_H
#define FASTATTN_PROGRAM_OPERATIONS_H

// clang-format off

// FLAT rows pass no gradient on.
#define FA_OPERATIONS(ROW, FLAT)                                                                   \
    ROW(ADD,         2, a + b,                 d,                          d)                      \
    ROW(SUBTRACT,    2, a - b,                 d,                          -d)                     \
    ROW(MULTIPLY,    2, a * b,                 d * b,                      d * a)                  \
    ROW(DIVIDE,      2, a / b,                 d / b,                      -d * (y / b))           \
    ROW(ABSOLUTE,    1, absolute(a),           d * signum(a),              ZERO)                   \
    ROW(MAXIMUM,     2, larger(a, b),          share(d, a, b),             share(d, b, a))         \
    ROW(MINIMUM,     2, smaller(a, b),         share(d, b, a),             share(d, a, b))         \
    ROW(AT_LEAST,    2, larger(a, b),          IF(a >= b, d),              IF(a < b, d))           \
    ROW(AT_MOST,     2, smaller(a, b),         IF(a <= b, d),              IF(a > b, d))           \
    ROW(SELECT,      3, WHERE(c == ZERO, b, a), IF(c != ZERO, d),          IF(c == ZERO, d))       \
    ROW(EXP,         1, exponential(a),        d * y,                      ZERO)                   \
    ROW(LOG,         1, logarithm(a),          d / a,                      ZERO)                   \
    ROW(LOG1P,       1, logarithm_1p(a),       d / (a + ONE),              ZERO)                   \
    ROW(SQRT,        1, square_root(a),        d / (y + y),                ZERO)                   \
    ROW(TANH,        1, hyperbolic_tangent(a), d * fmadd(-y, y, ONE),      ZERO)                   \
    ROW(SIGMOID,     1, sigmoid(a),            d * (ONE - y) * y,          ZERO)                   \
    ROW(GELU,        1, gelu(a),               d * gelu_slope(a, y),       ZERO)                   \
    ROW(TO_FLOAT32,  1, as(FA_FLOAT32, a),     d,                          ZERO)                   \
    ROW(TO_FLOAT16,  1, as(FA_FLOAT16, a),     d,                          ZERO)                   \
    ROW(TO_BFLOAT16, 1, as(FA_BFLOAT16, a),    d,                          ZERO)                   \
    FLAT(DETACH,     1, a)                                                                         \
    FLAT(SIGN,       1, signum(a))                                                                 \
    FLAT(ROUND,      1, nearest(a))                                                                \
    FLAT(FLOOR,      1, round_down(a))                                                             \
    FLAT(TRUNCATE,   1, with_sign(round_down(absolute(a)), a))                                     \
    FLAT(LESS,       2, IF(a < b, ONE))                                                            \
    FLAT(LESS_EQUAL, 2, IF(a <= b, ONE))                                                           \
    FLAT(EQUAL,      2, IF(a == b, ONE))                                                           \
    FLAT(NOT_EQUAL,  2, IF(a != b, ONE))                                                           \
    FLAT(WRAP,       2, a + IF(a < ZERO, b))

// These are not functions of their operands alone, and the interpreter has a case for each.
#define FA_SPECIAL_OPERATIONS(ROW)                                                                 \
    ROW(SCORE,    0) /* the scaled product of the query and the key */                             \
    ROW(CONSTANT, 0) /* `number` */                                                                \
    ROW(LOAD,     0) /* the pair's entry of `table` */                                             \
    ROW(GATHER,   1) /* the same, in slot a, which is clamped to the slots that there are */       \
    ROW(CHECK,    3) /* a. If a kept pair has not b <= a <= c, `number` joins the faults. */

// clang-format on

#endif
