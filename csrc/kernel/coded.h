// Coding and decoding one head of a page. ../coding.h has the layout.
#ifndef FASTATTN_KERNEL_CODED_H
#define FASTATTN_KERNEL_CODED_H

#include "../coding.h"
#include "loader.h"
#include "page_format.h"

_Static_assert(FA_PAGE_TOKENS % LANES == 0, "a line of keys is whole vectors");

INLINE real middle_code(fa_coding coding) { return (real)((1 << fa_code_bits(coding)) - 1) / 2; }

INLINE vec first_lanes(vec x, int count) {
    return WHERE(lane_numbers() < splat((real)count), x, splat(0));
}

INLINE float read_scale(fa_type type, const char *from, int line) {
    uint32_t word;
    if (type == FA_FLOAT32) {
        memcpy(&word, from + 4 * line, sizeof word);
    } else {
        uint16_t half;
        memcpy(&half, from + 2 * line, sizeof half);
        word = (uint32_t)half << 16;
    }
    float x;
    memcpy(&x, &word, sizeof x);
    return x;
}

// One line of a coded matrix.
typedef struct {
    const char *words;
    int shift;
    vec centre, step;
} coded_line;

INLINE coded_line line_of(fa_coding coding, const char *head, const fa_coded_matrix *m, int line) {
    ptrdiff_t word = (ptrdiff_t)(line / fa_word_depth(coding)) * m->columns;
    return (coded_line){head + m->words + 4 * word, fa_code_shift(coding, line),
                        splat(read_scale(m->centre_type, head + m->centres, line)),
                        splat(read_scale(FA_BFLOAT16, head + m->steps, line))};
}

// The numbers from `column` on. Lanes past the line's end hold any finite number.
INLINE vec decode_vector(fa_coding coding, coded_line line, int column) {
    words codes = load_words(line.words + 4 * column) >> line.shift;
    floats x = to_floats((signed_words)(codes & ((1u << fa_code_bits(coding)) - 1)));
    return fmadd(load_as(FA_FLOAT32, &x) - splat(middle_code(coding)), line.step, line.centre);
}

INLINE void pack_coded_keys(fa_coding coding, packed to, coded_page page, int first, int count) {
    FA_ASSERT(first >= 0 && first + count <= FA_PAGE_TOKENS);
    fa_coded_matrix m = fa_coded_keys(coding, page.features);
    for (int c = 0; c < m.lines; c += LANES) {
        coded_line lines[LANES];
        UNROLLED(i, LANES) {
            lines[i] = line_of(coding, page.data, &m, c + i < m.lines ? c + i : c);
            if (c + i >= m.lines) lines[i].centre = lines[i].step = splat(0);
        }
        for (int token = first & -LANES; token < first + count; token += LANES) {
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = decode_vector(coding, lines[i], token);
            transpose(block);
            UNROLLED(i, LANES) {
                int row = token + i - first;
                if (row >= 0 && row < count) store(packed_at(to, row, c), block[i]);
            }
        }
    }
}

INLINE void pack_coded_values(fa_coding coding, packed to, coded_page page, int first, int count) {
    FA_ASSERT(first >= 0 && first + count <= FA_PAGE_TOKENS);
    fa_coded_matrix m = fa_coded_values(coding, page.features, page.value_features);
    int whole = m.columns & -LANES;
    for (int row = 0; row < count; row++) {
        coded_line line = line_of(coding, page.data, &m, first + row);
        for (int c = 0; c < whole; c += LANES)
            store(packed_at(to, row, c), decode_vector(coding, line, c));
        if (whole == m.columns) continue;
        vec last = decode_vector(coding, line, whole);
        store(packed_at(to, row, whole), first_lanes(last, m.columns - whole));
    }
}

static void pack_int8_keys(packed to, coded_page page, int first, int count) {
    pack_coded_keys(FA_CODED_INT8, to, page, first, count);
}

static void pack_int4_keys(packed to, coded_page page, int first, int count) {
    pack_coded_keys(FA_CODED_INT4, to, page, first, count);
}

static void pack_int8_values(packed to, coded_page page, int first, int count) {
    pack_coded_values(FA_CODED_INT8, to, page, first, count);
}

static void pack_int4_values(packed to, coded_page page, int first, int count) {
    pack_coded_values(FA_CODED_INT4, to, page, first, count);
}

// The rest converts between a coded matrix and a dense one of float32, [line][column].
#if !FA_DOUBLE
static void decode_matrix(fa_coding coding, float *to, const char *head, fa_coded_matrix m) {
    for (int number = 0; number < m.lines; number++, to += m.columns) {
        coded_line line = line_of(coding, head, &m, number);
        for (int c = 0; c < m.columns; c += LANES) {
            vec x = decode_vector(coding, line, c);
            write_vector(FA_FLOAT32, (char *)(to + c), sizeof(float), m.columns - c, x);
        }
    }
}

// Lanes past the line's end repeat its first number, which leaves its range as it is.
INLINE vec read_line(const float *line, int column, int columns) {
    if (column + LANES <= columns) return load(line + column);
    vec x = gather(FA_FLOAT32, (const char *)(line + column), sizeof(float), columns - column);
    return WHERE(lane_numbers() < splat((real)(columns - column)), x, splat(line[0]));
}

// Stores the scale whose codes just cover a line, and gives it back as rounded.
INLINE void fit_line(fa_coding coding, char *head, const fa_coded_matrix *m, int number,
                     const float *line, vec *centre, vec *inverse_step) {
    vec low = read_line(line, 0, m->columns);
    vec high = low;
    for (int c = LANES; c < m->columns; c += LANES) {
        vec x = read_line(line, c, m->columns);
        low = minimum(low, x);
        high = maximum(high, x);
    }
    low = -max_lanes(-low);
    high = max_lanes(high);

    words middle = (words)((low + high) * splat(0.5f));
    if (m->centre_type == FA_FLOAT32) {
        uint32_t word = middle[0];
        memcpy(head + m->centres + 4 * number, &word, sizeof word);
    } else {
        middle = (middle + 0x8000) & 0xffff0000;
        uint16_t half = (uint16_t)(middle[0] >> 16);
        memcpy(head + m->centres + 2 * number, &half, sizeof half);
    }
    *centre = (vec)middle;

    // The step is rounded up, so that no code is out of range.
    vec reach = maximum(high - *centre, *centre - low);
    words step = ((words)(reach * splat(1 / middle_code(coding))) + 0xffff) & 0xffff0000;
    uint16_t half = (uint16_t)(step[0] >> 16);
    memcpy(head + m->steps + 2 * number, &half, sizeof half);
    *inverse_step = splat(1) / maximum((vec)step, splat(FLT_MIN));
}

INLINE void encode_as(fa_coding coding, char *head, fa_coded_matrix m, const float *from) {
    enum { MOST_DEPTH = 8 };
    const int depth = fa_word_depth(coding);
    char *to = head + m.words;
    memset(head + m.centres, 0, (size_t)(m.words - m.centres));
    memset(head + m.end - 64, 0, 64);
    for (int first = 0; first < m.lines; first += depth) {
        int lines = (int)fa_min(depth, m.lines - first);
        vec centres[MOST_DEPTH] = {0};
        vec inverse_steps[MOST_DEPTH] = {0};
        for (int i = 0; i < lines; i++)
            fit_line(coding, head, &m, first + i, from + (ptrdiff_t)i * m.columns, &centres[i],
                     &inverse_steps[i]);
        for (int c = 0; c < m.columns; c += LANES) {
            words codes = {0};
            UNROLLED(i, depth) {
                if (i >= lines) continue;
                vec x = read_line(from + (ptrdiff_t)i * m.columns, c, m.columns) - centres[i];
                x = fmadd(x, inverse_steps[i], splat(middle_code(coding)));
                codes |= (words)round_to_integers(x) << fa_code_shift(coding, i);
            }
            write_vector(FA_FLOAT32, to + 4 * c, 4, m.columns - c, (vec)codes);
        }
        from += (ptrdiff_t)lines * m.columns;
        to += 4 * m.columns;
    }
}

// Every number must be smaller than FA_CODED_LIMIT.
static void encode_matrix(fa_coding coding, char *head, fa_coded_matrix m, const float *from) {
    if (coding == FA_CODED_INT8)
        encode_as(FA_CODED_INT8, head, m, from);
    else
        encode_as(FA_CODED_INT4, head, m, from);
}
#endif

#endif
