// The interface between the prefill and backward kernels and a way to multiply matrices: an entry.
// runtime/kernels.h has an entry's geometry. All its products have a tile [key][row] on one side:
//
//   call      computes                               forward   backward
//   scores    tile[key][row] = tokens . panels       K Q       K Q, V dO
//   to_rows   sums[row][feature] += tile tokens      P V       dS K
//   to_keys   sums[key][feature] += tile rows                  P dO, dS Q
//
// The other side is an operand, which the entry packs from the stored type, in a layout of its own.
// Tiles and sums are `real`. A tile starts at a multiple of kr keys and of LANES rows. The rows of
// sums are padded(features) long, and a call gets those of its tile.
#ifndef FASTATTN_KERNEL_GEMM_GEMM_H
#define FASTATTN_KERNEL_GEMM_GEMM_H

#include "kernel/common/arena.h"
#include "kernel/common/prefetch.h"
#include "kernel/common/tile.h"
#include "kernel/kv/view.h"
#include "kernel/softmax/state.h"
#include "runtime/kernels.h"

typedef enum {
    PANELS,         // rows, for `scores`
    SCORED_TOKENS,  // tokens, for `scores`
    SUMMED_TOKENS,  // for `to_rows`
    SUMMED_ROWS,    // for `to_keys`
} operand_role;

typedef struct {
    real *memory;  // of operand_size elements
    int capacity, features;

    // Packing sets these.
    packed layout;  // the entry's own, in `memory` or in the caller's array
    // What packing has left out of the factor, by which the caller then scales the tile. A factor
    // of 1 stays 1, and summed rows and summed tokens leave the same part.
    real factor;
    bool had_non_finite;  // with keep_finite, zeros have replaced some numbers
} operand;

typedef struct {
    real factor;       // 1 for scored tokens
    bool keep_finite;  // put 0 for NaN and infinity: a hidden one would enter sums as 0 * NaN
    bool must_copy;    // for the integer products, which read the float entry's operands
    bool few_uses;     // too few products follow to pay for a copy
} pack_options;

// The part of a tile that a product takes, and where that starts in the operands.
typedef struct {
    real *data;  // data[key * stride + row]
    ptrdiff_t stride;
    int keys, rows;
    int key, row;  // its first, counted from the operands' first
} gemm_tile;

// What a worker holds for its entry.
typedef struct {
    const fa_gemm *entry;
    const struct gemm_calls *calls;  // the entry's
    real *scratch;
    prefetch_queue *prefetch;  // each micro-kernel should take a step of it
} gemm_context;

typedef struct gemm_calls {
    // Both count elements of `real`.
    size_t (*operand_size)(operand_role role, int capacity, int features);
    size_t (*scratch_size)(int most_features);

    // Row r lies offsets[r] bytes after from->data, as find_rows gives them. pack_panel takes up to
    // PANEL_ROWS rows, which become those of the operand from `first` on.
    void (*pack_panel)(gemm_context *, operand *to, int first, const matrix *from,
                       const ptrdiff_t *offsets, int rows, real factor);
    void (*pack_summed_rows)(gemm_context *, operand *to, const matrix *from,
                             const ptrdiff_t *offsets, int rows, pack_options);
    // The view's tokens first..first + count become those of the operand from 0 on.
    void (*pack_scored_tokens)(gemm_context *, operand *to, const kv_view *from, side,
                               int64_t first, int count, pack_options);
    void (*pack_summed_tokens)(gemm_context *, operand *to, const kv_view *from, side,
                               int64_t first, int count, pack_options);

    // `scores` overwrites the tile, up to a multiple of kr keys if it likes. `to_keys` always adds,
    // and may add zeros as far.
    void (*scores)(gemm_context *, const gemm_tile *, const operand *tokens, const operand *panels);
    void (*to_keys)(gemm_context *, const gemm_tile *, const operand *rows, real *sums);
    // Without `add` it overwrites the sums. `decay` is NULL, or each row's factor for the old ones.
    void (*to_rows)(gemm_context *, const gemm_tile *, const operand *tokens, real *sums, bool add,
                    const real *decay);
    // Optional: the softmax and `to_rows` in one, for an entry that rounds its weights, and so
    // needs a less exact exponential. The scores are the tile times `factor`, which is above 0.
    void (*softmax_to_rows)(gemm_context *, const gemm_tile *, real factor, const operand *tokens,
                            const state *, bool add);
    // Optional, for an entry whose `to_rows` orders the sums of each vector of rows in its own way.
    // Puts whole vectors of rows into that order, or back.
    void (*reorder_sums)(gemm_context *, real *sums, int rows, int features, bool back);
} gemm_calls;

INLINE gemm_context take_context(arena *a, const fa_gemm *entry, const fa_problem *p,
                                 prefetch_queue *prefetch) {
    FA_ASSERT(entry->kr > 0 && !(entry->kr & (entry->kr - 1)));
    FA_ASSERT(entry->tile_keys <= MOST_TILE_KEYS && entry->backward_keys <= MOST_TILE_KEYS);
    FA_ASSERT(entry->tile_keys % fa_max(entry->kr, LANES) == 0);
    FA_ASSERT(entry->backward_keys % fa_max(entry->kr, 2) == 0);
    size_t size = entry->calls->scratch_size((int)fa_max(p->features, p->value_features));
    return (gemm_context){entry, entry->calls, TAKE(a, real, size), prefetch};
}

// It has room for at least `least` elements, for a caller with another use for the memory.
INLINE operand take_operand(arena *a, const fa_gemm *entry, operand_role role, int64_t capacity,
                            int64_t features, size_t least) {
    size_t size = entry->calls->operand_size(role, (int)capacity, (int)features);
    return (operand){.memory = TAKE(a, real, size > least ? size : least),
                     .capacity = (int)capacity,
                     .features = (int)features};
}

// Call these before and after a run of `to_rows`, on sums whose rows are padded(features) long.
INLINE void sums_from_rows(gemm_context *c, real *sums, int rows, int features) {
    if (c->calls->reorder_sums) c->calls->reorder_sums(c, sums, rows, features, false);
}

INLINE void sums_to_rows(gemm_context *c, real *sums, int rows, int features) {
    if (c->calls->reorder_sums) c->calls->reorder_sums(c, sums, rows, features, true);
}

// Tiles start at multiples of this many keys, which fixes the order of their sums.
INLINE int key_step_of(const fa_gemm *entry) { return (int)fa_max(entry->kr, 2); }

#endif
