// How the few-query kernel reads a problem's keys and values, and its part of a worker's scratch.
#ifndef FASTATTN_KERNEL_FEW_SPACE_H
#define FASTATTN_KERNEL_FEW_SPACE_H

#include "../plan.h"
#include "source.h"
#include "thin_product.h"

// How the float runs of one side are multiplied. It changes no bit, except that sides with fewer
// features than lanes have an order of sums of their own.
typedef struct {
    bool by_features;
    bool in_place;
} reading;

// The scores of more keys than a tile has. The extra line keeps its rows from sharing cache sets.
enum { AHEAD_STRIDE = AHEAD_KEYS + CACHE_LINE / sizeof(real) };

typedef struct {
    reading sides[2];
    int sums_row;  // the stride of `sums`
    real *sums;    // a tile's weighted values, [row][feature]
    real *stack;   // for `combine`
    real *ahead;   // NULL, or [row][AHEAD_STRIDE]: see score_ahead
    itinerary *route;

    // For the current piece.
    int64_t ahead_first, ahead_end;  // the keys in `ahead`
    int pass_rows;                   // that are computed for each KV head: see computed_rows
    int stage_keys;  // 0, or that many tokens of every head are read before the next ones
    int64_t key_work, value_work, coded_work;  // of one token, for the pacer
} few_space;

// Narrow sides would leave most of each vector empty, so their tokens go across the lanes.
INLINE reading reading_of(const fa_problem *p, side which) {
    const fa_array *array = which == KEYS ? &p->k : &p->v;
    int features = (int)(which == KEYS ? p->features : p->value_features);
    matrix m = {NULL, array->type, array->row, array->column, features};
    bool narrow = features < LANES && !p->additive.data;
    bool coded = p->paging.coding != FA_UNCODED;
    bool fast_type = is_read_in_place(m.type);
    ptrdiff_t size = fa_type_size(m.type);
    if (which == KEYS && (narrow || lies_by_features(m)))
        return (reading){.by_features = true, .in_place = fast_type && m.row == size};
    // The bits of a dot product depend on where it is cut, so narrow values are always packed.
    if (which == VALUES && narrow && !coded) return (reading){.by_features = true};
    return (reading){.in_place = fast_type && m.column == size && features % LANES == 0};
}

// `most_rows` is the most that a piece of this kernel has.
static void lay_out_few(few_space *few, const fa_problem *p, int64_t most_rows, arena *scratch) {
    few->sides[KEYS] = reading_of(p, KEYS);
    few->sides[VALUES] = reading_of(p, VALUES);
    few->sums_row = padded(p->value_features);
    if (few->sides[VALUES].by_features && p->value_features) few->sums_row = DOT_GROUP;
    few->sums = TAKE(scratch, real, most_rows * few->sums_row);
    few->route = TAKE(scratch, itinerary, 1);

    bool turned = few->sides[KEYS].by_features && p->features >= LANES && !p->additive.data;
    bool scores_ahead = turned && few->sides[KEYS].in_place && !p->paging.lists && !p->structure &&
                        p->keys > FA_FEW_KEYS;
    int64_t rows = fa_min(most_rows, FA_FEW_ROWS);
    int64_t level = rows * (scores_ahead ? AHEAD_STRIDE : FA_FEW_KEYS);
    few->stack = turned ? TAKE(scratch, real, LANE_BITS * level) : NULL;
    few->ahead = scores_ahead ? TAKE(scratch, real, most_rows * AHEAD_STRIDE) : NULL;
}

// The elements that `tokens` packed tokens take, in either order.
INLINE size_t packed_size(int tokens, int64_t features) {
    return (size_t)(tokens + LANES) * (size_t)padded(features);
}

#endif
