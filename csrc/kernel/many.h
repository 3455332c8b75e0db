// The many-query kernel. Rows lie across the lanes of a score tile, so maxima and sums need no
// horizontal step, and all the rows of a piece share each tile of keys and values.
#ifndef FASTATTN_KERNEL_MANY_H
#define FASTATTN_KERNEL_MANY_H

#include "pairs.h"
#include "state.h"

static void start_many(workspace *w) {
    const fa_problem *p = w->problem;
    for (int first = 0; first < w->row_count; first += PANEL_ROWS) {
        int count = (int)fa_min(PANEL_ROWS, w->row_count - first);
        ptrdiff_t offsets[PANEL_ROWS];
        find_rows(offsets, &p->q, w->rows + first, count);
        matrix q = queries_of(&p->q, &w->now->sequence, p->features);
        if (HAS_PAIRS && w->products.pairs) q = as_words(q, offsets, padded(count), w->keys);
        real *panel = w->queries + first / PANEL_ROWS * panel_size(p->features);
        pack_transposed(panel, PANEL_ROWS, &q, offsets, count,
                        w->products.pairs ? 1 : early_scale(p));
    }
}

// Turns a panel's scores into weights, and finds the decay of what came before them.
OUTLINE void weigh_panel(const tile *t, real *row_max, real *row_sum, real *decay) {
    for (int r = 0; r < t->row_count; r += LANES) {
        vec max = largest(t->scores + r, PANEL_ROWS, t->keys, load(row_max + r));
        store(decay + r, exp_neg(load(row_max + r) - max)), store(row_max + r, max);
        vec sum = exponentiate(t->scores + r, PANEL_ROWS, t->keys, max);
        store(row_sum + r, fmadd(load(row_sum + r), load(decay + r), sum));
    }
}

OUTLINE void multiply_values(const product *p, wish_list *wishes) {
    multiply_values_as(false, PANEL_ROWS, *p, wishes);
}

// A tile's keys and values, ready for the products.
typedef struct {
    int64_t first;
    const real *keys;
    ptrdiff_t key_stride;
    int depth;
    packed values;
    bool non_finite;
} operands;

// Keys are used in place if they can be. Rows that lie far apart may share a few cache sets, so
// those are packed too, once enough panels use them.
static operands load_operands(workspace *w, int64_t first, int count) {
    const source *from = &w->now->source;
    int features = (int)w->problem->features;
    int value_features = (int)w->problem->value_features;
    operands o = {first, w->keys, padded(features), features, by_blocks(w->values, TILE_KEYS),
                  false};
    ptrdiff_t size = sizeof(real);
    matrix k;
    bool in_place = keys_in_place(&k, from, first, count);
    if (HAS_PAIRS && w->products.pairs) {
        k = as_words(k, NULL, count, w->keys);
        o.key_stride = padded(k.columns);
        o.depth = k.columns;
    }
    bool usable = in_place && k.type == REAL_TYPE && k.column == size && k.row % size == 0 &&
                  (uintptr_t)k.data % size == 0;
    if (usable && (k.row == k.columns * size || w->row_count <= 2 * PANEL_ROWS)) {
        o.keys = (const real *)k.data;
        o.key_stride = k.row / size;
    } else if (in_place) {
        pack(by_rows(w->keys, o.key_stride), &k, NULL, count);
    } else {
        pack_keys(by_rows(w->keys, o.key_stride), from, first, count);
    }
    pack_values(o.values, from, first, count);
    o.non_finite = w->careful && keep_finite(o.values, count, value_features, 1);
    if (HAS_PAIRS && w->products.pairs) pair_rows(o.values, count, value_features);
    return o;
}

static void absorb_tile(workspace *w, state s, int panel, const tile *t, const operands *o) {
    const fa_problem *p = w->problem;
    int skipped = (int)(t->first_key - o->first), first_row = panel * PANEL_ROWS;
    product scores = {.a = o->keys + skipped * o->key_stride,
                      .a_row = o->key_stride,
                      .b = (const char *)(w->queries + panel * panel_size(p->features)),
                      .c = t->scores,
                      .c_row = PANEL_ROWS,
                      .rows = t->keys,
                      .vectors = padded(t->row_count) / LANES,
                      .depth = o->depth};
    if (HAS_PAIRS && w->products.pairs)
        multiply_score_pairs(&scores, *t, early_scale(p), &w->wishes);
    else
        multiply_scores(&scores, &w->wishes);
    adjust_scores(t);
    if (o->non_finite) remember_scores(t);

    real decay[PANEL_ROWS];
    weigh_panel(t, s.max + first_row, s.sum + first_row, decay);
    if (p->dropout) drop(t, t->scores);

    product values = {.a = t->scores,
                      .c = s.out + (ptrdiff_t)first_row * w->out_stride,
                      .c_row = w->out_stride,
                      .rows = t->row_count,
                      .depth = t->keys,
                      .add = w->started[panel],
                      .decay = decay};
    if (HAS_PAIRS && w->products.pairs) {
        pair_rows(by_rows(t->scores, PANEL_ROWS), t->keys, t->row_count);
        values = with_blocks(values, o->values, skipped / 2, w->out_stride);
        values.depth = (t->keys + 1) / 2;
        multiply_value_pairs(&values, &w->wishes);
    } else {
        values = with_blocks(values, o->values, skipped, w->out_stride);
        multiply_values(&values, &w->wishes);
    }
    w->started[panel] = true;
    if (o->non_finite) add_non_finite(w, t, values.c);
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
    if (row >= w->row_count) row = 0, key += TILE_KEYS;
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

// `first` is even.
static void attend_many(workspace *w, state s, int64_t first, int64_t end) {
    bool looked_ahead = !w->looks_ahead;
    int lasting = 0;  // wishes that outlive a tile, at the bottom of the stack
    walk path = walk_of(w, PANEL_ROWS, first, end, TILE_KEYS);
    while (advance(&path) && !fa_cancelled(w->worker)) {
        int64_t key = path.first;
        int64_t stop = path.end;
        w->wishes.count = lasting = (int)fa_min(lasting, w->wishes.count);
        if (!looked_ahead && end - key <= 4 * TILE_KEYS) {
            wish_for_next_piece(w);
            looked_ahead = true, lasting = w->wishes.count;
        }
        wish_for_keys(&w->wishes, w->now, next_key(&path), end);
        if (w->wishes.count)
            set_hurry(&w->wishes, lasting, fa_blocks(end - key, TILE_KEYS),
                      micro_kernels(w, stop - key));
        operands o = {0};
        for (int row = 0, panel = 0; row < w->row_count; row += PANEL_ROWS, panel++) {
            tile t = tile_of(w, row, (int)fa_min(PANEL_ROWS, w->row_count - row), &w->bands[panel]);
            t.rows_across = true, t.stride = PANEL_ROWS;
            if (!open_tile(&t, key, stop)) continue;
            if (!o.keys) o = load_operands(w, key, (int)(stop - key));
            if (w->problem->bias.data) wish_for_bias(w, row + PANEL_ROWS, key, end);
            absorb_tile(w, s, panel, &t, &o);
        }
    }
}

#endif
