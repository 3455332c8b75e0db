// The prefill kernel. Rows lie across the lanes of a score tile, so maxima and sums need no
// horizontal step, and all the rows of a work item share each tile of keys and values.
//
//   for each tile of keys:      pack its keys and values, once a panel needs them
//     for each panel of rows:   scores, softmax, weighted values: see exact_tile.h
#ifndef FASTATTN_KERNEL_PREFILL_PREFILL_H
#define FASTATTN_KERNEL_PREFILL_PREFILL_H

#include "kernel/prefill/exact_tile.h"
#include "kernel/prefill/lookahead.h"
#include "kernel/prefill/quantized_tile.h"

INLINE bool quantizes(const workspace *w) { return !FA_DOUBLE && w->integers.quantizes; }

// Whether a bfloat16 call's sequence is faster in integers. Its own shape alone decides.
static bool outruns_bfloat16(const fa_sequence *s) {
    const fa_problem *p = s->problem;
    if (p->has_left || p->masks[0].data || p->masks[1].data || p->bias.data || p->structure ||
        p->dropout)
        return false;
    int64_t rows = fa_min(s->live_queries, s->queries) * (p->heads / p->kv_heads);
    return fa_min(rows, s->live_keys) >= (p->has_right ? 2 : 1) * INT8_OVER_BFLOAT16;
}

// Whether nothing but hiding comes between the product and the entry's softmax.
INLINE bool may_defer_scale(const workspace *w) {
    const fa_problem *p = w->problem;
    return w->gemm.calls->softmax_to_rows && w->panels.factor > 0 && late_scale(p) == 1 &&
           !has_score_options(p) && !p->bias.data && !fa_bias_kind_of(p) && !p->dropout;
}

// Integers take their operands from the float entry.
static void start_prefill(workspace *w) {
    const fa_gemm *entry = w->plan->gemm.entry;
    bool integers = !FA_DOUBLE && w->integers.widths &&
                    (entry == &FLOAT_GEMM || outruns_bfloat16(&w->now->sequence));
    w->gemm.entry = integers ? &FLOAT_GEMM : entry;
    w->gemm.calls = w->gemm.entry->calls;
    for (int panel = 0; panel * PANEL_ROWS < w->row_count; panel++) load_panel(w, panel);
    w->deferred_scale = may_defer_scale(w) ? w->panels.factor : 1;
    w->integers.quantizes = false;
    if (integers) start_quantizing(w);
}

static void load_tokens(workspace *w, int64_t first, int count) {
    const gemm_calls *calls = w->gemm.calls;
    pack_options how = {.factor = 1, .few_uses = w->row_count <= 2 * PANEL_ROWS};
    w->packed_first = first;
    how.must_copy = quantizes(w) && w->problem->features % LANES;  // quantizing reads whole vectors
    calls->pack_scored_tokens(&w->gemm, &w->packed_keys, &w->now->kv, KEYS, first, count, how);
    how.must_copy = quantizes(w);
    how.keep_finite = w->nan_safe && !quantizes(w);
    calls->pack_summed_tokens(&w->gemm, &w->packed_values, &w->now->kv, VALUES, first, count, how);
    if (quantizes(w)) start_blocks(w, count);
}

// All the rows of a panel, from which its tiles are opened.
INLINE tile prefill_panel(const workspace *w, int panel) {
    tile rows = tile_of(w, panel * PANEL_ROWS, rows_in_panel(w, panel), &w->bands[panel]);
    rows.rows_across = true;
    rows.stride = PANEL_ROWS;
    rows.key_step = key_step_of(w->gemm.entry);
    rows.is_exact = !panel_quantizes(w, rows.band);
    return rows;
}

// `only` is NULL, or says which panels to compute.
static void attend_panels(workspace *w, state s, int64_t first, int64_t end, const bool *only) {
    lookahead ahead = {.has_next_item = only};
    first &= -key_step_of(w->gemm.entry);
    tile_iterator tiles = tiles_of(w, PANEL_ROWS, first, end, tile_keys(w));
    while (next_tile(&tiles) && !fa_cancelled(w->worker)) {
        look_ahead(w, &ahead, &tiles);
        bool loaded = false;
        for (int row = 0, panel = 0; row < w->row_count; row += PANEL_ROWS, panel++) {
            if (only && !only[panel]) continue;
            const tile rows = prefill_panel(w, panel);
            tile t;
            for (int64_t from = tiles.first; open_part(&t, &rows, &from, tiles.end);) {
                if (!loaded) load_tokens(w, tiles.first, (int)(tiles.end - tiles.first));
                loaded = true;
                if (t.biased && w->problem->bias.data)
                    prefetch_bias(w, row + PANEL_ROWS, tiles.first, end);
                if (t.is_exact)
                    accumulate_tile(w, from_state_row(s, row), panel, &t);
                else
                    accumulate_quantized_tile(w, from_state_row(s, row), panel, &t);
            }
        }
    }
}

// Replaces the rows that quantizing has moved too far. Their whole panels are computed again, so
// that a row's bits do not depend on which of its neighbours are replaced too.
static void redo_inexact_rows(workspace *w, state s, int64_t first, int64_t end) {
    quantized_space *space = &w->integers;
    bool *redone = space->inexact_panels;
    bool any = false;
    for (int panel = 0; panel * PANEL_ROWS < w->row_count; panel++) {
        redone[panel] = w->started[panel] && panel_quantizes(w, &w->bands[panel]) &&
                        mark_inexact_rows(w, s, panel);
        if (redone[panel]) w->started[panel] = false;
        any |= redone[panel];
    }
    if (!any) return;

    state exact = state_at(space->exact_state, w->problem, w->row_count);
    clear_state(exact, w->row_count);
    space->quantizes = false;
    attend_panels(w, exact, first, end, redone);
    space->quantizes = true;
    for (int r = 0; r < w->row_count; r++) {
        if (!redone[r / PANEL_ROWS] || !space->inexact_rows[r]) continue;
        set_softmax(s, r, splat_softmax(exact, r));
        memcpy(from_state_row(s, r).out, from_state_row(exact, r).out,
               (size_t)s.stride * sizeof(real));
    }
}

static void run_prefill(workspace *w, state s, int64_t first, int64_t end) {
    if (quantizes(w)) clear_errors(w);
    attend_panels(w, s, first, end, NULL);
    if (quantizes(w)) redo_inexact_rows(w, s, first, end);
    if (!w->gemm.calls->reorder_sums) return;
    for (int row = 0, panel = 0; row < w->row_count; row += PANEL_ROWS, panel++)
        if (w->started[panel])
            sums_to_rows(&w->gemm, from_state_row(s, row).out, rows_in_panel(w, panel),
                         (int)w->problem->value_features);
}

#endif
