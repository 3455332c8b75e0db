// Prefetching for the many-query kernel and the backward pass, which wait on arithmetic. They wish
// for the memory that they will need next, and each micro-kernel fetches a few lines of it.
//
//   regions[count - 1]   the next tile's keys        <- fetched first, four rows at a time
//   ...                  the next tile's values
//   regions[0]           the next task's queries     <- "lasting": it may take several tiles
#ifndef FASTATTN_KERNEL_PREFETCH_H
#define FASTATTN_KERNEL_PREFETCH_H

#include "loader.h"
#include "pacer.h"

enum {
    LONGEST_ROW = 64 * CACHE_LINE,  // the CPU's own prefetcher serves longer rows
    MOST_REGIONS = 24,
    MOST_WISHED_HEADS = 8,
    FETCHED_ROWS = 4,  // in one round
    MOST_EXTRA_ROUNDS = 7,
};

// What is left to fetch of some evenly spaced rows. Addresses are integers: none is ever read.
typedef struct {
    uintptr_t row;
    ptrdiff_t stride;
    int bytes, rows, done;  // `done` counts bytes of the current rows
} region;

// The same memory, in rows that start on cache lines. One stretch becomes rows of one line each.
INLINE region by_lines(region r) {
    if (r.rows <= 0) return (region){0};
    if (r.stride == r.bytes) {
        int lines = (int)fa_blocks((int64_t)r.rows * r.bytes, CACHE_LINE);
        return (region){r.row, CACHE_LINE, CACHE_LINE, lines, 0};
    }
    if (r.bytes > LONGEST_ROW) return (region){0};
    int skew = (int)(r.row % CACHE_LINE);
    return (region){r.row - (uintptr_t)skew, r.stride, r.bytes + skew, r.stride ? r.rows : 1, 0};
}

INLINE region region_of(matrix m, int64_t first_row, int64_t rows) {
    int64_t bytes = m.columns * fa_type_size(m.type);
    if (rows <= 0 || m.column != fa_type_size(m.type) || bytes > LONGEST_ROW) return (region){0};
    uintptr_t start = (uintptr_t)m.data + (uintptr_t)first_row * (uintptr_t)m.row;
    return by_lines((region){start, m.row, (int)bytes, (int)rows, 0});
}

// A stack of regions.
typedef struct {
    int count;
    int hurry;  // extra rounds for each micro-kernel, when there are too few of those for one each
    region regions[MOST_REGIONS];
} wish_list;

INLINE void wish_for(wish_list *list, region r) {
    if (r.rows > 0 && list->count < MOST_REGIONS) list->regions[list->count++] = r;
}

// Wishes for some columns of a run of rows, in an array [head][query][column].
static void wish_for_rows(wish_list *list, const fa_array *array, const fa_sequence *s,
                          int64_t kv_head, int64_t first_row, int64_t rows, int64_t first_column,
                          int64_t columns) {
    int64_t group = s->problem->heads / s->problem->kv_heads;
    int64_t first_query = first_row / group;
    int64_t end_query = fa_blocks(first_row + rows, group);
    int64_t heads = fa_min(array->head ? group : 1, MOST_WISHED_HEADS);
    matrix m = queries_of(array, s, columns);
    m.row = array->row;
    m.data += first_column * array->column + kv_head * group * array->head;
    for (int64_t member = 0; member < heads; member++) {
        matrix head = m;
        head.data += member * array->head;
        wish_for(list, region_of(head, first_query, end_query - first_query));
    }
}

// Sets a pace that fetches, within `kernels` micro-kernels, all but the bottom `lasting` regions,
// and one of `tiles` shares of those.
static void set_hurry(wish_list *list, int lasting, int64_t tiles, int64_t kernels) {
    int64_t urgent_lines = 0;
    int64_t lasting_lines = 0;
    for (int i = 0; i < list->count; i++) {
        int64_t lines = list->regions[i].rows * fa_blocks(list->regions[i].bytes, CACHE_LINE);
        if (i < lasting)
            lasting_lines += lines;
        else
            urgent_lines += lines;
    }
    int64_t lines = urgent_lines + lasting_lines / tiles;
    list->hurry = (int)fa_min(lines / (FETCHED_ROWS * kernels + 1), MOST_EXTRA_ROUNDS);
}

// One line of each of the top region's next rows. It has no branch, which leaves the predictor to
// the loops nearby.
INLINE void fetch_round(wish_list *list) {
    region *r = &list->regions[list->count - 1];
    UNROLLED(i, FETCHED_ROWS) fetch(r->row + (uintptr_t)(r->done + i * r->stride));
    int done = r->done + CACHE_LINE;
    int finished = done >= r->bytes;
    r->done = done & (finished - 1);  // 0 once these rows are finished
    r->row += (uintptr_t)(finished * FETCHED_ROWS * r->stride);
    r->rows -= finished * FETCHED_ROWS;
    list->count -= r->rows <= 0;
}

INLINE void fetch_some(wish_list *list) {
    for (int i = 0; list->count && i <= list->hurry; i++) fetch_round(list);
}

#endif
