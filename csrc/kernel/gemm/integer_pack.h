// Rounds queries, keys and values to integers of NUMBER_BITS bits.
//
// Each is a set of quantization groups: a query or a key along its features, a feature of the
// values along the keys. A group has a step of its own, the finest at which no sum of products can
// overflow: by Cauchy and Schwarz, a sum is at most the product of two lengths. Groups lie across
// the lanes, so nothing here but the transposes moves between lanes.
#ifndef FASTATTN_KERNEL_GEMM_INTEGER_PACK_H
#define FASTATTN_KERNEL_GEMM_INTEGER_PACK_H

#include "kernel/common/vector_math.h"
#include "kernel/gemm/mmla.h"
#include "kernel/gemm/quantized.h"

#ifndef NUMBER_BITS
#define NUMBER_BITS 8
#endif

enum {
    NUMBERS = 32 / NUMBER_BITS,  // in a word
    IN_BYTES = NUMBER_BITS == 8,
    IS_SHORT = IN_BYTES && SHORT_SUMS,
    IS_CROSSED = !IN_BYTES && CROSSED_SUMS,
    // A crossed sum adds a number of each operand first, which takes a bit from both.
    MAGNITUDE_BITS = NUMBER_BITS - 1 - IS_CROSSED,
    KEY_OFFSET = (IN_BYTES && UNSIGNED_BYTES) ? 128 : 0,  // makes keys unsigned
    // Weights are under 2^WEIGHT_BITS. Those of 13 bits leave the values about as many.
    WEIGHT_BITS = IN_BYTES ? 7 + UNSIGNED_BYTES : 13,
    // The longest that a group may be, within one sum, before rounding adds up to 1/2 to each
    // number.
    SHORT_LENGTH = BLOCK_KEYS > 64 ? 177 : 178,      // under 2^7.5
    SCORE_LENGTH = 46300,                            // under 2^15.5
    VALUE_LENGTH = BLOCK_KEYS > 64 ? 26000 : 32700,  // times that of the weights, under 2^31
};
_Static_assert(BLOCK_KEYS <= 96 && BLOCK_KEYS % LANES == 0 && BLOCK_KEYS % 4 == 0, "block");
_Static_assert(SHORT_RUN_FEATURES <= 64 && SHORT_RUN_FEATURES % FEATURE_GROUP == 0, "run");

// Steps stay above this, so that their squares are normal numbers.
#define FINEST_STEP 1e-18f

// A product of queries and keys is summed in runs of about equal length.
INLINE int run_length(int features) {
    if (IN_BYTES && !IS_SHORT) return features;
    int runs = (int)fa_blocks(features, IS_SHORT ? SHORT_RUN_FEATURES : DOT_RUN);
    return (int)fa_round_up(fa_blocks(features, runs), FEATURE_GROUP);
}

// The extent of a vector of groups.
typedef struct {
    vec top;      // the largest magnitude
    vec longest;  // the largest squared length of the numbers that meet in one sum
    vec length;   // the whole squared length, which is not finite if any number is not
} extent;

// With `by_neighbours`, `top` is that of two neighbours together.
INLINE extent measure(const vec *x, int count, int run, bool by_neighbours) {
    extent e = {splat(0), splat(0), splat(0)};
    for (int first = 0; first < count; first += run) {
        vec squares[4] = {splat(0), splat(0), splat(0), splat(0)};
        for (const vec *at = x + first; at < x + fa_min(count, first + run); at += 4) {
            vec sizes[4];
            UNROLLED(i, 4) squares[i] = fmadd(at[i], at[i], squares[i]);
            UNROLLED(i, 4) sizes[i] = absolute(at[i]);
            vec low = by_neighbours ? sizes[0] + sizes[1] : maximum(sizes[0], sizes[1]);
            vec high = by_neighbours ? sizes[2] + sizes[3] : maximum(sizes[2], sizes[3]);
            e.top = maximum(e.top, maximum(low, high));
        }
        vec low = squares[0] + squares[1];
        vec high = squares[2] + squares[3];
        e.longest = maximum(e.longest, IS_SHORT ? maximum(low, high) : low + high);
        e.length += low + high;
    }
    return e;
}

// `most_length` is the limit for 16-bit numbers.
INLINE vec step_for(extent e, real most_length) {
    vec step = maximum(splat(FINEST_STEP), e.top * splat(1.0f / ((1 << MAGNITUDE_BITS) - 1.01f)));
    if (IN_BYTES && !IS_SHORT) return step;
    return maximum(step,
                   square_root(e.longest) * splat(1 / (IS_SHORT ? SHORT_LENGTH : most_length)));
}

// Adding this to a small number rounds it, and leaves the integer in the low bits.
#define ROUNDER 0x1.8p23f

// Joins integers that lie in the low bits of floats. Bytes must be unsigned, with a zero byte or
// two above them.
INLINE words join_numbers(const vec x[NUMBERS]) {
    if (!IN_BYTES) return join_int16((signed_words)x[0], (signed_words)x[1]);
    words even = join_int16((signed_words)x[0], (signed_words)x[2 % NUMBERS]);
    words odd = join_int16((signed_words)x[1], (signed_words)x[3 % NUMBERS]);
    return even | odd << 8;
}

// Puts a vector of groups' words, `stride` apart, into the order that the micro-kernel reads.
INLINE void arrange_words(real *at, ptrdiff_t stride, int count) {
#ifdef HAS_MMLA
    regroup_lanes(at, stride, count);
#else
    (void)at, (void)stride, (void)count;
#endif
}

// Writes `count` vectors, over their step and plus `offset`, as words `stride` apart.
INLINE void quantize_groups(real *to, ptrdiff_t stride, const vec *x, int count, vec step,
                            int offset) {
    vec inverse = splat(1) / step;
    vec rounder = splat(ROUNDER + (IN_BYTES ? 128 : 0));
    uint32_t signs = IN_BYTES && !offset ? 0x80808080 : 0;
    real *first = to;
    for (const vec *end = x + count; x < end; x += NUMBERS) {
        vec numbers[NUMBERS];
        UNROLLED(i, NUMBERS) numbers[i] = fmadd(x[i], inverse, rounder);
        store_words(to, join_numbers(numbers) ^ signs);
        to += stride;
    }
    arrange_words(first, stride, count / NUMBERS);
}

// A Hadamard transform of `size` vectors, `from_step` apart.
INLINE void butterflies(int size, vec *to, int to_step, const vec *from, int from_step) {
    vec y[FEATURE_GROUP];
    UNROLLED(i, size) y[i] = from[i * from_step];
    UNROLLED(level, 3)
        UNROLLED(i, size) {
            int other = i | 1 << level;
            if (other == i || other >= size) continue;
            vec difference = y[i] - y[other];
            y[i] += y[other];
            y[other] = difference;
        }
    UNROLLED(i, size) to[i * to_step] = y[i];
}

// Over how many features `rotate` spreads each one: a power of two, and at most 64. It is also the
// factor by which every dot product grows.
INLINE int rotation_gain(int count) {
    return IN_BYTES ? (int)fa_min(count & -count, FEATURE_GROUP * FEATURE_GROUP) : 1;
}

// Spreads large features over many, which only bytes need. Large ones tend to be neighbours, so the
// first round mixes eight that lie far apart. Returns where the result is: x has room for twice
// `count`.
INLINE const vec *rotate(vec *x, int count) {
    if (!IN_BYTES) return x;
    int groups = count / FEATURE_GROUP;
    vec *mixed = x + count;
    for (int group = 0; group < groups; group++)
        butterflies(FEATURE_GROUP, mixed + group * FEATURE_GROUP, 1, x + group, groups);
    int gain = rotation_gain(count);
    UNROLLED(halvings, 3) {
        int size = FEATURE_GROUP >> halvings;
        if (gain != size * FEATURE_GROUP) continue;
        for (vec *part = mixed; part < mixed + count; part += gain)
            for (vec *at = part; at < part + FEATURE_GROUP; at++)
                butterflies(size, at, FEATURE_GROUP, at, FEATURE_GROUP);
    }
    return mixed;
}

// Minus what KEY_OFFSET, or crossing, adds to a sum on account of `count` words, `stride` apart.
INLINE words start_of(const real *at, ptrdiff_t stride, int count) {
    signed_words sum = {0};
    for (int word = 0; word < count; word += 2, at += 2 * stride) {
        words pair[2] = {load_words(at), load_words(at + stride)};
        if (IS_CROSSED) sum = dot_int16(pair[0], pair[1], sum);
        UNROLLED(i, KEY_OFFSET != 0 ? 2 : 0)
            sum = dot_int8_short((words){0} + 0x80808080, pair[i], sum);
    }
    return IS_SHORT ? (words)(-(shorts)sum) : -(words)sum;
}

// The starts of each run of some rounded queries or keys. Both arrays have this stride.
INLINE void find_starts(real *starts, const real *rounded, ptrdiff_t stride, int depth) {
    int run = run_length(depth);
    for (int first = 0; first < depth; first += run, starts += stride) {
        int count = (int)fa_min(run, depth - first) / NUMBERS;
        store_words(starts, start_of(rounded + first / NUMBERS * stride, stride, count));
    }
}

// A row that is not finite gets a length that is not finite.
static bool quantize_queries(quantized_operand *to, packed from, int count, int features) {
    int depth = grouped(features);
    int run = run_length(depth);
    vec shrink = splat(1.0f / (real)rotation_gain(depth));
    vec *x = (vec *)to->scratch;
    for (int lane = 0; lane < count; lane += LANES) {
        for (int c = 0; c < features; c++) x[c] = load(from.data + c * PANEL_ROWS + lane);
        for (int c = features; c < depth; c++) x[c] = splat(0);
        const vec *groups = rotate(x, depth);
        // Two neighbours times unsigned keys must fit an int16.
        extent e = measure(groups, depth, run, IS_SHORT && UNSIGNED_BYTES);
        vec step = step_for(e, SCORE_LENGTH);
        real *rounded = to->words.data + lane;
        quantize_groups(rounded, PANEL_ROWS, groups, depth, step, 0);
        store(to->steps + lane, step * shrink);
        store(to->lengths + lane, e.length * shrink * shrink);
        if (KEY_OFFSET != 0 || IS_CROSSED)
            find_starts(to->starts + lane, rounded, PANEL_ROWS, depth);
    }
    return true;
}

// Puts steps into the form that `scaling` asks for. `largest_step` is the same in all lanes.
INLINE void share_unit(quantized_operand *to, int count, vec largest_step) {
    to->unit = IS_SHORT ? largest_step[0] / INT16_MAX : 1;
    for (int lane = 0; IS_SHORT && lane < count; lane += LANES) {
        vec whole = fmadd(load(to->steps + lane), splat(1 / to->unit), splat(ROUNDER));
        store_words(to->steps + lane, join_int16((signed_words)whole, (signed_words)whole));
    }
}

// One long key may have all the weight, so the typical square is never far under the largest. It
// does have it among the widely spread scores that 16 bits can bear, or if it stands out.
INLINE real typical_square(vec sums, vec tops) {
    if (!IN_BYTES) return max_lanes(tops)[0];
    vec mean = sum_lanes(sums) * splat(1.0f / BLOCK_KEYS), top = max_lanes(tops);
    vec outlying = (top - mean * splat(OUTLYING_KEY_SQUARE)) * splat(OUTLYING_KEY_MARGIN);
    return maximum(maximum(mean, top * splat(0.5f)), outlying)[0];
}

// Rows of `from` must reach to whole vectors, with zeros.
static bool quantize_keys(quantized_operand *to, packed from, int count, int features) {
    FA_ASSERT(count == BLOCK_KEYS);
    int depth = grouped(features);
    real mean_length = find_mean_key(to, from, features);
    vec *x = (vec *)to->scratch;
    vec lengths = splat(0), longest = splat(0), steps = splat(0), coarsest = splat(0);
    vec largest_step = splat(0);  // with the sinks
    bits not_finite = {0};
    for (int key = 0; key < BLOCK_KEYS; key += LANES) {
        for (int c = 0; c < features; c += LANES) {
            const real *at = from.data + key * from.row + c;
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = load(at + i * from.row) - load(to->means + c);
            transpose(block);
            UNROLLED(i, LANES) x[c + i] = block[i];
        }
        for (int c = padded(features); c < depth; c++) x[c] = splat(0);
        const vec *groups = rotate(x, depth);
        extent e = measure(groups, depth, run_length(depth), false);
        vec step = step_for(e, SCORE_LENGTH);
        quantize_groups(to->words.data + key, BLOCK_KEYS, groups, depth, step, KEY_OFFSET);
        if (IS_CROSSED) find_starts(to->starts + key, to->words.data + key, BLOCK_KEYS, depth);
        store(to->steps + key, step);
        not_finite |= ~is_finite(e.length);
        largest_step = maximum(largest_step, step);
        bits is_sink = sinks_among(to, key);
        vec length = blend(is_sink, splat(0), e.length);
        step = blend(is_sink, splat(0), step);
        lengths += length;
        longest = maximum(longest, length);
        steps = fmadd(step, step, steps);
        coarsest = maximum(coarsest, step);
    }
    if (any_lane(not_finite)) return false;

    share_unit(to, BLOCK_KEYS, max_lanes(largest_step));
    to->key_length = typical_square(lengths, longest);
    real exact_step = mean_length * EXACT_STEP_SQUARE * (real)rotation_gain(depth);
    to->key_step = typical_square(steps, coarsest * coarsest) + exact_step;
    return true;
}

// The sum of a square over the features, with the largest counted twice. Where one feature has most
// of the error, that error is a single draw, and may be well over its root mean square.
INLINE real cautious_sum(vec sums, vec tops) { return sum_lanes(sums)[0] + max_lanes(tops)[0]; }

static bool quantize_values(quantized_operand *to, packed from, int count, int features) {
    FA_ASSERT(count == BLOCK_KEYS && from.row == BLOCK_COLUMNS);
    vec *x = (vec *)to->scratch;
    vec lengths = splat(0), longest = splat(0), steps = splat(0), coarsest = splat(0);
    vec means = splat(0);
    for (int c = 0; c < features; c += LANES) {
        const real *column = packed_at(from, 0, c);
        vec mean = block_mean(column, BLOCK_COLUMNS);
        for (int key = 0; key < BLOCK_KEYS; key++)
            x[key] = load(column + key * BLOCK_COLUMNS) - mean;
        extent e = measure(x, BLOCK_KEYS, BLOCK_KEYS, false);
        vec step = step_for(e, VALUE_LENGTH);
        real *rounded = packed_at(to->words, 0, c);
        quantize_groups(rounded, BLOCK_COLUMNS, x, BLOCK_KEYS, step, 0);
        if (IS_CROSSED)
            store_words(to->starts + c, start_of(rounded, BLOCK_COLUMNS, BLOCK_KEYS / NUMBERS));
        store(to->means + c, mean);
        store(to->steps + c, step);
        lengths += e.length;
        longest = maximum(longest, e.length);
        steps = fmadd(step, step, steps);
        coarsest = maximum(coarsest, step);
        means = fmadd(mean, mean, means);
    }
    coarsest = max_lanes(coarsest);
    if (any_lane(~is_finite(lengths)) || coarsest[0] <= FINEST_STEP) return false;
    share_unit(to, features, coarsest);
    to->spread = cautious_sum(lengths, longest);
    to->value_length = to->spread * (1.0f / BLOCK_KEYS) + sum_lanes(means)[0];
    to->value_variance = cautious_sum(steps, coarsest * coarsest) * (1.0f / 12);
    return true;
}

#endif
