// Adds a tile's score gradients to those of the bias: to an array, or to the parts of a structure.
#ifndef FASTATTN_KERNEL_BACKWARD_BIAS_GRADIENT_H
#define FASTATTN_KERNEL_BACKWARD_BIAS_GRADIENT_H

#include "kernel/backward/sums.h"
#include "kernel/common/arena.h"
#include "kernel/mask/bias.h"
#include "mask/index.h"

// The reduction is ordered row by row, which cannot protect a gradient that has no query axis. So a
// task sums that in scratch, and adds the sums when it ends. They are zeros between tasks.
//
//            origin   touched.first   touched.end      origin + width
//   head 0   | 0 ...  | sums ...      | 0 ...          |
//   head 1   | 0 ...  | sums ...      | 0 ...          |     for the heads that share a KV head
typedef struct {
    double *data;  // NULL if the gradient has a query axis
    int64_t heads, width, origin;
    fa_range touched;
} bias_sums;

static const fa_range UNTOUCHED = {INT64_MAX, 0};

// `most_keys` is the most that a task has.
static bias_sums lay_out_bias_sums(arena *a, const fa_problem *p, int part, int64_t most_keys) {
    const fa_array *gradient = fa_bias_gradient(p, part);
    bias_sums sums = {.touched = UNTOUCHED};
    if (!gradient || gradient->row || !most_keys) return sums;
    sums.heads = gradient->head ? p->heads / p->kv_heads : 1;
    sums.width = fa_bias_kind_of(p) ? p->structure->widths[part] : most_keys;
    size_t count = (size_t)(sums.heads * sums.width);
    sums.data = TAKE(a, double, count);
    if (sums.data) memset(sums.data, 0, count * sizeof(double));
    return sums;
}

// Where the rows of a tile add to one gradient. Nothing is added if `data` is NULL.
typedef struct {
    char *data;
    fa_type type;
    ptrdiff_t column, offsets[MOST_TILE_ROWS];
    bias_sums *sums;
} bias_target;

static void aim_at(bias_target *to, bias_sums *sums, const tile *t, int part) {
    const fa_array *gradient = fa_bias_gradient(t->sequence->problem, part);
    to->sums = sums;
    to->data = (char *)sums->data;
    to->type = FA_FLOAT64;
    to->column = sizeof(double);
    if (sums->data) {
        for (int r = 0; r < t->row_count; r++) {
            int64_t head = sums->heads > 1 ? t->rows[r].head % sums->heads : 0;
            to->offsets[r] = (head * sums->width - sums->origin) * to->column;
        }
    } else if (gradient) {
        to->data = fa_by_query(gradient, t->sequence);
        to->type = gradient->type;
        to->column = gradient->column;
        find_rows(to->offsets, gradient, t->rows, t->row_count);
    }
}

INLINE char *touch(bias_target *to, int r, int64_t column, int count) {
    fa_range *touched = &to->sums->touched;
    touched->first = fa_min(touched->first, column);
    touched->end = fa_max(touched->end, column + count);
    return to->data + (to->offsets[r] + column * to->column);
}

// Adds the sum of `count` values to one column of row r.
INLINE void add_to_column(bias_target *to, int r, int64_t column, const real *values, int count) {
    if (to->data && count) add_number(to->type, touch(to, r, column, 1), sum_row(values, count));
}

// Adds them to `count` columns, one each.
INLINE void add_to_columns(bias_target *to, int r, int64_t first, const real *values, int count) {
    if (!to->column)
        add_to_column(to, r, first, values, count);
    else if (to->data && count)
        add_row(to->type, touch(to, r, first, count), to->column, values, count, 1);
}

// Adds each row's sum over `count` keys, which start at `d_scores`, to one of its columns.
static void add_row_sums(bias_target *to, const tile *t, int64_t column, const real *d_scores,
                         int count) {
    row_values totals;
    for (int lane = 0; to->data && lane < t->row_count; lane += LANES) {
        vec sums[CHAINS] = {0};
        const real *at = d_scores + lane;
        int left = count;
        for (; left >= CHAINS; left -= CHAINS, at += CHAINS * t->stride)
            UNROLLED(i, CHAINS) sums[i] += load(at + i * t->stride);
        for (; left; left--, at += t->stride) sums[0] += load(at);
        store(totals + lane, (sums[0] + sums[1]) + (sums[2] + sums[3]));
    }
    for (int r = 0; to->data && r < t->row_count; r++)
        add_number(to->type, touch(to, r, column, 1), totals[r]);
}

// Turns [key][row] into [row][key], in the tile's `spare`. Returns the stride.
static ptrdiff_t transpose_to_rows(const tile *t, const real *d_scores) {
    ptrdiff_t stride = padded(t->keys);
    ptrdiff_t offsets[MOST_TILE_KEYS + LANES];
    for (int key = 0; key < stride; key++)
        offsets[key] = fa_min(key, t->keys - 1) * t->stride * (ptrdiff_t)sizeof(real);
    matrix by_key = {(const char *)d_scores, REAL_TYPE, 0, sizeof(real), padded(t->row_count)};
    pack_transposed(t->spare, stride, &by_key, offsets, t->keys, 1);
    return stride;
}

static void add_grid_gradient(bias_sums sums[2], const tile *t, const real *d_scores) {
    bias_target by_row, by_column;
    aim_at(&by_row, &sums[0], t, 0);
    aim_at(&by_column, &sums[1], t, 1);
    ptrdiff_t stride = by_column.data ? transpose_to_rows(t, d_scores) : 0;
    EACH_GRID_SPAN(t) {
        add_row_sums(&by_row, t, span.row, d_scores + span.key * t->stride, span.count);
        for (int r = 0; by_column.data && r < t->row_count; r++)
            add_to_columns(&by_column, r, span.column, t->spare + r * stride + span.key,
                           span.count);
    }
}

static void add_relative_gradient(bias_target *to, const tile *t, const real *d_scores) {
    int64_t sole = sole_table_entry(t);
    if (sole >= 0) {
        add_row_sums(to, t, sole, d_scores, t->keys);
        return;
    }
    ptrdiff_t stride = transpose_to_rows(t, d_scores);
    int64_t last = t->sequence->problem->structure->widths[0] - 1;
    for (int r = 0; r < t->row_count; r++) {
        const real *values = t->spare + r * stride;
        table_span span = span_in_table(t, &t->rows[r]);
        add_to_column(to, r, 0, values, span.low);
        add_to_columns(to, r, span.place, values + span.low, span.high - span.low);
        add_to_column(to, r, last, values + span.high, t->keys - span.high);
    }
}

// `d_scores` is shaped like the tile, with rows across. This overwrites the tile's `spare`.
OUTLINE void add_bias_gradient(bias_sums sums[2], const tile *t, const real *d_scores) {
    FA_ASSERT(t->rows_across && t->keys <= MOST_TILE_KEYS);
    fa_bias_kind kind = fa_bias_kind_of(t->sequence->problem);
    if (kind == FA_GRID_BIAS) {
        add_grid_gradient(sums, t, d_scores);
        return;
    }
    bias_target to;
    aim_at(&to, &sums[0], t, 0);
    if (kind == FA_RELATIVE_BIAS) {
        add_relative_gradient(&to, t, d_scores);
        return;
    }
    ptrdiff_t stride = transpose_to_rows(t, d_scores);
    for (int r = 0; r < t->row_count; r++)
        add_to_columns(&to, r, t->first_key, t->spare + r * stride, t->keys);
}

// Adds a task's sums to the gradient, and clears them.
static void flush_bias_sums(bias_sums *sums, const fa_sequence *s, int64_t kv_head, int part) {
    const fa_array *gradient = fa_bias_gradient(s->problem, part);
    for (int64_t head = 0; head < sums->heads; head++) {
        char *to = fa_by_query(gradient, s) + (kv_head * sums->heads + head) * gradient->head;
        for (int64_t column = sums->touched.first; column < sums->touched.end; column++) {
            double *sum = &sums->data[head * sums->width + column - sums->origin];
            add_number(gradient->type, to + column * gradient->column, *sum);
            *sum = 0;
        }
    }
    sums->touched = UNTOUCHED;
}

#endif
