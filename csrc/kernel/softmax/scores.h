// The steps between a dot product and a weight. Every kernel shares them: each works on vectors of
// scores, row parameters and key numbers, whether rows or keys lie across the lanes.
#ifndef FASTATTN_KERNEL_SOFTMAX_SCORES_H
#define FASTATTN_KERNEL_SOFTMAX_SCORES_H

#include "kernel/mask/bias.h"
#include "kernel/program/interpreter.h"

// The scale is applied to the queries. One that `real` cannot hold is applied as two equal factors,
// the second of them to the scores.
INLINE real late_scale(const fa_problem *p) {
    double size = fabs(p->scale);
    if (FA_DOUBLE || size == 0 || (size > 1e-30 && size < 1e30)) return 1;
    return (real)(size < 1e76 ? sqrt(size) : 1e38);
}

INLINE real early_scale(const fa_problem *p) {
    real late = late_scale(p);
    return late == 1 ? (real)p->scale : p->scale < 0 ? -late : late;
}

// `values` has the shape of the tile.
INLINE void scale_tile(const tile *shape, real *values, real factor) {
    if (factor == 1) return;
    const tile t = *shape;
    EACH_VECTOR(t) store(values + at, load(values + at) * splat(factor));
}

INLINE void cap_vectors(int count, tile t, ptrdiff_t at, real cap) {
    vec x[CHAINS];
    UNROLLED(i, count) x[i] = load(t.scores + at + i * t.stride) * splat(1 / cap);
    tanh_each(count, x);
    UNROLLED(i, count) {
        if (t.cap_slopes) store(t.cap_slopes + at + i * t.stride, fmadd(-x[i], x[i], splat(1)));
        store(t.scores + at + i * t.stride, x[i] * splat(cap));
    }
}

// For a cap so far from 1 that score / cap could leave the range of `real`. The cap is applied as
// two equal factors, and a score on which tanh is linear is left as it is.
OUTLINE void cap_extremely(const tile *shape, double softcap) {
    const tile t = *shape;
    const real linear_below = FA_DOUBLE ? (real)1e-8 : (real)1e-4;  // x^2 / 3 is lost in rounding
    const double most = REAL_MAX / 8;                               // its inverse is normal
    double wanted = sqrt(softcap);
    vec root = splat((real)(wanted > most ? most : wanted < 1 / most ? 1 / most : wanted));
    EACH_VECTOR(t) {
        vec score = load(t.scores + at);
        vec x = score / root / root;
        bits linear = (bits)(absolute(x) < splat(linear_below));
        tanh_each(1, &x);
        if (t.cap_slopes) store(t.cap_slopes + at, fmadd(-x, x, splat(1)));
        vec capped = minimum(splat(REAL_MAX), maximum(splat(-REAL_MAX), x * root * root));
        store(t.scores + at, blend(linear, score, capped));
    }
}

INLINE void cap_scores(tile t, double softcap) {
    const double most = sqrt(REAL_MAX);
    if (softcap > most || softcap < 1 / most) {
        tile copy = t;  // so that `t` itself can stay in registers
        cap_extremely(&copy, softcap);
        return;
    }
    real cap = (real)softcap;
    for (int lane = 0; lane < tile_lanes(t); lane += LANES) {
        int outer = 0;
        for (; outer + 2 <= tile_height(t); outer += 2)
            cap_vectors(2, t, outer * t.stride + lane, cap);
        if (outer < tile_height(t)) cap_vectors(1, t, outer * t.stride + lane, cap);
    }
}

INLINE void add_alibi(tile t, const fa_array *array) {
    row_values slopes, positions;
    for (int r = 0; r < padded(t.row_count); r++) {
        const fa_row *row = tile_row(t, r);
        slopes[r] = -read_by_head(array, t.sequence, row);
        positions[r] = (real)((double)t.sequence->offset + (double)(row->query - t.first_key));
    }
    EACH_VECTOR(t) {
        vec distance = absolute(of_row(t, positions, outer, lane) - key_numbers(t, outer, lane));
        store(t.scores + at, fmadd(of_row(t, slopes, outer, lane), distance, load(t.scores + at)));
    }
}

INLINE void add_bias(tile t) {
    EACH_VECTOR(t) put_bias(true, t, at, load(t.bias + at));
}

// Hides the keys outside each row's band, and any lanes past the tile's last key.
INLINE void hide_outside(tile t, int64_t first, int64_t end) {
    if (first >= end) return;
    if (t.rows_across) {
        t.scores += (first - t.first_key) * t.stride;
        t.first_key = first;
        t.keys = (int)(end - first);
    }
    row_values firsts, ends;
    for (int r = 0; r < (t.rows_across ? padded(t.row_count) : t.row_count); r++) {
        firsts[r] = (real)(int)fa_clamp(tile_row(t, r)->first - t.first_key, 0, t.keys);
        ends[r] = (real)(int)fa_clamp(tile_row(t, r)->end - t.first_key, 0, t.keys);
    }
    EACH_VECTOR(t) {
        vec key = key_numbers(t, outer, lane);
        bits inside = (bits)(key >= of_row(t, firsts, outer, lane)) &
                      (bits)(key < of_row(t, ends, outer, lane));
        store(t.scores + at, blend(inside, load(t.scores + at), splat(-INFINITY)));
    }
}

// Whether adjust_scores does more than scale, add a bias and hide keys.
INLINE bool has_score_options(const fa_problem *p) {
    return p->softcap || p->slopes.data || p->program;
}

INLINE void adjust_scores_as(bool rows_across, tile t) {
    const fa_problem *p = t.sequence->problem;
    t.rows_across = rows_across;
    scale_tile(&t, t.scores, late_scale(p));
    if (p->softcap) cap_scores(t, p->softcap);
    if (p->slopes.data) add_alibi(t, &p->slopes);
    if (p->program) {
        tile copy = t;  // so that `t` itself can stay in registers
        run_program(&copy);
    } else if (t.biased) {
        add_bias(t);
    }
    if (rows_across && t.bias_is_late) {
        tile copy = t;  // so that `t` itself can stay in registers
        add_late_bias(&copy);
    }
    int64_t first = t.first_key;
    int64_t end = first + t.keys;
    int64_t common_first = fa_clamp(t.band->common_first, first, end);
    int64_t common_end = fa_clamp(t.band->common_end, common_first, end);
    if (rows_across) {
        hide_outside(t, first, common_first);
        hide_outside(t, common_end, end);
    } else if (common_end - common_first < padded(t.keys)) {
        hide_outside(t, first, end);
    }
}

// Turns scaled dot products into final scores, with -inf for hidden keys.
OUTLINE void adjust_scores(const tile *t) {
    if (t->rows_across)
        adjust_scores_as(true, *t);
    else
        adjust_scores_as(false, *t);
}

#endif
