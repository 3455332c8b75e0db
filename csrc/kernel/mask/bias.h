// Fills a tile's `bias`, from an array or from the parts of a structured bias, and folds in the
// holes of array masks. All of these may overwrite the tile's `spare`.
//
// A filled bias has left the L1 cache by the time the scores are made. So where nothing else needs
// a structured one, it is "late": the same code adds it straight to the scores.
#ifndef FASTATTN_KERNEL_MASK_BIAS_H
#define FASTATTN_KERNEL_MASK_BIAS_H

#include "kernel/common/tile.h"

// The bias of one row, with room to be stretched over a panel's queries, and for a
// vector that starts at its last key.
typedef real key_values[MOST_TILE_KEYS + MOST_TILE_ROWS + LANES];

// Reads `count` columns of an array [head][query][column], in the tile's layout.
static void load_columns(real *to, const tile *t, const fa_array *array, int64_t first, int count) {
    ptrdiff_t offsets[MOST_TILE_ROWS];
    find_rows(offsets, array, t->rows, t->row_count);
    matrix from = queries_of(array, t->sequence, count);
    from.data += first * array->column;
    const fa_problem *p = t->sequence->problem;
    if (!t->rows_across) {
        pack(by_rows(to, t->stride), &from, offsets, t->row_count);
    } else if (array->row || (array->head && p->heads > p->kv_heads)) {
        pack_transposed(to, t->stride, &from, offsets, t->row_count, 1);
    } else {
        key_values shared;
        pack(by_rows(shared, 0), &from, offsets, 1);
        tile part = *t;
        part.keys = count;
        EACH_VECTOR(part) store(to + at, splat(shared[outer]));
    }
}

// Stores one vector of the bias, or `adds` it to the scores. Only -inf hides, and it hides a NaN
// too.
INLINE void put_bias(bool adds, tile t, ptrdiff_t at, vec bias) {
    if (!adds) {
        store(t.bias + at, bias);
        return;
    }
    vec sum = maximum(splat(-REAL_MAX), load(t.scores + at) + bias);
    store(t.scores + at, WHERE(bias == splat(-INFINITY), bias, sum));
}

#define NOTHING splat((real) - 0.0)  // a term that the compiler may leave out

// The same for `count` keys from `key` on, of the vector of rows at `lane`. The bias of the i-th is
// the vector at from[i * step], plus `term`.
INLINE void put_keys(bool adds, tile t, int key, int count, int lane, const real *from,
                     ptrdiff_t step, vec term) {
    ptrdiff_t at = key * t.stride + lane;
    for (; count >= CHAINS; count -= CHAINS, from += CHAINS * step, at += CHAINS * t.stride)
        UNROLLED(i, CHAINS) put_bias(adds, t, at + i * t.stride, term + load(from + i * step));
    for (; count; count--, from += step, at += t.stride) put_bias(adds, t, at, term + load(from));
}

INLINE void fill_row(real *to, int count, real value) {
    for (int i = 0; i < count; i += LANES) store(to + i, splat(value));
}

// The place in a relative table of the tile's first key, for one row, before clipping.
INLINE int64_t table_place(const tile *t, const fa_row *row) {
    const int64_t far = INT64_C(1) << 61;  // beyond any table, and safe to add to
    int64_t position = fa_clamp(t->sequence->offset, -far, far) + row->query;
    return t->first_key - position + t->sequence->problem->structure->widths[0] / 2;
}

// The tile's keys for one row, by where they fall in a relative table.
//
//   0             low                        high            keys
//   | first entry | the entries from `place` | last entry    |
typedef struct {
    int low, high;
    int64_t place;
} table_span;

INLINE table_span span_in_table(const tile *t, const fa_row *row) {
    int64_t place = table_place(t, row);
    int low = (int)fa_clamp(-place, 0, t->keys);
    int high = (int)fa_clamp(t->sequence->problem->structure->widths[0] - place, low, t->keys);
    return (table_span){low, high, place + low};
}

// The entry of a relative table that serves the whole tile, as one does far from the diagonal. Or
// -1.
static int64_t sole_table_entry(const tile *t) {
    int64_t last = t->sequence->problem->structure->widths[0] - 1;
    bool before = true;
    bool after = true;
    for (int r = 0; r < t->row_count; r++) {
        int64_t place = table_place(t, &t->rows[r]);
        before &= place + t->keys <= 1;
        after &= place >= last;
    }
    return before ? 0 : after ? last : -1;
}

static void load_relative_row(real *to, const tile *t, const fa_row *row) {
    const fa_structure *bias = t->sequence->problem->structure;
    const fa_array *table = &bias->parts[0];
    const char *entries = fa_by_query(table, t->sequence) + row->head * table->head;
    table_span span = span_in_table(t, row);
    if (span.low) fill_row(to, span.low, read_one(table, entries));
    if (span.low < span.high) {
        matrix inside = {entries + span.place * table->column, table->type, 0, table->column,
                         span.high - span.low};
        pack(by_rows(to + span.low, 0), &inside, NULL, 1);
    }
    if (span.high < t->keys)
        fill_row(to + span.high, t->keys - span.high,
                 read_one(table, entries + (bias->widths[0] - 1) * table->column));
}

// With one head, row r has at key j what row r + 1 has at key j + 1. So each key's bias is a part
// of one strip: the last row's values, stretched to serve the first row, and reversed.
INLINE void put_diagonals(bool adds, const tile *shape) {
    const tile t = *shape;
    tile stretched = t;
    stretched.keys += t.row_count - 1;
    key_values values, strip;
    load_relative_row(values, &stretched, &t.rows[t.row_count - 1]);
    for (int i = 0; i < stretched.keys; i++) strip[i] = values[stretched.keys - 1 - i];
    store(strip + stretched.keys, splat(0));
    for (int lane = 0; lane < t.row_count; lane += LANES)
        put_keys(adds, t, 0, t.keys, lane, strip + t.keys - 1 + lane, -1, NOTHING);
}

// Puts the whole tile, if it has rows across and needs no transpose.
INLINE bool put_relative(bool adds, const tile *shape) {
    const tile t = *shape;
    const fa_problem *p = t.sequence->problem;
    const fa_array *table = &p->structure->parts[0];
    int64_t sole = sole_table_entry(shape);
    if (sole < 0) {
        if (p->heads == p->kv_heads) put_diagonals(adds, shape);
        return p->heads == p->kv_heads;
    }
    const char *entries = fa_by_query(table, t.sequence) + sole * table->column;
    row_values values;
    for (int r = 0; r < padded(t.row_count); r++)
        values[r] = read_one(table, entries + tile_row(t, r)->head * table->head);
    for (int lane = 0; lane < t.row_count; lane += LANES)
        put_keys(adds, t, 0, t.keys, lane, values + lane, 0, NOTHING);
    return true;
}

static void load_relative(const tile *shape) {
    const tile t = *shape;
    const fa_array *table = &t.sequence->problem->structure->parts[0];
    if (!t.rows_across) {
        for (int r = 0; r < t.row_count; r++) {
            key_values values;
            load_relative_row(values, shape, &t.rows[r]);
            memcpy(t.bias + r * t.stride, values, sizeof(real) * (size_t)padded(t.keys));
        }
        return;
    }
    if (put_relative(false, shape)) return;
    // The rows of one head see the same entries, each a step later than the next query does. So
    // they share a strip of `spare`, loaded for the last query and stretched to serve the first.
    int64_t group = t.sequence->problem->heads / t.sequence->problem->kv_heads;
    int heads = table->head ? (int)fa_min(group, t.row_count) : 1;
    ptrdiff_t offsets[MOST_TILE_ROWS];
    ptrdiff_t used = 0;
    for (int head = 0; head < heads; head++) {
        const fa_row *last = &t.rows[head + (t.row_count - 1 - head) / heads * heads];
        tile stretched = t;
        stretched.keys += (int)(last->query - t.rows[head].query);
        key_values values;
        load_relative_row(values, &stretched, last);
        memcpy(t.spare + used, values, sizeof(real) * (size_t)stretched.keys);
        for (int r = head; r < t.row_count; r += heads)
            offsets[r] = (used + last->query - t.rows[r].query) * (ptrdiff_t)sizeof(real);
        used += stretched.keys;
    }
    for (int r = t.row_count; r < padded(t.row_count); r++) offsets[r] = offsets[r - 1];
    matrix strips = {(const char *)t.spare, REAL_TYPE, 0, sizeof(real), t.keys};
    pack_transposed(t.bias, t.stride, &strips, offsets, t.row_count, 1);
}

// The part of a tile that lies in one row of a grid: `count` keys, from its key number `key` on.
typedef struct {
    int key, count;
    int64_t row, column;
} grid_span;

// The first span is at key 0, and the one after the last has no keys.
INLINE grid_span span_in_grid(const tile *t, int key) {
    int64_t columns = t->sequence->problem->structure->widths[1];
    int64_t column = (t->first_key + key) % columns;
    int count = (int)fa_min(columns - column, t->keys - key);
    return (grid_span){key, count, (t->first_key + key) / columns, column};
}

#define EACH_GRID_SPAN(t)                                 \
    for (grid_span span = span_in_grid(t, 0); span.count; \
         span = span_in_grid(t, span.key + span.count))

// Two finite terms have a finite sum, so that they hide no key.
INLINE vec add_terms(vec a, vec b) {
    vec clamped = minimum(splat(REAL_MAX), maximum(splat(-REAL_MAX), a + b));
    return blend(is_finite(a) & is_finite(b), clamped, a + b);
}

static void load_grid_row(real *to, const tile *t, const fa_row *row) {
    const fa_array *by_row = &t->sequence->problem->structure->parts[0];
    const fa_array *by_column = by_row + 1;
    const char *row_terms = fa_by_query(by_row, t->sequence) + fa_row_offset(by_row, row);
    const char *column_terms = fa_by_query(by_column, t->sequence) + fa_row_offset(by_column, row);
    key_values values;
    EACH_GRID_SPAN(t) {
        matrix from = {column_terms + span.column * by_column->column, by_column->type, 0,
                       by_column->column, span.count};
        real *at = values + span.key;
        pack(by_rows(at, 0), &from, NULL, 1);
        vec term = splat(read_one(by_row, row_terms + span.row * by_row->column));
        for (int i = 0; i < span.count; i += LANES) store(at + i, add_terms(term, load(at + i)));
    }
    memcpy(to, values, sizeof(real) * (size_t)padded(t->keys));
}

// The bias of a span is terms[row] + from[key][row].
INLINE void put_span(bool adds, tile t, grid_span span, const real *from, const real *terms) {
    const real harmless = REAL_MAX * (FA_DOUBLE ? DBL_EPSILON : FLT_EPSILON) / 8;
    for (int lane = 0; lane < t.row_count; lane += LANES) {
        vec term = load(terms + lane);
        if (!any_lane((bits)(absolute(term) > splat(harmless)))) {
            put_keys(adds, t, span.key, span.count, lane, from + lane, t.stride, term);
            continue;
        }
        for (ptrdiff_t at = lane; at < span.count * t.stride; at += t.stride)
            put_bias(adds, t, span.key * t.stride + at, add_terms(term, load(from + at)));
    }
}

// For a tile with rows across.
INLINE void put_grid(bool adds, const tile *t) {
    const fa_structure *bias = t->sequence->problem->structure;
    bool repeats = bias->widths[1] <= t->keys;  // then all the columns are loaded, once
    if (repeats) load_columns(t->spare, t, &bias->parts[1], 0, (int)bias->widths[1]);

    // The terms of a vector's worth of the grid's rows, which is what a transpose takes.
    real terms[LANES * MOST_TILE_ROWS];
    int count = (int)fa_min(LANES, bias->widths[0]);
    int64_t first_row = -LANES;
    EACH_GRID_SPAN(t) {
        if (span.row >= first_row + count) {
            first_row = fa_min(span.row, bias->widths[0] - count);
            load_columns(terms, t, &bias->parts[0], first_row, count);
        }
        if (!repeats) load_columns(t->spare, t, &bias->parts[1], span.column, span.count);
        put_span(adds, *t, span, t->spare + (repeats ? span.column : 0) * t->stride,
                 terms + (span.row - first_row) * t->stride);
    }
}

static void load_grid(const tile *t) {
    if (t->rows_across) put_grid(false, t);
    for (int r = 0; !t->rows_across && r < t->row_count; r++)
        load_grid_row(t->bias + r * t->stride, t, &t->rows[r]);
}

// A table that ends in -inf is a window. Its tiles are filled, so that hidden ones are skipped.
INLINE bool may_be_late(const tile *t) {
    const fa_problem *p = t->sequence->problem;
    if (!t->is_exact || fa_bias_kind_of(p) != FA_RELATIVE_BIAS)
        return t->is_exact && fa_bias_kind_of(p) == FA_GRID_BIAS;
    const fa_array *table = &p->structure->parts[0];
    int64_t place = fa_clamp(table_place(t, t->rows), 0, p->structure->widths[0] - 1);
    const char *entries = fa_by_query(table, t->sequence) + t->rows->head * table->head;
    return read_one(table, entries + place * table->column) != -INFINITY;
}

OUTLINE void add_late_bias(const tile *shape) {
    FA_ASSERT(shape->rows_across && shape->keys <= MOST_TILE_KEYS);
    if (fa_bias_kind_of(shape->sequence->problem) == FA_GRID_BIAS) {
        put_grid(true, shape);
    } else if (!put_relative(true, shape)) {
        load_relative(shape);
        const tile t = *shape;
        EACH_VECTOR(t) put_bias(true, t, at, load(t.bias + at));
    }
}

// Sets `biased` if there is a bias of any kind.
INLINE void load_bias(tile *t) {
    FA_ASSERT(t->keys <= MOST_TILE_KEYS);
    FA_ASSERT(!t->rows_across || t->stride <= MOST_TILE_ROWS);
    const fa_problem *p = t->sequence->problem;
    fa_bias_kind kind = fa_bias_kind_of(p);
    t->biased = kind || p->bias.data;
    if (kind == FA_RELATIVE_BIAS) load_relative(t);
    if (kind == FA_GRID_BIAS) load_grid(t);
    if (p->bias.data) load_columns(t->bias, t, &p->bias, t->first_key, t->keys);
}

// Makes one vector of the bias -inf in the `hidden` lanes. Without a bias, the others become 0.
INLINE void hide_in_bias(tile t, ptrdiff_t at, bits hidden) {
    store(t.bias + at, blend(hidden, splat(-INFINITY), t.biased ? load(t.bias + at) : splat(0)));
}

static void fold_mask(tile *result, const fa_array *mask) {
    const tile t = *result;
    load_columns(t.spare, result, mask, t.first_key, t.keys);
    EACH_VECTOR(t) hide_in_bias(t, at, (bits)(load(t.spare + at) == splat(0)));
    result->biased = true;
}

static bool bias_hides_all(const tile *shape) {
    const tile t = *shape;
    if (t.bias[0] != -INFINITY) return false;
    for (int lane = 0; lane < tile_lanes(t); lane += LANES) {
        bits visible = {0};
        for (int outer = 0; outer < tile_height(t); outer++)
            visible |= (bits)(load(t.bias + outer * t.stride + lane) != splat(-INFINITY));
        if (any_lane(visible & (bits)(lane_numbers() < splat((real)(tile_lanes(t) - lane)))))
            return false;
    }
    return true;
}

#endif
