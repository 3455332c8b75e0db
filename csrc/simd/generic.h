// Any CPU: 16-byte vectors, which the compiler maps to what the baseline has.
#define VECTOR_BYTES 16
#define UNSIGNED_BYTES 0
#define SHORT_SUMS 0
#include "simd/integers.h"
#include "simd/vector.h"

// Without FMA a product needs a register of its own, which leaves room for eight sums.
enum { SCORE_ROWS = 4, SCORE_VECTORS = 2, VALUE_ROWS = 4, VALUE_VECTORS = 2 };
enum { TILE_KEYS = 128, BACKWARD_ROWS = 48, BACKWARD_KEYS = 48, DECODE_ROWS = 4 };
enum { VECTOR_REGISTERS = 16 };

INLINE vec splat(real x) {
    vec all = {0};
    UNROLLED(i, LANES) all[i] = x;
    return all;
}

INLINE vec fmadd(vec a, vec b, vec c) { return a * b + c; }
INLINE vec maximum(vec a, vec b) { return WHERE(a > b, a, b); }
INLINE vec minimum(vec a, vec b) { return WHERE(a < b, a, b); }

INLINE vec square_root(vec x) {
    UNROLLED(i, LANES) x[i] = (real)sqrt(x[i]);
    return x;
}

INLINE void exchange(vec *a, vec *b, int bytes) {
    floats x = (floats)*a, y = (floats)*b;
    if (bytes == 8) {
        *a = (vec)(floats){x[0], x[1], y[0], y[1]};
        *b = (vec)(floats){x[2], x[3], y[2], y[3]};
    } else {
        *a = (vec)(floats){x[0], y[0], x[2], y[2]};
        *b = (vec)(floats){x[1], y[1], x[3], y[3]};
    }
}

INLINE words widen_8_bits(const void *from) {
    const uint8_t *x = from;
    return (words){x[0], x[1], x[2], x[3]};
}

INLINE words widen_16_bits(const void *from) {
    halves x;
    memcpy(&x, from, sizeof x);
    return __builtin_convertvector(x, words);
}

INLINE words pick(signed_words condition, words yes, words no) {
    return (words)blend((bits)condition, (vec)yes, (vec)no);
}

// Subnormal halves go through an integer conversion, which flush-to-zero does not touch.
INLINE floats widen_float16(const void *from) {
    words half = widen_16_bits(from), size = half & 0x7fff;
    words normal = (size << 13) + ((127 - 15) << 23), special = size << 13 | 0x7f800000;
    words subnormal = (words)(__builtin_convertvector((signed_words)size, floats) * 0x1p-24f);
    words wide = pick(size < 0x400, subnormal, pick(size < 0x7c00, normal, special));
    return (floats)(wide | (half & 0x8000) << 16);
}

// Adding 1/2 rounds a small number to a multiple of 2^-24, which is a subnormal half's unit.
INLINE void narrow_float16(void *to, floats x) {
    words size = (words)x & 0x7fffffff, infinity = (words){0} + 0x7c00;
    words normal = (size - ((127 - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
    words subnormal = (words)((floats)size + 0.5f) - 0x3f000000;
    words special = pick(size > 0x7f800000, infinity | 0x200, infinity);
    words half = pick(size < 0x38800000, subnormal, pick(size < 0x47800000, normal, special));
    halves result = __builtin_convertvector(half | ((words)x >> 16 & 0x8000), halves);
    memcpy(to, &result, sizeof result);
}

// Adding 2^23 to a smaller magnitude leaves no bit for a fraction.
INLINE signed_words round_to_integers(floats x) {
    floats size = (floats)((words)x & 0x7fffffff);
    words whole = pick(size < 0x1p23f, (words)(size + 0x1p23f - 0x1p23f), (words)size);
    words fitting = whole & (words)(size < 0x1p31f);
    return __builtin_convertvector((floats)(fitting | ((words)x & 0x80000000)), signed_words);
}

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

// Signed number `which` of those that are `width` bits wide.
INLINE signed_words number_in(words x, int width, int which) {
    return (signed_words)(x << (32 - width * (which + 1))) >> (32 - width);
}

INLINE signed_words dot_numbers(int width, words a, words b, signed_words sum) {
    words total = (words)sum;
    UNROLLED(i, 32 / width) total += (words)(number_in(a, width, i) * number_in(b, width, i));
    return (signed_words)total;
}

INLINE signed_words multiply_int16(words a, words b) {
    return dot_numbers(16, a, b, (signed_words){0});
}

INLINE signed_words dot_int16(words a, words b, signed_words sum) {
    return dot_numbers(16, a, b, sum);
}

INLINE signed_words dot_int8(words a, words b, signed_words sum) {
    return dot_numbers(8, a, b, sum);
}

INLINE signed_words dot_int8_short(words a, words b, signed_words partial) {
    return dot_int8(a, b, partial);
}
