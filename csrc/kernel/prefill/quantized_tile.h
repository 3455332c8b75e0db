// One tile of the prefill kernel, with integer products where they keep the precision.
//
//   keys      0           64          128         192
//   panel        ########|===========|===========|####          # exact    = integers
//
// Integers take the blocks in which the panel's rows see every key, so no hidden key has a say in a
// mean or a step. On such a block each row gets the coarsest scores that it can bear, judged by its
// own query alone. All rows then take the same path, so none changes the bits of another.
#ifndef FASTATTN_KERNEL_PREFILL_QUANTIZED_TILE_H
#define FASTATTN_KERNEL_PREFILL_QUANTIZED_TILE_H

#include "kernel/prefill/quantized_error.h"
#include "kernel/prefill/quantized_outliers.h"
#include "tuning/masks.h"

typedef bits row_mask[SCORE_VECTORS];

// NULL if these products cannot stand for the operand.
INLINE const quantized_operand *packed_once(lazy_operand *lazy, packer *pack_it, packed from,
                                            int count, int64_t features) {
    if (lazy->stage == UNPACKED)
        lazy->stage = pack_it(&lazy->packed, from, count, (int)features) ? PACKED : REFUSED;
    return lazy->stage == PACKED ? &lazy->packed : NULL;
}

INLINE int block_number(int64_t key) { return (int)((uint64_t)key / BLOCK_KEYS % TILE_BLOCKS); }

INLINE packed from_key(packed m, int64_t skipped) {
    m.data += skipped * m.row;
    return m;
}

// Puts a panel's rows in the order of their queries' lengths. Those that need finer products then
// share vectors, and few vectors are multiplied twice. No bit depends on the lane that a row has.
static void sort_panel(workspace *w, int panel) {
    const real *queries = float_panel(&w->panels, panel);
    int count = rows_in_panel(w, panel);
    // Each length's bits, which order NaN too, made distinct by the row's number.
    signed_words orders[SCORE_VECTORS];
    for (int v = 0; v * LANES < count; v++) {
        vec sums[2] = {splat(0), splat(0)};
        for (int c = 0; c + 2 <= w->problem->features; c += 2)
            UNROLLED(i, 2) {
                vec x = load(queries + (c + i) * PANEL_ROWS + v * LANES);
                sums[i] = fmadd(x, x, sums[i]);
            }
        orders[v] = (signed_words)(sums[0] + sums[1]) & -MOST_TILE_ROWS;
        orders[v] |= round_to_integers((floats)lane_numbers()) + v * LANES;
    }
    fa_row *rows = w->rows + panel * PANEL_ROWS;
    fa_row before[PANEL_ROWS];
    memcpy(before, rows, (size_t)count * sizeof *rows);
    for (int v = 0; v * LANES < count; v++) {
        signed_words places = {0};
        for (int r = 0; r < count; r++) places -= orders[r / LANES][r % LANES] < orders[v];
        for (int i = 0; i < fa_min(LANES, count - v * LANES); i++)
            rows[places[i]] = before[v * LANES + i];
    }
    load_panel(w, panel);
}

// Call when a work item starts. The choices depend on the sequence, and not on how it was cut.
static void start_quantizing(workspace *w) {
    quantized_space *space = &w->integers;
    const fa_problem *p = w->problem;
    const fa_sequence *s = &w->now->sequence;
    int64_t rows = fa_min(s->live_queries, s->queries) * (p->heads / p->kv_heads);
    space->quantizes = rows >= space->entries[0]->fewest_rows && late_scale(p) == 1;
    // Biases and Masks are read fastest, and some only, with the rows in their own order.
    bool sorts = space->quantizes && space->widths > 1 && !p->structure && !p->bias.data;
    for (int panel = 0; panel * PANEL_ROWS < w->row_count; panel++) {
        const fa_band *band = &w->bands[panel];
        if (sorts && band->common_end - band->common_first >= SORTING_KEYS) sort_panel(w, panel);
        for (int width = 0; width < space->widths; width++)
            space->queries[width][panel].stage = UNPACKED;
    }
}

// Whether a panel's rows share enough keys to pay for rounding. Where its band starts late, each
// block also serves fewer panels.
INLINE bool panel_quantizes(const workspace *w, const fa_band *band) {
    if (FA_DOUBLE || !w->integers.quantizes) return false;
    int fewest = w->integers.entries[0]->fewest_keys + (band->common_first ? BLOCK_KEYS : 0);
    return band->common_end - band->common_first >= fewest;
}

// Call when a tile's `count` tokens are packed. In NaN-safe mode, integers must refuse a block
// whose values were not finite, as they would without it.
static void start_blocks(workspace *w, int count) {
    quantized_space *space = &w->integers;
    for (int block = 0; block < TILE_BLOCKS; block++) {
        space->values[block].stage = UNPACKED;
        space->values[block].sink_count = 0;
        for (int width = 0; width < space->widths; width++)
            space->keys[width][block].stage = UNPACKED;
    }
    operand *values = &w->packed_values;
    int64_t end = w->packed_first + count;
    for (int64_t key = w->packed_first, stop; w->nan_safe && key < end; key = stop) {
        stop = fa_min(end, fa_round_up(key + 1, BLOCK_KEYS));
        packed block = from_key(values->layout, key - w->packed_first);
        if (!keep_finite(block, (int)(stop - key), values->features, 1)) continue;
        values->had_non_finite = true;
        space->values[block_number(key)].stage = REFUSED;
    }
}

INLINE gemm_args exact_scores(const workspace *w, const tile *t) {
    gemm_tile scores = in_operands(w, t);
    return score_args(&scores, &w->packed_keys, &w->panels);
}

// The variance that rounding adds to a vector of rows' scores. A rounded number is off by
// 1 / sqrt(12) of its step, as a root mean square. It is not finite for a row that is not.
INLINE vec score_variances(const quantized_operand *q, const quantized_operand *k, int lane) {
    vec step = load(q->steps + lane);
    vec from_keys = load(q->lengths + lane) * splat(k->key_step);
    return fmadd(step * step, splat(k->key_length), from_keys) * splat(1.0f / 12);
}

// Gives the chosen rows their raw scores from these products. `p` is for all rows. Other rows keep
// theirs, unless there are none to keep.
static void multiply_for(workspace *w, multiplier *multiply_them, gemm_args *p,
                         const row_mask chosen, bool keeps) {
    int first = 0;
    while (!any_lane(chosen[p->vectors - 1])) p->vectors--;
    while (!any_lane(chosen[first])) first++;
    real *raw = p->c + first * LANES;
    p->vectors -= first;
    p->column = first * LANES;
    p->b += first * sizeof(vec);
    p->c = keeps ? w->spare : raw;
    multiply_them(p, &w->prefetch);
    for (int v = 0; keeps && v < p->vectors; v++) {
        bits mask = chosen[first + v];
        for (int at = v * LANES; at < BLOCK_KEYS * PANEL_ROWS; at += PANEL_ROWS)
            store(raw + at, blend(mask, load(w->spare + at), load(raw + at)));
    }
}

// Fills in raw scores, steps, offsets and variances.
static void score_block(workspace *w, int panel, const tile *t, block_scores *b) {
    quantized_space *space = &w->integers;
    int features = (int)w->problem->features;
    int vectors = padded(t->row_count) / LANES;
    packed queries = by_rows(float_panel(&w->panels, panel), PANEL_ROWS);
    packed keys = from_key(w->packed_keys.layout, t->first_key - w->packed_first);
    const lazy_operand *values = &space->values[block_number(t->first_key)];
    row_mask exact;  // the rows that no integers have served
    for (int v = 0; v < vectors; v++) exact[v] = ~(bits){0};
    for (int v = 0; v < vectors; v++) store(b->variances + v * LANES, splat(0));
    real most = space->entries[0]->most_error;
    bool any_served = false;
    for (int width = 0; width < space->widths; width++) {
        const fa_quantized_gemm *gemm = space->entries[width];
        lazy_operand *lazy = &space->keys[width][block_number(t->first_key)];
        lazy->packed.sinks = values->sinks;
        lazy->packed.sink_count = values->sink_count;
        const quantized_operand *k = packed_once(lazy, gemm->pack_keys, keys, BLOCK_KEYS, features);
        if (!k) break;
        const quantized_operand *q = packed_once(&space->queries[width][panel], gemm->pack_queries,
                                                 queries, t->row_count, features);
        row_mask chosen;
        bits any_chosen = {0}, any_left = {0};
        for (int v = 0, lane = 0; v < vectors; v++, lane += LANES) {
            vec variance = score_variances(q, k, lane);
            chosen[v] = exact[v] & (bits)(variance <= splat(most * most));
            store(b->variances + lane, blend(chosen[v], variance, load(b->variances + lane)));
            vec step = load(q->steps + lane) * splat(k->unit);
            store(b->steps + lane,
                  any_served ? blend(chosen[v], step, load(b->steps + lane)) : step);
            exact[v] &= ~chosen[v];
            any_chosen |= chosen[v];
            any_left |= exact[v];
        }
        if (!any_lane(any_chosen)) continue;

        gemm_args p = exact_scores(w, t);
        p.a = k->words.data;
        p.b = (const char *)q->words.data;
        p.scaling.starts = q->starts;
        p.scaling.row_starts = k->starts;
        p.scaling.steps = k->steps;
        multiply_for(w, gemm->multiply_scores, &p, chosen, any_served);
        if (!any_served) score_key(b->offsets, b->rows, queries.data, k->means, features);
        any_served = true;
        if (!any_lane(any_left)) return;
    }
    gemm_args p = exact_scores(w, t);
    multiply_for(w, multiply_scores, &p, exact, any_served);
    for (int v = 0, lane = 0; v < vectors; v++, lane += LANES) {
        store(b->steps + lane,
              any_served ? blend(exact[v], splat(1), load(b->steps + lane)) : splat(1));
        store(b->offsets + lane,
              any_served ? blend(exact[v], splat(0), load(b->offsets + lane)) : splat(0));
    }
}

// `bias` may be NULL, and has no holes.
INLINE void scale_raw_scores(block_scores *b, const real *bias) {
    for (int lane = 0; lane < b->rows; lane += LANES) {
        vec step = load(b->steps + lane);
        vec offset = load(b->offsets + lane);
        real *raw = b->raw + lane;
        for (int at = 0; at < BLOCK_KEYS * PANEL_ROWS; at += CHAINS * PANEL_ROWS)
            UNROLLED(i, CHAINS) {
                int line = at + i * PANEL_ROWS;
                vec score = fmadd(load(raw + line), step, offset);
                if (bias) score = maximum(splat(-REAL_MAX), score + load(bias + lane + line));
                store(raw + line, score);
            }
        store(b->steps + lane, splat(1));
        store(b->offsets + lane, splat(0));
    }
}

// Turns raw scores into final ones, for the options and for exact weights. A bias that is the only
// option is added on the way.
OUTLINE void finish_scores(const tile *t, block_scores *b) {
    if (t->biased && t->bias && !has_score_options(t->sequence->problem)) {
        scale_raw_scores(b, t->bias);
        return;
    }
    scale_raw_scores(b, NULL);
    adjust_scores(t);
}

// Finds the top scores. One that is too large for a rough exponential moves into the offset.
INLINE void find_top_scores(block_scores *b) {
    for (int lane = 0; lane < b->rows; lane += LANES) {
        vec top = largest(b->raw + lane, PANEL_ROWS, BLOCK_KEYS, splat(-INFINITY));
        vec step = load(b->steps + lane);
        bits large = ~(bits)(absolute(top * step) <= splat(LARGEST_ROUGH_SCORE));
        store(b->tops + lane, top);
        if (!any_lane(large)) continue;
        vec offset = load(b->offsets + lane);
        store(b->tops + lane, blend(large, splat(0), top));
        store(b->offsets + lane, blend(large, fmadd(top, step, offset), offset));
        vec moved = blend(large, maximum(splat(-REAL_MAX), top), splat(0));
        for (real *at = b->raw + lane; at < b->raw + BLOCK_KEYS * PANEL_ROWS; at += PANEL_ROWS)
            store(at, load(at) - moved);
    }
}

// Makes the panel's results ready to be added to, each row times its decay.
static void rescale_results(workspace *w, state s, int panel, int rows, const real *decay) {
    if (!w->started[panel]) {
        memset(s.out, 0, sizeof(real) * (size_t)rows * (size_t)w->out_stride);
        w->started[panel] = true;
        return;
    }
    for (int r = 0; r < rows; r++) {
        real *line = s.out + (ptrdiff_t)r * w->out_stride;
        for (int c = 0; decay[r] != 1 && c < w->out_stride; c += LANES)
            store(line + c, load(line + c) * splat(decay[r]));
    }
}

// Advances a panel's state by a block of integer weights. The sum of weights, and the share of the
// mean value, come from the weights before rounding: small ones then count even if they became 0.
static void accumulate_weights(workspace *w, state s, int panel, const block_scores *b,
                               const quantized_operand *values) {
    real decay[PANEL_ROWS], factors[PANEL_ROWS], totals[PANEL_ROWS];
    bits any_raised = {0};
    for (int lane = 0; lane < b->rows; lane += LANES) {
        vec top = fmadd(load(b->tops + lane), load(b->steps + lane), load(b->offsets + lane));
        softmax rows = load_softmax(s, lane);
        bits raised = (bits)(top > rows.max);
        vec max = blend(raised, top + splat(MAXIMUM_MARGIN), rows.max);
        vec weight = exp_neg(top - max);
        vec total = load(b->weight_sums + lane) * weight;
        total += total - total;  // infinity becomes NaN
        store(decay + lane, softmax_update(&rows, max, total, FUSED));
        store_softmax(s, lane, rows);
        store(totals + lane, total);
        store(factors + lane, load(b->weight_steps + lane) * weight * splat(values->unit));
        add_variances(&w->integers, panel * PANEL_ROWS + lane, max,
                      variance_of_block(b, lane, values) * weight * weight);
        any_raised |= raised;
    }
    if (any_lane(any_raised) || !w->started[panel]) rescale_results(w, s, panel, b->rows, decay);

    gemm_args p;
    p.a = b->weights;
    p.c = s.out;
    p.c_row = w->out_stride;
    p.rows = b->rows;
    p.depth = BLOCK_KEYS;
    p.column = 0;
    p.scaling.of_values = true;
    p.scaling.starts = values->starts;
    p.scaling.row_starts = b->weight_starts;
    p.scaling.steps = values->steps;
    p.scaling.means = values->means;
    p.scaling.factors = factors;
    p.scaling.totals = totals;
    set_blocks(&p, values->words, 0, w->out_stride);
    w->integers.entries[0]->multiply_values(&p, &w->prefetch);
}

// Measures and rounds a block's values, if no panel has yet.
static const lazy_operand *values_of_block(workspace *w, const tile *t) {
    lazy_operand *lazy = &w->integers.values[block_number(t->first_key)];
    if (lazy->stage != UNPACKED) return lazy;
    int features = (int)w->problem->value_features;
    packed values = from_key(w->packed_values.layout, t->first_key - w->packed_first);
    real *lengths = lazy->packed.lengths;
    measure_values(lengths, values, features);
    // Dropout comes between the sum of the weights and their rounding, which are one pass.
    if (w->problem->dropout || has_outlier(lengths) || !find_sinks(lazy, values, features))
        lazy->stage = REFUSED;
    packed_once(lazy, w->integers.entries[0]->pack_values, values, BLOCK_KEYS, features);
    if (lazy->stage == REFUSED) lazy->sink_count = 0;
    return lazy;
}

static void accumulate_block(workspace *w, state s, int panel, const tile *t) {
    const fa_problem *p = w->problem;
    const fa_quantized_gemm *gemm = w->integers.entries[0];
    block_scores b;
    b.raw = t->scores;
    b.rows = t->row_count;
    b.weights = w->integers.weights;
    const lazy_operand *values = values_of_block(w, t);
    score_block(w, panel, t, &b);
    if (values->sink_count)
        score_sinks(w, panel, from_key(w->packed_keys.layout, t->first_key - w->packed_first), &b,
                    values);
    if (values->stage == REFUSED || t->biased || has_score_options(p)) finish_scores(t, &b);
    if (values->stage == REFUSED) {
        accumulate_scores(w, s, panel, t, &w->packed_values);
        add_score_variances(w, s, panel, &b, values->packed.lengths);
        return;
    }
    if (values->sink_count) accumulate_sinks(w, s, panel, t, &b, values);
    find_top_scores(&b);
    gemm->softmax(&b);
    accumulate_weights(w, s, panel, &b, &values->packed);
}

// The keys first..end of an open tile.
INLINE tile part_of(const tile *t, int64_t first, int64_t end) {
    tile part = *t;
    part.first_key = first;
    part.keys = (int)(end - first);
    part.bias += (first - t->first_key) * PANEL_ROWS;
    return part;
}

// The holes of every mask are in the bias. What a negligible bias pushes down may be garbage too,
// and must set no step.
static bool bias_masks(const tile *t, int64_t key) {
    const real *bias = t->bias + (key - t->first_key) * PANEL_ROWS;
    for (int lane = 0; lane < t->row_count; lane += LANES) {
        vec lows[CHAINS] = {splat(0), splat(0), splat(0), splat(0)};
        for (int line = 0; line < BLOCK_KEYS; line += CHAINS)
            UNROLLED(i, CHAINS)
                lows[i] = minimum(load(bias + (line + i) * PANEL_ROWS + lane), lows[i]);
        bits fine = ~(bits){0};
        UNROLLED(i, CHAINS) fine &= (bits)(lows[i] > splat(FA_NEGLIGIBLE_BIAS));
        if (any_lane(~fine & (bits)(lane_numbers() < splat((real)(t->row_count - lane)))))
            return true;
    }
    return false;
}

// `s` is the panel's state.
static void accumulate_quantized_tile(workspace *w, state s, int panel, const tile *t) {
    int64_t done = t->first_key;
    int64_t end = done + t->keys;
    int64_t key = fa_round_up(fa_clamp(t->band->common_first, done, end), BLOCK_KEYS);
    for (; key + BLOCK_KEYS <= fa_min(end, t->band->common_end); key += BLOCK_KEYS) {
        if (t->biased && bias_masks(t, key)) continue;
        if (done < key) {
            tile edge = part_of(t, done, key);
            accumulate_tile(w, s, panel, &edge);
        }
        done = key + BLOCK_KEYS;
        tile block = part_of(t, key, done);
        accumulate_block(w, s, panel, &block);
    }
    if (done < end) {
        tile edge = part_of(t, done, end);
        accumulate_tile(w, s, panel, &edge);
    }
}

#endif
