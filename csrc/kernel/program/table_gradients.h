// Adds the gradients of a span's entries to their table, in an order that no thread changes.
//
// A gradient with a query axis is added to directly, since the reduction is ordered row by row. So
// is one with a key axis that no other unit shares, since one task owns those keys. Any other is
// summed in scratch, and added when the task ends.
#ifndef FASTATTN_KERNEL_PROGRAM_TABLE_GRADIENTS_H
#define FASTATTN_KERNEL_PROGRAM_TABLE_GRADIENTS_H

#include "kernel/backward/sums.h"
#include "kernel/common/arena.h"
#include "kernel/program/tables.h"

typedef struct {
    fa_table_view target;   // where spans add: the gradient itself, or `sums`
    double *sums;           // NULL, or [head][place][slot], which are zeros between tasks
    int64_t heads, places;  // a place is a key or a distance, counted from the task's first
} table_gradient;

// `most_keys` is the most that a task has.
static table_gradient lay_out_table_gradient(arena *a, const fa_problem *p, const fa_table *table,
                                             int64_t most_keys) {
    const fa_table_view *to = &table->gradient;
    table_gradient g = {.target = *to};
    bool has_rows = to->query && !table->by_distance;
    bool has_own_keys = to->key && !table->by_distance && !fa_units_share_a_table(p, table);
    if (!to->data || has_rows || has_own_keys || !most_keys) return g;

    g.heads = to->head ? p->heads / p->kv_heads : 1;
    g.places = !to->key ? 1 : table->by_distance ? most_keys + p->queries - 1 : most_keys;
    size_t count = (size_t)(g.heads * g.places * table->slots);
    g.sums = TAKE(a, double, count);
    if (g.sums) memset(g.sums, 0, count * sizeof(double));
    ptrdiff_t place = table->slots * (ptrdiff_t)sizeof(double);
    g.target = (fa_table_view){.data = (char *)g.sums, .type = FA_FLOAT64, .slot = sizeof(double)};
    g.target.head = to->head ? g.places * place : 0;
    g.target.key = to->key ? place : 0;
    g.target.query = table->by_distance ? -g.target.key : 0;
    return g;
}

static void start_table_gradient(table_gradient *g, const fa_sequence *s, int64_t kv_head,
                                 int64_t first_key) {
    if (!g->sums) return;
    fa_table_view *to = &g->target;
    to->origin = -(kv_head * g->heads * to->head + first_key * to->key);
    to->origin -= (s->queries - 1) * to->query;
}

// Adds a task's sums to the gradient, and clears them.
static void flush_table_gradient(table_gradient *g, const fa_table *table, const fa_sequence *s,
                                 int64_t kv_head, int64_t first_key, int64_t keys) {
    if (!g->sums) return;
    const fa_table_view *to = &table->gradient;
    int64_t places = !to->key ? 1 : table->by_distance ? keys + s->queries - 1 : keys;
    for (int64_t head = 0; head < g->heads; head++) {
        ptrdiff_t at = to->origin + s->number * to->entry + (kv_head * g->heads + head) * to->head +
                       (s->queries - 1) * to->query + first_key * to->key;
        double *sum = g->sums + head * g->places * table->slots;
        for (int64_t place = 0; place < places; place++, at += to->key)
            for (int64_t slot = 0; slot < table->slots; slot++, sum++) {
                add_number(to->type, to->data + (at + slot * to->slot), *sum);
                *sum = 0;
            }
    }
}

// `d` has the span's vectors, with rows across, and zeros at pairs that are not kept.
static void add_to_entries(const fa_table_view *view, const real *d, const span *s) {
    const fa_table_view to = *view;
    ptrdiff_t offsets[LANES];
    find_entries(offsets, &to, s);
    if (!to.key) {
        vec sums[2] = {ZERO, ZERO};
        for (int key = 0; key < s->keys; key++) {
            vec sum = sums[0] + load(d + key * LANES);
            sums[0] = sums[1];
            sums[1] = sum;
        }
        vec total = sums[0] + sums[1];
        for (int r = 0; r < s->rows; r++) add_number(to.type, to.data + offsets[r], total[r]);
        return;
    }
    bool alike = all_alike(offsets);
    real rows[LANES][SPAN_VECTORS];
    for (int key = 0; key < s->keys; key += LANES) {
        vec block[LANES];
        UNROLLED(i, LANES) block[i] = key + i < s->keys ? load(d + (key + i) * LANES) : ZERO;
        if (alike) {
            store(rows[0] + key, sum_each(block));
            continue;
        }
        transpose(block);
        UNROLLED(r, LANES) store(rows[r] + key, block[r]);
    }
    for (int r = 0; r < (alike ? 1 : s->rows); r++)
        add_row(to.type, to.data + offsets[r], to.key, rows[r], s->keys, 1);
}

INLINE void scatter_as(fa_type type, fa_table_view to, const ptrdiff_t *offsets,
                       const int32_t *slots, const real *d, int rows, int keys) {
    for (int key = 0; key < keys; key++, slots += LANES, d += LANES)
        for (int r = 0; r < rows; r++)
            add_number(type, to.data + (offsets[r] + key * to.key + slots[r] * to.slot), d[r]);
}

// The same for a gather.
static void add_to_slots(const fa_table_view *to, const fa_table *table, value index, const real *d,
                         const span *s) {
    ptrdiff_t offsets[LANES];
    int32_t slots[SPAN_SIZE];
    find_entries(offsets, to, s);
    find_slots(slots, index, table, s->vectors);
    if (to->type == REAL_TYPE)
        scatter_as(REAL_TYPE, *to, offsets, slots, d, s->rows, s->keys);
    else
        scatter_as(FA_FLOAT64, *to, offsets, slots, d, s->rows, s->keys);
}

#endif
