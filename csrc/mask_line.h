// Reads one line of a Mask, whose format structure.h gives. Whatever the words hold, these
// functions end, touch only the line's own words, and return keys within the bounds that they were
// given.
#ifndef FASTATTN_MASK_LINE_H
#define FASTATTN_MASK_LINE_H

#include <string.h>

#include "integers.h"
#include "structure.h"

typedef struct {
    const int32_t *words;
    int32_t count, shift;
} fa_line;

// A line that points outside the words keeps nothing.
static inline fa_line fa_read_line(const fa_structure *mask, const char *entry) {
    int32_t fields[3];
    for (int i = 0; i < 3; i++)
        memcpy(&fields[i], entry + i * mask->entries.column, sizeof *fields);
    int64_t offset = fields[0];
    int64_t size = fields[1] < 0 ? -(int64_t)fields[1] : 2 * (int64_t)fields[1];
    if (offset < 0 || offset + size > mask->word_count) return (fa_line){mask->words, 0, 0};
    return (fa_line){mask->words + offset, fields[1], fields[2]};
}

static inline bool fa_same_line(fa_line a, fa_line b) {
    return a.words == b.words && a.count == b.count && a.shift == b.shift;
}

static inline int64_t fa_run_start(fa_line line, int64_t run) {
    return (int64_t)line.words[2 * run] + line.shift;
}

static inline int64_t fa_run_end(fa_line line, int64_t run) {
    return (int64_t)line.words[2 * run + 1] + line.shift;
}

// How many runs end at or before `key`.
static inline int64_t fa_runs_before(fa_line line, int64_t key) {
    int64_t run = 0;
    int64_t left = line.count;
    for (; left > 1; left -= left / 2)
        run += fa_run_end(line, run + left / 2 - 1) <= key ? left / 2 : 0;
    return run + (left == 1 && fa_run_end(line, run) <= key);
}

// In a line of bits, those of the 64 keys from `key` on.
static inline uint64_t fa_stored_bits(fa_line line, int64_t key) {
    int64_t place = key - line.shift;
    uint64_t words[3];
    for (int i = 0; i < 3; i++) {
        int64_t word = (place >> 5) + i;
        words[i] = word >= 0 && word < -(int64_t)line.count ? (uint32_t)line.words[word] : 0;
    }
    int skipped = (int)(place & 31);
    return (words[0] | words[1] << 32) >> skipped | words[2] << 32 << (32 - skipped);
}

static inline int64_t fa_stored_bits_end(fa_line line) {
    return line.shift - 32 * (int64_t)line.count;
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
static inline void fa_line_bits(uint64_t *bitmap, fa_line line, int64_t first, int64_t end) {
    for (int64_t key = first; key < end; key += 64) {
        uint64_t inside = UINT64_MAX >> fa_max(key + 64 - end, 0);
        bitmap[(key - first) >> 6] = line.count < 0 ? fa_stored_bits(line, key) & inside : 0;
    }
    for (int64_t run = fa_runs_before(line, first); run < line.count; run++) {
        int64_t start = fa_max(fa_run_start(line, run), first);
        int64_t stop = fa_min(fa_run_end(line, run), end);
        if (start >= stop) break;
        fa_set_bits(bitmap, start - first, stop - first);
    }
}

// The first of the keys first..end that the line keeps, or `end`.
static inline int64_t fa_next_kept(fa_line line, int64_t first, int64_t end) {
    if (line.count >= 0) {
        int64_t run = fa_runs_before(line, first);
        return run < line.count ? fa_clamp(fa_run_start(line, run), first, end) : end;
    }
    int64_t stop = fa_min(end, fa_stored_bits_end(line));
    for (int64_t key = fa_max(first, line.shift); key < stop; key += 64) {
        uint64_t kept = fa_stored_bits(line, key);
        if (kept) return fa_min(key + __builtin_ctzll(kept), end);
    }
    return end;
}

// The first of the keys first..end that the line hides, or `end`.
static inline int64_t fa_next_hidden(fa_line line, int64_t first, int64_t end) {
    if (line.count >= 0) {
        int64_t run = fa_runs_before(line, first);
        bool inside = run < line.count && fa_run_start(line, run) <= first;
        return fa_clamp(inside ? fa_run_end(line, run) : first, first, end);
    }
    for (int64_t key = first; key < end; key += 64) {
        uint64_t hidden = ~fa_stored_bits(line, key);
        if (hidden) return fa_min(key + __builtin_ctzll(hidden), end);
    }
    return end;
}

// One past the last key that the line keeps, clamped to 0..keys.
static inline int64_t fa_line_end(fa_line line, int64_t keys) {
    if (line.count > 0) return fa_clamp(fa_run_end(line, line.count - 1), 0, keys);
    for (int64_t word = -(int64_t)line.count - 1; word >= 0; word--) {
        uint64_t kept = (uint32_t)line.words[word];
        if (kept) return fa_clamp(line.shift + 32 * word + 64 - __builtin_clzll(kept), 0, keys);
    }
    return 0;
}

#endif
