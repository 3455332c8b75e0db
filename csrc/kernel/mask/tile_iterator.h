// The tile iterator decides which tiles some rows visit. Every kernel follows it.
//
//   keys        0         128       256       384
//   panel 0       ####..##             ####
//   panel 1         ######               #####...###
//   next_tile   |---------|         |---------|----|     the tiles that any panel needs
//   open_tile     |------|             |--|              what panel 0 needs of them
//
// What a panel computes depends on its own rows alone, and not on the panels beside it.
#ifndef FASTATTN_KERNEL_MASK_TILE_ITERATOR_H
#define FASTATTN_KERNEL_MASK_TILE_ITERATOR_H

#include "kernel/mask/bias_skipping.h"
#include "kernel/mask/tile_bitmap.h"
#include "kernel/softmax/scores.h"

typedef struct {
    int64_t first, end;  // the keys of the current tile
    int64_t next;        // where the one after it starts
    int64_t limit;       // where the last one ends
    int tile_keys;       // no tile crosses a multiple of this
    bool skips;          // tiles need not be adjacent
    const fa_row *rows;
    fa_band *bands;
    int row_count, panel_rows;
} tile_iterator;

// Keys are cut off a tile in steps that leave the order of every sum as it is.
INLINE int cut_step(const tile *t) { return (int)fa_max(2 * CHAINS, t->key_step); }

// The first key from `key` on that a panel may need, or INT64_MAX. Any key before `soon` will do.
static int64_t next_needed(fa_band *band, const fa_row *rows, int count, int64_t key,
                           int64_t soon) {
    int64_t end = band->end;
    key = fa_max(key, band->first);
    if (band->bias_is_known) {
        key = fa_max(key, band->needed_first);
        end = fa_min(end, band->needed_end);
    }
    if (key >= end) return INT64_MAX;
    if (!band->gaps) return key;
    if (key < band->gap_first || key >= band->gap_end) {
        int64_t found = band->end;
        soon = fa_min(soon, found);
        for (int r = 0; r < count && found >= soon; r++)
            if (!r || !fa_same_runs(rows[r].runs, rows[r - 1].runs))
                found = fa_next_kept(rows[r].runs, key, found);
        if (found < soon) return found;
        band->gap_first = key;
        band->gap_end = found;
    }
    return band->gap_end < end ? band->gap_end : INT64_MAX;
}

// Where the first tile from `key` on that any panel needs starts.
static int64_t find_tile(const tile_iterator *tiles, int64_t key) {
    int64_t soon = fa_min((key / tiles->tile_keys + 1) * tiles->tile_keys, tiles->limit);
    int64_t found = INT64_MAX;
    fa_band *band = tiles->bands;
    for (int row = 0; row < tiles->row_count && key < tiles->limit; row += tiles->panel_rows) {
        int count = (int)fa_min(tiles->panel_rows, tiles->row_count - row);
        found = fa_min(found, next_needed(band++, tiles->rows + row, count, key, soon));
    }
    return found < tiles->limit ? fa_max(key, found - found % tiles->tile_keys) : tiles->limit;
}

// An iterator over the keys first..end, for rows in panels of `panel_rows`, which have these bands.
// `first` is even.
INLINE tile_iterator iterate_tiles(const fa_sequence *s, const fa_row *rows, int row_count,
                                   fa_band *bands, int panel_rows, int64_t first, int64_t end,
                                   int tile_keys) {
    FA_ASSERT(first % 2 == 0 && tile_keys % 2 == 0 && panel_rows <= MOST_TILE_ROWS);
    tile_iterator tiles = {first, first, first, end,       tile_keys,
                           false, rows,  bands, row_count, panel_rows};
    bool negligible = s->mask_index->magnitudes;
    tiles.skips = negligible || fa_has_row_runs(s->problem);
    for (int row = 0; negligible && row < row_count; row += panel_rows, bands++)
        if (!bands->bias_is_known)
            find_negligible_keys(s, bands, rows + row, (int)fa_min(panel_rows, row_count - row));
    if (tiles.skips) tiles.next = find_tile(&tiles, first);
    return tiles;
}

// Where the tile after the current one starts. It may lie past the limit.
INLINE int64_t next_key(const tile_iterator *tiles) { return tiles->next; }

// Moves to the next tile, or to the first. False when there is none.
INLINE bool next_tile(tile_iterator *tiles) {
    tiles->first = tiles->next;
    tiles->end = fa_min(tiles->limit, (tiles->first / tiles->tile_keys + 1) * tiles->tile_keys);
    tiles->next = tiles->skips ? find_tile(tiles, tiles->end) : tiles->end;
    return tiles->first < tiles->limit;
}

// All of a panel's rows, on the keys first..end.
INLINE tile tile_on(const tile *panel, int64_t first, int64_t end) {
    tile t = *panel;
    t.first_key = first & -t.key_step;
    t.keys = (int)(end - t.first_key);
    return t;
}

// Cuts off the keys that have no weight. False if that is all of them.
INLINE bool drop_negligible_keys(tile *t) {
    int64_t before = t->band->needed_first - t->first_key;
    int64_t end = t->band->needed_end - t->first_key;
    if (before >= t->keys || end <= 0) return false;
    if (!t->rows_across) return true;
    int skipped = (int)fa_max(before, 0) & -cut_step(t);
    t->keys = (int)fa_min(t->keys, fa_round_up(end, cut_step(t))) - skipped;
    t->first_key += skipped;
    return true;
}

// Loads the bias of a placed tile, with -inf at the holes of every mask. `kept` is NULL if there
// is no need of a Mask's. False if no key has weight.
static bool prepare_tile(tile *t, const tile_bitmap *kept) {
    const fa_band *band = t->band;
    bool clear = band->bias_is_known && band->clear_first <= t->first_key &&
                 t->first_key + t->keys <= band->clear_end;
    if (band->bias_is_known && !clear) {
        t->has_holes = true;
        if (!drop_negligible_keys(t)) return false;
    }
    bool folds_bitmap =
        kept && next_bit(kept, kept->by_all, t->first_key, false) < t->first_key + t->keys;
    t->bias_is_late = !(folds_bitmap || band->holes[0] || band->holes[1]) && may_be_late(t);
    if (t->bias_is_late) return true;
    if (!clear || !band->zero_bias) load_bias(t);
    for (int which = 0; which < 2; which++) {
        if (!band->holes[which]) continue;
        fold_mask(t, &t->sequence->problem->masks[which]);
        t->has_holes = true;
    }
    bool may_be_empty = t->biased;
    if (folds_bitmap) {
        fold_bitmap(t, kept);
        t->has_holes = true;
    }
    return !may_be_empty || !bias_hides_all(t);
}

// open_keys, for a panel whose Mask leaves gaps. `first` and `end` lie within its band.
OUTLINE bool open_between_gaps(tile *t, const tile *panel, int64_t *from, int64_t first,
                               int64_t end, int gap) {
    if (panel->band->gap_first <= first && end <= panel->band->gap_end) return false;
    tile_bitmap kept, of_fewer;
    load_bitmap(&kept, panel, first & -panel->key_step, end);
    first = next_bit(&kept, kept.by_any, first, true);
    while (first < end) {
        int64_t stop = end_of_part(&kept, first, gap);
        *t = tile_on(panel, first, stop);
        first = next_bit(&kept, kept.by_any, stop, true);
        *from = first < end ? first : INT64_MAX;
        bool trimmed = t->is_exact && trim_rows(t, &kept);
        const tile_bitmap *holes = !t->band->run_holes ? NULL : trimmed ? &of_fewer : &kept;
        if (holes == &of_fewer) load_bitmap(&of_fewer, t, t->first_key, stop);
        if (prepare_tile(t, holes)) return true;
    }
    return false;
}

// Leaves out the leading vectors of rows whose bands end before the tile.
INLINE void drop_rows_above(tile *t) {
    int first = 0;
    while (first < t->row_count - 1 && t->rows[first].end <= t->first_key) first++;
    t->rows_above = first & -LANES;
    t->rows += t->rows_above;
    t->row_count -= t->rows_above;
}

INLINE bool open_keys(tile *t, const tile *panel, int64_t *from, int64_t end, int gap) {
    const fa_problem *p = panel->sequence->problem;
    const fa_band *band = panel->band;
    int64_t first = fa_max(*from, band->first);
    *from = INT64_MAX;
    end = fa_min(end, band->end);
    if (first >= end) return false;
    if (band->gaps) return open_between_gaps(t, panel, from, first, end, gap);
    *t = tile_on(panel, first, end);
    if (t->is_exact && t->first_key >= band->common_end) drop_rows_above(t);
    bool plain = !(p->bias.data || fa_bias_kind_of(p) || band->holes[0] || band->holes[1]);
    return plain || prepare_tile(t, NULL);
}

// Makes `t` a new tile, on the keys of first..end that a panel's rows can see, and loads its bias.
// False if there are none.
INLINE bool open_tile(tile *t, const tile *panel, int64_t first, int64_t end) {
    return open_keys(t, panel, &first, end, MOST_TILE_KEYS);
}

// The same, but the tile stops at a long gap. Call it again, with the same `from`, for the rest.
// A part may leave out rows that see none of it.
INLINE bool open_part(tile *t, const tile *panel, int64_t *from, int64_t end) {
    return open_keys(t, panel, from, end, FA_LONG_GAP);
}

// Whether every row of an open tile is known to see every one of its keys. A bias may still hold
// -inf: `biased` and `bias_is_late` tell whether there is one.
INLINE bool tile_is_whole(const tile *t) {
    const fa_band *band = t->band;
    return !t->has_holes && band->common_first <= t->first_key &&
           t->first_key + t->keys <= band->common_end;
}

#endif
