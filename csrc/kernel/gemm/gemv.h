// The two micro-kernels of the decode kernel. Each multiplies a few rows `a` by stored tokens,
// which it reads in place and widens on the way into registers:
//
//   dot       c[r][j] = sum over i of a[r][i] * token[j][i]     queries by keys
//   combine   c[r][i] = sum over j of a[r][j] * token[j][i]     weights by values
//
// Each group of tokens has its own address, so one call serves an array or many pages. The bits of
// a row do not depend on the rows that it is computed with.
//
// Rows go in passes of up to PASS_ROWS. Weights are [row][FA_DECODE_KEYS]. Queries lie pass after
// pass, in the order in which they are read. For a pass of two rows:
//
//   | row 0, vector 0 | row 1, vector 0 | row 0, vector 1 | row 1, vector 1 | ...
#ifndef FASTATTN_KERNEL_GEMM_GEMV_H
#define FASTATTN_KERNEL_GEMM_GEMV_H

#include "kernel/common/prefetch.h"
#include "kernel/common/tile.h"
#include "kernel/kv/view.h"
#include "plan/plan.h"

typedef struct {
    const real *a;
    real *c;
    ptrdiff_t c_row;  // in elements. With 0, only the result of row 0 is kept
    int rows;
    int features;  // a vector or more. Rows of `a` or `c` have room for whole vectors

    const uintptr_t *groups;  // token j is at groups[j / GROUP] + offset + j % GROUP * stride
    uintptr_t offset;
    ptrdiff_t stride;
    int count;
    fa_type type;
    bool resumes;  // the sums of `combine` go on from what `c` holds
} gemv_args;

enum {
    PASS_ROWS = VALUE_ROWS,  // the most rows that share one reading of the tokens
    PASS_SUMS = VALUE_ROWS * VALUE_VECTORS,
    PASS_WIDTH = 8,    // the most stored vectors that one step reads
    STEP_VECTORS = 8,  // stored vectors between two calls of the prefetch cursor
};

typedef vec pass_sums[PASS_ROWS][PASS_WIDTH];

// The types that are read in place. Any other is packed.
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

// Lays out `rows` queries, `stride` apart, for the passes. `features` is whole vectors.
INLINE void interleave_queries(real *to, const real *from, ptrdiff_t stride, int rows,
                               int features) {
    for (int pass; rows; rows -= pass) {
        pass = next_pass_rows(rows);
        for (int c = 0; c < features; c += LANES)
            for (int r = 0; r < pass; r++, to += LANES) store(to, load(from + r * stride + c));
        from += pass * stride;
    }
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

INLINE void read_sums(int rows, int width, pass_sums sums, const real *c, ptrdiff_t c_row) {
    UNROLLED(r, rows) {
        UNROLLED(v, width) sums[r][v] = load(c + v * LANES);
        c += c_row;
        OPAQUE(c);
    }
}

// Row 0 is written last.
INLINE void write_sums(int rows, int width, pass_sums sums, real *c, ptrdiff_t c_row) {
    c += (rows - 1) * c_row;
    UNROLLED(back, rows) {
        if (back) c -= c_row;
        OPAQUE(c);
        UNROLLED(v, width) store(c + v * LANES, sums[rows - 1 - back][v]);
    }
}

// A token that ends inside a vector is read up to its end, by a vector that overlaps the one
// before. That is moved into place, and padded with zeros.
typedef struct {
    bits order, keep;
    int missing;  // lanes
} token_end;

INLINE token_end token_end_of(int features) {
    bits lanes = {0};
    UNROLLED(i, LANES) lanes[i] = (real_bits)i;
    int missing = padded(features) - features;
    bits order = lanes + (real_bits)missing;
    return (token_end){order & (LANES - 1), (bits)(order < LANES), missing};
}

INLINE vec load_end(fa_type type, const char *at, const token_end *end) {
    vec x = load_as(type, at - end->missing * fa_type_size(type));
    return (vec)((bits)permuted(x, end->order) & end->keep);
}

// Adds the lane-wise products of `steps` vectors of each query and each key, and moves past them.
INLINE void dot_steps(fa_type type, int rows, int width, int steps, pass_sums sums, const real **a,
                      const char **keys, prefetch_cursor *cursor) {
    const ptrdiff_t size = LANES * fa_type_size(type);
    prefetch_along(cursor, steps * width * VECTOR_BYTES);
    UNROLLED(i, steps)
        MULTIPLY_STEP(sums, rows, width, r, load(*a + (i * rows + r) * LANES), j,
                      load_as(type, keys[j] + i * size));
    *a += steps * rows * LANES;
    UNROLLED(j, width) {
        keys[j] += steps * size;
        OPAQUE(keys[j]);
    }
}

// The scores of one whole group.
INLINE void dot_group(fa_type type, int rows, const gemv_args *p, const token_end *last,
                      uintptr_t key, real *c, prefetch_cursor *cursor) {
    // Few keys at a time, because the CPU's own prefetcher rewards reading nearly in order.
    const int width = rows > 2 && pass_width(rows) > 2 ? 4 : 2;
    const int steps = STEP_VECTORS / width;
    const real *unrolled_end = p->a + (p->features & -(steps * LANES)) * rows;
    const real *whole_end = p->a + (p->features & -LANES) * rows;
    const real *end = p->a + padded(p->features) * rows;
    vec by_lane[GROUP * PASS_ROWS];
    pass_sums sums;
    for (vec *to = by_lane; to != by_lane + GROUP * rows; to += width * rows) {
        const char *keys[PASS_WIDTH];
        UNROLLED(j, width) {
            keys[j] = (const char *)key;
            key += (uintptr_t)p->stride;
        }
        const real *a = p->a;
        clear_sums(rows, width, sums);
        while (a != unrolled_end) dot_steps(type, rows, width, steps, sums, &a, keys, cursor);
        if (__builtin_expect(a != end, 0)) {
            while (a != whole_end) dot_steps(type, rows, width, 1, sums, &a, keys, cursor);
            if (a != end) {
                prefetch_along(cursor, width * VECTOR_BYTES);
                MULTIPLY_STEP(sums, rows, width, r, load(a + r * LANES), j,
                              load_end(type, keys[j], last));
            }
        }
        UNROLLED(r, rows)
            UNROLLED(j, width) to[j * rows + r] = sums[r][j];
    }
    UNROLLED(r, rows)
        UNROLLED(part, GROUP / LANES) {
            vec block[LANES];
            UNROLLED(j, LANES) block[j] = by_lane[(part * LANES + j) * rows + r];
            sums[r][part] = sum_each(block);
        }
    write_sums(rows, GROUP / LANES, sums, c, p->c_row);
}

// The ends of `count` keys, of which the first is at `at`, and then zeros.
OUTLINE void load_ends(vec ends[LANES], const gemv_args *p, uintptr_t at, int count) {
    const token_end last = token_end_of(p->features);
    memset(ends, 0, LANES * sizeof(vec));
    for (int j = 0; j < count; j++, at += (uintptr_t)p->stride)
        ends[j] = WITH_IN_PLACE_TYPE(p->type, load_end, (const char *)at, &last);
}

// The scores of the keys from `first` on, which are fewer than a group, with the same bits.
INLINE void dot_rest_as(fa_type type, int rows, const gemv_args *p, int first) {
    uintptr_t start = p->groups[first / GROUP] + p->offset;
    const int whole = p->features & -LANES;
    for (; first < p->count; first += LANES, start += LANES * (uintptr_t)p->stride) {
        int count = (int)fa_min(p->count - first, LANES);
        vec ends[LANES];
        if (whole < p->features)
            load_ends(ends, p, start + (uintptr_t)(whole * fa_type_size(type)), count);
        for (int r = 0; r < rows; r++) {
            vec block[LANES];
            UNROLLED(j, LANES) block[j] = splat(0);
            for (int c = 0; c < whole; c += LANES) {
                vec a = load(p->a + c * rows + r * LANES);
                const char *key = (const char *)start + c * fa_type_size(type);
                UNROLLED(j, LANES) {
                    if (j == count) break;
                    block[j] = fmadd(a, load_as(type, key + j * p->stride), block[j]);
                }
            }
            if (whole < p->features) {
                vec a = load(p->a + whole * rows + r * LANES);
                UNROLLED(j, LANES) block[j] = fmadd(a, ends[j], block[j]);
            }
            real *c = p->c + r * p->c_row + first;  // past `count`, it may be the next row's
            store(c, WHERE(lane_numbers() < splat((real)count), sum_each(block), load(c)));
        }
    }
}

OUTLINE void dot_rest(int rows, const gemv_args *p, int first) {
    WITH_IN_PLACE_TYPE(p->type, dot_rest_as, rows, p, first);
}

INLINE void dot_pass(fa_type type, int rows, const gemv_args *p, prefetch_cursor *shared) {
    const gemv_args copy = *p;  // which the stores to `c` cannot change
    prefetch_cursor cursor = *shared;
    const token_end last = token_end_of(copy.features);
    int first = 0;
    for (const uintptr_t *group = copy.groups; first + GROUP <= copy.count; first += GROUP, group++)
        dot_group(type, rows, &copy, &last, *group + copy.offset, copy.c + first, &cursor);
    *shared = cursor;
    if (first < copy.count) dot_rest(rows, p, first);
}

// Keys of one vector each need no loop over features, and their products stay in registers.
INLINE void dot_short_as(fa_type type, gemv_args p, prefetch_cursor *cursor) {
    for (int first = 0; first < (p.count & -GROUP); first += LANES) {
        uintptr_t key = p.groups[(unsigned)first / GROUP] + p.offset +
                        (uintptr_t)((unsigned)first % GROUP * p.stride);
        prefetch_along(cursor, LANES * VECTOR_BYTES);
        vec query = load(p.a);
        vec block[LANES];
        UNROLLED(j, LANES) {
            block[j] = fmadd(query, load_as(type, (const char *)key), splat(0));
            key += (uintptr_t)p.stride;
            OPAQUE(key);
        }
        store(p.c + first, sum_each(block));
    }
}

// For the first row only.
OUTLINE void dot_short(const gemv_args *p, prefetch_cursor *shared) {
    prefetch_cursor cursor = *shared;
    WITH_IN_PLACE_TYPE(p->type, dot_short_as, *p, &cursor);
    *shared = cursor;
    if (p->count % GROUP) dot_rest(1, p, p->count & -GROUP);
}

// Adds `width` vectors of each of `steps` weighted tokens, and moves past them.
INLINE void combine_steps(fa_type type, int rows, int width, int steps, pass_sums sums,
                          const real **a, uintptr_t *token, ptrdiff_t stride,
                          prefetch_cursor *cursor) {
    const ptrdiff_t size = LANES * fa_type_size(type);
    prefetch_along(cursor, steps * width * VECTOR_BYTES);
    UNROLLED(j, steps) {
        MULTIPLY_STEP(sums, rows, width, r, splat((*a)[r * FA_DECODE_KEYS + j]), v,
                      load_as(type, (const char *)*token + v * size));
        *token += (uintptr_t)stride;
        OPAQUE(*token);
    }
    *a += steps;
    OPAQUE(*a);
}

// Tokens first..end, for `width` vectors of features from `feature` on. The sums go on from those
// of the tokens before, so cuts change no bit.
INLINE void combine_block(fa_type type, int rows, int width, const gemv_args *p, int first, int end,
                          int feature, prefetch_cursor *cursor) {
    const int steps = STEP_VECTORS / width > 4 ? 4 : STEP_VECTORS / width;
    const ptrdiff_t stride = p->stride;
    pass_sums sums;
    if (p->resumes || first)
        read_sums(rows, width, sums, p->c + feature, p->c_row);
    else
        clear_sums(rows, width, sums);
    uintptr_t offset = p->offset + (uintptr_t)(feature * fa_type_size(type));
    const real *a = p->a + first;
    const uintptr_t *group = p->groups + (unsigned)first / GROUP;
    for (const real *whole_end = p->a + (end & -GROUP); a != whole_end; group++) {
        uintptr_t token = *group + offset;
        const real *group_end = a + GROUP;
        do combine_steps(type, rows, width, steps, sums, &a, &token, stride, cursor);
        while (a != group_end);
    }
    if (__builtin_expect(end % GROUP, 0))
        for (uintptr_t token = *group + offset; a != p->a + end;)
            combine_steps(type, rows, width, 1, sums, &a, &token, stride, cursor);
    write_sums(rows, width, sums, p->c + feature, p->c_row);
}

// Each block of tokens goes over all the features: in the widest steps, and then in halves of them.
INLINE void combine_pass(fa_type type, int rows, const gemv_args *p, prefetch_cursor *shared) {
    prefetch_cursor cursor = *shared;
    // With one step for all the features, nothing is read twice.
    int block = p->features == pass_width(rows) * LANES ? FA_DECODE_KEYS : BLOCK_TOKENS;
    for (int first = 0; first < p->count; first += block) {
        int end = (int)fa_min(first + block, p->count);
        int feature = 0;
        UNROLLED(halvings, 4) {
            const int width = PASS_WIDTH >> halvings;
            if (width > pass_width(rows)) continue;
            for (; feature + width * LANES <= p->features; feature += width * LANES)
                combine_block(type, rows, width, p, first, end, feature, &cursor);
        }
    }
    *shared = cursor;
}

// Defines a table of functions, one for each number of rows. Apart, each gets all the registers.
#define DEFINE_PASS(pass, args, rows)                                              \
    static void pass##_##rows(const args *p, prefetch_cursor *cursor) {            \
        if (rows <= PASS_ROWS) WITH_IN_PLACE_TYPE(p->type, pass, rows, p, cursor); \
    }
#define DEFINE_PASSES(table, pass, args)                                                           \
    DEFINE_PASS(pass, args, 1)                                                                     \
    DEFINE_PASS(pass, args, 2)                                                                     \
    DEFINE_PASS(pass, args, 3)                                                                     \
    DEFINE_PASS(pass, args, 4)                                                                     \
    DEFINE_PASS(pass, args, 5)                                                                     \
    DEFINE_PASS(pass, args, 6)                                                                     \
    static void (*const table[])(const args *, prefetch_cursor *) = {pass##_1, pass##_2, pass##_3, \
                                                                     pass##_4, pass##_5, pass##_6}

_Static_assert(BLOCK_TOKENS % GROUP == 0, "a block is whole groups");
_Static_assert(PASS_ROWS <= 6, "a pass for each number of rows");
DEFINE_PASSES(DOT_PASSES, dot_pass, gemv_args);
DEFINE_PASSES(COMBINE_PASSES, combine_pass, gemv_args);

// Several passes take a block of tokens at a time, which stays in the L1 cache for all of them.
static void run_passes(bool dots, const gemv_args *p, prefetch_cursor *cursor) {
    gemv_args part = *p;
    for (int first = 0; first < p->count; first += BLOCK_TOKENS) {
        part.groups = p->groups + first / GROUP;
        part.count = (int)fa_min(BLOCK_TOKENS, p->count - first);
        for (int row = 0; row < p->rows; row += part.rows) {
            part.rows = next_pass_rows(p->rows - row);
            part.a = p->a + (dots ? row * padded(p->features) : row * FA_DECODE_KEYS + first);
            part.c = p->c + row * p->c_row + (dots ? first : 0);
            (dots ? DOT_PASSES : COMBINE_PASSES)[part.rows - 1](&part, cursor);
        }
        part.resumes = true;
    }
}

// `c` needs room for one vector more.
INLINE void dot(const gemv_args *p, prefetch_cursor *cursor) {
    FA_ASSERT(is_read_in_place(p->type) && p->features >= LANES);
    if (p->features == LANES && (p->rows == 1 || !p->c_row))
        dot_short(p, cursor);
    else if (p->rows <= PASS_ROWS)
        DOT_PASSES[p->rows - 1](p, cursor);
    else
        run_passes(true, p, cursor);
}

INLINE void combine_vectors(const gemv_args *p, prefetch_cursor *cursor) {
    FA_ASSERT(is_read_in_place(p->type) && p->features % LANES == 0 && p->count > 0);
    if (p->rows <= PASS_ROWS)
        COMBINE_PASSES[p->rows - 1](p, cursor);
    else
        run_passes(false, p, cursor);
}

// Tokens that end inside a vector go in two parts of whole vectors, which overlap:
//
//   first    |--------|--------|
//   second                |--------|--------|
//   c        |------------------------------|00000|
OUTLINE void combine_ragged(const gemv_args *p, prefetch_cursor *cursor) {
    const int vectors = padded(p->features) / LANES;
    const int kept_rows = p->c_row ? p->rows : 1;
    gemv_args first = *p;
    gemv_args second = *p;
    const int lowest_bit = vectors & -vectors;  // blocks are powers of two
    second.features = (lowest_bit < vectors ? lowest_bit : vectors / 2) * LANES;
    first.features = vectors * LANES - second.features;
    second.c += p->features - second.features;
    second.offset += (uintptr_t)((p->features - second.features) * fa_type_size(p->type));

    // Both parts go on from the same sums where they overlap.
    vec shared[MOST_TILE_ROWS];
    for (int r = 0; r < kept_rows; r++) {
        real *row = p->c + r * p->c_row;
        if (p->resumes)
            shared[r] = load(row + first.features - LANES);
        else
            store(row + (vectors - 1) * LANES, splat(0));
    }
    combine_vectors(&second, cursor);
    for (int r = 0; p->resumes && r < kept_rows; r++)
        store(p->c + r * p->c_row + first.features - LANES, shared[r]);
    combine_vectors(&first, cursor);
}

INLINE void combine(const gemv_args *p, prefetch_cursor *cursor) {
    FA_ASSERT(p->features >= LANES && p->rows <= MOST_TILE_ROWS);
    if (p->features % LANES)
        combine_ragged(p, cursor);
    else
        combine_vectors(p, cursor);
}

#endif
