#include "plan/sequence.h"

#include <string.h>

#include "mask/index.h"

int64_t fa_batch_size(const fa_batch *batch) {
    int64_t size = 1;
    for (int axis = 0; axis < batch->axes; axis++) size *= batch->sizes[axis];
    return size;
}

void fa_unravel(const fa_batch *batch, int64_t number, int64_t *index) {
    for (int axis = batch->axes - 1; axis > 0; axis--) {
        index[axis] = number % batch->sizes[axis];
        number /= batch->sizes[axis];
    }
    index[0] = number;
}

int64_t fa_integer(const fa_array *array, const fa_batch *batch, const int64_t *index,
                   int64_t otherwise) {
    if (array->data) memcpy(&otherwise, fa_entry(array, batch, index), sizeof otherwise);
    return otherwise;
}

void fa_open_sequence(fa_sequence *s, const fa_problem *p, const fa_mask_index *mask_index,
                      int64_t number) {
    s->problem = p;
    s->mask_index = mask_index;
    s->number = number;
    fa_unravel(&p->batch, number, s->index);
    s->first_query = 0;
    s->first_key = 0;
    s->queries = p->queries;
    s->keys = p->keys;
    if (p->query_starts) {
        s->first_query = p->query_starts[number];
        s->queries = p->query_starts[number + 1] - s->first_query;
    }
    if (p->key_starts) {
        s->first_key = p->key_starts[number];
        s->keys = p->key_starts[number + 1] - s->first_key;
    }
    // The lengths lie in the caller's memory, where another thread could change them after the
    // check.
    s->live_keys = fa_clamp(fa_integer(&p->kv_lengths, &p->batch, s->index, s->keys), 0, s->keys);
    s->live_queries = fa_integer(&p->q_lengths, &p->batch, s->index, s->queries);
    s->offset =
        fa_integer(&p->offsets, &p->batch, s->index, s->live_keys - (p->folded ? 1 : s->queries));
}

// offset + shift + query, clamped to 0..limit. Any of the sums may overflow.
static inline int64_t key_at(int64_t offset, int64_t shift, int64_t query, int64_t limit) {
    int64_t key;
    if (__builtin_add_overflow(offset, shift, &key)) return shift < 0 ? 0 : limit;
    if (__builtin_add_overflow(key, query, &key)) return limit;
    return fa_clamp(key, 0, limit);
}

void fa_query_band(const fa_sequence *s, int64_t query, int64_t *first, int64_t *end) {
    const fa_problem *p = s->problem;
    if (p->folded) query = 0;
    *first = p->has_left ? key_at(s->offset, -p->left, query, s->live_keys) : 0;
    *end = p->has_right ? key_at(s->offset, p->right, query + 1, s->live_keys) : s->live_keys;
}

// A mask row's first and last kept keys, and whether any between them is hidden.
typedef struct {
    int64_t first, end;
    bool holes;
} summary;

static inline bool any_of_64(const char *bytes) {
    uint64_t words[8];
    memcpy(words, bytes, sizeof words);
    return words[0] | words[1] | words[2] | words[3] | words[4] | words[5] | words[6] | words[7];
}

static summary scan(const char *mask, ptrdiff_t step, int64_t keys) {
    if (!keys) return (summary){0};
    if (!step) return (summary){.end = *mask ? keys : 0};
    int64_t first = 0, end = keys;
    while (step == 1 && end - first >= 64 && !any_of_64(mask + first)) first += 64;
    while (first < end && !mask[first * step]) first++;
    while (step == 1 && end - first >= 64 && !any_of_64(mask + end - 64)) end -= 64;
    while (first < end && !mask[(end - 1) * step]) end--;
    if (step == 1) return (summary){first, end, memchr(mask + first, 0, (size_t)(end - first))};
    int64_t key = first;
    while (key < end && mask[key * step]) key++;
    return (summary){first, end, key < end};
}

// A stored summary is one word: 31 bits for each end, `holes`, and a bit that says it is there.
// Threads that scan a row at the same time store the same word.
static summary recall(fa_summary *slot, const char *mask, ptrdiff_t step, int64_t keys) {
    uint64_t word = atomic_load_explicit(slot, memory_order_relaxed);
    if (word) return (summary){(int64_t)(word >> 33), (int64_t)(word >> 2) & INT32_MAX, word & 2};
    summary found = scan(mask, step, keys);
    word = (uint64_t)found.first << 33 | (uint64_t)found.end << 2 | (uint64_t)found.holes << 1 | 1;
    atomic_store_explicit(slot, word, memory_order_relaxed);
    return found;
}

static inline void narrow_row(fa_row *row, summary kept) {
    row->first = fa_max(row->first, kept.first);
    row->end = fa_min(row->end, kept.end);
}

// Narrows each row's band to what an array mask keeps. Returns whether any row has holes.
static bool apply_mask(const fa_sequence *s, int which, fa_row *rows, int count) {
    const fa_array *mask = &s->problem->masks[which];
    const fa_array *stored = &s->mask_index->masks[which];
    const char *base = fa_by_query(mask, s);
    char *slots = stored->data ? fa_by_query(stored, s) : NULL;
    const char *last = NULL;
    summary kept = {0};
    bool holes = false;
    for (fa_row *row = rows; row < rows + count; row++) {
        const char *bools = base + fa_row_offset(mask, row);
        if (bools != last && slots)
            kept =
                recall((void *)(slots + fa_row_offset(stored, row)), bools, mask->column, s->keys);
        else if (bools != last)
            kept = scan(bools, mask->column, s->keys);
        last = bools;
        narrow_row(row, kept);
        holes |= kept.holes;
    }
    return holes;
}

static summary scan_row(fa_row_runs runs, int64_t keys) {
    int64_t end = fa_runs_end(runs, keys);
    int64_t first = fa_next_kept(runs, 0, end);
    bool holes = runs.count < 0 ? fa_next_hidden(runs, first, end) < end : runs.count > 1;
    return (summary){first, end, holes};
}

// The same for a Mask. It also gives each row its runs.
static bool apply_lines(const fa_sequence *s, fa_row *rows, int count) {
    const fa_structure *mask = s->problem->structure;
    const char *entries = fa_by_query(&mask->entries, s);
    summary kept = {0};
    bool holes = false;
    for (fa_row *row = rows; row < rows + count; row++) {
        row->runs = fa_read_runs(mask, entries + fa_row_offset(&mask->entries, row));
        if (row == rows || !fa_same_runs(row->runs, row[-1].runs))
            kept = scan_row(row->runs, s->keys);
        narrow_row(row, kept);
        holes |= kept.holes;
    }
    return holes;
}

static void number_rows(const fa_sequence *s, int64_t kv_head, int64_t first_row, int count,
                        fa_row *rows) {
    const fa_problem *p = s->problem;
    const int64_t *picked = p->picked;
    int64_t keys = s->live_keys;
    if (p->heads == p->kv_heads && !picked) {
        for (int r = 0; r < count; r++) {
            rows[r].query = first_row + r;
            rows[r].head = kv_head;
            rows[r].first = 0;
            rows[r].end = keys;
        }
        return;
    }
    int64_t group = p->heads / p->kv_heads;
    int64_t number = first_row / group;
    int64_t member = first_row % group;
    for (fa_row *row = rows; row < rows + count; row++) {
        row->query = picked ? picked[number] : number;
        row->head = kv_head * group + member;
        row->first = 0;
        row->end = keys;
        if (++member < group) continue;
        member = 0;
        number++;
    }
}

fa_band fa_describe_rows(const fa_sequence *s, int64_t kv_head, int64_t first_row, int count,
                         fa_row *rows) {
    FA_ASSERT(s->mask_index && first_row >= 0 && count > 0);
    const fa_problem *p = s->problem;
    number_rows(s, kv_head, first_row, count, rows);
    fa_band band = {.end = s->live_keys, .common_end = s->live_keys};
    if (!fa_has_bands(p)) return band;

    for (fa_row *row = rows; row < rows + count; row++) {
        fa_query_band(s, row->query, &row->first, &row->end);
        if (row->query >= s->live_queries) row->end = 0;
    }
    for (int which = 0; which < 2; which++)
        if (p->masks[which].data) band.holes[which] = apply_mask(s, which, rows, count);
    band.run_holes = fa_has_row_runs(p) && apply_lines(s, rows, count);

    band.first = s->live_keys;
    band.end = 0;
    for (const fa_row *row = rows; row < rows + count; row++) {
        band.common_first = fa_max(band.common_first, row->first);
        band.common_end = fa_min(band.common_end, row->end);
        if (row->first >= row->end) continue;
        band.first = fa_min(band.first, row->first);
        band.end = fa_max(band.end, row->end);
    }
    band.gaps = band.run_holes || (fa_has_row_runs(p) && band.common_first >= band.common_end);
    return band;
}

int64_t fa_kept_keys(const fa_sequence *s, const fa_row *row, int64_t first, int64_t end) {
    int64_t band_first, band_end;
    fa_query_band(s, row->query, &band_first, &band_end);
    first = fa_max(first, band_first);
    end = fa_min(end, band_end);
    if (first >= end || !fa_has_row_runs(s->problem)) return fa_max(end - first, 0);

    const fa_structure *mask = s->problem->structure;
    fa_row_runs runs =
        fa_read_runs(mask, fa_by_query(&mask->entries, s) + fa_row_offset(&mask->entries, row));
    first = fa_next_kept(runs, first, end);
    int64_t kept = 0;
    int64_t key = first;
    for (int run = 0; run < FA_COUNTED_RUNS && key < end; run++) {
        // A short run costs about as much as a long gap would.
        int64_t stop = fa_next_hidden(runs, fa_min(key + FA_LONG_GAP, end), end);
        kept += stop - key;
        key = fa_next_kept(runs, stop, end);
    }
    if (key >= end) return kept;
    // The rest of the row is taken to be as dense as its start.
    int64_t rest = fa_max(fa_runs_end(runs, end) - key, 0);
    return kept + rest * kept / (key - first);
}
