// The two products of a decode tile, step by step. The tile's rows belong to one KV head or to
// several, one after the other. Where tokens come first in memory, all those heads take a stage of
// tokens before any takes the next, so that memory is read in order:
//
//              head 0     head 1     head 2
//   stage 0  |    1    |     2    |     3    |     a stage is some tokens, and a token is one line
//   stage 1  |    4    |     5    |     6    |     of this picture
#ifndef FASTATTN_KERNEL_DECODE_GEMV_TABLE_H
#define FASTATTN_KERNEL_DECODE_GEMV_TABLE_H

#include "kernel/common/workspace.h"
#include "kernel/gemm/gemv_narrow.h"

// Some tokens of one side, which are multiplied in one go.
typedef struct {
    int64_t first;
    int count;
    bool in_place;              // decode.groups has their addresses for the first head
    const page_format *format;  // NULL, or they are the whole of `page`, which is read in place
    quantized_page page;
} step;

// Takes up to `left` tokens, from `first` on.
INLINE step next_step(const workspace *w, side which, int64_t first, int left, bool must_pack) {
    const decode_space *decode = &w->decode;
    const kv_view *from = &w->now->kv;
    step s = {.first = first, .count = left};
    if (is_quantized(from, first)) {
        run r = run_at(from, which, first, left);
        s.count = r.count;
        s.page = r.page;
        if (r.count == w->problem->paging.page_keys && r.format->score) s.format = r.format;
        return s;
    }
    if (decode->stage_keys) s.count = (int)fa_min(s.count, decode->stage_keys);
    bool may_stay = decode->sides[which] == IN_PLACE && !must_pack;
    int found = may_stay ? find_groups(decode->groups, from, which, first, s.count) : 0;
    s.in_place = found;
    // A copy should stay in the L1 cache, unless that would take too little of each feature.
    int most_copied = lies_by_features(from->sides[which]) ? FA_DECODE_KEYS : BLOCK_TOKENS;
    s.count = found ? found : (int)fa_min(s.count, most_copied);
    return s;
}

// Points a product at the step's tokens of one head, which it packs if need be.
INLINE void find_operand(gemv_args *p, const workspace *w, side which, const step *s, int head) {
    const matrix *m = &w->now->kv.sides[which];
    p->groups = w->decode.groups;
    p->count = s->count;
    p->features = s->in_place ? m->columns : padded(m->columns);
    if (s->in_place) {
        p->offset = (uintptr_t)(head * head_stride(w->problem, which));
        p->stride = m->row;
        p->type = m->type;
        return;
    }
    kv_view from = later_head(w->now->kv, head);
    real *to = which == KEYS ? w->keys : w->values;
    pack_tokens(by_rows(to, p->features), &from, which, s->first, s->count);
    p->stride = p->features * (ptrdiff_t)sizeof(real);
    list_groups(w->decode.groups, (uintptr_t)to, p->stride, s->count);
    p->offset = 0;
    p->type = REAL_TYPE;
}

// The stride of a product's results, which drops those of a row that is computed twice.
INLINE ptrdiff_t result_stride(const workspace *w, ptrdiff_t stride) {
    return w->decode.pass_rows > w->head_rows ? 0 : stride;
}

INLINE const real *interleaved_queries(const workspace *w, int head) {
    return w->decode.queries + head * w->decode.pass_rows * padded(w->problem->features);
}

static void multiply_keys_by_tokens(const workspace *w, int64_t first, int count, real *scores,
                                    ptrdiff_t stride, prefetch_cursor *cursor) {
    gemv_args p = {.c_row = result_stride(w, stride), .rows = w->decode.pass_rows};
    for (int done = 0; done < count;) {
        step s = next_step(w, KEYS, first + done, count - done, false);
        if (s.format) {
            FA_ASSERT(w->kv_heads == 1 && stride == FA_DECODE_KEYS);
            s.format->score(s.page, w->queries, w->row_count, scores + done, cursor);
        }
        for (int head = 0; !s.format && head < w->kv_heads; head++) {
            find_operand(&p, w, KEYS, &s, head);
            p.a = interleaved_queries(w, head);
            p.c = scores + head * w->head_rows * stride + done;
            dot(&p, cursor);
        }
        done += s.count;
    }
}

// Whole groups of keys are read feature by feature. Any others are packed, and go token by token.
static void multiply_transposed_keys(const workspace *w, int64_t first, int count, real *scores,
                                     ptrdiff_t stride, prefetch_cursor *cursor) {
    transposed_gemv_args p = {.c_row = result_stride(w, stride),
                              .rows = w->decode.pass_rows,
                              .features = (int)w->problem->features,
                              .stack = w->decode.stack,
                              .level = PASS_ROWS * stride};
    for (int done = 0; done < count; done += p.count) {
        run r = run_at(&w->now->kv, KEYS, first + done, count - done);
        p.count = r.count & -GROUP;
        if (!p.count || !r.floats.row) {  // a missing page has no strides
            p.count = (int)fa_min(count - done, GROUP);
            multiply_keys_by_tokens(w, first + done, p.count, scores + done, stride, cursor);
            continue;
        }
        p.feature = r.floats.column;
        p.type = r.floats.type;
        for (int head = 0; head < w->kv_heads; head++) {
            p.a = interleaved_queries(w, head);
            p.c = scores + head * w->head_rows * stride + done;
            p.keys = r.floats.data + head * r.head;
            dot_transposed(p, cursor);
        }
    }
}

// The arguments for some tokens, less any whose vectors would reach past the sequence's end.
INLINE head_minor_args heads_of(const workspace *w, side which, int64_t first, int count) {
    matrix from = from_row(w->now->kv.sides[which], first);
    head_minor_args p = {
        .from = from,
        .heads = w->kv_heads,
        .head_rows = w->head_rows,
        .head_step = (int)(head_stride(w->problem, which) / fa_type_size(from.type)),
        .by_feature = w->decode.by_feature[which],
        .by_token = w->decode.by_token};
    p.count = (int)fa_clamp(w->now->sequence.live_keys - overhang(&p) - first, 0, count);
    return p;
}

static narrow_tokens pack_narrow(const workspace *w, side which, int head, int64_t first,
                                 int count) {
    kv_view from = later_head(w->now->kv, head);
    real *to = which == KEYS ? w->keys : w->values;
    narrow_tokens tokens = {to, FA_DECODE_KEYS + LANES, from.sides[which].columns, count};
    pack_by_features(to, tokens.stride, &from, which, first, count);
    return tokens;
}

// Whether a narrow side can be taken token by token, several to a vector.
INLINE bool may_be_dense(const workspace *w, side which) {
    const matrix *m = &w->now->kv.sides[which];
    return !(m->columns & (m->columns - 1)) && m->columns && is_read_in_place(m->type) &&
           (m->column == fa_type_size(m->type) || m->columns == 1);
}

INLINE void copy_tokens(size_t bytes, char *to, matrix from, int count) {
    for (int j = 0; j < count; j++) memcpy(to + (size_t)j * bytes, from.data + j * from.row, bytes);
}

// Returns the tokens where they lie, or else a copy that is padded with zeros to whole blocks.
INLINE dense_tokens find_dense(const workspace *w, side which, int head, int64_t first, int count) {
    kv_view from = later_head(w->now->kv, head);
    matrix m = from.sides[which];
    const ptrdiff_t bytes = m.columns * fa_type_size(m.type);
    if (!from.pages && m.row == bytes && count % LANES == 0)
        return (dense_tokens){m.data + first * bytes, m.type, m.columns, count};
    char *to = (char *)(which == KEYS ? w->keys : w->values);
    for (int done = 0; done < count;) {
        run r = run_at(&from, which, first + done, count - done);
        char *at = to + done * bytes;
        if (m.columns > 1 && !r.floats.column) {  // a missing page is one zero, with no strides
            memset(at, 0, (size_t)(r.count * bytes));
        } else {
            UNROLLED(shift, LANE_BITS + 3)  // so that each copy has a constant size
                if (bytes == 1 << shift) copy_tokens((size_t)1 << shift, at, r.floats, r.count);
        }
        done += r.count;
    }
    memset(to + count * bytes, 0, (size_t)((padded(count) - count) * bytes));
    return (dense_tokens){to, m.type, m.columns, count};
}

static void multiply_narrow_keys(const workspace *w, int64_t first, int count, real *scores,
                                 ptrdiff_t stride, prefetch_cursor *cursor) {
    for (int head = 0, row = 0; head < w->kv_heads; head++) {
        if (may_be_dense(w, KEYS)) {
            score_dense(find_dense(w, KEYS, head, first, count), w->queries + row * LANES,
                        w->head_rows, scores + row * stride, stride, cursor);
            row += w->head_rows;
            continue;
        }
        narrow_tokens keys = pack_narrow(w, KEYS, head, first, count);
        for (int end = row + w->head_rows; row < end; row++)
            score_narrow(scores + row * stride, w->queries + row * LANES, keys, cursor);
    }
}

// The last tokens, which a vector of heads would reach past, go token by token.
static void multiply_head_minor_keys(const workspace *w, int64_t first, int count, real *scores,
                                     ptrdiff_t stride, prefetch_cursor *cursor) {
    head_minor_args p = heads_of(w, KEYS, first, count);
    score_heads(&p, scores, stride);
    multiply_keys_by_tokens(w, first + p.count, count - p.count, scores + p.count, stride, cursor);
}

// It always takes the whole tile.
static void multiply_narrow_values(const workspace *w, const tile *t, int first, int end,
                                   bool clean, prefetch_cursor *cursor) {
    FA_ASSERT(first == 0 && end == t->keys);
    for (int head = 0, row = 0; head < w->kv_heads; head++) {
        if (!clean && w->head_rows <= MOST_DENSE_ROWS && may_be_dense(w, VALUES)) {
            dense_tokens values = find_dense(w, VALUES, head, t->first_key, t->keys);
            for (int end = row + w->head_rows; row < end; row++)
                combine_dense(values, t->scores + row * t->stride, w->decode.sums + row * LANES,
                              cursor);
            continue;
        }
        narrow_tokens values = pack_narrow(w, VALUES, head, t->first_key, t->keys);
        if (clean) keep_finite(by_rows(w->values, values.stride), values.features, t->keys, 1);
        for (int end = row + w->head_rows; row < end; row++)
            store(w->decode.sums + row * LANES,
                  combine_narrow(t->scores + row * t->stride, values, cursor));
    }
}

// With `resumes`, the sums go on from those of earlier keys.
INLINE void add_values_by_tokens(const workspace *w, const tile *t, int first, int end, bool clean,
                                 bool resumes, prefetch_cursor *cursor) {
    const decode_space *decode = &w->decode;
    FA_ASSERT(t->stride == FA_DECODE_KEYS);
    gemv_args p = {
        .c_row = result_stride(w, w->out_stride), .rows = decode->pass_rows, .resumes = resumes};
    for (int done = first; done < end; p.resumes = true) {
        step s = next_step(w, VALUES, t->first_key + done, end - done, clean);
        if (s.format)
            s.format->add_values(s.page, t->scores + done, t->row_count, decode->sums, p.resumes,
                                 cursor);
        for (int head = 0; !s.format && head < w->kv_heads; head++) {
            find_operand(&p, w, VALUES, &s, head);
            if (clean) keep_finite(by_rows(w->values, p.features), s.count, p.features, 1);
            p.a = t->scores + head * w->head_rows * FA_DECODE_KEYS + done;
            p.c = decode->sums + head * w->head_rows * w->out_stride;
            combine(&p, cursor);
        }
        done += s.count;
    }
}

static void multiply_values_by_tokens(const workspace *w, const tile *t, int first, int end,
                                      bool clean, prefetch_cursor *cursor) {
    add_values_by_tokens(w, t, first, end, clean, false, cursor);
}

static void multiply_head_minor_values(const workspace *w, const tile *t, int first, int end,
                                       bool clean, prefetch_cursor *cursor) {
    if (!clean) {
        head_minor_args heads = heads_of(w, VALUES, t->first_key + first, end - first);
        combine_heads(&heads, t->scores + first, w->decode.sums);
        first += heads.count;
    }
    add_values_by_tokens(w, t, first, end, clean, !clean, cursor);
}

typedef struct {
    // Writes the rows' dot products with `count` keys to scores[row * stride + key].
    void (*keys)(const workspace *w, int64_t first, int count, real *scores, ptrdiff_t stride,
                 prefetch_cursor *cursor);
    // Leaves in decode.sums the weighted values of the tile's keys first..end, counted from its
    // first. With `clean`, values that are not finite count as zeros.
    void (*values)(const workspace *w, const tile *t, int first, int end, bool clean,
                   prefetch_cursor *cursor);
} gemv_entry;

// Quantized pages go token by token, where their format brings kernels of its own.
static const gemv_entry GEMV[] = {
    [IN_PLACE] = {multiply_keys_by_tokens, multiply_values_by_tokens},
    [COPIED] = {multiply_keys_by_tokens, multiply_values_by_tokens},
    [TRANSPOSED] = {multiply_transposed_keys, NULL},
    [HEAD_MINOR] = {multiply_head_minor_keys, multiply_head_minor_values},
    [NARROW] = {multiply_narrow_keys, multiply_narrow_values},
};

#endif
