// Products of float32 numbers on AMX, for the lower precisions. A number is split into two
// bfloat16s, x = high + low. The build sets TERMS, the number of products that stand for one:
//
//   TERMS   a . b is                                serves
//   1       high . high                             "low"
//   3       high . high + high . low + low . high   "high", and the scores that 1 cannot bear
//
// The terms lie one after another along the depth, so the unit sums them as one longer product:
//
//   operand   is   layout                                     a word pairs
//   keys      a    [key][term][word]                          features LANES apart
//   queries   b    [vector of rows][term][word][LANES]        the same
//   weights   a    [row][term][word]                          neighbouring keys
//   values    b    [vector of features][term][word][LANES]    the same
//
// Rounding errs in proportion to each number, so nothing is scaled. Keys are still centred: a large
// common vector would otherwise take their bits.
#include "kernel/gemm/amx.h"
#include "kernel/gemm/quantized.h"

#ifndef TERMS
#define TERMS 1
#endif

enum { STEP = 2 * LANES, BLOCK_WORDS = BLOCK_KEYS / 2, BLOCK_DEPTH = TERMS * BLOCK_WORDS };
_Static_assert(BLOCK_KEYS % STEP == 0, "a block is whole tiles");

// The variance of a product's relative error, from the rounding of both factors. Rounding one
// number to bfloat16 has a root mean square of 1.65e-3.
#define PRODUCT_VARIANCE (TERMS == 1 ? 2 * 1.65e-3f * 1.65e-3f : 5e-6f * 5e-6f)
// Likewise of rough_exp2_each.
#define WEIGHT_VARIANCE (8e-5f * 8e-5f)

INLINE int term_words(int features) { return (int)fa_round_up(features, STEP) / 2; }

// Splits two vectors into the pairs of each term, for the `a` or the `b` side.
INLINE void split(vec terms[3], vec first, vec second, bool is_a) {
    words high = round_to_pairs(first, second);
    terms[0] = terms[1] = terms[2] = (vec)high;
    if (TERMS == 1) return;
    terms[is_a ? 2 : 1] =
        (vec)round_to_pairs(first - (vec)(high << 16), second - (vec)(high & 0xffff0000));
}

INLINE void store_split(real *to, ptrdiff_t term_stride, vec first, vec second, bool is_a) {
    vec terms[3];
    split(terms, first, second, is_a);
    UNROLLED(term, TERMS) store(to + term * term_stride, terms[term]);
}

INLINE vec add_fourth_powers(vec sum, vec first, vec second) {
    first *= first;
    second *= second;
    return sum + fmadd(first, first, second * second);
}

// A score's variance is PRODUCT_VARIANCE times the sum of q^2 k^2, which is at most the product of
// the roots of the sums of q^4 and of k^4. So those roots stand for the squared lengths.
static bool split_queries(quantized_operand *to, packed from, int count, int features) {
    int words = term_words(features);
    for (int lane = 0; lane < count; lane += LANES) {
        real *at = to->words.data + lane * TERMS * words;
        vec powers = splat(0);
        for (int word = 0; word < words; word++) {
            vec x[2];
            UNROLLED(i, 2) {
                int c = word / LANES * STEP + word % LANES + i * LANES;
                x[i] = c < features ? load(from.data + c * PANEL_ROWS + lane) : splat(0);
            }
            store_split(at + word * LANES, words * LANES, x[0], x[1], false);
            powers = add_fourth_powers(powers, x[0], x[1]);
        }
        store(to->steps + lane, splat(1));
        store(to->lengths + lane, square_root(powers));
    }
    return true;
}

// Rows of `from` must reach to whole vectors, with zeros.
static bool split_keys(quantized_operand *to, packed from, int count, int features) {
    FA_ASSERT(count == BLOCK_KEYS);
    int words = term_words(features);
    real mean_length = find_mean_key(to, from, features);
    vec longest = splat(0);
    for (int first = 0; first < BLOCK_KEYS; first += LANES) {
        vec powers[LANES];
        for (int i = 0; i < LANES; i++) {
            const real *key = from.data + (first + i) * from.row;
            real *at = to->words.data + (first + i) * TERMS * words;
            powers[i] = splat(0);
            for (int c = 0; c < features; c += STEP) {
                vec x = load(key + c) - load(to->means + c), y = splat(0);
                if (c + LANES < features) y = load(key + c + LANES) - load(to->means + c + LANES);
                store_split(at + c / 2, words, x, y, true);
                powers[i] = add_fourth_powers(powers[i], x, y);
            }
        }
        vec sums = sum_each(powers);
        if (any_lane(~is_finite(sums))) return false;
        longest = maximum(longest, blend(sinks_among(to, first), splat(0), sums));
    }
    // A step's square is twelve times the variance. A query's squared length is at most the root of
    // `features` times what stands for it. The variance counts twice, since it is a single draw
    // where one feature dominates.
    to->unit = 1;
    to->key_length = 0;
    to->key_step = 2 * 12 * PRODUCT_VARIANCE * sqrtf(max_lanes(longest)[0]) +
                   mean_length * EXACT_STEP_SQUARE * sqrtf((real)features);
    return true;
}

// `to->lengths` is filled in already. Equal values are refused, so that they come back unchanged,
// and so are those whose low halves would be denormal.
static bool split_values(quantized_operand *to, packed from, int count, int features) {
    FA_ASSERT(count == BLOCK_KEYS && from.row == BLOCK_COLUMNS);
    bits differ = {0};
    for (int c = 0; c < features; c += LANES) {
        const real *column = packed_at(from, 0, c);
        for (int word = 0; word < BLOCK_WORDS; word++) {
            vec x = load(column + 2 * word * BLOCK_COLUMNS);
            vec y = load(column + (2 * word + 1) * BLOCK_COLUMNS);
            store_split(to->words.data + c * BLOCK_DEPTH + word * LANES, BLOCK_WORDS * LANES, x, y,
                        false);
            differ |= (bits)x ^ (bits)y;
        }
    }
    vec lengths = splat(0);
    for (int key = 0; key < BLOCK_KEYS; key += LANES) lengths += load(to->lengths + key);
    to->unit = 1;
    to->spread = 0;  // the weights share no step
    to->value_length = sum_lanes(lengths)[0] * (1.0f / BLOCK_KEYS);
    to->value_variance = to->value_length * (PRODUCT_VARIANCE + WEIGHT_VARIANCE);
    return any_lane(differ) && isnormal(to->value_length);
}

static void multiply_split_scores(const gemm_args *p, prefetch_queue *prefetch) {
    int depth = TERMS * term_words(p->depth);
    const real *panel = (const real *)p->b - p->column;
    multiply_pairs(prefetch, &(pair_product){.a = p->a,
                                             .b = panel + p->column * depth,
                                             .c = p->c,
                                             .a_row = depth,
                                             .b_vector = depth * LANES,
                                             .c_row = PANEL_ROWS,
                                             .c_vector = LANES,
                                             .rows = BLOCK_KEYS,
                                             .vectors = p->vectors,
                                             .depth = depth});
}

// The weights stay in float32 until their factors are known.
static void softmax_block(block_scores *s) {
    for (int lane = 0; lane < s->rows; lane += LANES) {
        vec rate = load(s->steps + lane) * splat(1.44269504f);
        vec offset = -load(s->tops + lane) * rate, sum = splat(0);
        for (int key = 0; key < BLOCK_KEYS; key += CHAINS) {
            real *raw = s->raw + key * PANEL_ROWS + lane;
            vec x[CHAINS];
            UNROLLED(i, CHAINS) x[i] = fmadd(load(raw + i * PANEL_ROWS), rate, offset);
            rough_exp2_each(x);
            UNROLLED(i, CHAINS) store(raw + i * PANEL_ROWS, x[i]);
            sum += (x[0] + x[1]) + (x[2] + x[3]);
        }
        store(s->weight_steps + lane, splat(1));
        store(s->weight_sums + lane, sum);
    }
    s->weights = s->raw;
}

// Scales, splits and transposes the weights of a vector of rows.
INLINE void split_weights(real *to, const real *weights, vec factor) {
    for (int word = 0; word < BLOCK_WORDS; word += LANES) {
        vec high[LANES], low[LANES];
        UNROLLED(i, LANES) {
            const real *at = weights + 2 * (word + i) * PANEL_ROWS;
            vec terms[3];
            split(terms, load(at) * factor, load(at + PANEL_ROWS) * factor, true);
            high[i] = terms[0];
            low[i] = terms[2];
        }
        transpose(high);
        if (TERMS > 1) transpose(low);
        UNROLLED(i, LANES)
            UNROLLED(term, TERMS)
                store(to + i * BLOCK_DEPTH + term * BLOCK_WORDS + word,
                      term < 2 ? high[i] : low[i]);
    }
}

// Two vectors of rows are multiplied as soon as they are ready, while the next are being split.
static void multiply_split_values(const gemm_args *p, prefetch_queue *prefetch) {
    _Alignas(CACHE_LINE) real weights[2 * LANES * BLOCK_DEPTH];
    for (int first = 0; first < p->rows; first += 2 * LANES) {
        int rows = (int)fa_min(2 * LANES, p->rows - first);
        for (int row = 0; row < rows; row += LANES)
            split_weights(weights + row * BLOCK_DEPTH, p->a + first + row,
                          load(p->scaling.factors + first + row));
        multiply_pairs(prefetch, &(pair_product){.a = weights,
                                                 .b = (const real *)p->b,
                                                 .c = p->c + first * p->c_row,
                                                 .a_row = BLOCK_DEPTH,
                                                 .b_vector = BLOCK_DEPTH * LANES,
                                                 .c_row = p->c_row,
                                                 .c_vector = LANES,
                                                 .rows = rows,
                                                 .vectors = p->vectors,
                                                 .depth = BLOCK_DEPTH,
                                                 .add = true});
    }
}

static int words_for(int count) { return TERMS * term_words(count); }

// The limits are those of the integers that serve the same precision.
const fa_quantized_gemm ENTRY = {
    .words_for = words_for,
    .most_error = TERMS == 1 ? MOST_INT8_SCORE_ERROR : MOST_INT16_SCORE_ERROR,
    .most_row_error = TERMS == 1 ? MOST_INT8_ROW_ERROR : MOST_INT16_ROW_ERROR,
    .fewest_rows = TERMS == 1 ? FEWEST_INT8_ROWS : FEWEST_INT16_ROWS,
    .fewest_keys = TERMS == 1 ? FEWEST_INT8_KEYS : FEWEST_INT16_KEYS,
    .pack_queries = split_queries,
    .pack_keys = split_keys,
    .pack_values = split_values,
    .multiply_scores = multiply_split_scores,
    .softmax = softmax_block,
    .multiply_values = multiply_split_values,
};
