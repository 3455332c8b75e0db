// The decode kernel's two products on a quantized page, which is read in place. Both are
//
//   c[column] = sum over groups of  a[group] * (centre[group] + step[group] * (code - middle))
//
// where `a` is a query or a row of weights. a * step is rounded to integer *multipliers*, of 16
// bits for int8 and 8 bits for int4, so the sum over codes is an integer product. The rest is the
// same for every column, and stays in float.
#ifndef FASTATTN_KERNEL_GEMM_GEMV_QUANTIZED_H
#define FASTATTN_KERNEL_GEMM_GEMV_QUANTIZED_H

#include "kernel/common/prefetch.h"
#include "kernel/kv/quantized_page.h"
#include "plan/plan.h"

#if !FA_DOUBLE
enum {
    QUANTIZED_SUMS = VALUE_ROWS * VALUE_VECTORS >= 16 ? 16 : 8,  // the registers that hold sums
    QUANTIZED_VECTORS = 4,                                       // the most for one row

    // Groups whose multipliers share a unit. 128 * 32767 * 255 fits in 32 bits.
    RUN_GROUPS = 128,
    // Words between two requests for memory. In int4, 4 * 4 * 127 * 15 fits in a short sum.
    STEP_WORDS = 4,
    SCALE_BYTES = 6,  // of one group, at most
};

// Up to RUN_GROUPS of `a`, for some rows:  c = base + unit * (sum of multiplier * code).
// Either way a word of codes has 8 bytes of multipliers: 4 for its even codes and 4 for its odd.
typedef struct {
    vec base[QUANTIZED_PASS_ROWS], unit[QUANTIZED_PASS_ROWS];
    char multipliers[QUANTIZED_PASS_ROWS][2 * RUN_GROUPS];
} rounded_rows;

typedef struct {
    const char *head;
    fa_quantized_matrix m;
    const real *a;  // whole vectors, padded with zeros
    real *c;        // whole vectors
    ptrdiff_t a_row, c_row;
    bool adds;  // to what `c` holds
} quantized_gemv;

// Writes a * step for `count` groups from `first` on, and finds each row's largest.
INLINE void scale_rows(int rows, const quantized_gemv *p, int first, int count,
                       real scaled[][RUN_GROUPS + LANES], vec *top, vec *base) {
    const char *steps = p->head + p->m.steps;
    const char *centres = p->head + p->m.centres;
    UNROLLED(r, rows) {
        // The floor keeps the unit and its inverse finite and normal.
        top[r] = splat(0x1p-110f);
        base[r] = splat(0);
        store(scaled[r] + padded(count), splat(0));
    }
    for (int i = 0; i < count; i += LANES) {
        int group = first + i;
        vec step = load_as(FA_BFLOAT16, steps + 2 * group);
        vec centre = p->m.centre_type == FA_FLOAT32 ? load(centres + 4 * group)
                                                    : load_as(FA_BFLOAT16, centres + 2 * group);
        if (__builtin_expect(count - i < LANES, 0)) {
            step = first_lanes(step, count - i);
            centre = first_lanes(centre, count - i);
        }
        UNROLLED(r, rows) {
            vec a = load(p->a + r * p->a_row + group);
            vec x = a * step;
            store(scaled[r] + i, x);
            top[r] = maximum(top[r], absolute(x));
            base[r] = fmadd(a, centre, base[r]);
        }
    }
}

// `middle` is multiplied by the rounded numbers too, or their errors would not cancel.
INLINE void round_rows(fa_quantization quantization, int rows, rounded_rows *to,
                       const quantized_gemv *p, int first, int count, prefetch_cursor *cursor) {
    const real most = quantization == FA_QUANTIZED_INT8 ? INT16_MAX : INT8_MAX;
    real scaled[QUANTIZED_PASS_ROWS][RUN_GROUPS + LANES];
    vec top[QUANTIZED_PASS_ROWS];
    vec base[QUANTIZED_PASS_ROWS];
    vec inverse[QUANTIZED_PASS_ROWS];
    words total[QUANTIZED_PASS_ROWS];
    scale_rows(rows, p, first, count, scaled, top, base);
    UNROLLED(r, rows) {
        top[r] = max_lanes(top[r]);
        inverse[r] = splat(most) / top[r];
        to->unit[r] = top[r] * splat(1 / most);
        total[r] = (words){0};
    }
    for (int i = 0; i < count; i += 2 * LANES) {
        prefetch_along(cursor, 2 * LANES * SCALE_BYTES);
        UNROLLED(r, rows) {
            signed_words x = round_to_integers(load(scaled[r] + i) * inverse[r]);
            signed_words y = round_to_integers(load(scaled[r] + i + LANES) * inverse[r]);
            total[r] += (words)x + (words)y;
            if (quantization == FA_QUANTIZED_INT8)
                narrow_int16_pair(to->multipliers[r] + 2 * i, x, y);
            else
                narrow_int8_pair(to->multipliers[r] + i, x, y);
        }
    }
    UNROLLED(r, rows) {
        vec middle = to->unit[r] * splat(-middle_code(quantization));
        to->base[r] = sum_lanes(fmadd(to_floats((signed_words)total[r]), middle, base[r]));
    }
}

typedef signed_words quantized_sums[QUANTIZED_PASS_ROWS][QUANTIZED_VECTORS];

// The constants that pick one copy of the inner loop.
typedef struct {
    fa_quantization quantization;
    int rows, vectors;
} quantized_shape;

INLINE void multiply_word(quantized_shape f, quantized_sums sums, const char *multipliers,
                          const char *codes) {
    bool wide = f.quantization == FA_QUANTIZED_INT8;
    UNROLLED(odd, 2) {
        words x[QUANTIZED_VECTORS];
        UNROLLED(v, f.vectors) {
            words all = load_words(codes + v * VECTOR_BYTES);
            x[v] = !wide ? nibble_quad(all, odd) : odd ? odd_bytes(all) : even_bytes(all);
        }
        OPAQUE(codes);  // loading the words again costs less than holding them
        UNROLLED(r, f.rows) {
            words a = splat_word(multipliers + r * 2 * RUN_GROUPS + 4 * odd);
            UNROLLED(v, f.vectors)
                sums[r][v] = (wide ? dot_int16 : dot_int8_short)(x[v], a, sums[r][v]);
        }
    }
}

// Up to STEP_WORDS words. Unrolling this would make GCC move the sums between registers.
INLINE void multiply_words(quantized_shape f, int count, quantized_sums sums,
                           const char **multipliers, const char **codes, ptrdiff_t stride) {
    bool in_shorts = SHORT_SUMS && f.quantization == FA_QUANTIZED_INT4;
    quantized_sums partial;
    UNROLLED(r, f.rows)
        UNROLLED(v, f.vectors) partial[r][v] = (signed_words){0};
    const char *end = *multipliers + 8 * count;
    do {
        multiply_word(f, in_shorts ? partial : sums, *multipliers, *codes);
        *multipliers += 8;
        *codes += stride;
    } while (*multipliers != end);
    if (!in_shorts) return;
    UNROLLED(r, f.rows)
        UNROLLED(v, f.vectors) sums[r][v] = add_short_sums(partial[r][v], sums[r][v]);
}

// One register block: `vectors` of columns from `column` on, over `count` words of groups.
INLINE void multiply_columns(quantized_shape f, const quantized_gemv *p, const rounded_rows *a,
                             const char *codes, int count, int column, prefetch_cursor *cursor) {
    const ptrdiff_t stride = 4 * (ptrdiff_t)p->m.columns;
    const char *multipliers = a->multipliers[0];
    quantized_sums sums;
    UNROLLED(r, f.rows)
        UNROLLED(v, f.vectors) sums[r][v] = (signed_words){0};
    codes += 4 * column;
    do {
        int step = count < STEP_WORDS ? count : STEP_WORDS;
        prefetch_along(cursor, STEP_WORDS * f.vectors * VECTOR_BYTES);
        multiply_words(f, step, sums, &multipliers, &codes, stride);
        count -= step;
    } while (count);
    UNROLLED(r, f.rows) {
        UNROLLED(v, f.vectors) {
            real *c = p->c + r * p->c_row + column + v * LANES;
            vec x = fmadd(to_floats(sums[r][v]), a->unit[r], a->base[r]);
            store(c, p->adds ? x + load(c) : x);
        }
    }
}

INLINE void multiply_rows(fa_quantization quantization, int rows, quantized_gemv p,
                          prefetch_cursor *cursor) {
    const int depth = fa_word_depth(quantization);
    for (int first = 0; first < p.m.groups; first += RUN_GROUPS) {
        int groups = (int)fa_min(RUN_GROUPS, p.m.groups - first);
        rounded_rows a;
        round_rows(quantization, rows, &a, &p, first, groups, cursor);
        const char *codes = p.head + p.m.words + 4 * (ptrdiff_t)(first / depth) * p.m.columns;
        int count = (int)fa_blocks(groups, depth);
        int column = 0;
        UNROLLED(halvings, 3) {
            const quantized_shape f = {quantization, rows, QUANTIZED_VECTORS >> halvings};
            if (f.rows * f.vectors > QUANTIZED_SUMS) continue;
            for (; column + f.vectors * LANES <= padded(p.m.columns); column += f.vectors * LANES)
                multiply_columns(f, &p, &a, codes, count, column, cursor);
        }
        p.adds = true;
    }
}

// A function for each quantization and number of rows. Apart, each gets all the registers.
#define DEFINE_QUANTIZED_PASS(quantization, rows)                                         \
    static void quantization##_##rows(const quantized_gemv *p, prefetch_cursor *shared) { \
        prefetch_cursor cursor = *shared;                                                 \
        multiply_rows(FA_##quantization, rows, *p, &cursor);                              \
        *shared = cursor;                                                                 \
    }
#define DEFINE_QUANTIZED_PASSES(quantization) \
    DEFINE_QUANTIZED_PASS(quantization, 1)    \
    DEFINE_QUANTIZED_PASS(quantization, 2)    \
    DEFINE_QUANTIZED_PASS(quantization, 3)    \
    DEFINE_QUANTIZED_PASS(quantization, 4)

DEFINE_QUANTIZED_PASSES(QUANTIZED_INT8)
DEFINE_QUANTIZED_PASSES(QUANTIZED_INT4)

static void (*const QUANTIZED_PASSES[][QUANTIZED_PASS_ROWS])(const quantized_gemv *,
                                                             prefetch_cursor *) = {
    [FA_QUANTIZED_INT8] = {QUANTIZED_INT8_1, QUANTIZED_INT8_2, QUANTIZED_INT8_3, QUANTIZED_INT8_4},
    [FA_QUANTIZED_INT4] = {QUANTIZED_INT4_1, QUANTIZED_INT4_2, QUANTIZED_INT4_3, QUANTIZED_INT4_4},
};

INLINE void multiply_quantized(fa_quantization quantization, quantized_gemv p, int rows,
                               prefetch_cursor *cursor) {
    for (; rows > 0; rows -= QUANTIZED_PASS_ROWS) {
        QUANTIZED_PASSES[quantization][fa_min(rows, QUANTIZED_PASS_ROWS) - 1](&p, cursor);
        p.a += QUANTIZED_PASS_ROWS * p.a_row;
        p.c += QUANTIZED_PASS_ROWS * p.c_row;
    }
}

INLINE quantized_gemv score_product(fa_quantization quantization, quantized_page page,
                                    const real *queries, real *scores) {
    return (quantized_gemv){.head = page.data,
                            .m = fa_quantized_keys(quantization, page.features),
                            .a = queries,
                            .a_row = padded(page.features),
                            .c = scores,
                            .c_row = FA_DECODE_KEYS,
                            .adds = false};
}

INLINE quantized_gemv value_product(fa_quantization quantization, quantized_page page,
                                    const real *weights, real *out, bool resumes) {
    return (quantized_gemv){
        .head = page.data,
        .m = fa_quantized_values(quantization, page.features, page.value_features),
        .a = weights,
        .a_row = FA_DECODE_KEYS,
        .c = out,
        .c_row = padded(page.value_features),
        .adds = resumes};
}

static void score_int8(quantized_page page, const real *queries, int rows, real *scores,
                       prefetch_cursor *cursor) {
    quantized_gemv p = score_product(FA_QUANTIZED_INT8, page, queries, scores);
    multiply_quantized(FA_QUANTIZED_INT8, p, rows, cursor);
}

static void score_int4(quantized_page page, const real *queries, int rows, real *scores,
                       prefetch_cursor *cursor) {
    quantized_gemv p = score_product(FA_QUANTIZED_INT4, page, queries, scores);
    multiply_quantized(FA_QUANTIZED_INT4, p, rows, cursor);
}

static void add_int8_values(quantized_page page, const real *weights, int rows, real *out,
                            bool resumes, prefetch_cursor *cursor) {
    quantized_gemv p = value_product(FA_QUANTIZED_INT8, page, weights, out, resumes);
    multiply_quantized(FA_QUANTIZED_INT8, p, rows, cursor);
}

static void add_int4_values(quantized_page page, const real *weights, int rows, real *out,
                            bool resumes, prefetch_cursor *cursor) {
    quantized_gemv p = value_product(FA_QUANTIZED_INT4, page, weights, out, resumes);
    multiply_quantized(FA_QUANTIZED_INT4, p, rows, cursor);
}
#endif

#endif
