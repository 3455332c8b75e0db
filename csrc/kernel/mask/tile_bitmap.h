// Which keys of a tile a Mask keeps, as a bitmap for each row.
#ifndef FASTATTN_KERNEL_MASK_TILE_BITMAP_H
#define FASTATTN_KERNEL_MASK_TILE_BITMAP_H

#include "kernel/mask/bias.h"

// Rows that differ only by a shift, as a neighbourhood's do, share a bitmap. It starts a word
// early, so that the later rows can read it up to that many keys back.
//
//               first - 64   first              end
//   bitmap      |     ....##|#....####.......   |  spare word, so that any 64 bits can be read
//   row 0                   ^ its place, 64
//   row 1, shifted by 1    ^ 63
enum { MOST_SLIDE = 64 };
typedef uint64_t key_bitmap[(MOST_SLIDE + MOST_TILE_KEYS) / 64 + 1];

typedef struct {
    int64_t first, end;
    key_bitmap by_any, by_all;  // bit i is key first + i; those past the end mean nothing
    const uint64_t *by_row[MOST_TILE_ROWS];
    int places[MOST_TILE_ROWS];  // the bit of key `first`
    key_bitmap bitmaps[MOST_TILE_ROWS];
} tile_bitmap;

INLINE uint64_t bits_from(const uint64_t *bitmap, int64_t place) {
    const uint64_t *word = bitmap + (place >> 6);
    return word[0] >> (place & 63) | word[1] << 1 << (63 - (place & 63));
}

static void load_bitmap(tile_bitmap *kept, const tile *t, int64_t first, int64_t end) {
    FA_ASSERT(first < end && end - first <= MOST_TILE_KEYS);
    int words = (int)fa_blocks(end - first, 64);
    kept->first = first;
    kept->end = end;
    for (int word = 0; word <= words; word++) {
        kept->by_any[word] = 0;
        kept->by_all[word] = UINT64_MAX;
    }
    fa_row_runs model = {0};
    uint64_t *bitmap = NULL;
    for (int r = 0; r < t->row_count; r++) {
        fa_row_runs runs = t->rows[r].runs;
        int64_t slide = (int64_t)runs.shift - model.shift;
        bool shares = r && runs.words == model.words && runs.count == model.count && slide >= 0 &&
                      slide <= MOST_SLIDE;
        if (!shares) {
            model = runs;
            slide = 0;
            bitmap = kept->bitmaps[r];
            fa_runs_to_bits(bitmap, runs, first - MOST_SLIDE, end);
            bitmap[MOST_SLIDE / 64 + words] = 0;
        }
        int place = MOST_SLIDE - (int)slide;
        kept->by_row[r] = bitmap;
        kept->places[r] = place;
        if (shares && place == kept->places[r - 1]) continue;
        for (int word = 0; word < words; word++) {
            uint64_t found = bits_from(bitmap, place + 64 * word);
            kept->by_any[word] |= found;
            kept->by_all[word] &= found;
        }
    }
}

// The first key from `key` on whose bit is `wanted`, or the end.
INLINE int64_t next_bit(const tile_bitmap *kept, const uint64_t *bitmap, int64_t key, bool wanted) {
    for (; key < kept->end; key += 64) {
        uint64_t found = bits_from(bitmap, key - kept->first) ^ (wanted ? 0 : UINT64_MAX);
        if (found) return fa_min(key + __builtin_ctzll(found), kept->end);
    }
    return kept->end;
}

// Where the kept keys that start at `key` end: at the first gap of `gap` keys, or after the last.
INLINE int64_t end_of_part(const tile_bitmap *kept, int64_t key, int gap) {
    for (;;) {
        int64_t end = next_bit(kept, kept->by_any, key, false);
        key = next_bit(kept, kept->by_any, end, true);
        if (key == kept->end || key - end >= gap) return end;
    }
}

INLINE bool row_keeps_any(const tile_bitmap *kept, int r, int64_t first, int64_t end) {
    for (int64_t key = first; key < end; key += 64) {
        uint64_t found = bits_from(kept->by_row[r], kept->places[r] + key - kept->first);
        if (found) return key + __builtin_ctzll(found) < end;
    }
    return false;
}

// Leaves out the vectors of rows, at both ends, that keep none of the tile's keys, as where a panel
// lies across two documents. Some row must keep one. Returns whether any was left out.
static bool trim_rows(tile *t, const tile_bitmap *kept) {
    int64_t end_key = t->first_key + t->keys;
    int first = 0;
    int end = t->row_count;
    while (first < end - 1 && !row_keeps_any(kept, first, t->first_key, end_key)) first++;
    while (first < end - 1 && !row_keeps_any(kept, end - 1, t->first_key, end_key)) end--;
    t->rows_above = first & -LANES;
    t->rows_below = (int)fa_max(t->row_count - padded(end), 0);
    t->rows += t->rows_above;
    t->row_count -= t->rows_above + t->rows_below;
    return t->rows_above || t->rows_below;
}

// Folds the holes of the rows' runs into the tile's bias.
static void fold_bitmap(tile *result, const tile_bitmap *kept) {
    const tile t = *result;
    enum { STEP = 32 };  // keys whose bits fit in any lane
    bits lane_bits = {0};
    UNROLLED(i, LANES) lane_bits[i] = (real_bits)1 << i;
    for (int first = 0; first < t.keys; first += STEP) {
        int count = (int)fa_min(STEP, t.keys - first);
        real_bits words[MOST_TILE_ROWS];
        int64_t skipped = t.first_key - kept->first + first;
        for (int r = 0; r < t.row_count; r++)
            words[r] = (uint32_t)bits_from(kept->by_row[r], kept->places[r] + skipped);
        for (int r = t.row_count; r < padded(t.row_count); r++) words[r] = words[r - 1];

        for (int lane = 0; t.rows_across && lane < t.row_count; lane += LANES) {
            bits word = (bits)load(words + lane);
            for (int key = first; key < first + count; key++, word >>= 1)
                hide_in_bias(t, key * t.stride + lane, (bits)((word & 1) == 0));
        }
        for (int r = 0; !t.rows_across && r < t.row_count; r++)
            for (int key = 0; key < count; key += LANES)
                hide_in_bias(t, r * t.stride + first + key,
                             (bits)((lane_bits & words[r] >> key) == 0));
    }
    result->biased = true;
}

#endif
