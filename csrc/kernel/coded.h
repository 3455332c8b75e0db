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

// The scale of a line. While one is chosen, each lane holds another.
typedef struct {
    vec centre, step, inverse_step;
} line_scale;

// A line's lowest and highest numbers need not be met exactly. These are the scales to try: how far
// the first code lies above the lowest, and the last below the highest, in steps. Each is so far
// under a half that every number's nearest code exists. The best of them has a tenth less error.
enum { TRIED_SCALES = LANES > 8 ? LANES : 8 };
static const float LOW_TRIMS[16] = {0, 0.45f, 0, 0.45f, 0.22f, 0.22f, 0, 0.45f};
static const float HIGH_TRIMS[16] = {0, 0, 0.45f, 0.45f, 0.22f, 0.45f, 0.22f, 0.22f};

// The scales from number `first` on, rounded to the types that hold them.
INLINE line_scale trimmed_scales(fa_coding coding, fa_type centre_type, vec low, vec high,
                                 int first) {
    vec whole_step = (high - low) * splat(0.5f / middle_code(coding));
    vec low_trim = load(LOW_TRIMS + first) * whole_step;
    vec high_trim = load(HIGH_TRIMS + first) * whole_step;
    words centre = (words)((low + high + (low_trim - high_trim)) * splat(0.5f));
    if (centre_type != FA_FLOAT32) centre = (centre + 0x8000) & 0xffff0000;

    // The step is rounded up, so that no code is out of range.
    vec reach = maximum(high - (vec)centre - high_trim, (vec)centre - low - low_trim);
    words step = ((words)(reach * splat(1 / middle_code(coding))) + 0xffff) & 0xffff0000;
    return (line_scale){(vec)centre, (vec)step, splat(1) / maximum((vec)step, splat(FLT_MIN))};
}

// In steps. Codes lie at odd multiples of half a step from the centre.
INLINE vec coding_error(line_scale s, float x) {
    vec place = fmadd(splat(x) - s.centre, s.inverse_step, splat(0.5f));
    return place - to_floats(round_to_integers(place));
}

// In proportion to the root-mean-square error of a line, under each scale.
INLINE vec line_error(line_scale s, const float *line, int columns) {
    vec squares[2] = {splat(0), splat(0)};
    for (int c = 0; c < columns; c += 2) {
        UNROLLED(i, 2) {
            vec error = coding_error(s, line[c + i < columns ? c + i : c]);
            squares[i] = fmadd(error, error, squares[i]);
        }
    }
    return square_root((squares[0] + squares[1]) * splat(1 / (float)columns)) * s.step;
}

// The untrimmed scale, moved by up to half a step so that a code stands for x.
INLINE line_scale scale_through(fa_coding coding, vec low, vec high, float x) {
    line_scale s = trimmed_scales(coding, FA_FLOAT32, low, high, 0);
    vec centre = fmadd(coding_error(s, x), s.step, s.centre);
    return (line_scale){splat(centre[0]), splat(s.step[0]), splat(s.inverse_step[0])};
}

OUTLINE line_scale best_scale(fa_coding coding, const fa_coded_matrix *m, const float *line,
                              bool keeps_first) {
    vec low = read_line(line, 0, m->columns);
    vec high = low;
    for (int c = LANES; c < m->columns; c += LANES) {
        vec x = read_line(line, c, m->columns);
        low = minimum(low, x);
        high = maximum(high, x);
    }
    low = -max_lanes(-low);
    high = max_lanes(high);
    if (keeps_first) return scale_through(coding, low, high, line[0]);

    line_scale tried[TRIED_SCALES / LANES];
    float errors[TRIED_SCALES];
    UNROLLED(i, TRIED_SCALES / LANES) {
        tried[i] = trimmed_scales(coding, m->centre_type, low, high, i * LANES);
        store(errors + i * LANES, line_error(tried[i], line, m->columns));
    }
    int best = 0;
    UNROLLED(i, TRIED_SCALES) best = errors[i] < errors[best] ? i : best;
    const line_scale *s = &tried[best / LANES];
    int lane = best % LANES;
    return (line_scale){splat(s->centre[lane]), splat(s->step[lane]), splat(s->inverse_step[lane])};
}

INLINE void write_scale(fa_type type, char *to, int line, vec x) {
    uint32_t word = ((words)x)[0];
    uint16_t half = (uint16_t)(word >> 16);
    if (type == FA_FLOAT32)
        memcpy(to + 4 * line, &word, sizeof word);
    else
        memcpy(to + 2 * line, &half, sizeof half);
}

INLINE void encode_as(fa_coding coding, char *head, fa_coded_matrix m, const float *from,
                      bool keeps_first) {
    enum { MOST_DEPTH = 8 };
    const int depth = fa_word_depth(coding);
    char *to = head + m.words;
    memset(head + m.centres, 0, (size_t)(m.words - m.centres));
    memset(head + m.end - 64, 0, 64);
    for (int first = 0; first < m.lines; first += depth) {
        int lines = (int)fa_min(depth, m.lines - first);
        line_scale scales[MOST_DEPTH] = {0};
        for (int i = 0; i < lines; i++) {
            scales[i] = best_scale(coding, &m, from + (ptrdiff_t)i * m.columns, keeps_first);
            write_scale(m.centre_type, head + m.centres, first + i, scales[i].centre);
            write_scale(FA_BFLOAT16, head + m.steps, first + i, scales[i].step);
        }
        for (int c = 0; c < m.columns; c += LANES) {
            words codes = {0};
            UNROLLED(i, depth) {
                if (i >= lines) continue;
                vec x = read_line(from + (ptrdiff_t)i * m.columns, c, m.columns);
                x = fmadd(x - scales[i].centre, scales[i].inverse_step, splat(middle_code(coding)));
                x = minimum(maximum(x, splat(0)), splat(2 * middle_code(coding)));
                codes |= (words)round_to_integers(x) << fa_code_shift(coding, i);
            }
            write_vector(FA_FLOAT32, to + 4 * c, 4, m.columns - c, (vec)codes);
        }
        from += (ptrdiff_t)lines * m.columns;
        to += 4 * m.columns;
    }
}

// Every number must be smaller than FA_CODED_LIMIT. With `keeps_first`, the first column is not
// rounded.
static void encode_matrix(fa_coding coding, char *head, fa_coded_matrix m, const float *from,
                          bool keeps_first) {
    FA_ASSERT(!keeps_first || m.centre_type == FA_FLOAT32);
    if (coding == FA_CODED_INT8)
        encode_as(FA_CODED_INT8, head, m, from, keeps_first);
    else
        encode_as(FA_CODED_INT4, head, m, from, keeps_first);
}
#endif

#endif
