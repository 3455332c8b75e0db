// Joins results over disjoint sets of keys: each row is the mean of its parts, weighted by e^lse.
#ifndef FASTATTN_KERNEL_SOFTMAX_MERGE_H
#define FASTATTN_KERNEL_SOFTMAX_MERGE_H

#include "kernel/softmax/state.h"
#include "plan/plan.h"

// Rows are taken a vector at a time. Scratch holds their shares, as [part][row].
_Static_assert(VECTOR_BYTES <= FA_MERGE_SCRATCH, "the shares of a part");
enum { MERGED_VECTORS = 8 };
enum { IGNORED = -1 };  // the share of a part whose lse is -inf, whatever its row holds

// Finds each part's share of `count` rows, and writes their lse.
static void softmax_parts(real *shares, const fa_merge_problem *p, int64_t first, int count) {
    softmax rows = empty_softmax();
    for (int64_t part = 0; part < p->parts; part++) {
        const fa_array *lse = &p->lses[part];
        vec log = read_vector(REAL_TYPE, lse->data + first * lse->row, lse->row, count);
        store(shares + part * LANES, log);
        rows.max = maximum(rows.max, log);
    }

    for (real *at = shares; at < shares + p->parts * LANES; at += LANES) {
        vec share = exp_neg(load(at) - rows.max);
        rows.sum += share;
        store(at, WHERE(load(at) == splat(-INFINITY), splat(IGNORED), share));
    }
    for (real *at = shares; at < shares + p->parts * LANES; at += LANES)
        store(at, WHERE(load(at) == splat(IGNORED), load(at), load(at) / rows.sum));

    real logs[LANES] = {0};
    for (int r = 0; r < count; r++)
        logs[r] = FA_DOUBLE ? (real)log(rows.sum[r]) : logf((float)rows.sum[r]);
    write_vector(REAL_TYPE, p->lse.data + first * p->lse.row, p->lse.row, count,
                 rows.max + load(logs));
}

// Writes `vectors` vectors of a row, from `column` on. One alone may be partial, or strided.
INLINE void merge_vectors(fa_type type, int vectors, int64_t parts, const fa_merge_problem *p,
                          const real *shares, int64_t row, int64_t column) {
    ptrdiff_t size = fa_type_size(type);
    int count = vectors > 1 ? LANES : (int)fa_min(LANES, p->columns - column);
    vec sums[MERGED_VECTORS];
    UNROLLED(i, vectors) sums[i] = splat(0);
    for (int64_t part = 0; part < parts; part++) {
        real share = shares[part * LANES];
        if (share < 0) continue;
        const fa_array *array = &p->outs[part];
        ptrdiff_t step = vectors > 1 ? size : array->column;
        const char *from = array->data + row * array->row + column * step;
        UNROLLED(i, vectors) {
            vec x = read_vector(type, from + i * LANES * size, step, count);
            sums[i] = fmadd(x, splat(share), sums[i]);
        }
    }
    char *to = p->out.data + row * p->out.row + column * size;
    UNROLLED(i, vectors) write_vector(type, to + i * LANES * size, size, count, sums[i]);
}

INLINE void merge_rows_as(fa_type type, const fa_merge_problem *p, const real *shares,
                          int64_t first, int count, int64_t dense_columns) {
    int64_t parts = p->parts;
    int64_t columns = p->columns;
    for (int r = 0; r < count; r++) {
        int64_t column = 0;
        UNROLLED(halvings, 3) {
            const int vectors = MERGED_VECTORS >> halvings;
            for (; column + vectors * LANES <= dense_columns; column += vectors * LANES)
                merge_vectors(type, vectors, parts, p, shares + r, first + r, column);
        }
        for (; column < columns; column += LANES)
            merge_vectors(type, 1, parts, p, shares + r, first + r, column);
    }
}

static void merge(fa_worker *worker) {
    const fa_merge_problem *p = worker->job->context;
    real *shares = (real *)worker->scratch;
    int64_t dense_columns = p->columns;
    for (int64_t part = 0; part < p->parts; part++) {
        FA_ASSERT(p->outs[part].type == p->out.type && p->lses[part].type == REAL_TYPE);
        if (p->outs[part].column != fa_type_size(p->out.type)) dense_columns = 0;
    }
    int64_t step = fa_rows_per_task(p->columns + 1);
    for (int64_t task; (task = fa_claim(worker)) >= 0;) {
        int64_t end = fa_min((task + 1) * step, p->rows);
        for (int64_t first = task * step; first < end; first += LANES) {
            int count = (int)fa_min(LANES, end - first);
            softmax_parts(shares, p, first, count);
            if (FA_DOUBLE || p->out.type == REAL_TYPE)
                merge_rows_as(REAL_TYPE, p, shares, first, count, dense_columns);
            else if (p->out.type == FA_FLOAT16)
                merge_rows_as(FA_FLOAT16, p, shares, first, count, dense_columns);
            else
                merge_rows_as(FA_BFLOAT16, p, shares, first, count, dense_columns);
        }
    }
}

#endif
