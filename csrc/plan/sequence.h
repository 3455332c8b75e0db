// One batch entry of a problem, its rows, and the band of keys that each row can see.
#ifndef FASTATTN_PLAN_SEQUENCE_H
#define FASTATTN_PLAN_SEQUENCE_H

#include "fastattn.h"
#include "mask/row_runs.h"
#include "sizes.h"
#include "tuning/masks.h"

typedef struct fa_mask_index fa_mask_index;

typedef struct {
    const fa_problem *problem;
    const fa_mask_index *mask_index;  // may be NULL where no rows are described
    int64_t number, index[FA_MAX_AXES];
    int64_t first_query, first_key;  // in the arrays: 0 unless sequences are packed
    int64_t queries, keys;           // padding included
    int64_t live_queries, live_keys;
    int64_t offset;  // the position of query 0
} fa_sequence;

// A query of one head. Rows that share a KV head are numbered query * group size + group member.
typedef struct {
    int64_t query, head;
    int64_t first, end;  // no key outside these is visible
    fa_row_runs runs;    // if the problem has a Mask
} fa_row;

// What a run of rows can see.
typedef struct {
    int64_t first, end;                // keys in some row's band
    int64_t common_first, common_end;  // keys in every row's band
    bool holes[2];                     // an array mask hides keys inside a row's band too
    bool run_holes;                    // a Mask does
    bool gaps;                         // a Mask may hide keys of first..end from all the rows

    // The tile iterator's own notes, which start as zeros.
    int64_t gap_first, gap_end;        // the last gap that it found
    bool bias_is_known;                // the rest is filled in: see kernel/mask/bias_skipping.h
    bool zero_bias;                    // the bias is 0 on the clear keys
    int64_t clear_first, clear_end;    // keys that lie between every row's negligible ends
    int64_t needed_first, needed_end;  // no key outside these has weight in any row
} fa_band;

static inline bool fa_has_row_runs(const fa_problem *p) {
    return p->structure && p->structure->entries.data;
}

static inline fa_bias_kind fa_bias_kind_of(const fa_problem *p) {
    return p->structure ? p->structure->bias_kind : FA_NO_BIAS;
}

// Whether some row's band may lack a live key.
static inline bool fa_has_bands(const fa_problem *p) {
    return p->has_left || p->has_right || p->q_lengths.data || p->masks[0].data ||
           p->masks[1].data || fa_has_row_runs(p);
}

// Whether a tile may hold a key that one of its rows does not see.
static inline bool fa_may_hide(const fa_problem *p) {
    return fa_has_bands(p) || p->bias.data || fa_bias_kind_of(p) || p->program;
}

// Whether to look for keys whose bias leaves them no weight: see kernel/mask/bias_skipping.h.
static inline bool fa_may_have_negligible_keys(const fa_problem *p) {
    return p->bias.data && p->bias.column && p->keys >= FA_NEGLIGIBLE_KEYS &&
           p->keys <= INT32_MAX && p->queries * (p->heads / p->kv_heads) >= FA_NEGLIGIBLE_ROWS;
}

// The gradient of part 0 or 1 of the bias, of whichever kind. NULL if it is not wanted.
static inline const fa_array *fa_bias_gradient(const fa_problem *p, int part) {
    const fa_array *gradient = part ? NULL : &p->d_bias;
    if (fa_bias_kind_of(p)) gradient = &p->structure->d_parts[part];
    return gradient && gradient->data ? gradient : NULL;
}

static inline bool fa_wants_bias_gradient(const fa_problem *p) {
    return fa_bias_gradient(p, 0) || fa_bias_gradient(p, 1);
}

// Whether several KV heads or batch entries add to the gradient of a program's table.
static inline bool fa_units_share_a_table(const fa_problem *p, const fa_table *table) {
    const fa_table_view *gradient = &table->gradient;
    bool has_entries = p->batch.axes && p->batch.sizes[0] > 1;
    return gradient->data &&
           ((!gradient->entry && has_entries) || (!gradient->head && p->kv_heads > 1));
}

static inline ptrdiff_t fa_type_size(fa_type type) {
    return type == FA_FLOAT32                       ? 4
           : type == FA_FLOAT64 || type == FA_INT64 ? 8
           : type == FA_BOOL                        ? 1
                                                    : 2;
}

static inline char *fa_entry(const fa_array *array, const fa_batch *batch, const int64_t *index) {
    char *data = array->data;
    for (int axis = 0; axis < batch->axes; axis++) data += index[axis] * array->batch[axis];
    return data;
}

// Where the sequence starts in an array whose rows are queries, and in one whose rows are keys.
static inline char *fa_by_query(const fa_array *array, const fa_sequence *s) {
    return fa_entry(array, &s->problem->batch, s->index) + s->first_query * array->row;
}

static inline char *fa_by_key(const fa_array *array, const fa_sequence *s, int64_t kv_head) {
    return fa_entry(array, &s->problem->batch, s->index) + s->first_key * array->row +
           kv_head * array->head;
}

static inline ptrdiff_t fa_row_offset(const fa_array *array, const fa_row *row) {
    return row->head * array->head + row->query * array->row;
}

int64_t fa_batch_size(const fa_batch *batch);
void fa_unravel(const fa_batch *batch, int64_t number, int64_t *index);
int64_t fa_integer(const fa_array *array, const fa_batch *batch, const int64_t *index,
                   int64_t otherwise);

void fa_open_sequence(fa_sequence *s, const fa_problem *problem, const fa_mask_index *mask_index,
                      int64_t number);

// The keys that positions and lengths leave to a query, masks aside. Both ends rise with the query.
void fa_query_band(const fa_sequence *s, int64_t query, int64_t *first, int64_t *end);

// Describes `count` rows of a KV head, from number `first_row` on.
fa_band fa_describe_rows(const fa_sequence *s, int64_t kv_head, int64_t first_row, int count,
                         fa_row *rows);

// About how many of the keys first..end are computed for a query of a head, by its position and its
// runs of a Mask. Array masks are not looked at.
int64_t fa_kept_keys(const fa_sequence *s, const fa_row *row, int64_t first, int64_t end);

#endif
