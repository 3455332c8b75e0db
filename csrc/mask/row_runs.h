// Reads one row of a Mask, whose format mask/structure.h gives. Whatever the words hold, these
// functions end, touch only the row's own words, and return keys within the bounds that they were
// given.
#ifndef FASTATTN_MASK_ROW_RUNS_H
#define FASTATTN_MASK_ROW_RUNS_H

#include <string.h>

#include "mask/structure.h"
#include "sizes.h"

typedef struct {
    const int32_t *words;
    int32_t count, shift;
} fa_row_runs;

// A row that points outside the words keeps nothing.
static inline fa_row_runs fa_read_runs(const fa_structure *mask, const char *entry) {
    int32_t fields[3];
    for (int i = 0; i < 3; i++)
        memcpy(&fields[i], entry + i * mask->entries.column, sizeof *fields);
    int64_t offset = fields[0];
    int64_t size = fields[1] < 0 ? -(int64_t)fields[1] : 2 * (int64_t)fields[1];
    if (offset < 0 || offset + size > mask->word_count) return (fa_row_runs){mask->words, 0, 0};
    return (fa_row_runs){mask->words + offset, fields[1], fields[2]};
}

static inline bool fa_same_runs(fa_row_runs a, fa_row_runs b) {
    return a.words == b.words && a.count == b.count && a.shift == b.shift;
}

static inline int64_t fa_run_start(fa_row_runs runs, int64_t run) {
    return (int64_t)runs.words[2 * run] + runs.shift;
}

static inline int64_t fa_run_end(fa_row_runs runs, int64_t run) {
    return (int64_t)runs.words[2 * run + 1] + runs.shift;
}

// How many runs end at or before `key`.
static inline int64_t fa_runs_before(fa_row_runs runs, int64_t key) {
    int64_t run = 0;
    int64_t left = runs.count;
    for (; left > 1; left -= left / 2)
        run += fa_run_end(runs, run + left / 2 - 1) <= key ? left / 2 : 0;
    return run + (left == 1 && fa_run_end(runs, run) <= key);
}

// In a row of bits, those of the 64 keys from `key` on.
static inline uint64_t fa_stored_bits(fa_row_runs runs, int64_t key) {
    int64_t place = key - runs.shift;
    uint64_t words[3];
    for (int i = 0; i < 3; i++) {
        int64_t word = (place >> 5) + i;
        words[i] = word >= 0 && word < -(int64_t)runs.count ? (uint32_t)runs.words[word] : 0;
    }
    int skipped = (int)(place & 31);
    return (words[0] | words[1] << 32) >> skipped | words[2] << 32 << (32 - skipped);
}

static inline int64_t fa_stored_bits_end(fa_row_runs runs) {
    return runs.shift - 32 * (int64_t)runs.count;
}

// Sets the bits first..end, of which there is at least one.
static inline void fa_set_bits(uint64_t *bitmap, int64_t first, int64_t end) {
    uint64_t ones = UINT64_MAX << (first & 63);
    for (int64_t word = first >> 6; word < (end - 1) >> 6; word++) {
        bitmap[word] |= ones;
        ones = UINT64_MAX;
    }
    bitmap[(end - 1) >> 6] |= ones & UINT64_MAX >> (-end & 63);
}

// Writes a bit for each of the keys first..end, and zeros up to a whole word.
static inline void fa_runs_to_bits(uint64_t *bitmap, fa_row_runs runs, int64_t first, int64_t end) {
    for (int64_t key = first; key < end; key += 64) {
        uint64_t inside = UINT64_MAX >> fa_max(key + 64 - end, 0);
        bitmap[(key - first) >> 6] = runs.count < 0 ? fa_stored_bits(runs, key) & inside : 0;
    }
    for (int64_t run = fa_runs_before(runs, first); run < runs.count; run++) {
        int64_t start = fa_max(fa_run_start(runs, run), first);
        int64_t stop = fa_min(fa_run_end(runs, run), end);
        if (start >= stop) break;
        fa_set_bits(bitmap, start - first, stop - first);
    }
}

// The first of the keys first..end that the row keeps, or `end`.
static inline int64_t fa_next_kept(fa_row_runs runs, int64_t first, int64_t end) {
    if (runs.count >= 0) {
        int64_t run = fa_runs_before(runs, first);
        return run < runs.count ? fa_clamp(fa_run_start(runs, run), first, end) : end;
    }
    int64_t stop = fa_min(end, fa_stored_bits_end(runs));
    for (int64_t key = fa_max(first, runs.shift); key < stop; key += 64) {
        uint64_t kept = fa_stored_bits(runs, key);
        if (kept) return fa_min(key + __builtin_ctzll(kept), end);
    }
    return end;
}

// The first of the keys first..end that the row hides, or `end`.
static inline int64_t fa_next_hidden(fa_row_runs runs, int64_t first, int64_t end) {
    if (runs.count >= 0) {
        int64_t run = fa_runs_before(runs, first);
        bool inside = run < runs.count && fa_run_start(runs, run) <= first;
        return fa_clamp(inside ? fa_run_end(runs, run) : first, first, end);
    }
    for (int64_t key = first; key < end; key += 64) {
        uint64_t hidden = ~fa_stored_bits(runs, key);
        if (hidden) return fa_min(key + __builtin_ctzll(hidden), end);
    }
    return end;
}

// One past the last key that the row keeps, clamped to 0..keys.
static inline int64_t fa_runs_end(fa_row_runs runs, int64_t keys) {
    if (runs.count > 0) return fa_clamp(fa_run_end(runs, runs.count - 1), 0, keys);
    for (int64_t word = -(int64_t)runs.count - 1; word >= 0; word--) {
        uint64_t kept = (uint32_t)runs.words[word];
        if (kept) return fa_clamp(runs.shift + 32 * word + 64 - __builtin_clzll(kept), 0, keys);
    }
    return 0;
}

#endif
