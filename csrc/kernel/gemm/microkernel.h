// The one register-blocked micro-kernel of the vector units, for every type of operand.
#ifndef FASTATTN_KERNEL_GEMM_MICROKERNEL_H
#define FASTATTN_KERNEL_GEMM_MICROKERNEL_H

#include "kernel/common/pack.h"
#include "kernel/common/prefetch.h"

// What a lane of a product's operands holds. The last three are 32-bit words of several numbers.
typedef enum { REALS, BFLOAT16_PAIRS, INT16_PAIRS, INT8_QUADS } word_kind;

// What turns integer sums into real numbers. A step is what an integer of 1 stands for.
//
//   scores   c[r][lanes]  = (starts[lanes] + sum) * steps[r]
//   values   c[r][lanes] += sum * steps[lanes] * factors[r] + means[lanes] * totals[r]
//
// With short sums, each of `steps` is a pair of equal int16: the multiplication that widens the
// sums then scales them too. Crossed sums of either kind begin at starts[lanes] + row_starts[r].
typedef struct {
    bool of_values;
    const real *starts, *row_starts, *steps, *means, *factors, *totals;
} scaling;

// c[r][lanes] = sum over i of a[r][i] * b[i][lanes]. The sum starts from zero and then joins c, so
// rounding errors do not grow with everything that c already holds.
typedef struct {
    const real *a;  // broadcast, one element at a time
    ptrdiff_t a_row, a_step;
    const char *b;              // loaded as vectors
    ptrdiff_t b_step, b_block;  // bytes to the next i, and to the next block of columns
    real *c;
    ptrdiff_t c_row;
    ptrdiff_t b_vector, c_vector;  // for pairs, elements to the next vector. Others' are adjacent
    int rows, vectors, depth;
    bool add;           // to c; otherwise c is overwritten
    const real *decay;  // NULL, or for each row a factor for the c that is added to
    scaling scaling;    // for integers
    int column;         // where c starts in the lanes of `scaling`
} gemm_args;

// The constants that a micro-kernel is compiled for.
typedef struct {
    int rows, vectors;
    word_kind kind;
} block_shape;

// With few registers a step of integers is short, so more of them share a turn of the loop.
enum { LONG_UNROLL = VECTOR_REGISTERS < 32 };
enum { MOST_BLOCK_ROWS = 8, MOST_BLOCK_VECTORS = 8, UNROLL_DEPTH = 2 };
typedef vec block_sums[MOST_BLOCK_ROWS][MOST_BLOCK_VECTORS];

INLINE bool is_integer(word_kind kind) { return kind == INT16_PAIRS || kind == INT8_QUADS; }

INLINE bool is_crossed(word_kind kind) { return kind == INT16_PAIRS && CROSSED_SUMS; }

// The one instruction in which the kinds differ. Integer sums lie in a vec as they are.
INLINE vec add_products(word_kind kind, vec a, vec b, vec sum) {
    if (kind == INT8_QUADS) return accumulate_int8(a, b, sum);
    if (kind == INT16_PAIRS) return accumulate_int16(a, b, sum);
    return kind == BFLOAT16_PAIRS ? fmadd_pairs(a, b, sum) : accumulate(a, b, sum);
}

// A product that is not added at once needs a register of its own. If none is left, the last
// column of b stays in memory.
INLINE bool reloads_column(block_shape f) {
    int registers = f.rows * f.vectors + f.vectors + 2;
    return is_integer(f.kind) && SHORT_SUMS && registers > VECTOR_REGISTERS;
}

INLINE void multiply_step(block_shape f, block_sums sums, const real *const *a, ptrdiff_t at,
                          const char *b, ptrdiff_t b_vector) {
    vec column[MOST_BLOCK_VECTORS];
    UNROLLED(v, f.vectors) column[v] = load((const real *)b + v * b_vector);
    UNROLLED(r, f.rows) {
        vec x = splat(a[r][at]);
        if (reloads_column(f)) {
            OPAQUE(b);
            column[f.vectors - 1] = load(b + (f.vectors - 1) * sizeof(vec));
        }
        UNROLLED(v, f.vectors) sums[r][v] = add_products(f.kind, x, column[v], sums[r][v]);
    }
}

// Two steps with one multiplication, by Winograd's identity
//
//   a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1
//
// The last two terms belong to one operand each, so they are in the starts.
INLINE void multiply_crossed(block_shape f, block_sums sums, const real *const *a, ptrdiff_t at,
                             ptrdiff_t a_step, const char *b, ptrdiff_t b_step) {
    shorts b0[MOST_BLOCK_VECTORS], b1[MOST_BLOCK_VECTORS];
    UNROLLED(v, f.vectors) {
        b0[v] = (shorts)load(b + v * sizeof(vec));
        b1[v] = (shorts)load(b + b_step + v * sizeof(vec));
    }
    UNROLLED(r, f.rows) {
        shorts a0 = (shorts)splat(a[r][at]);
        shorts a1 = (shorts)splat(a[r][at + a_step]);
        vec left[MOST_BLOCK_VECTORS], right[MOST_BLOCK_VECTORS];
        UNROLLED(v, f.vectors) {
            left[v] = in_order((vec)(a0 + b1[v]));
            right[v] = in_order((vec)(a1 + b0[v]));
        }
        UNROLLED(v, f.vectors) sums[r][v] = add_products(f.kind, left[v], right[v], sums[r][v]);
    }
}

INLINE void store_real_sums(block_shape f, gemm_args p, int row, block_sums sums) {
    real *c = p.c + row * p.c_row;
    if (p.add) {
        UNROLLED(r, f.rows) {
            vec decay = splat(p.decay ? p.decay[row + r] : 1);
            UNROLLED(v, f.vectors) {
                real *at = c + r * p.c_row + v * p.c_vector;
                store(at, p.decay ? fmadd(load(at), decay, sums[r][v]) : load(at) + sums[r][v]);
            }
        }
    } else {
        UNROLLED(r, f.rows)
            UNROLLED(v, f.vectors) store(c + r * p.c_row + v * p.c_vector, sums[r][v]);
    }
}

INLINE vec scale_sums(word_kind kind, vec sums, vec steps) {
    if (kind == INT8_QUADS && SHORT_SUMS)
        return (vec)to_floats(multiply_int16((words)sums, (words)steps));
    return (vec)to_floats((signed_words)sums) * steps;
}

INLINE void store_integer_scores(block_shape f, gemm_args p, int row, block_sums sums) {
    const real *steps = p.scaling.steps + row;
    UNROLLED(r, f.rows) {
        vec step = splat(steps[r]);
        UNROLLED(v, f.vectors) sums[r][v] = scale_sums(f.kind, sums[r][v], step);
    }
    store_real_sums(f, p, row, sums);
}

INLINE void store_integer_values(block_shape f, gemm_args p, int row, block_sums sums) {
    UNROLLED(v, f.vectors) {
        vec steps = load(p.scaling.steps + p.column + v * LANES);
        UNROLLED(r, f.rows) sums[r][v] = scale_sums(f.kind, sums[r][v], steps);
    }
    const real *factors = p.scaling.factors + row;
    const real *totals = p.scaling.totals + row;
    const real *means = p.scaling.means + p.column;
    real *c = p.c + row * p.c_row;
    UNROLLED(r, f.rows) {
        OPAQUE(c);
        vec factor = splat(factors[r]);
        vec total = splat(totals[r]);
        UNROLLED(v, f.vectors) {
            vec sum = fmadd(sums[r][v], factor, load(c + v * LANES));
            store(c + v * LANES, fmadd(load(means + v * LANES), total, sum));
        }
        c += p.c_row;
    }
}

INLINE void store_sums(block_shape f, gemm_args p, int row, block_sums sums) {
    if (!is_integer(f.kind))
        store_real_sums(f, p, row, sums);
    else if (p.scaling.of_values)
        store_integer_values(f, p, row, sums);
    else
        store_integer_scores(f, p, row, sums);
}

INLINE void start_sums(block_shape f, gemm_args p, int row, block_sums sums) {
    bool has_offset = f.kind == INT8_QUADS && UNSIGNED_BYTES && !p.scaling.of_values;
    UNROLLED(v, f.vectors) {
        vec start = splat(0);
        if (has_offset || is_crossed(f.kind)) start = load(p.scaling.starts + p.column + v * LANES);
        UNROLLED(r, f.rows) sums[r][v] = start;
    }
    if (!is_crossed(f.kind)) return;
    const real *row_starts = p.scaling.row_starts + row;
    UNROLLED(r, f.rows)
        UNROLLED(v, f.vectors) sums[r][v] = (vec)((words)sums[r][v] + (words)splat(row_starts[r]));
}

// Computes f.rows by f.vectors of the product, from `row` on.
INLINE void multiply_block(block_shape f, gemm_args p, int row) {
    block_sums sums;
    start_sums(f, p, row, sums);

    const real *a[MOST_BLOCK_ROWS];
    UNROLLED(r, f.rows) a[r] = p.a + (row + r) * p.a_row;
    const char *b = p.b;
    const int unroll = is_integer(f.kind) && LONG_UNROLL ? 2 * UNROLL_DEPTH : UNROLL_DEPTH;
    int left = p.depth;
    for (; left >= unroll; left -= unroll) {
        UNROLLED(i, unroll) {
            if (!is_crossed(f.kind))
                multiply_step(f, sums, a, i * p.a_step, b + i * p.b_step, p.b_vector);
            else if (i % 2 == 0)
                multiply_crossed(f, sums, a, i * p.a_step, p.a_step, b + i * p.b_step, p.b_step);
        }
        b += unroll * p.b_step;
        UNROLLED(r, f.rows) {
            a[r] += unroll * p.a_step;
            if (!__builtin_constant_p(p.a_row)) OPAQUE(a[r]);
        }
    }
    FA_ASSERT(!is_crossed(f.kind) || left == 0);
    for (int i = 0; i < left && !is_crossed(f.kind); i++)
        multiply_step(f, sums, a, i * p.a_step, b + i * p.b_step, p.b_vector);

    store_sums(f, p, row, sums);
}

INLINE block_shape resized(block_shape f, int rows, int vectors) {
    f.rows = rows;
    f.vectors = vectors;
    return f;
}

INLINE void multiply_column(block_shape f, gemm_args p, prefetch_queue *prefetch) {
    int row = 0;
    for (; row + f.rows <= p.rows; row += f.rows) {
        prefetch_step(prefetch);
        multiply_block(f, p, row);
    }
    UNROLLED(halvings, 3) {
        int rows = 4 >> halvings;
        if (rows >= f.rows || row + rows > p.rows) continue;
        multiply_block(resized(f, rows, f.vectors), p, row);
        row += rows;
    }
}

// A narrow last column takes more rows at once, to keep enough sums in flight.
INLINE void multiply(block_shape f, gemm_args p, prefetch_queue *prefetch) {
    if (f.kind != BFLOAT16_PAIRS) p.b_vector = p.c_vector = LANES;
    for (; p.vectors >= f.vectors; p.vectors -= f.vectors) {
        multiply_column(f, p, prefetch);
        p.b += p.b_block;
        p.c += f.vectors * p.c_vector;
        p.column += f.vectors * LANES;
    }
    UNROLLED(i, f.vectors - 1) {
        int rows = f.rows * f.vectors / (i + 1);
        if (rows > MOST_BLOCK_ROWS) rows = MOST_BLOCK_ROWS;
        if (p.vectors == i + 1) multiply_column(resized(f, rows, i + 1), p, prefetch);
    }
}

// Takes b and its block stride from a packed matrix.
INLINE void set_blocks(gemm_args *p, packed b, int first_row, int columns) {
    p->b = (const char *)packed_at(b, first_row, 0);
    p->b_block = b.block * (ptrdiff_t)sizeof(real);
    p->vectors = padded(columns) / LANES;
}

// Long dot products are summed in runs of this many features, which bounds their rounding error.
enum { DOT_RUN = 128 };

#endif
