// Quantizes and dequantizes one head of a page. quantization.h has the layout.
#ifndef FASTATTN_KERNEL_KV_QUANTIZED_PAGE_H
#define FASTATTN_KERNEL_KV_QUANTIZED_PAGE_H

#include "cache/quantization.h"
#include "kernel/common/pack.h"
#include "kernel/kv/page_format.h"

_Static_assert(FA_PAGE_TOKENS % LANES == 0, "a group of keys is whole vectors");

INLINE real middle_code(fa_quantization quantization) {
    return (real)((1 << fa_code_bits(quantization)) - 1) / 2;
}

INLINE vec first_lanes(vec x, int count) {
    return WHERE(lane_numbers() < splat((real)count), x, splat(0));
}

INLINE float read_scale(fa_type type, const char *from, int group) {
    uint32_t word;
    if (type == FA_FLOAT32) {
        memcpy(&word, from + 4 * group, sizeof word);
    } else {
        uint16_t half;
        memcpy(&half, from + 2 * group, sizeof half);
        word = (uint32_t)half << 16;
    }
    float x;
    memcpy(&x, &word, sizeof x);
    return x;
}

// One group of a quantized matrix.
typedef struct {
    const char *words;
    int shift;
    vec centre, step;
} quantized_group;

INLINE quantized_group group_of(fa_quantization quantization, const char *head,
                                const fa_quantized_matrix *m, int group) {
    ptrdiff_t word = (ptrdiff_t)(group / fa_word_depth(quantization)) * m->columns;
    return (quantized_group){head + m->words + 4 * word, fa_code_shift(quantization, group),
                             splat(read_scale(m->centre_type, head + m->centres, group)),
                             splat(read_scale(FA_BFLOAT16, head + m->steps, group))};
}

// The numbers from `column` on. Lanes past the group's end hold any finite number.
INLINE vec decode_vector(fa_quantization quantization, quantized_group group, int column) {
    words codes = load_words(group.words + 4 * column) >> group.shift;
    floats x = to_floats((signed_words)(codes & ((1u << fa_code_bits(quantization)) - 1)));
    return fmadd(load_as(FA_FLOAT32, &x) - splat(middle_code(quantization)), group.step,
                 group.centre);
}

INLINE void pack_quantized_keys(fa_quantization quantization, packed to, quantized_page page,
                                int first, int count) {
    FA_ASSERT(first >= 0 && first + count <= FA_PAGE_TOKENS);
    fa_quantized_matrix m = fa_quantized_keys(quantization, page.features);
    for (int c = 0; c < m.groups; c += LANES) {
        quantized_group groups[LANES];
        UNROLLED(i, LANES) {
            groups[i] = group_of(quantization, page.data, &m, c + i < m.groups ? c + i : c);
            if (c + i >= m.groups) groups[i].centre = groups[i].step = splat(0);
        }
        for (int token = first & -LANES; token < first + count; token += LANES) {
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = decode_vector(quantization, groups[i], token);
            transpose(block);
            UNROLLED(i, LANES) {
                int row = token + i - first;
                if (row >= 0 && row < count) store(packed_at(to, row, c), block[i]);
            }
        }
    }
}

INLINE void pack_quantized_values(fa_quantization quantization, packed to, quantized_page page,
                                  int first, int count) {
    FA_ASSERT(first >= 0 && first + count <= FA_PAGE_TOKENS);
    fa_quantized_matrix m = fa_quantized_values(quantization, page.features, page.value_features);
    int whole = m.columns & -LANES;
    for (int row = 0; row < count; row++) {
        quantized_group group = group_of(quantization, page.data, &m, first + row);
        for (int c = 0; c < whole; c += LANES)
            store(packed_at(to, row, c), decode_vector(quantization, group, c));
        if (whole == m.columns) continue;
        vec last = decode_vector(quantization, group, whole);
        store(packed_at(to, row, whole), first_lanes(last, m.columns - whole));
    }
}

static void pack_int8_keys(packed to, quantized_page page, int first, int count) {
    pack_quantized_keys(FA_QUANTIZED_INT8, to, page, first, count);
}

static void pack_int4_keys(packed to, quantized_page page, int first, int count) {
    pack_quantized_keys(FA_QUANTIZED_INT4, to, page, first, count);
}

static void pack_int8_values(packed to, quantized_page page, int first, int count) {
    pack_quantized_values(FA_QUANTIZED_INT8, to, page, first, count);
}

static void pack_int4_values(packed to, quantized_page page, int first, int count) {
    pack_quantized_values(FA_QUANTIZED_INT4, to, page, first, count);
}

// The rest converts between a quantized matrix and a dense one of float32, [group][column].
#if !FA_DOUBLE
static void dequantize_matrix(fa_quantization quantization, float *to, const char *head,
                              fa_quantized_matrix m) {
    for (int number = 0; number < m.groups; number++, to += m.columns) {
        quantized_group group = group_of(quantization, head, &m, number);
        for (int c = 0; c < m.columns; c += LANES) {
            vec x = decode_vector(quantization, group, c);
            write_vector(FA_FLOAT32, (char *)(to + c), sizeof(float), m.columns - c, x);
        }
    }
}

// Lanes past the group's end repeat its first number, which leaves its range as it is.
INLINE vec read_line(const float *group, int column, int columns) {
    if (column + LANES <= columns) return load(group + column);
    vec x = gather(FA_FLOAT32, (const char *)(group + column), sizeof(float), columns - column);
    return WHERE(lane_numbers() < splat((real)(columns - column)), x, splat(group[0]));
}

// The scale of a group. While one is chosen, each lane holds another.
typedef struct {
    vec centre, step, inverse_step;
} group_scale;

// A group's lowest and highest numbers need not be met exactly. These are the scales to try: how
// far the first code lies above the lowest, and the last below the highest, in steps. Each is so
// far under a half that every number's nearest code exists. The best of them has a tenth less
// error.
enum { TRIED_SCALES = LANES > 8 ? LANES : 8 };
static const float LOW_TRIMS[16] = {0, 0.45f, 0, 0.45f, 0.22f, 0.22f, 0, 0.45f};
static const float HIGH_TRIMS[16] = {0, 0, 0.45f, 0.45f, 0.22f, 0.45f, 0.22f, 0.22f};

// The scales from number `first` on, rounded to the types that hold them.
INLINE group_scale trimmed_scales(fa_quantization quantization, fa_type centre_type, vec low,
                                  vec high, int first) {
    vec whole_step = (high - low) * splat(0.5f / middle_code(quantization));
    vec low_trim = load(LOW_TRIMS + first) * whole_step;
    vec high_trim = load(HIGH_TRIMS + first) * whole_step;
    words centre = (words)((low + high + (low_trim - high_trim)) * splat(0.5f));
    if (centre_type != FA_FLOAT32) centre = (centre + 0x8000) & 0xffff0000;

    // The step is rounded up, so that no code is out of range.
    vec reach = maximum(high - (vec)centre - high_trim, (vec)centre - low - low_trim);
    words step = ((words)(reach * splat(1 / middle_code(quantization))) + 0xffff) & 0xffff0000;
    return (group_scale){(vec)centre, (vec)step, splat(1) / maximum((vec)step, splat(FLT_MIN))};
}

// In steps. Codes lie at odd multiples of half a step from the centre.
INLINE vec quantization_error(group_scale s, float x) {
    vec place = fmadd(splat(x) - s.centre, s.inverse_step, splat(0.5f));
    return place - to_floats(round_to_integers(place));
}

// In proportion to the root-mean-square error of a group, under each scale.
INLINE vec group_error(group_scale s, const float *group, int columns) {
    vec squares[2] = {splat(0), splat(0)};
    for (int c = 0; c < columns; c += 2) {
        UNROLLED(i, 2) {
            vec error = quantization_error(s, group[c + i < columns ? c + i : c]);
            squares[i] = fmadd(error, error, squares[i]);
        }
    }
    return square_root((squares[0] + squares[1]) * splat(1 / (float)columns)) * s.step;
}

// The untrimmed scale, moved by up to half a step so that a code stands for x.
INLINE group_scale scale_through(fa_quantization quantization, vec low, vec high, float x) {
    group_scale s = trimmed_scales(quantization, FA_FLOAT32, low, high, 0);
    vec centre = fmadd(quantization_error(s, x), s.step, s.centre);
    return (group_scale){splat(centre[0]), splat(s.step[0]), splat(s.inverse_step[0])};
}

OUTLINE group_scale best_scale(fa_quantization quantization, const fa_quantized_matrix *m,
                               const float *group, bool keeps_first) {
    vec low = read_line(group, 0, m->columns);
    vec high = low;
    for (int c = LANES; c < m->columns; c += LANES) {
        vec x = read_line(group, c, m->columns);
        low = minimum(low, x);
        high = maximum(high, x);
    }
    low = -max_lanes(-low);
    high = max_lanes(high);
    if (keeps_first) return scale_through(quantization, low, high, group[0]);

    group_scale tried[TRIED_SCALES / LANES];
    float errors[TRIED_SCALES];
    UNROLLED(i, TRIED_SCALES / LANES) {
        tried[i] = trimmed_scales(quantization, m->centre_type, low, high, i * LANES);
        store(errors + i * LANES, group_error(tried[i], group, m->columns));
    }
    int best = 0;
    UNROLLED(i, TRIED_SCALES) best = errors[i] < errors[best] ? i : best;
    const group_scale *s = &tried[best / LANES];
    int lane = best % LANES;
    return (group_scale){splat(s->centre[lane]), splat(s->step[lane]),
                         splat(s->inverse_step[lane])};
}

INLINE void write_scale(fa_type type, char *to, int group, vec x) {
    uint32_t word = ((words)x)[0];
    uint16_t half = (uint16_t)(word >> 16);
    if (type == FA_FLOAT32)
        memcpy(to + 4 * group, &word, sizeof word);
    else
        memcpy(to + 2 * group, &half, sizeof half);
}

INLINE void encode_as(fa_quantization quantization, char *head, fa_quantized_matrix m,
                      const float *from, bool keeps_first) {
    enum { MOST_DEPTH = 8 };
    const int depth = fa_word_depth(quantization);
    char *to = head + m.words;
    memset(head + m.centres, 0, (size_t)(m.words - m.centres));
    memset(head + m.end - 64, 0, 64);
    for (int first = 0; first < m.groups; first += depth) {
        int groups = (int)fa_min(depth, m.groups - first);
        group_scale scales[MOST_DEPTH] = {0};
        for (int i = 0; i < groups; i++) {
            scales[i] = best_scale(quantization, &m, from + (ptrdiff_t)i * m.columns, keeps_first);
            write_scale(m.centre_type, head + m.centres, first + i, scales[i].centre);
            write_scale(FA_BFLOAT16, head + m.steps, first + i, scales[i].step);
        }
        for (int c = 0; c < m.columns; c += LANES) {
            words codes = {0};
            UNROLLED(i, depth) {
                if (i >= groups) continue;
                vec x = read_line(from + (ptrdiff_t)i * m.columns, c, m.columns);
                x = fmadd(x - scales[i].centre, scales[i].inverse_step,
                          splat(middle_code(quantization)));
                x = minimum(maximum(x, splat(0)), splat(2 * middle_code(quantization)));
                codes |= (words)round_to_integers(x) << fa_code_shift(quantization, i);
            }
            write_vector(FA_FLOAT32, to + 4 * c, 4, m.columns - c, (vec)codes);
        }
        from += (ptrdiff_t)groups * m.columns;
        to += 4 * m.columns;
    }
}

// Every number must be smaller than FA_QUANTIZED_LIMIT. With `keeps_first`, the first column is not
// rounded.
static void quantize_matrix(fa_quantization quantization, char *head, fa_quantized_matrix m,
                            const float *from, bool keeps_first) {
    FA_ASSERT(!keeps_first || m.centre_type == FA_FLOAT32);
    if (quantization == FA_QUANTIZED_INT8)
        encode_as(FA_QUANTIZED_INT8, head, m, from, keeps_first);
    else
        encode_as(FA_QUANTIZED_INT4, head, m, from, keeps_first);
}
#endif

#endif
