// Prefetching for the few-query kernel, which waits on memory. An itinerary lists what to fetch,
// and a pacer follows it between multiply-adds, a few cache lines at a time: a CPU drops requests
// that come in bursts. While main memory lags it drops some even so, so those lines are asked for
// twice.
//
//                leg 0           leg 1
//   strand 0   |=========|     |====.....|      A round fetches one line of each strand of a leg.
//   strand 1   |=========|     |====.....|      Strands may lie anywhere in memory.
//   ...        |=========|     |====.....|
//                                   ^ pacer.done
//
// Addresses are integers here, because none is ever read.
#ifndef FASTATTN_KERNEL_PACER_H
#define FASTATTN_KERNEL_PACER_H

#include "../tuning/decoding.h"
#include "loader.h"

enum { CACHE_LINE = 64, REPEAT_BYTES = REPEAT_VECTORS * VECTOR_BYTES };

INLINE void fetch(uintptr_t address) { __builtin_prefetch((const void *)address, 0, 2); }

// It holds all that a pacer needs, since the loops that keep pace have no registers to spare.
typedef struct {
    uintptr_t strands[STRANDS];  // where each starts
    int32_t bytes;               // of each strand
    int32_t rate;                // what PACED_BYTES of work pay: see the pacer
    bool is_far;                 // it is in main memory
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
    if (route->count == MOST_LEGS || bytes > WHOLE_TILE_BYTES) return;
    leg *last = &route->legs[route->count];
    ptrdiff_t skew = (ptrdiff_t)(start % CACHE_LINE);
    last->bytes = (int32_t)fa_max(route->strands ? last->bytes : 0, bytes + skew);
    last->strands[route->strands++] = start - (uintptr_t)skew;
    if (route->strands == STRANDS) finish_leg(route);
}

// Adds one stretch of memory, as `cuts` strands.
INLINE void add_stretch(itinerary *route, uintptr_t start, ptrdiff_t bytes, int cuts) {
    ptrdiff_t part = cuts == 1 ? bytes : (bytes / cuts + CACHE_LINE - 1) & -CACHE_LINE;
    for (int i = 0; i < cuts; i++) add_strand(route, start + (uintptr_t)(i * part), part);
}

// Adds `rows` rows of `bytes` each. If they lie close together, they become `cuts` strands.
INLINE void add_rows(itinerary *route, uintptr_t start, ptrdiff_t stride, ptrdiff_t bytes, int rows,
                     int cuts) {
    FA_ASSERT(rows > 0 && cuts > 0);
    if (stride < 0 || stride > fa_max(bytes + CACHE_LINE, NEAR_BYTES)) {
        for (int r = 0; r < rows && route->count < MOST_LEGS; r++)
            add_strand(route, start + (uintptr_t)(r * stride), bytes);
        return;
    }
    add_stretch(route, start, (rows - 1) * stride + bytes, cuts);
}

// Each round adds ROUND_PRICE to a debt, which work pays off. Work is counted in bytes read, and
// PACED_BYTES of it make at most one round.
enum { ROUND_PRICE = 1 << 16, PACED_BYTES = 256 };
_Static_assert(STRANDS *CACHE_LINE > PACED_BYTES, "a pacer can keep up with the reading");

// A kernel keeps a copy of it in registers.
typedef struct {
    const leg *now;
    ptrdiff_t done;
    int32_t debt;
} pacer;

// The leg after an itinerary's last, where no work pays for another round.
static const leg FINISH = {.bytes = INT32_MAX};

INLINE pacer idle_pacer(void) { return (pacer){.now = &FINISH}; }

// A pacer that makes `rounds` rounds over `work` bytes, from leg number `first` on.
INLINE pacer start_pacer(itinerary *route, int first, int64_t rounds, int64_t work, bool is_far) {
    finish_leg(route);
    int32_t rate = (int32_t)fa_min(rounds * ROUND_PRICE * PACED_BYTES / work + 1, ROUND_PRICE);
    for (int i = first; i < route->count; i++) {
        route->legs[i].rate = rate;
        route->legs[i].is_far = is_far;
    }
    route->legs[route->count] = FINISH;
    return (pacer){.now = &route->legs[first]};
}

// GCC would spend an instruction of its own on the sum.
INLINE void fetch_at(uintptr_t start, ptrdiff_t offset) {
#ifdef __x86_64__
    __asm__ volatile("prefetcht1 (%0,%1)" : : "r"(start), "r"(offset));
#else
    fetch(start + (uintptr_t)offset);
#endif
}

INLINE void make_round(pacer *p) {
    UNROLLED(i, STRANDS) fetch_at(p->now->strands[i], p->done);
    if (__builtin_expect(p->now->is_far, 0) && p->done >= REPEAT_BYTES) {
        OPAQUE(p->now);  // or GCC holds the strands in registers
        UNROLLED(i, STRANDS) fetch_at(p->now->strands[i], p->done - REPEAT_BYTES);
    }
    p->debt += ROUND_PRICE;
    p->done += CACHE_LINE;
    if (__builtin_expect(p->done < p->now->bytes, 1)) return;
    p->now++;
    p->done = 0;
}

// `work` is a constant.
INLINE void keep_pace(pacer *p, int work) {
    UNROLLED(part, (work + PACED_BYTES - 1) / PACED_BYTES) {
        uint32_t bytes = (uint32_t)fa_min(work - part * PACED_BYTES, PACED_BYTES);
        OPAQUE(p->now);
        int32_t rate = p->now->rate;
        p->debt -= bytes == PACED_BYTES ? rate : (int32_t)((uint32_t)rate * bytes / PACED_BYTES);
        if (p->debt < 0) make_round(p);
    }
}

#endif
