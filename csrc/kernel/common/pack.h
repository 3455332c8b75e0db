// Storage types and strides end here: these read the caller's arrays as `real`, and write them.
// None touches a byte outside the elements that it is asked for.
#ifndef FASTATTN_KERNEL_COMMON_PACK_H
#define FASTATTN_KERNEL_COMMON_PACK_H

#include "kernel/common/vector_math.h"
#include "plan/sequence.h"

typedef struct {
    const char *data;
    fa_type type;
    ptrdiff_t row, column;
    int columns;
} matrix;

// Calls an INLINE function with the type as a constant first argument.
#define WITH_TYPE(type, function, ...)                            \
    ((type) == FA_FLOAT32    ? function(FA_FLOAT32, __VA_ARGS__)  \
     : (type) == FA_FLOAT16  ? function(FA_FLOAT16, __VA_ARGS__)  \
     : (type) == FA_BFLOAT16 ? function(FA_BFLOAT16, __VA_ARGS__) \
     : (type) == FA_FLOAT64  ? function(FA_FLOAT64, __VA_ARGS__)  \
                             : function(FA_BOOL, __VA_ARGS__))

INLINE int padded(int64_t count) { return (int)((count + LANES - 1) & -LANES); }

INLINE floats widen(fa_type type, const void *from) {
    if (type == FA_FLOAT16) return widen_float16(from);
    if (type == FA_BFLOAT16) return (floats)(widen_16_bits(from) << 16);
    if (type == FA_BOOL) return __builtin_convertvector((signed_words)widen_8_bits(from), floats);
    return (floats)load(from);
}

INLINE void narrow(fa_type type, void *to, floats x) {
    if (type == FA_FLOAT16) {
        narrow_float16(to, x);
    } else if (type == FA_BFLOAT16) {
        halves result = __builtin_convertvector(round_to_bfloat16(x), halves);
        memcpy(to, &result, sizeof result);
    } else {
        store(to, (vec)x);
    }
}

// load_as and store_as move LANES adjacent elements.
#if FA_DOUBLE
INLINE vec load_as(fa_type type, const void *from) {
    if (type == FA_FLOAT64) return load(from);
    char whole[VECTOR_BYTES] = {0};
    memcpy(whole, from, (size_t)(LANES * fa_type_size(type)));
    floats single = widen(type, whole);
    vec x = {0};
    UNROLLED(i, LANES) x[i] = single[i];
    return x;
}

INLINE void store_as(fa_type type, void *to, vec x) {
    if (type == FA_FLOAT64) {
        store(to, x);
        return;
    }
    // Folding the bits that float32 lacks into its last one keeps a half from being rounded twice.
    real_bits lost = (1 << 29) - 1;
    if (type != FA_FLOAT32) x = (vec)(((bits)x | (((bits)x & lost) + lost)) & ~lost);
    floats single = {0};
    UNROLLED(i, LANES) single[i] = (float)x[i];
    char whole[VECTOR_BYTES];
    narrow(type, whole, single);
    memcpy(to, whole, (size_t)(LANES * fa_type_size(type)));
}
#else
// A finite float64 stays finite, so that a huge bias hides no key.
INLINE vec load_as(fa_type type, const void *from) {
    if (type != FA_FLOAT64) return widen(type, from);
    typedef double doubles __attribute__((vector_size(2 * VECTOR_BYTES), aligned(1), may_alias));
    vec x = __builtin_convertvector(*(const doubles *)from, vec);
    vec zero_if_finite = __builtin_convertvector(*(const doubles *)from * 0.0, vec);
    vec clamped = minimum(splat(REAL_MAX), maximum(splat(-REAL_MAX), x));
    return WHERE(zero_if_finite == splat(0), clamped, x);
}

INLINE void store_as(fa_type type, void *to, vec x) { narrow(type, to, x); }
#endif

INLINE vec gather_as(fa_type type, const char *from, ptrdiff_t step, int count) {
    ptrdiff_t size = fa_type_size(type);
    if (type == REAL_TYPE && count >= LANES) {
        vec x = {0};
        UNROLLED(i, LANES) {
            real element;
            memcpy(&element, from + i * step, sizeof element);
            x[i] = element;
        }
        return x;
    }
    char dense[LANES * sizeof(double)] = {0};
    for (int i = 0; i < count && i < LANES; i++) memcpy(dense + i * size, from + i * step, size);
    return load_as(type, dense);
}

// The first min(count, LANES) lanes, from elements `step` bytes apart. The rest are 0.
OUTLINE vec gather(fa_type type, const char *from, ptrdiff_t step, int count) {
    return WITH_TYPE(type, gather_as, from, step, count);
}

OUTLINE void scatter(fa_type type, char *to, ptrdiff_t step, int count, vec x) {
    char dense[VECTOR_BYTES];
    ptrdiff_t size = fa_type_size(type);
    store_as(type, dense, x);
    for (int i = 0; i < count && i < LANES; i++) memcpy(to + i * step, dense + i * size, size);
}

INLINE vec read_vector(fa_type type, const char *from, ptrdiff_t step, int count) {
    bool whole = count >= LANES && step == fa_type_size(type);
    return __builtin_expect(whole, 1) ? load_as(type, from) : gather(type, from, step, count);
}

INLINE void write_vector(fa_type type, char *to, ptrdiff_t step, int count, vec x) {
    if (__builtin_expect(count >= LANES && step == fa_type_size(type), 1))
        store_as(type, to, x);
    else
        scatter(type, to, step, count, x);
}

INLINE real read_one(const fa_array *array, const char *from) {
    if (array->type != REAL_TYPE) return gather(array->type, from, 0, 1)[0];
    real x;
    memcpy(&x, from, sizeof x);
    return x;
}

// The parameter of a row's head: its slope or its sink.
INLINE real read_by_head(const fa_array *array, const fa_sequence *s, const fa_row *row) {
    return read_one(array, fa_entry(array, &s->problem->batch, s->index) + row->head * array->head);
}

INLINE void add_one(char *to, real x) {
    real sum;
    memcpy(&sum, to, sizeof sum);
    sum += x;
    memcpy(to, &sum, sizeof sum);
}

INLINE matrix keys_of(const fa_array *array, const fa_sequence *s, int64_t kv_head,
                      int64_t columns) {
    return (matrix){fa_by_key(array, s, kv_head), array->type, array->row, array->column,
                    (int)columns};
}

// Its rows are found through `offsets`: see find_rows.
INLINE matrix queries_of(const fa_array *array, const fa_sequence *s, int64_t columns) {
    return (matrix){fa_by_query(array, s), array->type, 0, array->column, (int)columns};
}

INLINE matrix from_row(matrix m, int64_t row) {
    m.data += row * m.row;
    return m;
}

// Fills up to a whole number of vectors by repeating the last row.
INLINE void find_rows(ptrdiff_t *offsets, const fa_array *array, const fa_row *rows, int count) {
    const ptrdiff_t head = array->head, row = array->row;
    ptrdiff_t offset = 0;
    for (const fa_row *end = rows + count; rows < end; rows++)
        *offsets++ = offset = rows->head * head + rows->query * row;
    for (int r = count; r % LANES; r++) *offsets++ = offset;
}

// A matrix of `real` in scratch. Its columns come in blocks of BLOCK_COLUMNS, `block` apart, and
// are padded with zeros to whole vectors.
typedef struct {
    real *data;
    ptrdiff_t row, block;
} packed;

enum { BLOCK_COLUMNS = VALUE_VECTORS * LANES };
_Static_assert(VALUE_VECTORS > 1, "pack needs a spare vector in a partial block");

INLINE packed by_rows(real *data, ptrdiff_t stride) {
    return (packed){data, stride, BLOCK_COLUMNS};
}

// Each block is dense, so the micro-kernel streams through it. The extra cache line keeps the
// blocks from sharing cache sets.
INLINE packed by_blocks(real *data, int rows) {
    return (packed){data, BLOCK_COLUMNS, (ptrdiff_t)rows * BLOCK_COLUMNS + 64 / (int)sizeof(real)};
}

INLINE size_t blocks_size(int rows, int64_t columns) {
    return (size_t)(by_blocks(NULL, rows).block * fa_blocks(columns, BLOCK_COLUMNS));
}

INLINE real *packed_at(packed m, int row, int column) {
    return m.data + row * m.row + (unsigned)column / BLOCK_COLUMNS * m.block +
           (unsigned)column % BLOCK_COLUMNS;
}

// Whether a row's last, partial vector can be moved as a whole one that overlaps the one before.
INLINE bool ends_overlap(matrix m) {
    return m.column == fa_type_size(m.type) && m.columns >= LANES;
}

INLINE void pack_as(fa_type type, packed to, matrix from, const ptrdiff_t *offsets, int rows) {
    ptrdiff_t size = fa_type_size(type);
    int whole = from.column == size ? from.columns - from.columns % BLOCK_COLUMNS : 0;
    for (int r = 0; r < rows; r++) {
        const char *row = from.data + (offsets ? offsets[r] : r * from.row);
        real *block = to.data + r * to.row;
        for (int c = 0; c < whole; c += BLOCK_COLUMNS, block += to.block)
            UNROLLED(i, VALUE_VECTORS)
                store(block + i * LANES, load_as(type, row + (c + i * LANES) * size));
        for (int c = whole; c < from.columns; c += LANES) {
            real *at = packed_at(to, r, c);
            int missing = c + LANES - from.columns;
            if (missing > 0 && ends_overlap(from)) {
                // At the start of a block, this spills into a vector that no row uses.
                store(at, splat(0));
                store(at - missing, load_as(type, row + (c - missing) * size));
            } else {
                store(at, read_vector(type, row + c * from.column, from.column, from.columns - c));
            }
        }
    }
}

// Rows first..first + count of LANES columns, of a matrix whose columns are dense. It reads a whole
// vector from each of the `columns` that exist.
INLINE void pack_column_major_block(fa_type type, packed to, matrix from, int first, int count,
                                    int column, int columns) {
    const char *at = from.data + first * from.row + column * from.column;
    vec block[LANES];
    UNROLLED(i, LANES) {
        block[i] = i < columns ? load_as(type, at) : splat(0);
        at += from.column;
        OPAQUE(at);
    }
    transpose(block);
    real *corner = packed_at(to, first, column);
    UNROLLED(i, LANES)
        if (i < count) store(corner + i * to.row, block[i]);
}

// The last block of rows overlaps the one before. Fewer rows than that are contiguous,
// where a vector may run on into the next columns, except near the end.
INLINE void pack_column_major_as(fa_type type, packed to, matrix from, int rows) {
    int count = (int)fa_min(rows, LANES);
    int safe = rows < LANES ? from.columns - (LANES - 1) / rows : from.columns;
    int c = 0;
    for (; c < from.columns && fa_min(c + LANES, from.columns) <= safe; c += LANES)
        for (int r = 0; r < rows; r += LANES)
            pack_column_major_block(type, to, from, (int)fa_min(r, rows - count), count, c,
                                    from.columns - c);
    for (; c < from.columns; c += LANES)
        for (int r = 0; r < rows; r++)
            store(packed_at(to, r, c), gather(type, from.data + r * from.row + c * from.column,
                                              from.column, from.columns - c));
}

// Splits contiguous memory into a vector of each of `rows` rows, from 2 up.
INLINE void deinterleave(int rows, real *to, ptrdiff_t stride, const char *from) {
    bits lanes = {0};
    UNROLLED(i, LANES) lanes[i] = (real_bits)i;
    UNROLLED(r, rows) {
        bits wanted = lanes * rows + r;
        vec x = shuffled(load(from), load(from + sizeof(vec)), wanted & (2 * LANES - 1));
        UNROLLED(i, rows - 2) {
            bits here = (bits)(wanted >> LANE_BITS == i + 2);
            bits order = (lanes & ~here) | (((wanted & (LANES - 1)) + LANES) & here);
            x = shuffled(x, load(from + (i + 2) * sizeof(vec)), order);
        }
        store(to + r * stride, x);
    }
}

INLINE void deinterleave_all(int rows, packed to, matrix from) {
    for (int c = 0; c < from.columns; c += LANES)
        deinterleave(rows, packed_at(to, 0, c), to.row, from.data + c * from.column);
}

OUTLINE void pack_column_major(packed to, const matrix *from, int rows) {
    bool interleaved =
        from->type == REAL_TYPE && from->column == rows * from->row && from->columns % LANES == 0;
    if (interleaved && rows == 2)
        deinterleave_all(2, to, *from);
    else if (interleaved && rows == 3)
        deinterleave_all(3, to, *from);
    else if (interleaved && rows == 4)
        deinterleave_all(4, to, *from);
    else
        WITH_TYPE(from->type, pack_column_major_as, to, *from, rows);
}

// Without `offsets`, rows are evenly spaced.
OUTLINE void pack(packed to, const matrix *from, const ptrdiff_t *offsets, int rows) {
    ptrdiff_t size = fa_type_size(from->type);
    bool transposed = !offsets && from->row == size && from->column != size;
    if (transposed && rows > 0 && (rows >= LANES || from->column == rows * size))
        pack_column_major(to, from, rows);
    else
        WITH_TYPE(from->type, pack_as, to, *from, offsets, rows);
}

// One row as `real`, padded with zeros to whole vectors: where it lies, or else in `buffer`.
INLINE const char *row_as_real(real *buffer, const matrix *from, ptrdiff_t offset) {
    bool usable =
        from->type == REAL_TYPE && from->column == sizeof(real) && from->columns % LANES == 0;
    if (usable) return from->data + offset;
    pack(by_rows(buffer, 0), from, &offset, 1);
    return (const char *)buffer;
}

INLINE bool all_finite(const void *x, ptrdiff_t count) {
    bits zero_if_finite = {0};
    for (const char *at = x; count > 0; count -= LANES, at += sizeof(vec))
        zero_if_finite |= (bits)(load(at) - load(at));
    return !any_lane(zero_if_finite);
}

// Multiplies by `factor`, and puts 0 for what is not finite. Returns whether there was any such.
OUTLINE bool keep_finite(packed m, int rows, int columns, real factor) {
    bits finite = ~(bits){0};
    for (int c = 0; c < columns; c += LANES) {
        real *at = packed_at(m, 0, c);
        for (int r = 0; r < rows; r++, at += m.row) {
            vec x = load(at) * splat(factor);
            finite &= is_finite(x);
            store(at, (vec)((bits)x & is_finite(x)));
        }
    }
    return any_lane(~finite);
}

INLINE void store_transposed(real *to, ptrdiff_t stride, vec block[LANES], real factor) {
    if (factor != 1)
        UNROLLED(i, LANES) block[i] *= splat(factor);
    transpose(block);
    UNROLLED(i, LANES) {
        store(to, block[i]);
        to += stride;
        OPAQUE(to);
    }
}

INLINE void pack_transposed_as(fa_type type, real *to, ptrdiff_t stride, matrix from,
                               const ptrdiff_t *offsets, int rows, real factor) {
    for (int r = 0; r < rows; r += LANES, to += LANES, offsets += LANES) {
        for (ptrdiff_t c = 0; c < from.columns; c += LANES) {
            if (c > from.columns - LANES) c = from.columns - LANES;
            const char *corner = from.data + c * fa_type_size(type);
            vec block[LANES];
            UNROLLED(i, LANES) block[i] = load_as(type, corner + offsets[i]);
            store_transposed(to + c * stride, stride, block, factor);
        }
    }
}

// to[column * stride + row] = factor * from[row][column], with room for whole vectors both ways.
// A factor of 1 leaves every bit as it is.
OUTLINE void pack_transposed(real *to, ptrdiff_t stride, const matrix *from,
                             const ptrdiff_t *offsets, int rows, real factor) {
    if (ends_overlap(*from)) {
        WITH_TYPE(from->type, pack_transposed_as, to, stride, *from, offsets, rows, factor);
        return;
    }
    for (int r = 0; r < rows; r += LANES) {
        for (int c = 0; c < from->columns; c += LANES) {
            vec block[LANES];
            const char *corner = from->data + c * from->column;
            for (int i = 0; i < LANES; i++)
                block[i] =
                    gather(from->type, corner + offsets[r + i], from->column, from->columns - c);
            store_transposed(to + c * stride + r, stride, block, factor);
        }
    }
}

INLINE void unpack_as(fa_type type, matrix to, const ptrdiff_t *offsets, int rows, const real *from,
                      ptrdiff_t stride, const real *factors) {
    int whole = to.column == fa_type_size(type) ? to.columns & -LANES : 0;
    for (int r = 0; r < rows; r++, from += stride) {
        char *row = (char *)to.data + offsets[r];
        vec factor = splat(factors ? factors[r] : 1);
        for (int c = 0; c < whole; c += LANES)
            store_as(type, row + c * fa_type_size(type), load(from + c) * factor);
        int last = to.columns - LANES;
        if (whole && whole < to.columns)
            store_as(type, row + last * to.column, load(from + last) * factor);
        for (int c = 0; !whole && c < to.columns; c += LANES)
            scatter(type, row + c * to.column, to.column, to.columns - c, load(from + c) * factor);
    }
}

// Writes rows out, each times its factor if there are any.
OUTLINE void unpack(const matrix *to, const ptrdiff_t *offsets, int rows, const real *from,
                    ptrdiff_t stride, const real *factors) {
    WITH_TYPE(to->type, unpack_as, *to, offsets, rows, from, stride, factors);
}

#endif
