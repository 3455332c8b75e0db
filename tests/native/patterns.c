// Which keys each query sees, drawn at the scale of vectors, panels, tiles and pages. Holes that
// are drawn one by one never hide a whole tile, and so miss the code that skips or trims tiles.
#include "harness.h"

// A size that some kernel works in, or now and then one off. It is at most `limit`, or 1.
int64_t tile_scale(int64_t limit) {
    static const int64_t sizes[] = {1, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256};
    int64_t last = sizeof sizes / sizeof *sizes - 1;
    while (last && sizes[last] >= limit) last--;
    int64_t which = between(one_in(4) ? 0 : last / 2, last);
    return sizes[which] + (which && one_in(4) ? between(-1, 1) : 0);
}

int64_t any_edge(int64_t limit) {
    if (one_in(3)) return between(0, limit);
    int64_t step = tile_scale(limit);
    int64_t edge = step * between(0, limit / step + 1);
    edge += between(-1, 1);
    return edge < 0 ? 0 : edge < limit ? edge : limit;
}

static figure random_figure(int64_t rows, int64_t keys) {
    figure f = {.kind = (figure_kind)between(0, FIGURE_KINDS - 1)};
    f.height = tile_scale(rows);
    f.width = tile_scale(keys);
    f.row = f.kind == CORNER || one_in(3) ? any_edge(rows) : 0;
    f.key = f.kind == CORNER || one_in(3) ? any_edge(keys) : 0;
    f.count = between(2, 4);
    f.salt = random_bits();
    f.inverted = one_in(4);
    f.adds = one_in(2);
    return f;
}

pattern random_pattern(int64_t rows, int64_t keys) {
    pattern p = {.count = (int)between(1, MOST_FIGURES)};
    for (int i = 0; i < p.count; i++) p.figures[i] = random_figure(rows, keys);
    p.leading_keys = one_in(2) ? between(1, 4) : 0;
    if (one_in(2)) {
        p.gap_first = any_edge(keys / 3);
        p.gap_end = keys - any_edge(keys / 3);
    }
    p.late_row = one_in(3) ? rows : between(0, rows);
    p.late_key = keys - 1 - any_edge(keys / 4);
    p.speckled = one_in(6);
    p.varies = one_in(2);
    return p;
}

static uint64_t hash(uint64_t salt, int64_t row, int64_t key) {
    return split_mix(split_mix(salt + (uint64_t)row) + (uint64_t)key);
}

static bool in_figure(const figure *f, int64_t plane, int64_t row, int64_t key) {
    int64_t down = (row + f->row) / f->height + plane, across = (key + f->key) / f->width;
    switch (f->kind) {
        case BLOCKS:
            return hash(f->salt, down, across) % (uint64_t)f->count == 0;
        case KEY_STRIPES:
            return (across + plane) % f->count == 0;
        case ROW_STRIPES:
            return down % f->count != 0;
        case RAGGED_ROWS:
            return across <= (int64_t)(hash(f->salt, down, 0) % 4);
        case STAIRCASE:
            return across <= down;
        case DIAGONAL_BLOCKS:
            return across == down;
        case BAND:
            return key - row >= f->key && key - row < f->key + f->count * f->width;
        default:
            return row >= f->row && key >= f->key;
    }
}

bool pattern_keeps(const pattern *p, int64_t plane, int64_t row, int64_t key) {
    bool kept = false;
    for (const figure *f = p->figures; f < p->figures + p->count; f++) {
        bool inside = in_figure(f, p->varies ? plane % 3 : 0, row, key) != f->inverted;
        kept = f == p->figures || f->adds ? kept || inside : kept && inside;
    }
    if (p->speckled && hash(p->figures[0].salt, key, row) % 4 == 0) kept = false;
    if (key >= p->gap_first && key < p->gap_end) kept = false;
    return kept || key < p->leading_keys || (row >= p->late_row && key >= p->late_key);
}

fa_array with_pattern(fa_array array, shape s, double hidden) {
    pattern p = random_pattern(s.rows, s.columns);
    EACH_ELEMENT(s) {
        if (!pattern_keeps(&p, entry + head, row, column))
            put(array.type, element(&array, &s.batch, entry, head, row, column), hidden);
    }
    return array;
}
