// Asks for memory a little at a time, between multiply-adds, so that neither waits for the other.
#ifndef FASTATTN_KERNEL_PREFETCH_H
#define FASTATTN_KERNEL_PREFETCH_H

#include "loader.h"

// What is left to fetch of some evenly spaced rows. Addresses are integers: none is ever read.
typedef struct {
    uintptr_t row;
    ptrdiff_t stride;
    int bytes, rows, done;  // `done` counts bytes of the current rows
} region;

enum { CACHE_LINE = 64, LONGEST_RUN = 64 * CACHE_LINE };

INLINE void fetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

INLINE region region_of(matrix m, int64_t first_row, int64_t rows) {
    uintptr_t start = (uintptr_t)m.data + (uintptr_t)first_row * (uintptr_t)m.row;
    int skew = (int)(start % CACHE_LINE);
    int64_t bytes = m.columns * fa_type_size(m.type);
    if (rows <= 0 || m.column != fa_type_size(m.type) || bytes > LONGEST_RUN) return (region){0};
    if (m.row == bytes)
        return (region){start, CACHE_LINE, CACHE_LINE, (int)fa_blocks(rows * bytes, CACHE_LINE), 0};
    return (region){start - (uintptr_t)skew, m.row, (int)bytes + skew, m.row ? (int)rows : 1, 0};
}

// For the many-query kernel: a stack of regions, of which each micro-kernel fetches a few lines.
enum { MOST_REGIONS = 24 };

typedef struct {
    int count;
    int hurry;  // extra rounds for each micro-kernel, when few of them share a tile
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
    int64_t first = first_row / group, end = fa_blocks(first_row + rows, group);
    matrix m = queries_of(array, s, columns);
    m.row = array->row, m.data += first_column * array->column + kv_head * group * array->head;
    for (int64_t member = 0; member < fa_min(array->head ? group : 1, 8); member++) {
        matrix head = m;
        head.data += member * array->head;
        wish_for(list, region_of(head, first, end - first));
    }
}

// Sets a pace that fetches, within `kernels` micro-kernels, all but the bottom `lasting` regions,
// and one tile's share of those.
static void set_hurry(wish_list *list, int lasting, int64_t tiles, int64_t kernels) {
    int64_t lines[2] = {0, 0};
    for (int i = 0; i < list->count; i++)
        lines[i < lasting] += list->regions[i].rows * fa_blocks(list->regions[i].bytes, CACHE_LINE);
    list->hurry = (int)fa_min((lines[0] + lines[1] / tiles) / (4 * kernels + 1), 7);
}

// One line of each of four rows. It has no branch, which leaves the predictor to the loops nearby.
INLINE void fetch_four(wish_list *list) {
    region *r = &list->regions[list->count - 1];
    UNROLLED(i, 4) fetch(r->row + (uintptr_t)(r->done + i * r->stride));
    int done = r->done + CACHE_LINE, rows = (done >= r->bytes) * 4;
    r->done = done & (rows / 4 - 1), r->row += (uintptr_t)(rows * r->stride), r->rows -= rows;
    list->count -= r->rows <= 0;
}

INLINE void fetch_some(wish_list *list) {
    for (int i = 0; list->count && i <= list->hurry; i++) fetch_four(list);
}

// For the few-query kernel, which waits on memory. It fetches the next keys and values line by line
// at an even pace, since a CPU drops requests that come in bursts. It fetches STRANDS parts of each
// side by side, since the hardware prefetcher then keeps more lines in flight; three parts do not
// lie a power of two apart.
enum { STRANDS = 3, LINE_PRICE = 1 << 12 };

typedef struct {
    uintptr_t at, row_end;
    ptrdiff_t strand, stride, row_bytes;
} stream;

typedef struct {
    stream streams[2];
    int rate, credit;
} pacer;

INLINE stream stream_of(region r, int64_t *lines) {
    int64_t rows = fa_blocks(r.rows, STRANDS), bytes = fa_round_up(r.bytes, CACHE_LINE);
    *lines = fa_max(*lines, rows * bytes / CACHE_LINE);
    ptrdiff_t strand = rows * r.stride;
    if (r.stride == bytes) bytes = PTRDIFF_MAX;
    return (stream){r.row, r.row + (uintptr_t)bytes, strand, r.stride, bytes};
}

// Spreads both regions over `steps`.
INLINE pacer make_pacer(region keys, region values, int64_t steps) {
    int64_t lines = 0;
    pacer p = {.streams[0] = stream_of(keys, &lines)};
    p.streams[1] = stream_of(values, &lines);
    p.rate = (int)fa_blocks(lines * LINE_PRICE, steps);
    return p;
}

INLINE void keep_pace(pacer *p, int steps) {
    for (p->credit += steps * p->rate; p->credit >= LINE_PRICE; p->credit -= LINE_PRICE) {
        UNROLLED(i, 2) {
            stream *s = &p->streams[i];
            UNROLLED(j, STRANDS) fetch(s->at + (uintptr_t)(j * s->strand));
            if (__builtin_expect((s->at += CACHE_LINE) != s->row_end, 1)) continue;
            s->row_end += (uintptr_t)s->stride, s->at = s->row_end - (uintptr_t)s->row_bytes;
        }
    }
}

#endif
