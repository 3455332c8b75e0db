// The micro-kernel of Arm's matrix instructions, bfmmla and smmla. Each adds a 2 x 2 product to one
// register, from two words of two rows of a and of two columns of b:
//
//   a  | r0 w0 | r0 w1 | r1 w0 | r1 w1 |       sum  | r0 c0 | r0 c1 | r1 c0 | r1 c1 |
//   b  | c0 w0 | c0 w1 | c1 w0 | c1 w1 |
//
// Operands are packed as for the vector units, and then regrouped two vectors at a time. A
// regrouped vector stays where it was, so strides and offsets keep their meaning.
#ifndef FASTATTN_KERNEL_GEMM_MMLA_H
#define FASTATTN_KERNEL_GEMM_MMLA_H

#include "kernel/gemm/microkernel.h"

#ifdef HAS_MMLA

// For [word][lane]: two words of four lanes become lanes 0 and 1, and then lanes 2 and 3.
INLINE void regroup_lanes(real *at, ptrdiff_t word_stride, int word_count) {
    FA_ASSERT(word_count % 2 == 0);
    for (int word = 0; word < word_count; word += 2, at += 2 * word_stride) {
        vec first = load(at), second = load(at + word_stride);
        interleave(&first, &second);
        store(at, first);
        store(at + word_stride, second);
    }
}

// For [row][word]: four words of two rows become words 0 and 1, and then words 2 and 3.
INLINE void regroup_rows(packed a, int rows, int word_count) {
    FA_ASSERT(rows % 2 == 0 && word_count % LANES == 0);
    for (int row = 0; row < rows; row += 2) {
        real *at = a.data + row * a.row;
        for (real *end = at + word_count; at < end; at += LANES) {
            vec first = load(at), second = load(at + a.row);
            exchange(&first, &second, VECTOR_BYTES / 2);
            store(at, first);
            store(at + a.row, second);
        }
    }
}

// Twelve rows by two vectors leave eight registers for the operands.
enum { MMLA_ROWS = 12, MMLA_VECTORS = 2 };
typedef vec mmla_sums[MMLA_ROWS / 2][2 * MMLA_VECTORS];

// Two words of the depth. The rows 2 i and 2 i + 1 lie at a[i] + at.
INLINE void mmla_step(block_shape f, mmla_sums sums, const real *const *a, ptrdiff_t at,
                      const char *b, gemm_args p) {
    vec columns[2 * MMLA_VECTORS];
    UNROLLED(j, 2 * f.vectors)
        columns[j] = load((const real *)(b + j % 2 * p.b_step) + j / 2 * p.b_vector);
    UNROLLED(i, f.rows / 2) {
        vec rows = load(a[i] + at);
        UNROLLED(j, 2 * f.vectors)
            sums[i][j] = f.kind == INT8_QUADS ? mmla_int8(rows, columns[j], sums[i][j])
                                              : mmla_pairs(rows, columns[j], sums[i][j]);
    }
}

// Integers' a is [word][row], and that of bfloat16 is [row][word], with a depth of whole vectors.
INLINE void mmla_sum(block_shape f, mmla_sums sums, gemm_args p, int row) {
    const bool by_words = f.kind == INT8_QUADS;
    const real *a[MMLA_ROWS / 2];
    UNROLLED(i, f.rows / 2)
        a[i] =
            by_words ? p.a + row + i / 2 * LANES + i % 2 * p.a_step : p.a + (row + 2 * i) * p.a_row;
    const int steps = by_words ? 1 : 2;
    for (const char *b = p.b; b < p.b + p.depth * p.b_step; b += 2 * steps * p.b_step) {
        UNROLLED(s, steps) mmla_step(f, sums, a, s * p.a_row, b + 2 * s * p.b_step, p);
        UNROLLED(i, f.rows / 2) {
            a[i] += by_words ? 2 * p.a_step : LANES;
            if (!by_words) OPAQUE(a[i]);
        }
    }
}

INLINE void mmla_block(block_shape f, gemm_args p, int row) {
    mmla_sums sums;
    UNROLLED(i, f.rows / 2)
        UNROLLED(j, 2 * f.vectors) sums[i][j] = splat(0);
    mmla_sum(f, sums, p, row);

    block_shape pair = resized(f, 2, f.vectors);
    UNROLLED(i, f.rows / 2) {
        block_sums rows;
        UNROLLED(v, f.vectors) {
            rows[0][v] = sums[i][2 * v];
            rows[1][v] = sums[i][2 * v + 1];
            exchange(&rows[0][v], &rows[1][v], VECTOR_BYTES / 2);
        }
        store_sums(pair, p, row + 2 * i, rows);
    }
}

// A block of LANES rows has too few sums to hide the latency, so 16 rows go as 8 and 8, not 12
// and 4.
INLINE void mmla_column(block_shape f, gemm_args p, prefetch_queue *prefetch) {
    int row = 0;
    for (; f.rows == 3 * LANES && row + f.rows <= p.rows && p.rows - row != 4 * LANES;
         row += f.rows) {
        prefetch_step(prefetch);
        mmla_block(f, p, row);
    }
    for (; row + 2 * LANES <= p.rows; row += 2 * LANES) {
        prefetch_step(prefetch);
        mmla_block(resized(f, 2 * LANES, f.vectors), p, row);
    }
    if (row < p.rows) mmla_block(resized(f, LANES, f.vectors), p, row);
}

// As `multiply`, on regrouped operands, in blocks of 12 or 8 `rows`. It rounds the product's rows
// up to a multiple of LANES.
INLINE void multiply_by_mmla(int rows, word_kind kind, gemm_args p, prefetch_queue *prefetch) {
    _Static_assert(SCORE_VECTORS == VALUE_VECTORS && SCORE_VECTORS % MMLA_VECTORS == 0, "b_block");
    if (kind != BFLOAT16_PAIRS) p.b_vector = p.c_vector = LANES;
    p.rows = padded(p.rows);
    const char *first = p.b;
    for (int v = 0; v < p.vectors; v += MMLA_VECTORS) {
        p.b = first + v / SCORE_VECTORS * p.b_block +
              v % SCORE_VECTORS * p.b_vector * (ptrdiff_t)sizeof(real);
        if (p.vectors - v >= MMLA_VECTORS)
            mmla_column((block_shape){rows, MMLA_VECTORS, kind}, p, prefetch);
        else
            mmla_column((block_shape){rows, 1, kind}, p, prefetch);
        p.c += MMLA_VECTORS * p.c_vector;
        p.column += MMLA_VECTORS * LANES;
    }
}

#endif
#endif
