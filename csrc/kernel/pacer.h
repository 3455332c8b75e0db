// Prefetching for the few-query kernel, which waits on memory. An itinerary lists what to fetch,
// and a pacer follows it between multiply-adds, a few cache lines at a time: a CPU drops requests
// that come in bursts.
//
//                leg 0           leg 1
//   strand 0   |=========|     |====.....|      A round fetches one line of each strand of a leg.
//   strand 1   |=========|     |====.....|      Strands may lie anywhere in memory.
//   strand 2   |=========|     |====.....|
//   strand 3   |=========|     |====.....|
//                                   ^ pacer.done
//
// Addresses are integers here, because none is ever read.
#ifndef FASTATTN_KERNEL_PACER_H
#define FASTATTN_KERNEL_PACER_H

#include "../tuning/decoding.h"
#include "loader.h"

enum { CACHE_LINE = 64 };

INLINE void fetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

typedef struct {
    uintptr_t strands[STRANDS];
    ptrdiff_t bytes;  // of each strand
} leg;

typedef struct {
    int count;    // of finished legs
    int strands;  // that the leg after them has so far
    int64_t rounds;
    leg legs[MOST_LEGS + 1];
} itinerary;

INLINE void clear_itinerary(itinerary *route) {
    route->count = 0;
    route->strands = 0;
    route->rounds = 0;
}

// A leg that is short of strands repeats its first.
INLINE void finish_leg(itinerary *route) {
    if (!route->strands) return;
    leg *last = &route->legs[route->count];
    for (int i = route->strands; i < STRANDS; i++) last->strands[i] = last->strands[0];
    route->rounds += (last->bytes + CACHE_LINE - 1) / CACHE_LINE;
    route->count++;
    route->strands = 0;
}

INLINE void add_strand(itinerary *route, uintptr_t start, ptrdiff_t bytes) {
    if (route->count == MOST_LEGS) return;
    leg *last = &route->legs[route->count];
    ptrdiff_t skew = (ptrdiff_t)(start % CACHE_LINE);
    last->bytes = fa_max(route->strands ? last->bytes : 0, bytes + skew);
    last->strands[route->strands++] = start - (uintptr_t)skew;
    if (route->strands == STRANDS) finish_leg(route);
}

// Adds `rows` rows of `bytes` each. If they are one stretch of memory, it becomes `cuts` strands.
static void add_rows(itinerary *route, uintptr_t start, ptrdiff_t stride, ptrdiff_t bytes, int rows,
                     int cuts) {
    FA_ASSERT(rows > 0 && cuts > 0);
    if (stride < 0 || stride > fa_max(bytes + CACHE_LINE, NEAR_BYTES)) {
        for (int r = 0; r < rows && route->count < MOST_LEGS; r++)
            add_strand(route, start + (uintptr_t)(r * stride), bytes);
        return;
    }
    ptrdiff_t whole = (rows - 1) * stride + bytes;
    ptrdiff_t part = cuts == 1 ? whole : fa_round_up(fa_blocks(whole, cuts), CACHE_LINE);
    for (ptrdiff_t done = 0; done < whole; done += part)
        add_strand(route, start + (uintptr_t)done, part);
}

// Work earns credit, and a round costs ROUND_PRICE of it. Work is counted in bytes read.
enum { ROUND_PRICE = 1 << 18, MOST_WORK = 1 << 12, LEAST_WORK_PER_ROUND = 32 };

// All zeros is a pacer that fetches nothing. A kernel keeps a copy of it in registers.
typedef struct {
    const leg *now;
    ptrdiff_t done;
    int rate, credit;
} pacer;

// A pacer that makes `rounds` rounds over `work` bytes, from leg number `first` on.
INLINE pacer start_pacer(itinerary *route, int first, int64_t rounds, int64_t work) {
    finish_leg(route);
    if (first >= route->count) return (pacer){0};
    route->legs[route->count].bytes = 0;
    int64_t rate = fa_min(rounds * ROUND_PRICE / work + 1, ROUND_PRICE / LEAST_WORK_PER_ROUND);
    return (pacer){.now = &route->legs[first], .rate = (int)rate};
}

INLINE void keep_pace(pacer *p, int work) {
    FA_ASSERT(work <= MOST_WORK);
    for (p->credit += work * p->rate; p->credit >= ROUND_PRICE; p->credit -= ROUND_PRICE) {
        UNROLLED(i, STRANDS) fetch(p->now->strands[i] + (uintptr_t)p->done);
        p->done += CACHE_LINE;
        if (__builtin_expect(p->done < p->now->bytes, 1)) continue;
        p->now++;
        p->done = 0;
        if (p->now->bytes) continue;
        p->rate = 0;  // the itinerary is at its end
        p->credit = 0;
    }
}

#endif
