// The state of the online softmax. Every kernel advances, merges and finishes its rows through
// this.
//
// Over the keys so far, a row has its largest score, its sum of e^(score - max), and the sum of
// values with those weights. With no key the maximum is -REAL_MAX, so that score - max is never
// NaN.
#ifndef FASTATTN_KERNEL_SOFTMAX_STATE_H
#define FASTATTN_KERNEL_SOFTMAX_STATE_H

#include "kernel/common/pack.h"

// A row in each lane.
typedef struct {
    vec max, sum;
} softmax;

// How a decayed sum and its new term are added. It is part of each kernel's bits.
typedef enum { FUSED, UNFUSED } rounding;

INLINE softmax empty_softmax(void) { return (softmax){splat(-REAL_MAX), splat(0)}; }

// Raises the maximum to `max`, and adds a sum of weights that were taken against that. Returns the
// decay: the factor for all that was summed before.
INLINE vec softmax_update(softmax *s, vec max, vec added, rounding how) {
    vec decay = exp_neg(s->max - max);
    s->max = max;
    s->sum = how == FUSED ? fmadd(s->sum, decay, added) : s->sum * decay + added;
    return decay;
}

// The factors for the weighted values of two states that become one.
typedef struct {
    vec own, other;
} merge_factors;

// Adds the state of other keys. `max` must be at least both maxima.
INLINE merge_factors softmax_merge(softmax *s, softmax other, vec max, rounding how) {
    vec weight = exp_neg(other.max - max);
    return (merge_factors){softmax_update(s, max, other.sum * weight, how), weight};
}

// `x` over the sum, and 0 for a row without keys.
INLINE vec softmax_finish(softmax s, vec x) {
    return WHERE(s.sum == splat(0), splat(0), x / s.sum);
}

// The state of some rows in memory, which are padded to whole vectors:
//
//   | max | sum | out[0] | out[1] | ...
typedef struct {
    real *max, *sum, *out;
    int stride;  // of `out`
} state;

static size_t state_bytes(const fa_problem *p, int64_t rows) {
    return sizeof(real) * (size_t)padded(rows) * (size_t)(2 + padded(p->value_features));
}

INLINE state state_at(void *memory, const fa_problem *p, int64_t rows) {
    real *max = memory;
    return (state){max, max + padded(rows), max + 2 * padded(rows), padded(p->value_features)};
}

INLINE state from_state_row(state s, ptrdiff_t row) {
    return (state){s.max + row, s.sum + row, s.out + row * s.stride, s.stride};
}

// A vector of rows, from `row` on.
INLINE softmax load_softmax(state s, int row) {
    return (softmax){load(s.max + row), load(s.sum + row)};
}

INLINE void store_softmax(state s, int row, softmax x) {
    store(s.max + row, x.max);
    store(s.sum + row, x.sum);
}

// One row, in every lane.
INLINE softmax splat_softmax(state s, int row) {
    return (softmax){splat(s.max[row]), splat(s.sum[row])};
}

INLINE void set_softmax(state s, int row, softmax x) {
    s.max[row] = x.max[0];
    s.sum[row] = x.sum[0];
}

// Leaves `out` as it is.
static void clear_state(state s, int rows) {
    for (int r = 0; r < rows; r += LANES) store_softmax(s, r, empty_softmax());
}

// Adds the keys of `part` to those of `total`.
static void merge_states(state total, state part, int rows) {
    for (int r = 0; r < rows; r++) {
        if (part.sum[r] == 0) continue;  // as if the part had been skipped, to the bit
        softmax row = splat_softmax(total, r);
        softmax other = splat_softmax(part, r);
        merge_factors f = softmax_merge(&row, other, maximum(row.max, other.max), UNFUSED);
        set_softmax(total, r, row);
        ptrdiff_t first = (ptrdiff_t)r * total.stride;
        for (ptrdiff_t at = first; at < first + total.stride; at += LANES)
            store(total.out + at,
                  fmadd(load(total.out + at), f.own, load(part.out + at) * f.other));
    }
}

#endif
