// Products in bfloat16 pairs, for a vector layer that has fmadd_pairs and make_pairs. Queries, keys
// and values were bfloat16, so only the weights are rounded. Each operand is packed where it lies.
#ifndef FASTATTN_KERNEL_PAIRS_H
#define FASTATTN_KERNEL_PAIRS_H

#include "product_table.h"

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

static bool pair_queries(operand *to, packed from, int count, int features) {
    pair_rows(from, features, count);
    to->words = from;
    return true;
}

static bool pair_keys(operand *to, packed from, int count, int features) {
    FA_ASSERT(features % 2 == 0 && from.row >= padded(features));
    for (real *key = from.data; key < from.data + count * from.row; key += from.row) {
        for (int c = 0; c < features; c += LANES) {
            halves narrow = __builtin_convertvector(load_words(key + c) >> 16, halves);
            memcpy(key + c / 2, &narrow, sizeof narrow);
        }
    }
    to->words = from;
    return true;
}

static bool pair_values(operand *to, packed from, int count, int features) {
    pair_rows(from, count, features);
    to->words = from;
    return true;
}

static void multiply_score_pairs(const product *given, wish_list *wishes) {
    product p = *given;
    p.depth /= 2;
    multiply_scores_as(BFLOAT16_PAIRS, p, wishes);
}

// Overwrites the weights with their pairs.
static void multiply_value_pairs(const product *given, wish_list *wishes) {
    product p = *given;
    pair_rows(by_rows((real *)p.a, PANEL_ROWS), p.depth, p.rows);
    p.depth = (p.depth + 1) / 2;
    multiply_values_as(BFLOAT16_PAIRS, PANEL_ROWS, p, wishes);
}

const fa_products PRODUCTS = {
    .numbers = 2,
    .pack_queries = pair_queries,
    .pack_keys = pair_keys,
    .pack_values = pair_values,
    .multiply_scores = multiply_score_pairs,
    .multiply_values = multiply_value_pairs,
};

#endif
