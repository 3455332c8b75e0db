// Passes over rows: copies between types, and the activations and norms of the layers.
#ifndef FASTATTN_KERNEL_COMMON_ELEMENTWISE_H
#define FASTATTN_KERNEL_COMMON_ELEMENTWISE_H

#include "kernel/common/pack.h"
#include "plan/plan.h"

// The smallest magnitude that rounds to infinity in a type.
INLINE real overflow_limit(fa_type type) {
    if (type == REAL_TYPE) return INFINITY;
    return (real)(type == FA_FLOAT16 ? 65520 : type == FA_BFLOAT16 ? 0x1.ffp127 : 0x1.ffffffp127);
}

// Returns whether a finite number became infinite.
static bool copy_row(const fa_copy_problem *p, char *to, const char *from) {
    ptrdiff_t size = fa_type_size(p->to.type);
    bool plain = !from || (p->from.type == p->to.type && p->from.column == size);
    if (plain && p->to.column == size) {
        from ? memcpy(to, from, (size_t)(p->columns * size))
             : memset(to, 0, (size_t)(p->columns * size));
        return false;
    }
    bits overflow = {0};
    for (int64_t c = 0; c < p->columns; c += LANES) {
        int count = (int)fa_min(LANES, p->columns - c);
        vec x = from ? read_vector(p->from.type, from + c * p->from.column, p->from.column, count)
                     : splat(0);
        overflow |= is_finite(x) & (bits)(absolute(x) >= splat(overflow_limit(p->to.type)));
        write_vector(p->to.type, to + c * p->to.column, p->to.column, count, x);
    }
    return any_lane(overflow);
}

static void copy(fa_worker *worker) {
    const fa_copy_problem *p = worker->job->context;
    int64_t step = fa_rows_per_task(p->columns), parts = fa_blocks(p->rows, step),
            index[FA_MAX_AXES];
    for (int64_t task; (task = fa_claim(worker)) >= 0;) {
        int64_t head = task / parts % p->heads, first = task % parts * step;
        fa_unravel(&p->batch, task / parts / p->heads, index);
        int64_t end = fa_min(first + step,
                             fa_min(p->rows, fa_integer(&p->counts, &p->batch, index, p->rows)));
        int64_t start = fa_integer(&p->starts, &p->batch, index, 0);
        char *to = fa_entry(&p->to, &p->batch, index) + head * p->to.head;
        const char *from =
            p->from.data ? fa_entry(&p->from, &p->batch, index) + head * p->from.head : NULL;
        for (int64_t row = first; row < end; row++)
            if (copy_row(p, to + (start + row) * p->to.row,
                         from ? from + row * p->from.row : NULL) &&
                p->refuse_overflow)
                atomic_store(&worker->job->status, FA_OVERFLOW);
    }
}

// A vector of a dense array. Lanes past the `left` elements that remain are 0.
INLINE vec read_dense(const void *array, int64_t at, int64_t left) {
    return read_vector(REAL_TYPE, (const char *)array + at * (int64_t)sizeof(real), sizeof(real),
                       (int)fa_min(left, LANES));
}

INLINE void write_dense(void *array, int64_t at, int64_t left, vec x) {
    write_vector(REAL_TYPE, (char *)array + at * (int64_t)sizeof(real), sizeof(real),
                 (int)fa_min(left, LANES), x);
}

INLINE void activate_row(fa_matrix_problem p, int64_t start) {
    for (int64_t c = 0, left = p.columns; left > 0; c += LANES, left -= LANES) {
        vec x = read_dense(p.x, start + c, left);
        if (p.bias) x += read_dense(p.bias, c, left);
        x = p.activation == FA_GELU ? gelu(x) : p.activation == FA_RELU ? maximum(splat(0), x) : x;
        write_dense(p.out, start + c, left, x);
    }
}

// The variance is taken about the mean, in a pass of its own, which loses nothing to cancellation.
INLINE void normalize_row(fa_matrix_problem p, int64_t start) {
    vec sum = splat(0), squares = splat(0), count = splat((real)p.columns);
    for (int64_t c = 0, left = p.columns; left > 0; c += LANES, left -= LANES) {
        vec x = read_dense(p.x, start + c, left);
        if (p.residual) x += read_dense(p.residual, start + c, left);
        write_dense(p.out, start + c, left, x);
        sum += x;
    }
    vec mean = sum_lanes(sum) / count;
    for (int64_t c = 0, left = p.columns; left > 0; c += LANES, left -= LANES) {
        vec x = read_dense(p.out, start + c, left) - mean;
        if (left < LANES) x = WHERE(lane_numbers() < splat((real)left), x, splat(0));
        squares = fmadd(x, x, squares);
    }
    vec factor = splat((real)(1 / sqrt((sum_lanes(squares) / count)[0] + p.epsilon)));
    for (int64_t c = 0, left = p.columns; left > 0; c += LANES, left -= LANES) {
        vec x = (read_dense(p.out, start + c, left) - mean) * factor;
        if (p.weight) x *= read_dense(p.weight, c, left);
        if (p.bias) x += read_dense(p.bias, c, left);
        write_dense(p.out, start + c, left, x);
    }
}

INLINE void each_row(fa_worker *worker, bool normalizes) {
    const fa_matrix_problem *p = worker->job->context;
    int64_t step = fa_rows_per_task(p->columns);
    for (int64_t task; (task = fa_claim(worker)) >= 0;)
        for (int64_t row = task * step; row < fa_min((task + 1) * step, p->rows); row++)
            normalizes ? normalize_row(*p, row * p->columns) : activate_row(*p, row * p->columns);
}

static void activate(fa_worker *worker) { each_row(worker, false); }
static void normalize(fa_worker *worker) { each_row(worker, true); }

#endif
