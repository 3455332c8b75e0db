// Integer products, for both widths. units.py sets NUMBER_BITS, and the name ENTRY.
#include "kernel/gemm/integer_pack.h"

#define KIND (IN_BYTES ? INT8_QUADS : INT16_PAIRS)
// Crossed sums hold two words of each operand, which leaves fewer registers to accumulate.
#define CROSSED_SHAPE ((block_shape){4, 2, KIND})
#define SCORE_SHAPE (IS_CROSSED ? CROSSED_SHAPE : (block_shape){SCORE_ROWS, SCORE_VECTORS, KIND})
#define VALUE_SHAPE (IS_CROSSED ? CROSSED_SHAPE : (block_shape){VALUE_ROWS, VALUE_VECTORS, KIND})
_Static_assert(!IS_CROSSED || VALUE_VECTORS == 2, "values are packed in blocks of that width");

INLINE void multiply_integers(block_shape f, gemm_args p, prefetch_queue *prefetch) {
#ifdef HAS_MMLA
    _Static_assert(IN_BYTES, "smmla multiplies bytes");
    multiply_by_mmla(PANEL_ROWS / 2, f.kind, p, prefetch);
#else
    multiply(f, p, prefetch);
#endif
}

static void multiply_integer_scores(const gemm_args *given, prefetch_queue *prefetch) {
    gemm_args p = *given;
    p.a_row = 1;
    p.a_step = BLOCK_KEYS;
    p.b_step = PANEL_ROWS * sizeof(real);
    p.c_row = PANEL_ROWS;
    p.rows = BLOCK_KEYS;
    p.b_block = SCORE_SHAPE.vectors * sizeof(vec);
    p.decay = NULL;
    p.add = false;
    p.scaling.of_values = false;  // as given, but a constant here
    int run = run_length(grouped(p.depth)) / NUMBERS;
    for (int left = grouped(p.depth) / NUMBERS; left > 0; left -= run) {
        p.depth = (int)fa_min(run, left);
        multiply_integers(SCORE_SHAPE, p, prefetch);
        p.a += run * p.a_step;
        p.b += run * p.b_step;
        p.scaling.starts += PANEL_ROWS;
        if (IS_CROSSED) p.scaling.row_starts += BLOCK_KEYS;
        p.add = true;
    }
}

static void multiply_integer_values(const gemm_args *given, prefetch_queue *prefetch) {
    FA_ASSERT(given->depth == BLOCK_KEYS);
    gemm_args p = *given;
    p.depth = BLOCK_KEYS / NUMBERS;
    p.scaling.of_values = true;  // likewise
    p.a_row = 1;
    p.a_step = PANEL_ROWS;
    p.b_step = BLOCK_COLUMNS * sizeof(real);
    multiply_integers(VALUE_SHAPE, p, prefetch);
}

// A weight needs no more bits than it keeps, so its exponential is rough. Let x be a power of two's
// exponent, and u = 16 + (x + 31) / 2, held from 16 to 32:
//
//   u        0 | 1 0 0 0 0 0 1 1 | n: 5 bits | f: 18 bits |
//   u << 5   0 | 0 1 1  n: 5 bits | f: 18 bits | 0 0 0 0 0 |   = 2^(n - 31) (1 + f)
//
// That is 2^x with straight lines between the powers. A polynomial in h = f / 2 - BEND_CENTRE bends
// them: it is BEND_GAIN 2^f / (1 + f), with a highest term of 1 and a next of 0. These are the
// rest.
#if NUMBER_BITS == 8
// Relative error: 3.4e-3.
static const real BEND_TERMS[] = {1.0072211f};
#define BEND_CENTRE 0.242631378f
#define BEND_GAIN 1.06977627f
#else
// Relative error: 1.1e-4.
static const real BEND_TERMS[] = {0.734955714f, 0.206029753f, 0.484904369f};
#define BEND_CENTRE 0.406143192f
#define BEND_GAIN 0.758557847f
#endif
// What the top score weighs: under 1 even with those errors, and after rounding.
#define TOP_WEIGHT 0.99f

// Finds `count` weights as line * bend, from vectors of raw scores PANEL_ROWS apart.
INLINE void rough_weights(int count, const real *raw, vec slope, vec shift, vec line[],
                          vec bend[]) {
    enum { TERMS = sizeof BEND_TERMS / sizeof(real), WHOLE_BITS = 0x1f << 18 };
    vec h[CHAINS];
    UNROLLED(i, count) h[i] = maximum(splat(16), fmadd(load(raw + i * PANEL_ROWS), slope, shift));
    UNROLLED(i, count) line[i] = (vec)((words)h[i] << 5);
    UNROLLED(i, count) h[i] = (vec)((words)h[i] & ~(uint32_t)WHOLE_BITS) - splat(16 + BEND_CENTRE);
    UNROLLED(i, count) bend[i] = h[i];
    UNROLLED(term, TERMS)
        UNROLLED(i, count) bend[i] = fmadd(bend[i], h[i], splat(BEND_TERMS[TERMS - 1 - term]));
}

// Rounds the weights as they come, at a step of 2^-WEIGHT_BITS. Returns their sum.
INLINE vec softmax_at_once(real *to, real *start, const real *raw, vec slope, vec shift) {
    vec sums[2] = {splat(0), splat(0)};
    signed_words crossed = {0};
    for (int key = 0; key < BLOCK_KEYS; key += CHAINS) {
        vec line[CHAINS], bend[CHAINS];
        rough_weights(CHAINS, raw + key * PANEL_ROWS, slope, shift, line, bend);
        UNROLLED(i, CHAINS) {
            sums[i % 2] = fmadd(line[i], bend[i], sums[i % 2]);
            line[i] = fmadd(line[i], bend[i], splat(ROUNDER / (1 << WEIGHT_BITS)));
        }
        words joined[2];
        UNROLLED(i, CHAINS / NUMBERS) {
            joined[i] = join_numbers(line + i * NUMBERS);
            store_words(to, joined[i]);
            to += PANEL_ROWS;
        }
        if (IS_CROSSED) crossed = dot_int16(joined[0], joined[1], crossed);
    }
    if (IS_CROSSED) store_words(start, -(words)crossed);
    return sums[0] + sums[1];
}

// With short sums, the step follows from the weights' length. This leaves them unrounded in `raw`,
// and returns their sum.
INLINE vec softmax_and_measure(real *raw, vec slope, vec shift, vec *step) {
    vec sum = splat(0), squares[2] = {splat(0), splat(0)};
    for (int key = 0; key < BLOCK_KEYS; key += CHAINS) {
        vec x[CHAINS], bend[CHAINS];
        rough_weights(CHAINS, raw + key * PANEL_ROWS, slope, shift, x, bend);
        UNROLLED(i, CHAINS) {
            x[i] *= bend[i];
            store(raw + (key + i) * PANEL_ROWS, x[i]);
            squares[i / 2] = fmadd(x[i], x[i], squares[i / 2]);
        }
        sum += (x[0] + x[1]) + (x[2] + x[3]);
    }
    vec length = square_root(maximum(squares[0], squares[1]));
    *step = maximum(*step, length * splat(1.0f / SHORT_LENGTH));
    return sum;
}

INLINE void round_weights(real *to, const real *weights, vec inverse_step) {
    for (int key = 0; key < BLOCK_KEYS; key += NUMBERS) {
        vec numbers[NUMBERS];
        UNROLLED(i, NUMBERS)
            numbers[i] =
                fmadd(load(weights + (key + i) * PANEL_ROWS), inverse_step, splat(ROUNDER));
        store_words(to + key / NUMBERS * PANEL_ROWS, join_numbers(numbers));
    }
}

// Weights are taken against the block's own top score, so that every block uses all their bits.
static void softmax_block(block_scores *s) {
    const real top_u = 16 + (log2f(TOP_WEIGHT / BEND_GAIN) + 31) / 2;
    vec inverse_steps[SCORE_VECTORS];
    for (int lane = 0; lane < s->rows; lane += LANES) {
        vec slope = load(s->steps + lane) * splat(1.44269504f / 2);
        vec shift = fmadd(-load(s->tops + lane), slope, splat(top_u));
        vec step = splat(1.0f / (1 << WEIGHT_BITS));
        vec sum = IS_SHORT ? softmax_and_measure(s->raw + lane, slope, shift, &step)
                           : softmax_at_once(s->weights + lane, s->weight_starts + lane,
                                             s->raw + lane, slope, shift);
        inverse_steps[lane / LANES] = splat(1) / step;
        store(s->weight_steps + lane, step * splat(1 / TOP_WEIGHT));
        store(s->weight_sums + lane, sum * splat(1 / TOP_WEIGHT));
    }
    for (int lane = 0; IS_SHORT && lane < s->rows; lane += LANES)
        round_weights(s->weights + lane, s->raw + lane, inverse_steps[lane / LANES]);
    for (int lane = 0; lane < s->rows; lane += LANES)
        arrange_words(s->weights + lane, PANEL_ROWS, BLOCK_KEYS / NUMBERS);
}

static int words_for(int count) { return grouped(count) / NUMBERS; }

const fa_quantized_gemm ENTRY = {
    .words_for = words_for,
    .most_error = IN_BYTES ? MOST_INT8_SCORE_ERROR : MOST_INT16_SCORE_ERROR,
    .most_row_error = IN_BYTES ? MOST_INT8_ROW_ERROR : MOST_INT16_ROW_ERROR,
    .fewest_rows = IN_BYTES ? FEWEST_INT8_ROWS : FEWEST_INT16_ROWS,
    .fewest_keys = IN_BYTES ? FEWEST_INT8_KEYS : FEWEST_INT16_KEYS,
    .pack_queries = quantize_queries,
    .pack_keys = quantize_keys,
    .pack_values = quantize_values,
    .multiply_scores = multiply_integer_scores,
    .softmax = softmax_block,
    .multiply_values = multiply_integer_values,
};
