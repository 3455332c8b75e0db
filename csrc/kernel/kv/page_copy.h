// Moves tokens into a cache's pages, and out of them.
#ifndef FASTATTN_KERNEL_KV_PAGE_COPY_H
#define FASTATTN_KERNEL_KV_PAGE_COPY_H

#include "cache/page_move.h"
#include "kernel/kv/quantized_page.h"
#include "runtime/pool.h"

// The numbers that a cache refuses: those from `least` up, and unless `takes_special` also NaN and
// infinity.
typedef struct {
    vec least;
    bits takes_special;
} limit;

INLINE limit limit_of(const fa_cache_format *f) {
    if (f->quantization) return (limit){splat((real)FA_QUANTIZED_LIMIT), {0}};
    // The smallest magnitude that rounds to infinity.
    double least = f->type == REAL_TYPE     ? INFINITY
                   : f->type == FA_FLOAT16  ? 65520
                   : f->type == FA_BFLOAT16 ? 0x1.ffp127
                                            : 0x1.ffffffp127;
    return (limit){splat((real)least), ~(bits){0}};
}

INLINE bits exceeds(vec x, limit l) {
    return ~(bits)(absolute(x) < l.least) & (is_finite(x) | ~l.takes_special);
}

// Copies `rows` rows of a matrix to a place of the given type, whose own rows are dense and
// `stride` bytes apart. Returns whether a number exceeded the limit.
INLINE bool copy_matrix_as(fa_type type, char *to, ptrdiff_t stride, matrix from, int rows,
                           limit l) {
    ptrdiff_t size = fa_type_size(type);
    bits refused = {0};
    for (int r = 0; r < rows; r++, to += stride, from.data += from.row) {
        for (int c = 0; c < from.columns; c += LANES) {
            int left = from.columns - c;
            vec x = read_vector(from.type, from.data + c * from.column, from.column, left);
            refused |= exceeds(x, l);
            write_vector(type, to + c * size, size, left, x);
        }
    }
    return any_lane(refused);
}

// Converts to the type of the cache's float pages. Returns whether a number was refused.
OUTLINE bool copy_matrix(const fa_cache_format *f, char *to, ptrdiff_t stride, const matrix *from,
                         int rows) {
    FA_ASSERT(FA_DOUBLE || f->type != FA_FLOAT64);
    limit l = limit_of(f);
    if (f->type == FA_FLOAT16) return copy_matrix_as(FA_FLOAT16, to, stride, *from, rows, l);
    if (f->type == FA_BFLOAT16) return copy_matrix_as(FA_BFLOAT16, to, stride, *from, rows, l);
    if (FA_DOUBLE && f->type == FA_FLOAT32)
        return copy_matrix_as(FA_FLOAT32, to, stride, *from, rows, l);
    return copy_matrix_as(REAL_TYPE, to, stride, *from, rows, l);
}

// These two convert between one head of a quantized page and of a float one. Quantized keys are
// transposed, on their way through `spare`. Only the float32 kernels are given quantized pages to
// write or read.
#if FA_DOUBLE
static void dequantize_head(const fa_cache_format *f, char *to, const char *from, char *spare) {
    (void)f;
    (void)to;
    (void)from;
    (void)spare;
    FA_ASSERT(false);
}
static void quantize_head(const fa_cache_format *f, char *to, const char *from, char *spare,
                          bool is_first) {
    (void)is_first;
    dequantize_head(f, to, from, spare);
}
#else
// to[column][row] = from[row][column], where both are dense.
static void transpose_dense(float *to, const float *from, int rows, int columns) {
    int whole_rows = rows & -LANES;
    int whole_columns = columns & -LANES;
    for (ptrdiff_t r = 0; r < whole_rows; r += LANES) {
        for (ptrdiff_t c = 0; c < whole_columns; c += LANES) {
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = load(from + (r + i) * columns + c);
            store_transposed(to + c * rows + r, rows, block, 1);
        }
    }
    for (ptrdiff_t r = 0; r < rows; r++)
        for (ptrdiff_t c = r < whole_rows ? whole_columns : 0; c < columns; c++)
            to[c * rows + r] = from[r * columns + c];
}

static void dequantize_head(const fa_cache_format *f, char *to, const char *from, char *spare) {
    dequantize_matrix(f->quantization, (float *)spare, from,
                      fa_quantized_keys(f->quantization, f->features));
    transpose_dense((float *)to, (const float *)spare, f->features, FA_PAGE_TOKENS);
    dequantize_matrix(f->quantization, (float *)(to + fa_values_offset(f)), from,
                      fa_quantized_values(f->quantization, f->features, f->value_features));
}

// Models put much of their weight on a sequence's first key, so an error in its score scales the
// whole result. That key is therefore kept.
static void quantize_head(const fa_cache_format *f, char *to, const char *from, char *spare,
                          bool is_first) {
    transpose_dense((float *)spare, (const float *)from, FA_PAGE_TOKENS, f->features);
    quantize_matrix(f->quantization, to, fa_quantized_keys(f->quantization, f->features),
                    (const float *)spare, is_first);
    quantize_matrix(f->quantization, to,
                    fa_quantized_values(f->quantization, f->features, f->value_features),
                    (const float *)(from + fa_values_offset(f)), false);
}
#endif

// Scratch has room for two heads of a float page.
INLINE char *spare_in(const fa_cache_format *f, char *scratch) {
    return scratch + fa_head_bytes(f, false);
}

// It reads no later token, which another thread may be writing.
static void copy_kept(const fa_cache_format *f, char *to, const char *from, int kept) {
    ptrdiff_t size = fa_type_size(f->type);
    ptrdiff_t values = fa_values_offset(f);
    memcpy(to, from, (size_t)(kept * size * f->features));
    memcpy(to + values, from + values, (size_t)(kept * size * f->value_features));
}

INLINE matrix head_of(const fa_array *array, const char *first, int64_t head, int columns) {
    return (matrix){first + head * array->head, array->type, array->row, array->column, columns};
}

// Adds the move's new tokens to one head of a float page. False if a number is refused.
static bool add_tokens(fa_page_moves *all, const fa_page_move *move, int64_t head, char *to) {
    const fa_cache_format *f = all->format;
    ptrdiff_t size = fa_type_size(f->type);
    ptrdiff_t key_bytes = f->features * size;
    ptrdiff_t value_bytes = f->value_features * size;
    matrix k = head_of(&all->tokens->k, move->k, head, f->features);
    matrix v = head_of(&all->tokens->v, move->v, head, f->value_features);
    if (copy_matrix(f, to + move->kept * key_bytes, key_bytes, &k, move->added)) {
        atomic_store(&all->refused_keys, true);
        return false;
    }
    to += fa_values_offset(f) + move->kept * value_bytes;
    return !copy_matrix(f, to, value_bytes, &v, move->added);
}

// A page that is to be quantized is first put together in scratch.
static bool write_head(fa_page_moves *all, const fa_page_move *move, int64_t head, char *scratch) {
    const fa_cache_format *f = all->format;
    char *target = move->target + head * fa_head_bytes(f, move->target_quantized);
    char *plain = move->target_quantized ? scratch : target;
    if (move->kept && move->source != move->target) {
        const char *source = move->source + head * fa_head_bytes(f, move->source_quantized);
        if (move->source_quantized)
            dequantize_head(f, plain, source, spare_in(f, scratch));
        else
            copy_kept(f, plain, source, move->kept);
    }
    if (move->added && !add_tokens(all, move, head, plain)) return false;
    if (move->target_quantized)
        quantize_head(f, target, plain, spare_in(f, scratch), move->is_first);
    return true;
}

static void write_pages(fa_worker *worker) {
    fa_page_moves *all = (fa_page_moves *)worker->job->context;
    int64_t heads = all->format->kv_heads;
    for (int64_t task; (task = fa_claim(worker)) >= 0;) {
        if (write_head(all, &all->moves[task / heads], task % heads, worker->scratch)) continue;
        int running = FA_OK;  // an interruption has an exception waiting, and must be reported
        atomic_compare_exchange_strong(&worker->job->status, &running, FA_OVERFLOW);
    }
}

static void read_head(const fa_page_moves *all, const fa_page_move *move, int64_t head,
                      char *scratch) {
    const fa_cache_format *f = all->format;
    const fa_tokens *to = all->tokens;
    const char *plain = move->source + head * fa_head_bytes(f, move->source_quantized);
    if (move->source_quantized) {
        dequantize_head(f, scratch, plain, spare_in(f, scratch));
        plain = scratch;
    }
    ptrdiff_t size = fa_type_size(f->type);
    matrix k = {plain, f->type, f->features * size, size, f->features};
    matrix v = {plain + fa_values_offset(f), f->type, f->value_features * size, size,
                f->value_features};
    copy_matrix(f, move->k + head * to->k.head, to->k.row, &k, move->kept);
    copy_matrix(f, move->v + head * to->v.head, to->v.row, &v, move->kept);
}

static void read_pages(fa_worker *worker) {
    const fa_page_moves *all = worker->job->context;
    int64_t heads = all->format->kv_heads;
    for (int64_t task; (task = fa_claim(worker)) >= 0;)
        read_head(all, &all->moves[task / heads], task % heads, worker->scratch);
}

#endif
