// Joins results over disjoint sets of keys: each row is the mean of its parts, weighted by e^lse.
#ifndef FASTATTN_KERNEL_MERGE_H
#define FASTATTN_KERNEL_MERGE_H

#include "../plan.h"
#include "loader.h"

// The rows that are weighed together, and the columns of them that are summed in the L1 cache.
enum { MERGED_ROWS = 16, MERGED_COLUMNS = 128 };

typedef struct {
    const fa_merge_problem *problem;
    int64_t first;
    int count;
    // In double, so that a float64 lse loses nothing before its maximum is taken off.
    double tops[MERGED_ROWS];
} merged_rows;

static void read_logs(double *logs, const merged_rows *rows, int64_t part) {
    const fa_array *lse = &rows->problem->lses[part];
    const char *from = lse->data + rows->first * lse->row;
    for (int r = 0; r < rows->count; r++, from += lse->row) {
        if (lse->type == FA_FLOAT64)
            memcpy(&logs[r], from, sizeof(double));
        else
            logs[r] = read_one(lse, from);
    }
}

// Each row's largest lse, or 0 if all are -inf. A NaN shows in the weights.
static void find_tops(merged_rows *rows) {
    double logs[MERGED_ROWS];
    read_logs(rows->tops, rows, 0);
    for (int64_t part = 1; part < rows->problem->parts; part++) {
        read_logs(logs, rows, part);
        for (int r = 0; r < rows->count; r++)
            rows->tops[r] = logs[r] > rows->tops[r] ? logs[r] : rows->tops[r];
    }
    for (int r = 0; r < rows->count; r++)
        if (rows->tops[r] == -INFINITY) rows->tops[r] = 0;
}

// e^(lse - top) for each row of a part, and -1 where its lse is -inf.
static void weigh_part(real *shares, const merged_rows *rows, int64_t part) {
    double logs[MERGED_ROWS];
    read_logs(logs, rows, part);
    for (int r = 0; r < MERGED_ROWS; r++)
        shares[r] = r < rows->count ? (real)(logs[r] - rows->tops[r]) : 0;
    for (int r = 0; r < MERGED_ROWS; r += LANES) store(shares + r, exp_neg(load(shares + r)));
    for (int r = 0; r < rows->count; r++)
        if (logs[r] == -INFINITY) shares[r] = -1;
}

INLINE void add_part_as(fa_type type, real *sums, matrix part, int rows, const real *shares) {
    for (int r = 0; r < rows; r++, sums += MERGED_COLUMNS, part.data += part.row) {
        if (shares[r] == -1) continue;  // whatever the part holds there
        vec share = splat(shares[r]);
        for (int c = 0; c < part.columns; c += LANES) {
            vec x = read_vector(type, part.data + c * part.column, part.column, part.columns - c);
            store(sums + c, fmadd(x, share, load(sums + c)));
        }
    }
}

// Writes the columns from `column` on, and leaves each row's sum of shares in `totals`.
static void merge_columns(const merged_rows *rows, int64_t column, real *totals) {
    const fa_merge_problem *p = rows->problem;
    int columns = (int)fa_min(MERGED_COLUMNS, p->columns - column);
    _Alignas(64) real sums[MERGED_ROWS * MERGED_COLUMNS];
    real shares[MERGED_ROWS];
    for (int r = 0; r < rows->count; r++) {
        totals[r] = 0;
        for (int c = 0; c < columns; c += LANES) store(sums + r * MERGED_COLUMNS + c, splat(0));
    }
    for (int64_t part = 0; part < p->parts; part++) {
        const fa_array *from = &p->outs[part];
        const char *corner = from->data + rows->first * from->row + column * from->column;
        matrix block = {corner, from->type, from->row, from->column, columns};
        weigh_part(shares, rows, part);
        WITH_TYPE(from->type, add_part_as, sums, block, rows->count, shares);
        for (int r = 0; r < rows->count; r++) totals[r] += shares[r] == -1 ? 0 : shares[r];
    }

    ptrdiff_t offsets[MERGED_ROWS];
    for (int r = 0; r < rows->count; r++) {
        offsets[r] = (rows->first + r) * p->out.row;
        shares[r] = totals[r] == 0 ? 0 : 1 / totals[r];
    }
    matrix out = {p->out.data + column * p->out.column, p->out.type, 0, p->out.column, columns};
    unpack(&out, offsets, rows->count, sums, MERGED_COLUMNS, shares);
}

static void merge_rows(merged_rows *rows) {
    const fa_merge_problem *p = rows->problem;
    real totals[MERGED_ROWS];
    find_tops(rows);
    int64_t column = 0;
    do {  // once even without columns, for the totals
        merge_columns(rows, column, totals);
        column += MERGED_COLUMNS;
    } while (column < p->columns);
    for (int r = 0; r < rows->count; r++) {
        real lse = (real)(rows->tops[r] + (FA_DOUBLE ? log(totals[r]) : logf((float)totals[r])));
        memcpy(p->lse.data + (rows->first + r) * p->lse.row, &lse, sizeof lse);
    }
}

static void merge(fa_worker *worker) {
    const fa_merge_problem *p = worker->job->context;
    int64_t step = fa_rows_per_task(p->columns + 1);
    merged_rows rows = {.problem = p};
    for (int64_t task; (task = fa_claim(worker)) >= 0;) {
        int64_t end = fa_min((task + 1) * step, p->rows);
        for (rows.first = task * step; rows.first < end; rows.first += MERGED_ROWS) {
            rows.count = (int)fa_min(MERGED_ROWS, end - rows.first);
            merge_rows(&rows);
        }
    }
}

#endif
