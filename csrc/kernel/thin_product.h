// The two micro-kernels of the few-query kernel. Each multiplies a few rows `a` by a stored matrix
// `b`, which it reads in place and widens on the way into registers. They differ in which axis of
// `b` lies across the lanes:
//
//   dot       c[r][j] = sum over i of a[r][i] * b[j][i]     keys by tokens, narrow values
//   combine   c[r][j] = sum over i of a[r][i] * b[i][j]     values by tokens, keys by features
//
// The bits of a row do not depend on the rows that it is computed with, and `combine` can sum in
// the order of `dot`, so that keys give the same scores however they lie.
#ifndef FASTATTN_KERNEL_THIN_PRODUCT_H
#define FASTATTN_KERNEL_THIN_PRODUCT_H

#include "loader.h"
#include "pacer.h"

typedef struct {
    const real *a;
    const char *b;
    real *c;
    ptrdiff_t a_row, c_row;  // in elements
    ptrdiff_t b_row;         // in bytes
    fa_type b_type;
    int rows, count, depth;  // the ranges of r, j and i
    bool adds;               // to `c`, which is otherwise overwritten
    real *stack;      // NULL, or `combine` sums like `dot`, with LANE_BITS copies of `c` here
    ptrdiff_t level;  // the elements of one such copy
} thin_product;

enum {
    DOT_GROUP = LANES > 8 ? LANES : 8,  // dot products that are summed across the lanes together
    PASS_ROWS = VALUE_ROWS,             // the most rows that share one reading of `b`
    PASS_SUMS = VALUE_ROWS * VALUE_VECTORS,
    PASS_WIDTH = 8,     // the most vectors of `b` that one step reads
    PACED_VECTORS = 8,  // vectors of `b` between two calls of the pacer
};

typedef vec pass_sums[PASS_ROWS][PASS_WIDTH];

// The types that are read in place. Any other goes through the loader.
INLINE bool is_read_in_place(fa_type type) {
    return type == REAL_TYPE || (!FA_DOUBLE && (type == FA_FLOAT16 || type == FA_BFLOAT16));
}

#define WITH_IN_PLACE_TYPE(type, function, ...)                           \
    (FA_DOUBLE || (type) == REAL_TYPE ? function(REAL_TYPE, __VA_ARGS__)  \
     : (type) == FA_FLOAT16           ? function(FA_FLOAT16, __VA_ARGS__) \
                                      : function(FA_BFLOAT16, __VA_ARGS__))

INLINE int count_passes(int rows) { return (rows + PASS_ROWS - 1) / PASS_ROWS; }

// Passes are about equal: 7 rows go as 4 and 3, because one row alone wastes the multipliers.
INLINE int next_pass_rows(int rows_left) {
    return rows_left <= PASS_ROWS ? rows_left : 1 + (rows_left - 1) / count_passes(rows_left);
}

// The vectors of sums that each row of a pass has registers for: a power of two.
INLINE int pass_width(int rows) {
    int room = PASS_SUMS / rows;
    return room >= 8 ? 8 : room >= 4 ? 4 : 2;
}

// sums[r][v] += a[r] * b[v]. Of the two operands, the one with fewer vectors is held in registers.
#define MULTIPLY_STEP(sums, rows, width, r, a, v, b)                                \
    do {                                                                            \
        vec held[PASS_WIDTH];                                                       \
        if (rows < width) {                                                         \
            UNROLLED(r, rows) held[r] = a;                                          \
            UNROLLED(v, width) {                                                    \
                vec x = b;                                                          \
                UNROLLED(r, rows) sums[r][v] = accumulate(x, held[r], sums[r][v]);  \
            }                                                                       \
        } else {                                                                    \
            UNROLLED(v, width) held[v] = b;                                         \
            UNROLLED(r, rows) {                                                     \
                vec x = a;                                                          \
                UNROLLED(v, width) sums[r][v] = accumulate(x, held[v], sums[r][v]); \
            }                                                                       \
        }                                                                           \
    } while (0)

INLINE void clear_sums(int rows, int width, pass_sums sums) {
    UNROLLED(r, rows)
        UNROLLED(v, width) sums[r][v] = splat(0);
}

INLINE void add_to_sums(int rows, int width, pass_sums sums, const real *c, ptrdiff_t c_row) {
    UNROLLED(r, rows)
        UNROLLED(v, width) sums[r][v] += load(c + r * c_row + v * LANES);
}

INLINE void write_sums(int rows, int width, pass_sums sums, real *c, ptrdiff_t c_row) {
    UNROLLED(r, rows)
        UNROLLED(v, width) store(c + r * c_row + v * LANES, sums[r][v]);
}

// The lane-wise products of `rows` rows of `a` with `width` rows of `b`.
INLINE void dot_block(fa_type type, int rows, int width, pass_sums sums, const real *first_a,
                      ptrdiff_t a_row, const char *const *b, ptrdiff_t depth, pacer *pace) {
    const ptrdiff_t size = fa_type_size(type);
    const int steps = PACED_VECTORS / width;
    const real *a[PASS_ROWS];
    UNROLLED(r, rows) a[r] = first_a + r * a_row;
    clear_sums(rows, width, sums);
    ptrdiff_t i = 0;
    for (; i + steps * LANES <= depth; i += steps * LANES) {
        keep_pace(pace, PACED_VECTORS * VECTOR_BYTES);
        UNROLLED(step, steps)
            MULTIPLY_STEP(sums, rows, width, r, load(a[r] + i + step * LANES), j,
                          load_as(type, b[j] + (i + step * LANES) * size));
    }
    for (; i < depth; i += LANES) {
        keep_pace(pace, width * VECTOR_BYTES);
        MULTIPLY_STEP(sums, rows, width, r, load(a[r] + i), j, load_as(type, b[j] + i * size));
    }
}

// One pass over a group of rows of `b`, whose results go to c[..][0..DOT_GROUP).
INLINE void dot_group(fa_type type, int rows, const thin_product *p, const real *a,
                      const char *const *b, real *c, pacer *pace) {
    const int width = pass_width(rows) > 2 ? 4 : 2;
    vec by_lane[PASS_ROWS][DOT_GROUP];
    pass_sums sums;
    for (int first = 0; first < DOT_GROUP; first += width) {
        const char *block[PASS_WIDTH];
        UNROLLED(j, width) block[j] = b[first + j];
        dot_block(type, rows, width, sums, a, p->a_row, block, p->depth, pace);
        UNROLLED(r, rows)
            UNROLLED(j, width) by_lane[r][first + j] = sums[r][j];
    }
    UNROLLED(r, rows)
        UNROLLED(part, DOT_GROUP / LANES) {
            vec block[LANES];
            UNROLLED(j, LANES) block[j] = by_lane[r][part * LANES + j];
            sums[r][part] = sum_each(block);
        }
    if (p->adds) add_to_sums(rows, DOT_GROUP / LANES, sums, c, p->c_row);
    write_sums(rows, DOT_GROUP / LANES, sums, c, p->c_row);
}

INLINE void dot_as(fa_type type, const thin_product *p, pacer *shared) {
    pacer pace = *shared;
    for (int first = 0; first < p->count; first += DOT_GROUP) {
        const char *b[DOT_GROUP];
        if (first + DOT_GROUP <= p->count) {
            UNROLLED(j, DOT_GROUP) b[j] = p->b + (first + j) * p->b_row;
        } else {  // the last row is repeated
            for (int j = 0; j < DOT_GROUP; j++)
                b[j] = p->b + fa_min(first + j, p->count - 1) * p->b_row;
        }
        for (int r = 0, rows; r < p->rows; r += rows) {
            rows = next_pass_rows(p->rows - r);
            const real *a = p->a + r * p->a_row;
            real *c = p->c + r * p->c_row + first;
            UNROLLED(i, PASS_ROWS)
                if (rows == i + 1) dot_group(type, i + 1, p, a, b, c, &pace);
        }
    }
    *shared = pace;
}

// `depth` is whole vectors. It writes whole groups of DOT_GROUP columns.
OUTLINE void dot(const thin_product *p, pacer *pace) {
    FA_ASSERT(is_read_in_place(p->b_type) && p->depth % LANES == 0);
    WITH_IN_PLACE_TYPE(p->b_type, dot_as, p, pace);
}

// Some of the terms of a combination: `depth` values of i, evenly spaced.
typedef struct {
    const real *a;
    const char *b;
    ptrdiff_t a_step, b_step, depth;
    bool resumes;  // the sums go on from what `to` holds
    int levels;    // of the stack that are added to the sums
    real *to;
} terms;

// A block of consecutive terms. The sums go on from the last block, so cuts change no bit.
INLINE terms block_of_terms(const thin_product *p, int number) {
    int first = number * COMBINED_ROWS;
    return (terms){.a = p->a + first,
                   .b = p->b + first * p->b_row,
                   .a_step = 1,
                   .b_step = p->b_row,
                   .depth = fa_min(COMBINED_ROWS, p->depth - first),
                   .resumes = p->adds || number > 0,
                   .to = p->c};
}

// `dot` sums every LANES-th term in one lane, and then sum_each adds the lanes as a tree:
//
//   ((0 + 2) + (4 + 6)) + ((1 + 3) + (5 + 7))      with 8 lanes
//
// This is the lane of the tree's leaf with a given number.
INLINE int lane_of_leaf(int leaf) { return (leaf << 1 | leaf >> (LANE_BITS - 1)) & (LANES - 1); }

// The terms of one leaf. Level n of the stack holds a finished subtree of 2^n leaves.
INLINE terms leaf_of_terms(const thin_product *p, int leaf) {
    int lane = lane_of_leaf(leaf);
    int levels = __builtin_ctz(~(unsigned)leaf);
    return (terms){.a = p->a + lane,
                   .b = p->b + lane * p->b_row,
                   .a_step = LANES,
                   .b_step = LANES * p->b_row,
                   .depth = (p->depth - lane + LANES - 1) / LANES,
                   .levels = levels,
                   .to = leaf == LANES - 1 ? p->c : p->stack + levels * p->level};
}

// `rows` by `width` vectors of the result, which start at element `at` of it.
INLINE void combine_block(fa_type type, int rows, int width, const thin_product *p, const terms *t,
                          const real *const *a, const char *b, ptrdiff_t at, pacer *pace) {
    const ptrdiff_t size = LANES * fa_type_size(type);
    const int steps = width == 1 ? 2 : PACED_VECTORS / width;
    pass_sums sums;
    if (t->resumes) {
        UNROLLED(r, rows)
            UNROLLED(v, width) sums[r][v] = load(t->to + at + r * p->c_row + v * LANES);
    } else {
        clear_sums(rows, width, sums);
    }
    ptrdiff_t i = 0;
    ptrdiff_t left = t->depth;
    for (; left >= steps; left -= steps) {
        keep_pace(pace, steps * width * VECTOR_BYTES);
        UNROLLED(step, steps) {
            MULTIPLY_STEP(sums, rows, width, r, splat(a[r][i]), v, load_as(type, b + v * size));
            i += t->a_step;
            b += t->b_step;
            OPAQUE(i);
            OPAQUE(b);
        }
    }
    for (; steps > 1 && left; left--) {
        MULTIPLY_STEP(sums, rows, width, r, splat(a[r][i]), v, load_as(type, b + v * size));
        i += t->a_step;
        b += t->b_step;
    }
    for (int level = 0; level < t->levels; level++)
        add_to_sums(rows, width, sums, p->stack + level * p->level + at, p->c_row);
    write_sums(rows, width, sums, t->to + at, p->c_row);
}

// One pass over all the columns: in the widest blocks, and then in halves of those.
INLINE void combine_pass(fa_type type, int rows, const thin_product *p, const terms *t,
                         int first_row, pacer *pace) {
    const real *a[PASS_ROWS];
    UNROLLED(r, rows) a[r] = t->a + (first_row + r) * p->a_row;
    const char *b = t->b;
    ptrdiff_t at = first_row * p->c_row;
    int vectors = padded(p->count) / LANES;
    UNROLLED(halvings, 4) {
        const int width = PASS_WIDTH >> halvings;
        if (width > pass_width(rows)) continue;
        for (; vectors >= width; vectors -= width) {
            combine_block(type, rows, width, p, t, a, b, at, pace);
            b += width * LANES * fa_type_size(type);
            at += width * LANES;
        }
    }
}

INLINE void combine_as(fa_type type, const thin_product *p, pacer *shared) {
    pacer pace = *shared;
    int parts = p->stack ? LANES : (p->depth + COMBINED_ROWS - 1) / COMBINED_ROWS;
    for (int part = 0; part < parts; part++) {
        const terms t = p->stack ? leaf_of_terms(p, part) : block_of_terms(p, part);
        for (int r = 0, rows; r < p->rows; r += rows) {
            rows = next_pass_rows(p->rows - r);
            UNROLLED(i, PASS_ROWS)
                if (rows == i + 1) combine_pass(type, i + 1, p, &t, r, &pace);
        }
    }
    *shared = pace;
}

// It reads and writes whole vectors of columns.
OUTLINE void combine(const thin_product *p, pacer *pace) {
    FA_ASSERT(is_read_in_place(p->b_type) && p->depth > 0);
    FA_ASSERT(!p->stack || (p->depth >= LANES && !p->adds));
    WITH_IN_PLACE_TYPE(p->b_type, combine_as, p, pace);
}

#endif
