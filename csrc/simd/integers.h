// Integer arithmetic on 32-bit words that each hold several numbers, lowest first:
//
//   bit       31             16 15              0
//   int16    |        1        |        0        |     a pair
//   int8     |   3    |   2    |   1    |   0    |     a quad
//   int4     | 7 | 6  | 5 | 4  | 3 | 2  | 1 | 0  |
//
// An instruction set's header defines what is declared at the end. None of it depends on `real`.
#ifndef FASTATTN_SIMD_INTEGERS_H
#define FASTATTN_SIMD_INTEGERS_H

#include "simd/vector.h"

typedef uint16_t shorts __attribute__((vector_size(VECTOR_BYTES)));
typedef int16_t signed_shorts __attribute__((vector_size(VECTOR_BYTES)));

INLINE words load_words(const void *from) { return (words)load(from); }
INLINE void store_words(void *to, words x) { store(to, (vec)x); }

// Every lane is the word at `from`, which may have any alignment.
INLINE words splat_word(const void *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return (words){0} + word;
}

INLINE floats to_floats(signed_words x) { return __builtin_convertvector(x, floats); }

// These widen unsigned numbers where they lie. Bytes 0 and 2, or 1 and 3, as a pair:
INLINE words even_bytes(words x) { return x & 0x00ff00ff; }
INLINE words odd_bytes(words x) { return (words)((shorts)x >> 8); }
// Nibbles `which` and `which + 4`, as a pair, for `which` from 0 to 3:
INLINE words nibble_pair(words x, int which) {
    shorts shifted = (shorts)x >> 4 * which;
    return (words)(which == 3 ? shifted : shifted & 15);
}
// The even nibbles if `which` is 0, and the odd ones if it is 1, as a quad:
INLINE words nibble_quad(words x, int which) { return x >> 4 * which & 0x0f0f0f0f; }

// The low 16 bits of each lane of `first` and `second`, as a pair.
INLINE words join_int16(signed_words first, signed_words second);
// The nearest integers, with ties to even. Lanes that do not fit get any value.
INLINE signed_words round_to_integers(floats x);
// Writes FLOAT_LANES int16 in order, at any alignment. Every lane must fit.
INLINE void narrow_int16(void *to, signed_words x);
// These write the 2 * FLOAT_LANES lanes of both, likewise.
INLINE void narrow_int16_pair(void *to, signed_words first, signed_words second);
INLINE void narrow_int8_pair(void *to, signed_words first, signed_words second);

// Each lane of a and b is a signed pair. The sum of both of their products.
INLINE signed_words multiply_int16(words a, words b);
// Adds that to `sum`, modulo 2^32.
INLINE signed_words dot_int16(words a, words b, signed_words sum);
// Each lane of a is a quad of numbers from 0 to 127, which every instruction set reads alike, and
// each lane of b is a signed quad. Adds their four products to `sum`, modulo 2^32.
INLINE signed_words dot_int8(words a, words b, signed_words sum);

// Where no instruction does that, it is twice as fast to keep short sums. The instruction set's
// header then sets SHORT_SUMS to 1. A lane of `partial` is then a pair: one sum for the products of
// bytes 0 and 1, one for those of bytes 2 and 3, each modulo 2^16. Otherwise this is dot_int8.
//
// If the header sets UNSIGNED_BYTES to 1, the numbers of a may go up to 255 here. With short sums,
// the two products that a step adds to one sum must then fit in an int16 together.
INLINE signed_words dot_int8_short(words a, words b, signed_words partial);

// dot_int8_short and dot_int16, for a micro-kernel that holds its sums as `vec`. All lanes of
// accumulate_int8's `a` are alike. GCC copies or spills a sum whose type changes inside a loop, so
// a header may define these to steer it.
#ifndef STEERS_INT8
INLINE vec accumulate_int8(vec a, vec b, vec sum) {
    return in_order((vec)dot_int8_short((words)a, (words)b, (signed_words)sum));
}
#endif
#ifndef STEERS_INT16
INLINE vec accumulate_int16(vec a, vec b, vec sum) {
    return in_order((vec)dot_int16((words)a, (words)b, (signed_words)sum));
}
#endif

// Where dot_int16 takes two instructions, of which the multiplication has fewer units to run on, a
// header sets this to 1. Products then trade half of their multiplications for additions.
#ifndef CROSSED_SUMS
#define CROSSED_SUMS 0
#endif

// Adds a result of dot_int8_short, whose sums must fit their type, to `sum`.
INLINE signed_words add_short_sums(signed_words partial, signed_words sum) {
    if (SHORT_SUMS) return dot_int16((words)partial, (words){0} + 0x00010001, sum);
    return (signed_words)((words)sum + (words)partial);
}

#endif
