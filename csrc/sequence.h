// One batch entry of a problem, its rows, and the band of keys that each row can see.
#ifndef FASTATTN_SEQUENCE_H
#define FASTATTN_SEQUENCE_H

#include "fastattn.h"

typedef struct {
    const fa_problem *problem;
    const fa_array *summaries;  // one for each mask: see fa_summarize_masks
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
} fa_row;

// What a run of rows can see.
typedef struct {
    int64_t first, end;                // keys in some row's band
    int64_t common_first, common_end;  // keys in every row's band
    bool holes[2];                     // the mask hides keys inside a band too
} fa_band;

static inline int64_t fa_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t fa_max(int64_t a, int64_t b) { return a > b ? a : b; }
static inline int64_t fa_clamp(int64_t x, int64_t low, int64_t high) {
    return fa_min(fa_max(x, low), high);
}
static inline int64_t fa_blocks(int64_t count, int64_t size) { return (count + size - 1) / size; }
static inline int64_t fa_round_up(int64_t x, int64_t step) { return fa_blocks(x, step) * step; }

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

void fa_open_sequence(fa_sequence *s, const fa_problem *problem, const fa_array *summaries,
                      int64_t number);

// The keys that positions and lengths leave to a query, masks aside. Both ends rise with the query.
void fa_query_band(const fa_sequence *s, int64_t query, int64_t *first, int64_t *end);

// Describes `count` rows of a KV head, from number `first_row` on.
fa_band fa_describe_rows(const fa_sequence *s, int64_t kv_head, int64_t first_row, int count,
                         fa_row *rows);

// Sets up, for each mask, an array that remembers the band of each of its rows, so that the heads
// and tasks that share a row scan it once. A mask gets none if that would take over 1% of its size
// and over 1 MB. The caller frees each `data`, even after failure.
bool fa_summarize_masks(const fa_problem *problem, fa_array summaries[2]);

#endif
