// The values of a block that integers would serve badly: those far longer or far shorter than the
// rest. quantized_error.h would catch the harm, but only by computing the rows twice.
#ifndef FASTATTN_KERNEL_PREFILL_QUANTIZED_OUTLIERS_H
#define FASTATTN_KERNEL_PREFILL_QUANTIZED_OUTLIERS_H

#include "kernel/gemm/float.h"
#include "kernel/prefill/exact_tile.h"

// Finds the squared length of each value of a block.
static void measure_values(real *lengths, packed from, int features) {
    for (int key = 0; key < BLOCK_KEYS; key += LANES) {
        vec squares[LANES];
        UNROLLED(i, LANES) squares[i] = splat(0);
        for (int c = 0; c < features; c += LANES) {
            const real *at = packed_at(from, key, c);
            UNROLLED(i, LANES) {
                vec x = load(at + i * BLOCK_COLUMNS);
                squares[i] = fmadd(x, x, squares[i]);
            }
        }
        store(lengths + key, sum_each(squares));
    }
}

// Gathers the values of a measured block that are short enough to be attention sinks. False if
// there are too many.
static bool find_sinks(lazy_operand *values, packed from, int features) {
    const real *lengths = values->packed.lengths;
    vec sum = splat(0);
    for (int key = 0; key < BLOCK_KEYS; key += LANES) sum += load(lengths + key);
    vec limit = sum_lanes(sum) * splat(1 / (BLOCK_KEYS * DRAINED_VALUE * DRAINED_VALUE));
    for (int first = 0; first < BLOCK_KEYS; first += LANES) {
        if (!any_lane((bits)(load(lengths + first) < limit))) continue;
        for (int key = first; key < first + LANES; key++) {
            if (!(lengths[key] < limit[0])) continue;
            if (values->sink_count == MOST_SINKS) return false;
            for (int c = 0; c < features; c += LANES)
                store(packed_at(values->sink_values, values->sink_count, c),
                      load(packed_at(from, key, c)));
            values->sinks[values->sink_count++] = key;
        }
    }
    return true;
}

// Whether most values of a measured block are far shorter than the longest.
static bool has_outlier(const real *lengths) {
    vec longest = splat(0), shorter = splat(0);
    for (int key = 0; key < BLOCK_KEYS; key += LANES)
        longest = maximum(longest, load(lengths + key));
    vec limit = max_lanes(longest) * splat(1 / (OUTLYING_VALUE * OUTLYING_VALUE));
    for (int key = 0; key < BLOCK_KEYS; key += LANES)
        shorter += WHERE(load(lengths + key) < limit, splat(1), splat(0));
    return sum_lanes(shorter)[0] > BLOCK_KEYS / 2;
}

INLINE void score_key_as(int vectors, real *scores, const real *queries, const real *key,
                         int features) {
    vec sums[CHAINS][SCORE_VECTORS];
    UNROLLED(i, CHAINS)
        UNROLLED(v, vectors) sums[i][v] = splat(0);
    const real *end = key + features;
    for (; key + CHAINS <= end; key += CHAINS, queries += CHAINS * PANEL_ROWS)
        UNROLLED(i, CHAINS)
            UNROLLED(v, vectors)
                sums[i][v] = accumulate(load(queries + i * PANEL_ROWS + v * LANES), splat(key[i]),
                                        sums[i][v]);
    for (; key < end; key++, queries += PANEL_ROWS)
        UNROLLED(v, vectors) sums[0][v] = fmadd(load(queries + v * LANES), splat(*key), sums[0][v]);
    UNROLLED(v, vectors)
        store(scores + v * LANES, (sums[0][v] + sums[1][v]) + (sums[2][v] + sums[3][v]));
}

// A panel's exact scores of one key.
OUTLINE void score_key(real *scores, int rows, const real *queries, const real *key, int features) {
    if (padded(rows) == PANEL_ROWS) {
        score_key_as(SCORE_VECTORS, scores, queries, key, features);
        return;
    }
    for (int lane = 0; lane < rows; lane += LANES)
        score_key_as(1, scores + lane, queries + lane, key, features);
}

// Puts exact scores in place of the sinks' rounded ones: an error in the score that has most of the
// weight would scale the whole result.
OUTLINE void score_sinks(const workspace *w, int panel, packed keys, block_scores *b,
                         const lazy_operand *values) {
    for (int i = 0; i < values->sink_count; i++) {
        real exact[PANEL_ROWS], *raw = b->raw + values->sinks[i] * PANEL_ROWS;
        score_key(exact, b->rows, float_panel(&w->panels, panel),
                  packed_at(keys, values->sinks[i], 0), (int)w->problem->features);
        for (int lane = 0; lane < b->rows; lane += LANES) {
            vec score = (load(exact + lane) - load(b->offsets + lane)) / load(b->steps + lane);
            bits rounded = (bits)(load(b->variances + lane) > splat(0)) & is_finite(score);
            store(raw + lane, blend(rounded, score, load(raw + lane)));
        }
    }
}

// Takes the sinks out of a block's scores, and multiplies their values exactly. The other weights
// are then rounded against their own top score, and not against a sink's.
OUTLINE void accumulate_sinks(workspace *w, state s, int panel, const tile *t, block_scores *b,
                              const lazy_operand *values) {
    tile sinks = *t;
    sinks.keys = values->sink_count;
    sinks.scores = w->spare;
    for (int lane = 0; lane < b->rows; lane += LANES) {
        // A step that has underflowed would turn -infinity into NaN.
        vec step = maximum(splat(2 * FLT_MIN), load(b->steps + lane));
        store(b->steps + lane, step);
        for (int i = 0; i < sinks.keys; i++) {
            real *raw = b->raw + values->sinks[i] * PANEL_ROWS + lane;
            store(sinks.scores + i * PANEL_ROWS + lane,
                  fmadd(load(raw), step, load(b->offsets + lane)));
            store(raw, splat(-INFINITY));
        }
    }
    sinks.first_key = w->packed_first;
    operand gathered = {.features = w->packed_values.features, .layout = values->sink_values};
    accumulate_scores(w, s, panel, &sinks, &gathered);
}

#endif
