// Random Masks and structured biases, and what they stand for.
#include <math.h>
#include <string.h>

#include "harness.h"

enum { MOST_ROWS = 12, MOST_RUNS = 9 };

static fa_structure *structure_of(fa_problem *p) {
    if (!p->structure) p->structure = test_memory(sizeof(fa_structure));
    return (fa_structure *)p->structure;
}

// Appends the words of one row, and returns its count. It may reach past the keys.
static int32_t add_row(int32_t *words, int64_t *used, int64_t keys) {
    if (one_in(3)) {
        int32_t count = (int32_t)between(1, keys / 32 + 1);
        bool sparse = one_in(2);
        for (int i = 0; i < count; i++)
            words[(*used)++] = (int32_t)(sparse && !one_in(4) ? 0 : random_bits());
        return -count;
    }
    int32_t count = (int32_t)between(0, one_in(2) ? 2 : MOST_RUNS);
    int64_t longest = one_in(3) ? 4 : 1 + keys / (count + 1);
    int64_t edge = -1;
    for (int i = 0; i < 2 * count; i++) {
        edge += between(1, i % 2 ? longest : 1 + keys / (count + 1));
        words[(*used)++] = (int32_t)edge;
    }
    return count;
}

static void put_entry(const fa_array *entries, char *at, const int32_t fields[3]) {
    for (int i = 0; i < 3; i++) memcpy(at + i * entries->column, &fields[i], sizeof *fields);
}

// Keeps no more than the words in use, so that a sanitizer guards their end.
static void set_words(fa_structure *mask, const int32_t *words, int64_t count) {
    size_t bytes = sizeof *words * (size_t)count;
    mask->words = memcpy(test_memory(bytes), words, bytes);
    mask->word_count = count;
}

// Writes one row of a pattern as runs or as bits, and returns the row's count.
static int32_t encode_row(int32_t *words, const pattern *p, int64_t plane, int64_t row,
                          int64_t keys, bool as_bits) {
    int32_t count = 0;
    for (int32_t key = 0; key <= keys; key++) {
        bool kept = key < keys && pattern_keeps(p, plane, row, key);
        if (as_bits && key % 32 == 0) words[count++] = 0;
        if (as_bits) words[count - 1] |= (int32_t)((uint32_t)kept << key % 32);
        if (!as_bits && kept != count % 2) words[count++] = key;
    }
    return as_bits ? -count : count / 2;
}

static int64_t words_in(int32_t count) { return count < 0 ? -count : 2 * count; }

// Neighbouring queries that see the same keys share their words.
static void add_patterned_mask(fa_problem *p, shape s) {
    pattern drawn = random_pattern(s.rows, p->keys);
    int64_t rows = entries_of(&s.batch) * s.heads * s.rows, used = 0;
    int32_t *words = test_memory(sizeof *words * (size_t)(rows * (p->keys + 2)));
    fa_structure *mask = structure_of(p);
    s.columns = 3;
    mask->entries = new_array(FA_FLOAT32, s);  // for its size
    s.columns = 1;
    bool as_bits = one_in(3);
    int32_t fields[3] = {0};
    EACH_ELEMENT(s) {
        if (one_in(100)) as_bits = !as_bits;
        int32_t count = encode_row(words + used, &drawn, entry + head, row, p->keys, as_bits);
        size_t bytes = sizeof *words * (size_t)words_in(count);
        if (count != fields[1] || memcmp(words + used, words + fields[0], bytes)) {
            fields[0] = (int32_t)used;
            fields[1] = count;
            used += words_in(count);
        }
        put_entry(&mask->entries, element(&mask->entries, &s.batch, entry, head, row, 0), fields);
    }
    set_words(mask, words, used);
}

// Ranges of queries take one of a few rows, and may slide it along.
static void add_sliding_mask(fa_problem *p, shape s) {
    int32_t *words = test_memory(sizeof *words * MOST_ROWS * (size_t)(p->keys + 2 * MOST_RUNS));
    int32_t rows[MOST_ROWS][3];
    int64_t used = 0;
    int64_t row_count = between(1, MOST_ROWS);
    for (int i = 0; i < row_count; i++) {
        rows[i][0] = (int32_t)used;
        rows[i][1] = add_row(words, &used, p->keys);
        rows[i][2] = (int32_t)(one_in(2) ? 0 : between(0, p->keys / 2));
    }
    fa_structure *mask = structure_of(p);
    set_words(mask, words, used);

    s.columns = 3;
    mask->entries = new_array(FA_FLOAT32, s);  // for its size
    int range = one_in(4) ? 1 : (int)between(2, 80);
    bool slides = one_in(3);
    int32_t fields[3];
    s.columns = 1;
    EACH_ELEMENT(s) {
        if (!row || one_in(range)) memcpy(fields, rows[between(0, row_count - 1)], sizeof fields);
        fields[2] += slides;
        put_entry(&mask->entries, element(&mask->entries, &s.batch, entry, head, row, 0), fields);
    }
}

void add_random_mask(fa_problem *p, shape s) {
    (one_in(3) ? add_sliding_mask : add_patterned_mask)(p, s);
}

static int32_t any_word(int64_t usual) {
    if (one_in(20)) return one_in(2) ? INT32_MIN : INT32_MAX;
    return (int32_t)(one_in(20) ? (int64_t)random_bits() : between(-usual / 4, usual));
}

void damage_mask(fa_problem *p) {
    fa_structure *mask = structure_of(p);
    for (int64_t i = 0; i < mask->word_count; i++)
        if (one_in(3)) ((int32_t *)mask->words)[i] = any_word(p->keys);
    shape s = {p->batch, p->heads, p->queries, 1};
    EACH_ELEMENT(s) {
        int32_t fields[] = {any_word(mask->word_count), any_word(MOST_RUNS), any_word(p->keys)};
        char *at = element(&mask->entries, &s.batch, entry, head, row, 0);
        if (one_in(3)) put_entry(&mask->entries, at, fields);
    }
}

bool mask_keeps(const fa_problem *p, int64_t entry, int64_t head, int64_t query, int64_t key) {
    const fa_structure *mask = p->structure;
    if (!mask || !mask->entries.data) return true;
    int32_t fields[3];
    for (int i = 0; i < 3; i++)
        memcpy(&fields[i], element(&mask->entries, &p->batch, entry, head, query, i), 4);
    const int32_t *words = mask->words + fields[0];
    int64_t count = fields[1];
    int64_t place = key - fields[2];
    if (count < 0)
        return place >= 0 && place < -32 * count && (uint32_t)words[place / 32] >> place % 32 & 1;
    for (int64_t run = 0; run < count; run++)
        if (words[2 * run] <= place && place < words[2 * run + 1]) return true;
    return false;
}

static fa_array random_part(shape s) {
    fa_array part = new_array(any_float_type(), s);
    fill(&part, s, -3, 3);
    return one_in(4) ? with_pattern(part, s, one_in(2) ? -INFINITY : -1e4) : part;
}

void add_random_bias(fa_problem *p, shape first, shape second) {
    fa_structure *bias = structure_of(p);
    bias->bias_kind = p->keys && one_in(2) ? FA_GRID_BIAS : FA_RELATIVE_BIAS;
    if (bias->bias_kind == FA_GRID_BIAS) {
        first.columns = between(1, one_in(2) ? p->keys : 1 + p->keys / 16);
        while (p->keys % first.columns) first.columns--;
        second.columns = bias->widths[1] = p->keys / first.columns;
        bias->parts[1] = random_part(second);
    } else {
        first.rows = 1;
        first.columns = 2 * between(0, one_in(2) ? 20 : p->keys + p->queries) + 1;
    }
    bias->widths[0] = first.columns;
    fa_array *part = &bias->parts[0];
    *part = random_part(first);
    if (one_in(4))
        put(part->type, element(part, &p->batch, 0, 0, 0, between(0, first.columns - 1)),
            -INFINITY);
}

int bias_parts(const fa_problem *p) {
    fa_bias_kind kind = p->structure ? p->structure->bias_kind : FA_NO_BIAS;
    return kind == FA_GRID_BIAS ? 2 : kind == FA_RELATIVE_BIAS;
}

int64_t bias_column(const fa_problem *p, int part, int64_t position, int64_t key) {
    const int64_t *widths = p->structure->widths;
    if (p->structure->bias_kind == FA_GRID_BIAS) return part ? key % widths[1] : key / widths[1];
    int64_t column = key - position + widths[0] / 2;
    return column < 0 ? 0 : column < widths[0] ? column : widths[0] - 1;
}
