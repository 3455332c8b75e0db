// Rounds queries, keys and values to integers of NUMBER_BITS bits.
//
// Each is a set of lines: a query or a key along its features, a feature of the values along the
// keys. A line has a step of its own, the finest at which no sum of products can overflow: by
// Cauchy and Schwarz, a sum is at most the product of two lengths. Lines lie across the lanes, so
// nothing here but the transposes moves between lanes.
#ifndef FASTATTN_KERNEL_INTEGER_OPERANDS_H
#define FASTATTN_KERNEL_INTEGER_OPERANDS_H

#include "functions.h"
#include "product_table.h"

#ifndef NUMBER_BITS
#define NUMBER_BITS 8
#endif

enum {
    NUMBERS = 32 / NUMBER_BITS,  // in a word
    IN_BYTES = NUMBER_BITS == 8,
    IS_SHORT = IN_BYTES && SHORT_SUMS,
    KEY_OFFSET = IN_BYTES && UNSIGNED_BYTES ? 128 : 0,  // makes keys unsigned
    // Weights are under 2^WEIGHT_BITS. Those of 13 bits leave the values about as many.
    WEIGHT_BITS = IN_BYTES ? 7 + UNSIGNED_BYTES : 13,
    // The longest that a line may be, within one sum, before rounding adds up to 1/2 to each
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

// The extent of a vector of lines.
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
    vec step =
        maximum(splat(FINEST_STEP), e.top * splat(1.0f / ((1 << (NUMBER_BITS - 1)) - 1.01f)));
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

// Writes `count` vectors, over their step and plus `offset`, as words `stride` apart.
INLINE void round_lines(real *to, ptrdiff_t stride, const vec *x, int count, vec step, int offset) {
    vec inverse = splat(1) / step;
    vec rounder = splat(ROUNDER + (IN_BYTES ? 128 : 0));
    uint32_t signs = IN_BYTES && !offset ? 0x80808080 : 0;
    for (const vec *end = x + count; x < end; x += NUMBERS) {
        vec numbers[NUMBERS];
        UNROLLED(i, NUMBERS) numbers[i] = fmadd(x[i], inverse, rounder);
        store_words(to, join_numbers(numbers) ^ signs);
        to += stride;
    }
}

// A Hadamard transform of each eight features, which changes every dot product by a factor of 8 and
// spreads a large feature over eight. Large ones tend to be neighbours, so the eight lie far apart.
// Only bytes need it. Returns where the result is: x has room for twice `count`.
enum { ROTATION_GAIN = IN_BYTES ? FEATURE_GROUP : 1 };

INLINE const vec *rotate(vec *x, int count) {
    if (!IN_BYTES) return x;
    int groups = count / FEATURE_GROUP;
    for (int group = 0; group < groups; group++) {
        vec y[FEATURE_GROUP];
        UNROLLED(i, FEATURE_GROUP) y[i] = x[group + i * groups];
        UNROLLED(level, 3)
            UNROLLED(i, FEATURE_GROUP) {
                int other = i | 1 << level;
                if (other == i) continue;
                vec difference = y[i] - y[other];
                y[i] += y[other];
                y[other] = difference;
            }
        UNROLLED(i, FEATURE_GROUP) x[count + group * FEATURE_GROUP + i] = y[i];
    }
    return x + count;
}

// Minus what KEY_OFFSET adds to the sums of some lanes of rounded queries.
INLINE words offset_start(const real *queries, int count) {
    signed_words sum = {0};
    for (int word = 0; word < count; word++)
        sum = dot_int8_short((words){0} + 0x80808080, load_words(queries + word * PANEL_ROWS), sum);
    return IS_SHORT ? (words)(-(shorts)sum) : -(words)sum;
}

// A row that is not finite gets a length that is not finite.
static bool round_queries(operand *to, packed from, int count, int features) {
    int depth = grouped(features);
    int run = run_length(depth);
    vec *x = (vec *)to->scratch;
    for (int lane = 0; lane < count; lane += LANES) {
        for (int c = 0; c < features; c++) x[c] = load(from.data + c * PANEL_ROWS + lane);
        for (int c = features; c < depth; c++) x[c] = splat(0);
        const vec *lines = rotate(x, depth);
        // Two neighbours times unsigned keys must fit an int16.
        extent e = measure(lines, depth, run, IS_SHORT && KEY_OFFSET);
        vec step = step_for(e, SCORE_LENGTH);
        real *rounded = to->words.data + lane;
        round_lines(rounded, PANEL_ROWS, lines, depth, step, 0);
        store(to->steps + lane, step * splat(1.0f / ROTATION_GAIN));
        store(to->lengths + lane, e.length * splat(1.0f / (ROTATION_GAIN * ROTATION_GAIN)));
        real *starts = to->starts + lane;
        for (int first = 0; KEY_OFFSET && first < depth; first += run) {
            int in_run = (int)fa_min(run, depth - first) / NUMBERS;
            store_words(starts, offset_start(rounded + first / NUMBERS * PANEL_ROWS, in_run));
            starts += PANEL_ROWS;
        }
    }
    return true;
}

// The mean of a block's vectors, `stride` apart.
INLINE vec block_mean(const real *at, ptrdiff_t stride) {
    vec sums[4] = {splat(0), splat(0), splat(0), splat(0)};
    for (int key = 0; key < BLOCK_KEYS; key += 4)
        UNROLLED(i, 4) sums[i] += load(at + (key + i) * stride);
    return ((sums[0] + sums[1]) + (sums[2] + sums[3])) * splat(1.0f / BLOCK_KEYS);
}

// Puts steps into the form that `scaling` asks for. `largest_step` is the same in all lanes.
INLINE void share_unit(operand *to, int count, vec largest_step) {
    to->unit = IS_SHORT ? largest_step[0] / INT16_MAX : 1;
    for (int lane = 0; IS_SHORT && lane < count; lane += LANES) {
        vec whole = fmadd(load(to->steps + lane), splat(1 / to->unit), splat(ROUNDER));
        store_words(to->steps + lane, join_int16((signed_words)whole, (signed_words)whole));
    }
}

// One long key may have all the weight, so the typical square is never far under the largest.
INLINE real typical_square(vec sums, vec tops) {
    return maximum(sum_lanes(sums) * splat(1.0f / BLOCK_KEYS), max_lanes(tops) * splat(0.25f))[0];
}

// Rows of `from` must reach to whole vectors, with zeros.
static bool round_keys(operand *to, packed from, int count, int features) {
    FA_ASSERT(count == BLOCK_KEYS);
    int depth = grouped(features);
    vec mean_length = splat(0);
    for (int c = 0; c < features; c += LANES) {
        vec mean = block_mean(from.data + c, from.row);
        store(to->means + c, mean);
        mean_length = fmadd(mean, mean, mean_length);
    }

    vec *x = (vec *)to->scratch;
    vec lengths = splat(0), longest = splat(0), steps = splat(0), coarsest = splat(0);
    for (int key = 0; key < BLOCK_KEYS; key += LANES) {
        for (int c = 0; c < features; c += LANES) {
            const real *at = from.data + key * from.row + c;
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = load(at + i * from.row) - load(to->means + c);
            transpose(block);
            UNROLLED(i, LANES) x[c + i] = block[i];
        }
        for (int c = padded(features); c < depth; c++) x[c] = splat(0);
        const vec *lines = rotate(x, depth);
        extent e = measure(lines, depth, run_length(depth), false);
        vec step = step_for(e, SCORE_LENGTH);
        round_lines(to->words.data + key, BLOCK_KEYS, lines, depth, step, KEY_OFFSET);
        store(to->steps + key, step);
        lengths += e.length;
        longest = maximum(longest, e.length);
        steps = fmadd(step, step, steps);
        coarsest = maximum(coarsest, step);
    }
    if (any_lane(~is_finite(lengths))) return false;

    share_unit(to, BLOCK_KEYS, max_lanes(coarsest));
    to->key_length = typical_square(lengths, longest);
    // Exact products round too, and more so with a large mean. Only they can repeat that rounding,
    // so it counts as error, here as if it came from a step of 2^-23 of the mean's length.
    real exact_step = sum_lanes(mean_length)[0] * (0x1p-46f * ROTATION_GAIN);
    to->key_step = typical_square(steps, coarsest * coarsest) + exact_step;
    return true;
}

// Whether most values of a block are far shorter than the longest, once they are centred.
INLINE bool has_outlier(packed from, const real *means, int features) {
    vec lengths[BLOCK_KEYS / LANES];
    vec longest = splat(0);
    for (int group = 0; group < BLOCK_KEYS / LANES; group++) {
        vec squares[LANES];
        UNROLLED(i, LANES) squares[i] = splat(0);
        for (int c = 0; c < features; c += LANES) {
            const real *at = packed_at(from, group * LANES, c);
            UNROLLED(i, LANES) {
                vec x = load(at + i * BLOCK_COLUMNS) - load(means + c);
                squares[i] = fmadd(x, x, squares[i]);
            }
        }
        lengths[group] = sum_each(squares);
        longest = maximum(longest, lengths[group]);
    }
    vec limit = max_lanes(longest) * splat(1 / (OUTLYING_VALUE * OUTLYING_VALUE));
    vec shorter = splat(0);
    for (int group = 0; group < BLOCK_KEYS / LANES; group++)
        shorter += WHERE(lengths[group] < limit, splat(1), splat(0));
    return sum_lanes(shorter)[0] > BLOCK_KEYS / 2;
}

static bool round_values(operand *to, packed from, int count, int features) {
    FA_ASSERT(count == BLOCK_KEYS && from.row == BLOCK_COLUMNS);
    vec *x = (vec *)to->scratch;
    vec lengths = splat(0), coarsest = splat(0);
    for (int c = 0; c < features; c += LANES) {
        const real *column = packed_at(from, 0, c);
        vec mean = block_mean(column, BLOCK_COLUMNS);
        for (int key = 0; key < BLOCK_KEYS; key++)
            x[key] = load(column + key * BLOCK_COLUMNS) - mean;
        extent e = measure(x, BLOCK_KEYS, BLOCK_KEYS, false);
        vec step = step_for(e, VALUE_LENGTH);
        round_lines(packed_at(to->words, 0, c), BLOCK_COLUMNS, x, BLOCK_KEYS, step, 0);
        store(to->means + c, mean);
        store(to->steps + c, step);
        lengths += e.length;
        coarsest = maximum(coarsest, step);
    }
    coarsest = max_lanes(coarsest);
    if (any_lane(~is_finite(lengths)) || coarsest[0] <= FINEST_STEP) return false;
    share_unit(to, features, coarsest);
    return !has_outlier(from, to->means, features);
}

#endif
