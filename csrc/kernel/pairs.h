// Products in bfloat16 pairs, for a target whose vector layer has fmadd_pairs and make_pairs.
// A row of bfloat16 is then read as half as many 32-bit words, which only the product looks into.
#ifndef FASTATTN_KERNEL_PAIRS_H
#define FASTATTN_KERNEL_PAIRS_H

#include "product.h"
#include "scores.h"

// Rows whose elements lie apart are first gathered in `scratch`, and any `offsets` follow them.
static matrix as_words(matrix m, ptrdiff_t *offsets, int rows, void *scratch) {
    if (m.column != 2) {
        char *to = scratch;
        for (int r = 0; r < rows; r++) {
            const char *line = m.data + (offsets ? offsets[r] : r * m.row);
            if (offsets) offsets[r] = to - (char *)scratch;
            for (int c = 0; c < m.columns; c++, to += 2) memcpy(to, line + c * m.column, 2);
        }
        m.data = scratch, m.row = 2 * m.columns;
    }
    m.type = FA_FLOAT32, m.column = 4, m.columns /= 2;
    return m;
}

// Joins rows 2i and 2i + 1 into row i. An odd last row is joined with zeros.
static void pair_rows(packed m, int rows, int columns) {
    for (int c = 0; c < columns; c += LANES) {
        real *top = packed_at(m, 0, c);
        for (int r = 0; r < rows; r += 2) {
            vec high = r + 1 < rows ? load(top + (r + 1) * m.row) : splat(0);
            store(top + r / 2 * m.row, make_pairs(load(top + r * m.row), high));
        }
    }
}

// The scale comes after the product, since scaled queries would no longer be bfloat16.
OUTLINE void multiply_score_pairs(const product *p, tile t, real scale, wish_list *wishes) {
    multiply_scores_as(true, *p, wishes);
    multiply_tile(t, t.scores, scale);
}

OUTLINE void multiply_value_pairs(const product *p, wish_list *wishes) {
    multiply_values_as(true, PANEL_ROWS, *p, wishes);
}

#endif
