// The interpreter works on a span of a tile: consecutive keys, for one vector of rows where rows
// lie across the lanes, and otherwise for one row. This reads a table's entries for a span.
#ifndef FASTATTN_KERNEL_PROGRAM_TABLES_H
#define FASTATTN_KERNEL_PROGRAM_TABLES_H

#include "kernel/common/tile.h"
#include "kernel/program/functions.h"

// The most vectors of a span: a dozen values then fit in the L1 cache.
enum { SPAN_VECTORS = 2048 / VECTOR_BYTES < 64 ? 2048 / VECTOR_BYTES : 64 };
enum { SPAN_SIZE = SPAN_VECTORS * LANES };

typedef struct {
    const tile *tile;
    int row, rows;  // counted in the tile, as the keys are
    int key, keys;
    int vectors;
    ptrdiff_t at, step;  // where its first vector lies in the tile, and how far the next one
} span;

// An instruction's vectors for a span. With a `step` of 0 they are all the same.
typedef struct {
    const real *data;
    ptrdiff_t step;
} value;

INLINE span span_at(const tile *t, int row, int key) {
    int keys = (int)fa_min(t->keys - key, t->rows_across ? SPAN_VECTORS : SPAN_SIZE);
    if (!t->rows_across)
        return (span){t, row, 1, key, keys, padded(keys) / LANES, row * t->stride + key, LANES};
    int rows = (int)fa_min(LANES, t->row_count - row);
    return (span){t, row, rows, key, keys, keys, key * t->stride + row, t->stride};
}

// The span after the last has a `row` past the tile's.
INLINE span next_span(const span *s) {
    bool ends_row = s->key + s->keys == s->tile->keys;
    return span_at(s->tile, ends_row ? s->row + s->rows : s->row, ends_row ? 0 : s->key + s->keys);
}

#define EACH_SPAN(s, t) \
    for (span s = span_at(t, 0, 0); (t)->keys && s.row < (t)->row_count; s = next_span(&s))

// Finds each row's entry for the span's first key. Lanes past the last row repeat it.
INLINE void find_entries(ptrdiff_t offsets[LANES], const fa_table_view *view, const span *s) {
    const tile *t = s->tile;
    ptrdiff_t corner =
        view->origin + t->sequence->number * view->entry + (t->first_key + s->key) * view->key;
    for (int r = 0; r < LANES; r++) {
        const fa_row *row = &t->rows[s->row + (r < s->rows ? r : s->rows - 1)];
        offsets[r] = corner + row->head * view->head + row->query * view->query;
    }
}

INLINE bool all_alike(const ptrdiff_t offsets[LANES]) {
    bool alike = true;
    for (int r = 1; r < LANES; r++) alike &= offsets[r] == offsets[0];
    return alike;
}

INLINE real real_at(const char *from) {
    real x;
    memcpy(&x, from, sizeof x);
    return x;
}

INLINE real integer_at(const char *from, int bytes) {
#define READ_INTEGER(type)          \
    if (bytes == sizeof(type)) {    \
        type x;                     \
        memcpy(&x, from, sizeof x); \
        return (real)x;             \
    }
    READ_INTEGER(int64_t)
    READ_INTEGER(int32_t) READ_INTEGER(int16_t) return (real) * (const int8_t *)from;
}

INLINE real entry_at(const fa_table_view *view, ptrdiff_t offset) {
    const char *from = view->data + offset;
    if (view->type == REAL_TYPE) return real_at(from);
    if (view->type == FA_INT64) return integer_at(from, view->integer_bytes);
    return gather(view->type, from, 0, 1)[0];
}

// Converts whole vectors of adjacent int64s by way of int32, which every instruction set converts.
// Returns how many it has done: none, if one is too large for that.
INLINE int load_small_integers(real *to, const char *from, int count) {
    int done = 0;
#if FA_DOUBLE
    (void)to, (void)from, (void)count;
#else
    signed_words lost = {0};
    for (; done + LANES <= count; done += LANES) {
        bits even = {0};
        UNROLLED(i, LANES) even[i] = 2 * (real_bits)i;
        vec first = load(from + done * sizeof(int64_t));
        vec second = load(from + done * sizeof(int64_t) + sizeof(vec));
        signed_words low = (signed_words)shuffled(first, second, even);
        signed_words high = (signed_words)shuffled(first, second, even + 1);
        lost |= high ^ (low >> 31);
        store(to + done, __builtin_convertvector(low, vec));
    }
    if (any_lane((bits)(lost != 0))) done = 0;
#endif
    return done;
}

// One row's entries, as adjacent `real`s that are padded to whole vectors.
static void load_row_entries(real *to, const fa_table_view *view, ptrdiff_t offset, int keys) {
    const fa_table_view v = *view;
    if (v.type != FA_INT64) {
        matrix from = {v.data + offset, v.type, 0, v.key, keys};
        pack(by_rows(to, 0), &from, NULL, 1);
        return;
    }
    store(to + padded(keys) - LANES, ZERO);
    bool adjacent = v.key == sizeof(int64_t) && v.integer_bytes == sizeof(int64_t);
    for (int key = adjacent ? load_small_integers(to, v.data + offset, keys) : 0; key < keys; key++)
        to[key] = integer_at(v.data + (offset + key * v.key), v.integer_bytes);
}

// A table with an entry for each pair comes from memory in short pieces, which the CPU does not
// foresee. So this asks for those of the next vector of rows.
INLINE void prefetch_below(const fa_table_view *view, const ptrdiff_t offsets[LANES], int keys) {
    if (view->key <= 0 || view->key > 8 || view->query <= 0) return;
    for (int r = 0; r < LANES; r++) {
        uintptr_t from = (uintptr_t)view->data + (uintptr_t)(offsets[r] + LANES * view->query);
        for (int byte = 0; byte < keys * view->key; byte += 64)
            __builtin_prefetch((const void *)(from + (uintptr_t)byte), 0, 2);
    }
}

// Whether each lane's row has at a key what the lane before it has at the key before.
INLINE bool is_diagonal(const fa_table_view *view, const ptrdiff_t offsets[LANES]) {
    bool diagonal = true;
    for (int r = 1; r < LANES; r++) diagonal &= offsets[r] == offsets[r - 1] - view->key;
    return diagonal;
}

// `to` has room for the span.
static value load_entries(real *to, const fa_table_view *view, const span *s) {
    ptrdiff_t offsets[LANES];
    find_entries(offsets, view, s);
    if (!view->key) {
        for (int r = 0; r < LANES; r++) to[r] = entry_at(view, offsets[r]);
        return (value){to, 0};
    }
    const int keys = s->keys;
    real row[SPAN_VECTORS + LANES];
    if (!s->tile->rows_across) {
        load_row_entries(to, view, offsets[0], keys);
    } else if (all_alike(offsets)) {
        load_row_entries(row, view, offsets[0], keys);
        for (int key = 0; key < keys; key++) store(to + key * LANES, splat(row[key]));
    } else if (is_diagonal(view, offsets)) {
        // The vectors overlap, in the last row's entries once those are stretched and reversed.
        int count = keys + LANES - 1;
        load_row_entries(row, view, offsets[LANES - 1], count);
        for (int i = 0; i < count; i++) to[i] = row[count - 1 - i];
        return (value){to + keys - 1, -1};
    } else if (view->type != FA_INT64) {
        prefetch_below(view, offsets, keys);
        matrix from = {view->data, view->type, 0, view->key, keys};
        pack_transposed(to, LANES, &from, offsets, LANES, 1);
    } else {
        prefetch_below(view, offsets, keys);
        real rows[LANES][SPAN_VECTORS];
        for (int r = 0; r < LANES; r++) load_row_entries(rows[r], view, offsets[r], keys);
        for (int key = 0; key < keys; key += LANES) {
            vec block[LANES];
            UNROLLED(r, LANES) block[r] = load(rows[r] + key);
            store_transposed(to + key * LANES, LANES, block, 1);
        }
    }
    return (value){to, LANES};
}

typedef int32_t slot_numbers __attribute__((vector_size(LANES * sizeof(int32_t))));

// Whatever `slots` holds, NaN too, each of these is one that the table has.
INLINE void find_slots(int32_t *to, value slots, const fa_table *table, int vectors) {
    vec last = splat((real)(table->slots - 1));
    for (int n = 0; n < vectors; n++, slots.data += slots.step) {
        vec x = load(slots.data);
        slot_numbers found = __builtin_convertvector(minimum(last, IF(x > ZERO, x)), slot_numbers);
        memcpy(to + n * LANES, &found, sizeof found);
    }
}

static value gather_entries(real *to, const fa_table *table, value index, const span *s) {
    const fa_table_view view = table->values;
    FA_ASSERT(view.type == REAL_TYPE);
    ptrdiff_t offsets[LANES];
    int32_t slots[SPAN_SIZE];
    find_entries(offsets, &view, s);
    find_slots(slots, index, table, s->vectors);
    const int keys = s->keys;
    if (!s->tile->rows_across) {
        store(to + padded(keys) - LANES, ZERO);
        for (int key = 0; key < keys; key++)
            to[key] = real_at(view.data + (offsets[0] + key * view.key + slots[key] * view.slot));
        return (value){to, LANES};
    }
    for (int r = 0; r < LANES; r++) {
        const char *from = view.data + offsets[r];
        _Pragma("GCC unroll 4") for (int key = 0; key < keys; key++) to[key * LANES + r] =
            real_at(from + (key * view.key + slots[key * LANES + r] * view.slot));
    }
    return (value){to, LANES};
}

#endif
