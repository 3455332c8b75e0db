// Prefetching. A kernel describes the memory that it will need next as requests, and fetches a few
// cache lines of them at a time between its multiply-adds: a CPU drops prefetches that come in
// bursts. There are two rates:
//
//   rate       for kernels that wait on       fetches                     from a
//   per block  arithmetic: prefill, backward  in each micro-kernel        prefetch_queue
//   per byte   memory: decode                 as fast as the loop reads   prefetch_schedule
//
// Addresses are integers here, because none is ever read.
#ifndef FASTATTN_KERNEL_COMMON_PREFETCH_H
#define FASTATTN_KERNEL_COMMON_PREFETCH_H

#include "kernel/common/pack.h"
#include "tuning/decode.h"

enum { CACHE_LINE = 64 };

INLINE void fetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

// Evenly spaced rows of memory. `done` counts the bytes of the first rows that have been fetched.
typedef struct {
    uintptr_t row;
    ptrdiff_t stride;
    int bytes, rows, done;
} prefetch_request;

// ---- Per block ----
//
//   requests[count - 1]   the next tile's keys       <- fetched first, four rows at a time
//   ...                   the next tile's values
//   requests[0]           the next task's queries    <- "lasting": it may take several tiles

enum {
    LONGEST_ROW = 64 * CACHE_LINE,  // the CPU's own prefetcher serves longer rows
    MOST_REQUESTS = 24,
    MOST_PREFETCHED_HEADS = 8,
    FETCHED_ROWS = 4,  // in one round
    MOST_EXTRA_ROUNDS = 7,
};

// The same memory, in rows that start on cache lines. Contiguous memory becomes rows of one line
// each.
INLINE prefetch_request by_cache_lines(prefetch_request r) {
    if (r.rows <= 0) return (prefetch_request){0};
    if (r.stride == r.bytes) {
        int lines = (int)fa_blocks((int64_t)r.rows * r.bytes, CACHE_LINE);
        return (prefetch_request){r.row, CACHE_LINE, CACHE_LINE, lines, 0};
    }
    if (r.bytes > LONGEST_ROW) return (prefetch_request){0};
    int skew = (int)(r.row % CACHE_LINE);
    return (prefetch_request){r.row - (uintptr_t)skew, r.stride, r.bytes + skew,
                              r.stride ? r.rows : 1, 0};
}

INLINE prefetch_request request_of(matrix m, int64_t first_row, int64_t rows) {
    int64_t bytes = m.columns * fa_type_size(m.type);
    if (rows <= 0 || m.column != fa_type_size(m.type) || bytes > LONGEST_ROW)
        return (prefetch_request){0};
    uintptr_t start = (uintptr_t)m.data + (uintptr_t)first_row * (uintptr_t)m.row;
    return by_cache_lines((prefetch_request){start, m.row, (int)bytes, (int)rows, 0});
}

// The newest request is served first.
typedef struct {
    int count;
    int rate;  // extra rounds for each micro-kernel, when there are too few of those for one each
    prefetch_request requests[MOST_REQUESTS];
} prefetch_queue;

INLINE void push_request(prefetch_queue *list, prefetch_request r) {
    if (r.rows > 0 && list->count < MOST_REQUESTS) list->requests[list->count++] = r;
}

// Requests some columns of a run of rows, in an array [head][query][column].
static void prefetch_rows(prefetch_queue *list, const fa_array *array, const fa_sequence *s,
                          int64_t kv_head, int64_t first_row, int64_t rows, int64_t first_column,
                          int64_t columns) {
    int64_t group = s->problem->heads / s->problem->kv_heads;
    int64_t first_query = first_row / group;
    int64_t end_query = fa_blocks(first_row + rows, group);
    int64_t heads = fa_min(array->head ? group : 1, MOST_PREFETCHED_HEADS);
    matrix m = queries_of(array, s, columns);
    m.row = array->row;
    m.data += first_column * array->column + kv_head * group * array->head;
    for (int64_t member = 0; member < heads; member++) {
        matrix head = m;
        head.data += member * array->head;
        push_request(list, request_of(head, first_query, end_query - first_query));
    }
}

// Sets a rate that fetches, within `kernels` micro-kernels, all but the bottom `lasting` requests,
// and one of `tiles` shares of those.
static void set_rate(prefetch_queue *list, int lasting, int64_t tiles, int64_t kernels) {
    int64_t urgent_lines = 0;
    int64_t lasting_lines = 0;
    for (int i = 0; i < list->count; i++) {
        int64_t lines = list->requests[i].rows * fa_blocks(list->requests[i].bytes, CACHE_LINE);
        if (i < lasting)
            lasting_lines += lines;
        else
            urgent_lines += lines;
    }
    int64_t lines = urgent_lines + lasting_lines / tiles;
    list->rate = (int)fa_min(lines / (FETCHED_ROWS * kernels + 1), MOST_EXTRA_ROUNDS);
}

// One line of each of the top request's next rows. It has no branch, which leaves the predictor to
// the loops nearby.
INLINE void fetch_round(prefetch_queue *list) {
    prefetch_request *r = &list->requests[list->count - 1];
    UNROLLED(i, FETCHED_ROWS) fetch(r->row + (uintptr_t)(r->done + i * r->stride));
    int done = r->done + CACHE_LINE;
    int finished = done >= r->bytes;
    r->done = done & (finished - 1);  // 0 once these rows are finished
    r->row += (uintptr_t)(finished * FETCHED_ROWS * r->stride);
    r->rows -= finished * FETCHED_ROWS;
    list->count -= r->rows <= 0;
}

INLINE void prefetch_step(prefetch_queue *list) {
    for (int i = 0; list->count && i <= list->rate; i++) fetch_round(list);
}

// ---- Per byte ----
//
//                  set 0           set 1
//   stream 0   |=========|     |====.....|      A round fetches one line of each stream of a set.
//   stream 1   |=========|     |====.....|      Streams may lie anywhere in memory.
//   ...        |=========|     |====.....|
//                                   ^ cursor.done
//
// While main memory lags the CPU drops some prefetches even so. Those lines are asked for twice.

enum { REPEAT_BYTES = REPEAT_VECTORS * VECTOR_BYTES };

// Streams that are fetched together. The set also holds the cursor's constants, since the loops
// that prefetch have no registers to spare.
typedef struct {
    uintptr_t streams[STREAMS];  // where each starts
    int32_t bytes;               // of each stream
    int32_t rate;                // what STEP_BYTES of work pay: see the prefetch cursor
    bool is_far;                 // it is in main memory
} stream_set;

typedef struct {
    int count;    // of finished sets
    int streams;  // that the set after them has so far
    int64_t rounds;
    stream_set sets[MOST_STREAM_SETS + 1];
} prefetch_schedule;

INLINE void clear_schedule(prefetch_schedule *schedule) {
    schedule->count = 0;
    schedule->streams = 0;
    schedule->rounds = 0;
}

// A set that is short of streams repeats its first.
INLINE void finish_set(prefetch_schedule *schedule) {
    if (!schedule->streams) return;
    stream_set *last = &schedule->sets[schedule->count];
    for (int i = schedule->streams; i < STREAMS; i++) last->streams[i] = last->streams[0];
    schedule->rounds += (last->bytes + CACHE_LINE - 1) / CACHE_LINE;
    schedule->count++;
    schedule->streams = 0;
}

INLINE void add_stream(prefetch_schedule *schedule, uintptr_t start, ptrdiff_t bytes) {
    if (schedule->count == MOST_STREAM_SETS || bytes > WHOLE_TILE_BYTES) return;
    stream_set *last = &schedule->sets[schedule->count];
    ptrdiff_t skew = (ptrdiff_t)(start % CACHE_LINE);
    last->bytes = (int32_t)fa_max(schedule->streams ? last->bytes : 0, bytes + skew);
    last->streams[schedule->streams++] = start - (uintptr_t)skew;
    if (schedule->streams == STREAMS) finish_set(schedule);
}

// Adds contiguous memory, as `cuts` streams.
INLINE void add_contiguous(prefetch_schedule *schedule, uintptr_t start, ptrdiff_t bytes,
                           int cuts) {
    ptrdiff_t part = cuts == 1 ? bytes : (bytes / cuts + CACHE_LINE - 1) & -CACHE_LINE;
    for (int i = 0; i < cuts; i++) add_stream(schedule, start + (uintptr_t)(i * part), part);
}

// If the request's rows lie close together, they become `cuts` streams.
INLINE void add_request(prefetch_schedule *schedule, prefetch_request r, int cuts) {
    FA_ASSERT(r.rows > 0 && cuts > 0);
    if (r.stride < 0 || r.stride > fa_max(r.bytes + CACHE_LINE, NEAR_BYTES)) {
        for (int i = 0; i < r.rows && schedule->count < MOST_STREAM_SETS; i++)
            add_stream(schedule, r.row + (uintptr_t)(i * r.stride), r.bytes);
        return;
    }
    add_contiguous(schedule, r.row, (r.rows - 1) * r.stride + r.bytes, cuts);
}

// Each round adds ROUND_PRICE to a debt, which work pays off. Work is counted in bytes read, and
// STEP_BYTES of it make at most one round.
enum { ROUND_PRICE = 1 << 16, STEP_BYTES = 256 };
_Static_assert(STREAMS *CACHE_LINE > STEP_BYTES, "a cursor can keep up with the reading");

// A place in a schedule. A kernel keeps a copy in registers.
typedef struct {
    const stream_set *now;
    ptrdiff_t done;
    int32_t debt;
} prefetch_cursor;

// The set after a schedule's last, where no work pays for another round.
static const stream_set FINISH = {.bytes = INT32_MAX};

INLINE prefetch_cursor idle_cursor(void) { return (prefetch_cursor){.now = &FINISH}; }

// A prefetch cursor that makes `rounds` rounds over `work` bytes, from set number `first` on.
INLINE prefetch_cursor start_cursor(prefetch_schedule *schedule, int first, int64_t rounds,
                                    int64_t work, bool is_far) {
    finish_set(schedule);
    int32_t rate = (int32_t)fa_min(rounds * ROUND_PRICE * STEP_BYTES / work + 1, ROUND_PRICE);
    for (int i = first; i < schedule->count; i++) {
        schedule->sets[i].rate = rate;
        schedule->sets[i].is_far = is_far;
    }
    schedule->sets[schedule->count] = FINISH;
    return (prefetch_cursor){.now = &schedule->sets[first]};
}

// GCC would spend an instruction of its own on the sum.
INLINE void fetch_at(uintptr_t start, ptrdiff_t offset) {
#ifdef __x86_64__
    __asm__ volatile("prefetcht1 (%0,%1)" : : "r"(start), "r"(offset));
#else
    fetch(start + (uintptr_t)offset);
#endif
}

INLINE void make_round(prefetch_cursor *p) {
    UNROLLED(i, STREAMS) fetch_at(p->now->streams[i], p->done);
    if (__builtin_expect(p->now->is_far, 0) && p->done >= REPEAT_BYTES) {
        OPAQUE(p->now);  // or GCC holds the streams in registers
        UNROLLED(i, STREAMS) fetch_at(p->now->streams[i], p->done - REPEAT_BYTES);
    }
    p->debt += ROUND_PRICE;
    p->done += CACHE_LINE;
    if (__builtin_expect(p->done < p->now->bytes, 1)) return;
    p->now++;
    p->done = 0;
}

// Call where a loop reads `work` bytes, a constant.
INLINE void prefetch_along(prefetch_cursor *p, int work) {
    UNROLLED(part, (work + STEP_BYTES - 1) / STEP_BYTES) {
        uint32_t bytes = (uint32_t)fa_min(work - part * STEP_BYTES, STEP_BYTES);
        OPAQUE(p->now);
        int32_t rate = p->now->rate;
        p->debt -= bytes == STEP_BYTES ? rate : (int32_t)((uint32_t)rate * bytes / STEP_BYTES);
        if (p->debt < 0) make_round(p);
    }
}

#endif
