// The few-query kernel's two products on a coded page, which is read in place. Both are
//
//   c[column] = sum over lines of  a[line] * (centre[line] + step[line] * (code - middle))
//
// where `a` is a query or a row of weights. a * step is rounded to integer *multipliers*, of 16
// bits for int8 and 8 bits for int4, so the sum over codes is an integer product. The rest is the
// same for every column, and stays in float.
#ifndef FASTATTN_KERNEL_CODED_PRODUCT_H
#define FASTATTN_KERNEL_CODED_PRODUCT_H

#include "../plan.h"
#include "coded.h"
#include "pacer.h"

#if !FA_DOUBLE
enum {
    CODED_SUMS = VALUE_ROWS * VALUE_VECTORS >= 16 ? 16 : 8,  // the registers that hold sums
    CODED_VECTORS = 4,                                       // the most for one row

    // Lines whose multipliers share a unit. 128 * 32767 * 255 fits in 32 bits.
    RUN_LINES = 128,
    // Words between two requests for memory. In int4, 4 * 4 * 127 * 15 fits in a short sum.
    STEP_WORDS = 4,
    SCALE_BYTES = 6,  // of one line, at most
};

// Up to RUN_LINES of `a`, for some rows:  c = base + unit * (sum of multiplier * code).
// Either way a word of codes has 8 bytes of multipliers: 4 for its even codes and 4 for its odd.
typedef struct {
    vec base[CODED_PASS_ROWS], unit[CODED_PASS_ROWS];
    char multipliers[CODED_PASS_ROWS][2 * RUN_LINES];
} rounded_rows;

typedef struct {
    const char *head;
    fa_coded_matrix m;
    const real *a;  // whole vectors, padded with zeros
    real *c;        // whole vectors
    ptrdiff_t a_row, c_row;
    bool adds;  // to what `c` holds
} coded_product;

// Writes a * step for `count` lines from `first` on, and finds each row's largest.
INLINE void scale_rows(int rows, const coded_product *p, int first, int count,
                       real scaled[][RUN_LINES + LANES], vec *top, vec *base) {
    const char *steps = p->head + p->m.steps;
    const char *centres = p->head + p->m.centres;
    UNROLLED(r, rows) {
        // The floor keeps the unit and its inverse finite and normal.
        top[r] = splat(0x1p-110f);
        base[r] = splat(0);
        store(scaled[r] + padded(count), splat(0));
    }
    for (int i = 0; i < count; i += LANES) {
        int line = first + i;
        vec step = load_as(FA_BFLOAT16, steps + 2 * line);
        vec centre = p->m.centre_type == FA_FLOAT32 ? load(centres + 4 * line)
                                                    : load_as(FA_BFLOAT16, centres + 2 * line);
        if (__builtin_expect(count - i < LANES, 0)) {
            step = first_lanes(step, count - i);
            centre = first_lanes(centre, count - i);
        }
        UNROLLED(r, rows) {
            vec a = load(p->a + r * p->a_row + line);
            vec x = a * step;
            store(scaled[r] + i, x);
            top[r] = maximum(top[r], absolute(x));
            base[r] = fmadd(a, centre, base[r]);
        }
    }
}

// `middle` is multiplied by the rounded numbers too, or their errors would not cancel.
INLINE void round_rows(fa_coding coding, int rows, rounded_rows *to, const coded_product *p,
                       int first, int count, pacer *pace) {
    const real most = coding == FA_CODED_INT8 ? INT16_MAX : INT8_MAX;
    real scaled[CODED_PASS_ROWS][RUN_LINES + LANES];
    vec top[CODED_PASS_ROWS];
    vec base[CODED_PASS_ROWS];
    vec inverse[CODED_PASS_ROWS];
    words total[CODED_PASS_ROWS];
    scale_rows(rows, p, first, count, scaled, top, base);
    UNROLLED(r, rows) {
        top[r] = max_lanes(top[r]);
        inverse[r] = splat(most) / top[r];
        to->unit[r] = top[r] * splat(1 / most);
        total[r] = (words){0};
    }
    for (int i = 0; i < count; i += 2 * LANES) {
        keep_pace(pace, 2 * LANES * SCALE_BYTES);
        UNROLLED(r, rows) {
            signed_words x = round_to_integers(load(scaled[r] + i) * inverse[r]);
            signed_words y = round_to_integers(load(scaled[r] + i + LANES) * inverse[r]);
            total[r] += (words)x + (words)y;
            if (coding == FA_CODED_INT8)
                narrow_int16_pair(to->multipliers[r] + 2 * i, x, y);
            else
                narrow_int8_pair(to->multipliers[r] + i, x, y);
        }
    }
    UNROLLED(r, rows) {
        vec middle = to->unit[r] * splat(-middle_code(coding));
        to->base[r] = sum_lanes(fmadd(to_floats((signed_words)total[r]), middle, base[r]));
    }
}

typedef signed_words coded_sums[CODED_PASS_ROWS][CODED_VECTORS];

// The constants that pick one copy of the inner loop.
typedef struct {
    fa_coding coding;
    int rows, vectors;
} coded_form;

INLINE void multiply_word(coded_form f, coded_sums sums, const char *multipliers,
                          const char *codes) {
    bool wide = f.coding == FA_CODED_INT8;
    UNROLLED(odd, 2) {
        words x[CODED_VECTORS];
        UNROLLED(v, f.vectors) {
            words all = load_words(codes + v * VECTOR_BYTES);
            x[v] = !wide ? nibble_quad(all, odd) : odd ? odd_bytes(all) : even_bytes(all);
        }
        OPAQUE(codes);  // loading the words again costs less than holding them
        UNROLLED(r, f.rows) {
            words a = splat_word(multipliers + r * 2 * RUN_LINES + 4 * odd);
            UNROLLED(v, f.vectors)
                sums[r][v] = (wide ? dot_int16 : dot_int8_short)(x[v], a, sums[r][v]);
        }
    }
}

// Up to STEP_WORDS words. Unrolling this would make GCC move the sums between registers.
INLINE void multiply_words(coded_form f, int count, coded_sums sums, const char **multipliers,
                           const char **codes, ptrdiff_t stride) {
    bool in_shorts = SHORT_SUMS && f.coding == FA_CODED_INT4;
    coded_sums partial;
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

// One register block: `vectors` of columns from `column` on, over `count` words of lines.
INLINE void multiply_columns(coded_form f, const coded_product *p, const rounded_rows *a,
                             const char *codes, int count, int column, pacer *pace) {
    const ptrdiff_t stride = 4 * (ptrdiff_t)p->m.columns;
    const char *multipliers = a->multipliers[0];
    coded_sums sums;
    UNROLLED(r, f.rows)
        UNROLLED(v, f.vectors) sums[r][v] = (signed_words){0};
    codes += 4 * column;
    do {
        int step = count < STEP_WORDS ? count : STEP_WORDS;
        keep_pace(pace, STEP_WORDS * f.vectors * VECTOR_BYTES);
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

INLINE void multiply_rows(fa_coding coding, int rows, coded_product p, pacer *pace) {
    const int depth = fa_word_depth(coding);
    for (int first = 0; first < p.m.lines; first += RUN_LINES) {
        int lines = (int)fa_min(RUN_LINES, p.m.lines - first);
        rounded_rows a;
        round_rows(coding, rows, &a, &p, first, lines, pace);
        const char *codes = p.head + p.m.words + 4 * (ptrdiff_t)(first / depth) * p.m.columns;
        int count = (int)fa_blocks(lines, depth);
        int column = 0;
        UNROLLED(halvings, 3) {
            const coded_form f = {coding, rows, CODED_VECTORS >> halvings};
            if (f.rows * f.vectors > CODED_SUMS) continue;
            for (; column + f.vectors * LANES <= padded(p.m.columns); column += f.vectors * LANES)
                multiply_columns(f, &p, &a, codes, count, column, pace);
        }
        p.adds = true;
    }
}

// A function for each coding and number of rows. Apart, each gets all the registers.
#define DEFINE_CODED_PASS(coding, rows)                                  \
    static void coding##_##rows(const coded_product *p, pacer *shared) { \
        pacer pace = *shared;                                            \
        multiply_rows(FA_##coding, rows, *p, &pace);                     \
        *shared = pace;                                                  \
    }
#define DEFINE_CODED_PASSES(coding) \
    DEFINE_CODED_PASS(coding, 1)    \
    DEFINE_CODED_PASS(coding, 2)    \
    DEFINE_CODED_PASS(coding, 3)    \
    DEFINE_CODED_PASS(coding, 4)

DEFINE_CODED_PASSES(CODED_INT8)
DEFINE_CODED_PASSES(CODED_INT4)

static void (*const CODED_PASSES[][CODED_PASS_ROWS])(const coded_product *, pacer *) = {
    [FA_CODED_INT8] = {CODED_INT8_1, CODED_INT8_2, CODED_INT8_3, CODED_INT8_4},
    [FA_CODED_INT4] = {CODED_INT4_1, CODED_INT4_2, CODED_INT4_3, CODED_INT4_4},
};

INLINE void multiply_coded(fa_coding coding, coded_product p, int rows, pacer *pace) {
    for (; rows > 0; rows -= CODED_PASS_ROWS) {
        CODED_PASSES[coding][fa_min(rows, CODED_PASS_ROWS) - 1](&p, pace);
        p.a += CODED_PASS_ROWS * p.a_row;
        p.c += CODED_PASS_ROWS * p.c_row;
    }
}

INLINE coded_product score_product(fa_coding coding, coded_page page, const real *queries,
                                   real *scores) {
    return (coded_product){.head = page.data,
                           .m = fa_coded_keys(coding, page.features),
                           .a = queries,
                           .a_row = padded(page.features),
                           .c = scores,
                           .c_row = FA_FEW_KEYS,
                           .adds = false};
}

INLINE coded_product value_product(fa_coding coding, coded_page page, const real *weights,
                                   real *out, bool resumes) {
    return (coded_product){.head = page.data,
                           .m = fa_coded_values(coding, page.features, page.value_features),
                           .a = weights,
                           .a_row = FA_FEW_KEYS,
                           .c = out,
                           .c_row = padded(page.value_features),
                           .adds = resumes};
}

static void score_int8(coded_page page, const real *queries, int rows, real *scores, pacer *pace) {
    coded_product p = score_product(FA_CODED_INT8, page, queries, scores);
    multiply_coded(FA_CODED_INT8, p, rows, pace);
}

static void score_int4(coded_page page, const real *queries, int rows, real *scores, pacer *pace) {
    coded_product p = score_product(FA_CODED_INT4, page, queries, scores);
    multiply_coded(FA_CODED_INT4, p, rows, pace);
}

static void add_int8_values(coded_page page, const real *weights, int rows, real *out, bool resumes,
                            pacer *pace) {
    coded_product p = value_product(FA_CODED_INT8, page, weights, out, resumes);
    multiply_coded(FA_CODED_INT8, p, rows, pace);
}

static void add_int4_values(coded_page page, const real *weights, int rows, real *out, bool resumes,
                            pacer *pace) {
    coded_product p = value_product(FA_CODED_INT4, page, weights, out, resumes);
    multiply_coded(FA_CODED_INT4, p, rows, pace);
}
#endif

#endif
