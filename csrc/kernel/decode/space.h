// How the decode kernel reads a problem's keys and values, and its part of a worker's scratch.
#ifndef FASTATTN_KERNEL_DECODE_SPACE_H
#define FASTATTN_KERNEL_DECODE_SPACE_H

#include "kernel/common/arena.h"
#include "kernel/gemm/gemv_head_minor.h"
#include "kernel/kv/view.h"
#include "plan/plan.h"

// How the floats of one side are multiplied. NARROW has an order of sums of its own, and follows
// from the shapes alone. The others all give the same bits.
typedef enum {
    IN_PLACE,    // token by token, where they lie
    COPIED,      // token by token, once they are converted
    TRANSPOSED,  // keys only: feature by feature, where they lie
    HEAD_MINOR,  // in Fortran order, where they lie if a task has enough heads, and else COPIED
    NARROW,      // there are fewer features than lanes, so the tokens go across the lanes
} reading;

// The scores of more keys than a tile has. The extra line keeps its rows from sharing cache sets.
enum { AHEAD_STRIDE = AHEAD_KEYS + CACHE_LINE / sizeof(real) };

typedef struct {
    reading preferred[2];           // for the problem's keys and values
    real *queries;                  // scaled, and interleaved for each KV head's passes
    real *sums;                     // a tile's weighted values, [row][padded value features]
    uintptr_t *groups;              // the addresses of a step's tokens
    real *stack;                    // for dot_transposed
    real *ahead;                    // NULL, or [row][AHEAD_STRIDE]: see score_ahead
    vec *by_feature[2], *by_token;  // for a side that is read HEAD_MINOR
    prefetch_schedule *schedule;

    int64_t quick_until;  // if the next tile starts before this time, the last was in cache

    // For the current work item.
    int64_t ahead_first, ahead_end;  // the keys in `ahead`
    reading sides[2];  // as preferred, but COPIED where it has too few heads for HEAD_MINOR
    int pass_rows;     // that are computed for each KV head: see computed_rows
    int stage_keys;    // 0, or that many tokens of every head are read before the next ones
    int64_t key_work, value_work, quantized_work;  // of one token, for the prefetch cursor
    bool streams_unaided;                          // see UNFETCHED_TOKEN_VECTORS
    int64_t watched_bytes;  // of one token, if the work item is timed: see finds_cached
} decode_space;

INLINE reading reading_of(const fa_problem *p, side which) {
    const fa_array *array = which == KEYS ? &p->k : &p->v;
    int features = (int)(which == KEYS ? p->features : p->value_features);
    ptrdiff_t size = fa_type_size(array->type);
    if (features < LANES && p->paging.quantization == FA_UNQUANTIZED) return NARROW;
    bool tiny_pages = p->paging.lists && p->paging.page_keys < GROUP;
    if (tiny_pages || !is_read_in_place(array->type)) return COPIED;
    if (array->column == size) return features < LANES ? COPIED : IN_PLACE;
    bool heads_first = 0 < array->head && array->head < array->row && array->row < array->column &&
                       array->head % size == 0 && array->head / size <= MOST_HEAD_STEP;
    if (heads_first && p->kv_heads > 1 && !p->paging.lists) return HEAD_MINOR;
    return which == KEYS && array->row == size ? TRANSPOSED : COPIED;
}

// `most_rows` is the most that a work item of this kernel has.
static void lay_out_decode(decode_space *decode, const fa_problem *p, int64_t most_rows,
                           arena *scratch) {
    decode->preferred[KEYS] = reading_of(p, KEYS);
    decode->preferred[VALUES] = reading_of(p, VALUES);
    decode->queries = TAKE(scratch, real, 2 * most_rows * padded(p->features));
    decode->sums = TAKE(scratch, real, most_rows * padded(p->value_features));
    decode->groups = TAKE(scratch, uintptr_t, FA_DECODE_KEYS / GROUP);
    decode->schedule = TAKE(scratch, prefetch_schedule, 1);
    if (decode->preferred[KEYS] == HEAD_MINOR || decode->preferred[VALUES] == HEAD_MINOR) {
        decode->by_feature[KEYS] = TAKE(scratch, vec, MOST_HEAD_SLOTS * p->features);
        decode->by_feature[VALUES] = TAKE(scratch, vec, MOST_HEAD_SLOTS * p->value_features);
        decode->by_token = TAKE(scratch, vec, MOST_HEAD_SLOTS * FA_DECODE_KEYS * (1 + LANE_BITS));
    }
    decode->quick_until = 0;
    decode->stack = NULL;
    decode->ahead = NULL;
    if (decode->preferred[KEYS] != TRANSPOSED || p->additive.data) return;

    bool scores_ahead = !p->paging.lists && !p->structure && p->keys > FA_DECODE_KEYS;
    if (scores_ahead) decode->ahead = TAKE(scratch, real, most_rows * AHEAD_STRIDE);
    decode->stack = TAKE(
        scratch, real, LANE_BITS * PASS_ROWS * (scores_ahead ? AHEAD_STRIDE : (int)FA_DECODE_KEYS));
}

// The elements that `tokens` packed tokens take, in either order.
INLINE size_t packed_size(int tokens, int64_t features) {
    return (size_t)(tokens + LANES) * (size_t)padded(features);
}

#endif
