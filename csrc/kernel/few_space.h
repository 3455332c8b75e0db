// How the few-query kernel reads a problem's keys and values, and its part of a worker's scratch.
#ifndef FASTATTN_KERNEL_FEW_SPACE_H
#define FASTATTN_KERNEL_FEW_SPACE_H

#include "../plan.h"
#include "head_product.h"
#include "source.h"

// How the floats of one side are multiplied. NARROW has an order of sums of its own, and follows
// from the shapes alone. The others all give the same bits.
typedef enum {
    IN_PLACE,  // token by token, where they lie
    COPIED,    // token by token, once they are converted
    TURNED,    // keys only: feature by feature, where they lie
    BY_HEADS,  // in Fortran order, where they lie if a task has enough heads, and else COPIED
    NARROW,    // there are fewer features than lanes, so the tokens go across the lanes
} reading;

// The scores of more keys than a tile has. The extra line keeps its rows from sharing cache sets.
enum { AHEAD_STRIDE = AHEAD_KEYS + CACHE_LINE / sizeof(real) };

typedef struct {
    reading sides[2];
    real *queries;                  // scaled, and woven for each KV head's passes
    real *sums;                     // a tile's weighted values, [row][padded value features]
    uintptr_t *groups;              // the addresses of a step's tokens
    real *stack;                    // for dot_turned
    real *ahead;                    // NULL, or [row][AHEAD_STRIDE]: see score_ahead
    vec *by_feature[2], *by_token;  // for a side that is read BY_HEADS
    itinerary *route;

    int64_t quick_until;  // if the next tile starts before this time, the last was in cache

    // For the current piece.
    int64_t ahead_first, ahead_end;  // the keys in `ahead`
    bool by_heads[2];                // a side is BY_HEADS, and the piece has enough of them
    int pass_rows;                   // that are computed for each KV head: see computed_rows
    int stage_keys;  // 0, or that many tokens of every head are read before the next ones
    int64_t key_work, value_work, coded_work;  // of one token, for the pacer
    int64_t watched_bytes;  // of one token, if the piece is timed: see finds_cached
} few_space;

INLINE reading reading_of(const fa_problem *p, side which) {
    const fa_array *array = which == KEYS ? &p->k : &p->v;
    int features = (int)(which == KEYS ? p->features : p->value_features);
    ptrdiff_t size = fa_type_size(array->type);
    if (features < LANES && p->paging.coding == FA_UNCODED) return NARROW;
    bool tiny_pages = p->paging.lists && p->paging.page_keys < GROUP;
    if (tiny_pages || !is_read_in_place(array->type)) return COPIED;
    if (array->column == size) return features % LANES ? COPIED : IN_PLACE;
    bool heads_first = 0 < array->head && array->head < array->row && array->row < array->column &&
                       array->head % size == 0 && array->head / size <= MOST_HEAD_STEP;
    if (heads_first && p->kv_heads > 1 && !p->paging.lists) return BY_HEADS;
    return which == KEYS && array->row == size ? TURNED : COPIED;
}

// `most_rows` is the most that a piece of this kernel has.
static void lay_out_few(few_space *few, const fa_problem *p, int64_t most_rows, arena *scratch) {
    few->sides[KEYS] = reading_of(p, KEYS);
    few->sides[VALUES] = reading_of(p, VALUES);
    few->queries = TAKE(scratch, real, 2 * most_rows * padded(p->features));
    few->sums = TAKE(scratch, real, most_rows * padded(p->value_features));
    few->groups = TAKE(scratch, uintptr_t, FA_FEW_KEYS / GROUP);
    few->route = TAKE(scratch, itinerary, 1);
    if (few->sides[KEYS] == BY_HEADS || few->sides[VALUES] == BY_HEADS) {
        few->by_feature[KEYS] = TAKE(scratch, vec, MOST_HEAD_LINES * p->features);
        few->by_feature[VALUES] = TAKE(scratch, vec, MOST_HEAD_LINES * p->value_features);
        few->by_token = TAKE(scratch, vec, MOST_HEAD_LINES * FA_FEW_KEYS * (1 + LANE_BITS));
    }
    few->quick_until = 0;
    few->stack = NULL;
    few->ahead = NULL;
    if (few->sides[KEYS] != TURNED || p->additive.data) return;

    bool scores_ahead = !p->paging.lists && !p->structure && p->keys > FA_FEW_KEYS;
    if (scores_ahead) few->ahead = TAKE(scratch, real, most_rows * AHEAD_STRIDE);
    few->stack = TAKE(scratch, real,
                      LANE_BITS * PASS_ROWS * (scores_ahead ? AHEAD_STRIDE : (int)FA_FEW_KEYS));
}

// The elements that `tokens` packed tokens take, in either order.
INLINE size_t packed_size(int tokens, int64_t features) {
    return (size_t)(tokens + LANES) * (size_t)padded(features);
}

#endif
