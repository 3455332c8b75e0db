// The many-query kernel. Rows lie across the lanes of a score tile, so maxima and sums need no
// horizontal step, and all the rows of a piece share each tile of keys and values.
#ifndef FASTATTN_KERNEL_MANY_H
#define FASTATTN_KERNEL_MANY_H

#include "rounded_tile.h"

INLINE bool rounds(const workspace *w) { return !FA_DOUBLE && w->products.rounds; }

static void start_many(workspace *w) {
    packer *pack_queries = w->products.exact->pack_queries;
    for (int panel = 0; panel * PANEL_ROWS < w->row_count; panel++) {
        load_panel(w, panel);
        operand in_place;
        if (pack_queries)
            pack_queries(&in_place, by_rows(panel_queries(w, panel), PANEL_ROWS),
                         rows_in_panel(w, panel), (int)w->problem->features);
    }
    w->products.rounds = false;
    if (!FA_DOUBLE && w->products.widths) start_rounding(w);
}

// Keys are used in place if they can be. Rows that lie far apart may share a few cache sets, so
// those are packed too, once enough panels use them.
static packed keys_for_panels(workspace *w, int64_t first, int count) {
    const source *from = &w->now->source;
    const ptrdiff_t size = sizeof(real);
    int features = (int)w->problem->features;
    matrix k;
    bool usable = keys_in_place(&k, from, first, count) && k.type == REAL_TYPE &&
                  k.column == size && k.row % size == 0 && (uintptr_t)k.data % size == 0;
    if (rounds(w) && features % LANES) usable = false;  // rounding reads whole vectors
    if (usable && (k.row == features * size || w->row_count <= 2 * PANEL_ROWS))
        return by_rows((real *)k.data, k.row / size);
    packed keys = by_rows(w->keys, padded(features));
    pack_keys(keys, from, first, count);
    return keys;
}

// Values are used in place only if they are few, and nothing will rewrite them.
static packed values_for_panels(workspace *w, int64_t first, int count) {
    const source *from = &w->now->source;
    const ptrdiff_t size = sizeof(real);
    int features = (int)w->problem->value_features;
    bool few = (int64_t)count * features * size <= UNPACKED_VALUE_BYTES && features % LANES == 0;
    bool rewritten = w->careful || rounds(w) || w->products.exact->pack_values;
    matrix v;
    if (few && !rewritten && values_in_place(&v, from, first, count) && v.type == REAL_TYPE &&
        v.column == size && v.row == features * size && (uintptr_t)v.data % size == 0)
        return by_rows((real *)v.data, features);
    packed values = by_blocks(w->values, TILE_KEYS);
    pack_values(values, from, first, count);
    return values;
}

// For careful mode. Integers must refuse a block that was not finite, as they would without it.
static bool keep_values_finite(workspace *w, const tokens *o, int count) {
    bool found = false;
    for (int64_t key = o->first, stop; key < o->first + count; key = stop) {
        stop = fa_min(o->first + count, fa_round_up(key + 1, BLOCK_KEYS));
        packed block = from_key(o->values, key - o->first);
        if (!keep_finite(block, (int)(stop - key), (int)w->problem->value_features, 1)) continue;
        found = true;
        if (rounds(w)) w->products.values[block_number(key)].stage = REFUSED;
    }
    return found;
}

static void load_tokens(tokens *o, workspace *w, int64_t first, int count) {
    const fa_problem *p = w->problem;
    const fa_products *products = w->products.exact;
    o->first = first;
    o->keys = keys_for_panels(w, first, count);
    o->values = values_for_panels(w, first, count);
    if (rounds(w)) forget_blocks(&w->products);
    o->non_finite = w->careful && keep_values_finite(w, o, count);
    operand in_place;
    if (products->pack_keys) products->pack_keys(&in_place, o->keys, count, (int)p->features);
    if (products->pack_values)
        products->pack_values(&in_place, o->values, count, (int)p->value_features);
}

static void wish_for_keys(wish_list *wishes, const assignment *a, int64_t first, int64_t end) {
    wish_for_tokens(wishes, &a->source, first, fa_min(TILE_KEYS, end - first));
}

// During the last few tiles: the memory for this piece's results, and the next piece's first
// inputs.
static void wish_for_next_piece(workspace *w) {
    const fa_problem *p = w->problem;
    const assignment *a = w->next;
    if (a) {
        const fa_piece *piece = a->task.piece;
        int64_t first, end;
        fa_query_band(&a->sequence, piece->first_row / (p->heads / p->kv_heads), &first, &end);
        wish_for_keys(&w->wishes, a, fa_max(first, piece->first_key), a->sequence.live_keys);
        wish_for_rows(&w->wishes, &p->q, &a->sequence, a->task.kv_head, piece->first_row,
                      piece->rows, 0, p->features);
    }
    a = w->now;
    wish_for_rows(&w->wishes, &p->out, &a->sequence, a->task.kv_head, a->task.piece->first_row,
                  w->row_count, 0, p->value_features);
}

// The bias of the panel that follows, or of the first panel in the next tile.
static void wish_for_bias(workspace *w, int row, int64_t key, int64_t end) {
    if (row >= w->row_count) {
        row = 0;
        key += TILE_KEYS;
    }
    const assignment *a = w->now;
    if (key < end && w->problem->bias.row)
        wish_for_rows(&w->wishes, &w->problem->bias, &a->sequence, a->task.kv_head,
                      a->task.piece->first_row + row, fa_min(PANEL_ROWS, w->row_count - row), key,
                      fa_min(TILE_KEYS, end - key));
}

// About how many micro-kernels a tile takes.
INLINE int64_t micro_kernels(const workspace *w, int64_t keys) {
    return w->row_count * keys / (PANEL_ROWS * SCORE_ROWS) +
           w->row_count / VALUE_ROWS * fa_blocks(w->out_stride, BLOCK_COLUMNS);
}

// `only` is NULL, or says which panels to compute.
static void attend_panels(workspace *w, state s, int64_t first, int64_t end, const bool *only) {
    bool looked_ahead = !w->looks_ahead || only;
    int lasting = 0;  // wishes that outlive a tile, at the bottom of the stack
    walk path = walk_of(w, PANEL_ROWS, first, end, TILE_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        int64_t key = path.first;
        int64_t stop = path.end;
        lasting = (int)fa_min(lasting, w->wishes.count);
        w->wishes.count = lasting;
        if (!looked_ahead && end - key <= 4 * TILE_KEYS) {
            wish_for_next_piece(w);
            looked_ahead = true;
            lasting = w->wishes.count;
        }
        wish_for_keys(&w->wishes, w->now, next_key(&path), end);
        if (w->wishes.count)
            set_hurry(&w->wishes, lasting, fa_blocks(end - key, TILE_KEYS),
                      micro_kernels(w, stop - key));
        tokens o;
        o.keys.data = NULL;
        for (int row = 0, panel = 0; row < w->row_count; row += PANEL_ROWS, panel++) {
            if (only && !only[panel]) continue;
            tile rows = tile_of(w, row, rows_in_panel(w, panel), &w->bands[panel]);
            rows.rows_across = true;
            rows.stride = PANEL_ROWS;
            bool rounded = panel_rounds(w, rows.band);
            rows.is_exact = !rounded;
            tile t;
            for (int64_t from = key; open_part(&t, &rows, &from, stop);) {
                if (!o.keys.data) load_tokens(&o, w, key, (int)(stop - key));
                if (t.biased && w->problem->bias.data) wish_for_bias(w, row + PANEL_ROWS, key, end);
                if (rounded)
                    absorb_rounded_tile(w, panel_state(w, s, panel), panel, &t, &o);
                else
                    absorb_tile(w, panel_state(w, s, panel), panel, &t, &o);
            }
        }
    }
}

// Replaces the rows that rounding has moved too far. Their whole panels are computed again, so that
// a row's bits do not depend on which of its neighbours are replaced too.
static void redo_inexact_rows(workspace *w, state s, int64_t first, int64_t end) {
    product_space *space = &w->products;
    bool *redone = space->inexact_panels;
    bool any = false;
    for (int panel = 0; panel * PANEL_ROWS < w->row_count; panel++) {
        redone[panel] = w->started[panel] && panel_rounds(w, &w->bands[panel]) &&
                        mark_inexact_rows(w, s, panel);
        if (redone[panel]) w->started[panel] = false;
        any |= redone[panel];
    }
    if (!any) return;

    state exact = state_at(space->exact_state, w->row_count);
    clear_state(w, exact);
    space->rounds = false;
    attend_panels(w, exact, first, end, redone);
    space->rounds = true;
    for (int r = 0; r < w->row_count; r++) {
        if (!redone[r / PANEL_ROWS] || !space->inexact_rows[r]) continue;
        ptrdiff_t at = (ptrdiff_t)r * w->out_stride;
        s.max[r] = exact.max[r];
        s.sum[r] = exact.sum[r];
        memcpy(s.out + at, exact.out + at, (size_t)w->out_stride * sizeof(real));
    }
}

// `first` is even.
static void attend_many(workspace *w, state s, int64_t first, int64_t end) {
    if (rounds(w)) clear_errors(w);
    attend_panels(w, s, first, end, NULL);
    if (rounds(w)) redo_inexact_rows(w, s, first, end);
}

#endif
