// The pieces of a forward pass: runs of rows, against all keys or one chunk of them.
#include <math.h>
#include <stdlib.h>

#include "../tuning/decoding.h"
#include "../tuning/products.h"
#include "parts.h"

bool fa_takes_few(const fa_kernels *kernels, int64_t rows, int64_t keys) {
    return rows <= (keys >= LONG_CACHE ? 2 * kernels->few_rows : kernels->few_rows);
}

// The rows that decide a sequence's kernel and chunks. Folded beams keep those of one beam.
static int64_t deciding_rows(const fa_problem *p, int64_t rows) {
    return p->folded ? fa_group_size(p) : rows;
}

static bool takes_few(const fa_plan *plan, int64_t rows, int64_t keys) {
    const fa_problem *p = plan->problem;
    if (plan->pass == FA_PASS_STATS) return false;
    if (p->additive.data || p->weights.data) return true;
    return fa_takes_few(plan->kernels, deciding_rows(p, rows), keys);
}

static int64_t shortest_chunk(const fa_plan *plan, bool few) {
    const fa_problem *p = plan->problem;
    if (few) return FEW_CHUNK_KEYS;
    int64_t tiles = CHUNK_TILES * CHUNK_FEATURES / (p->features + p->value_features);
    return fa_clamp(tiles, FEWEST_CHUNK_TILES, CHUNK_TILES) * plan->kernels->tile_keys;
}

// More than `keys` if there are no chunks.
static int64_t chunk_keys(const fa_plan *plan, bool few, int64_t rows, int64_t keys) {
    const fa_problem *p = plan->problem;
    if (deciding_rows(p, rows) > MOST_CHUNKED_ROWS || p->weights.data) return keys + 1;
    int64_t step = shortest_chunk(plan, few);
    return step * fa_max(1, fa_blocks(keys, step * MOST_CHUNKS));
}

// Whether a shorter sequence might get another kernel or other chunks than the longest.
bool fa_lengths_change_bits(const fa_plan *plan) {
    const fa_problem *p = plan->problem;
    if (p->q_lengths.data) return true;
    int64_t rows = (p->picked ? p->picked_count : p->queries) * fa_group_size(p);
    bool few = takes_few(plan, rows, p->keys);
    return few != takes_few(plan, rows, 0) || p->keys > chunk_keys(plan, few, rows, p->keys);
}

static int64_t first_page(const fa_paging *paging, int64_t sequence) {
    const fa_page_list *list = &paging->lists[sequence];
    return list->count > 0 ? list->entries[0] : -1;
}

// Names the pages that a sequence shares with a neighbour in the batch. 0 if it shares none.
static uintptr_t family_of(const fa_problem *p, int64_t sequence) {
    if (!p->paging.lists) return 0;
    int64_t page = first_page(&p->paging, sequence);
    bool before = sequence > 0 && first_page(&p->paging, sequence - 1) == page;
    bool after =
        sequence + 1 < fa_batch_size(&p->batch) && first_page(&p->paging, sequence + 1) == page;
    return before || after ? (uintptr_t)page + 1 : 0;
}

// Where the KV heads of a token, or of a short page, lie side by side, one task takes several, and
// reads memory in order. It takes fewer only if its chunks would not go round the threads.
static int spanned_heads(const fa_plan *plan, const fa_subject *subject, const fa_piece *whole,
                         int64_t chunks) {
    const fa_problem *p = plan->problem;
    bool tokens_first = p->k.head && llabs(p->k.head) < llabs(p->k.row);
    bool same_keys = !p->masks[0].data || !p->masks[0].head;
    bool plain = !p->additive.data && !p->weights.data && !p->structure;
    bool short_pages = p->paging.lists && p->paging.page_keys <= SHORT_PAGE_KEYS && p->k.row > 0 &&
                       p->k.head == p->paging.page_keys * p->k.row;
    bool adjacent = tokens_first || short_pages;
    if (!(whole->few && whole->rows <= FA_FEW_ROWS && adjacent && same_keys && plain)) return 1;
    int64_t most = fa_min(plan->kernels->most_kv_heads, MOST_SPANNED_ROWS / whole->rows);
    if (!tokens_first) most = fa_min(most, STAGE_BYTES / p->k.head);
    bool in_lanes = llabs(p->k.row) < llabs(p->k.column);  // fewer heads would take no less time
    if (plan->threads > 1 && !in_lanes) {
        double chunk_cost = whole->cost / (double)chunks;
        double fitting = subject->share / COARSE_PIECES / chunk_cost;
        if (fitting < (double)most) most = (int64_t)fitting;
    }
    return (int)fa_blocks(p->kv_heads, fa_blocks(p->kv_heads, fa_max(most, 1)));
}

// Into how many pieces to cut a sequence's rows, for the many-query kernel.
static int64_t count_row_pieces(const fa_plan *plan, const fa_subject *subject, int64_t panels,
                                int64_t chunks) {
    const fa_problem *p = plan->problem;
    int64_t panel_rows = plan->kernels->panel_rows;
    int64_t row_bytes = (p->features + p->value_features) * fa_type_size(p->arithmetic);
    int64_t factor = plan->products.integers[0] ? INTEGER_PIECE_FACTOR : 1;
    int64_t most_panels =
        fa_max(1, factor * fa_min(PIECE_BYTES / row_bytes, MOST_ROWS) / panel_rows);
    int64_t fewest = fa_blocks(panels, most_panels);
    if (plan->threads == 1) return fewest;
    double shares = subject->whole.cost / subject->share;
    int64_t efficient = panels / fa_blocks(factor * EFFICIENT_ROWS, panel_rows);
    int64_t fine = fa_min((int64_t)(FINE_PIECES * shares) + 1, efficient);
    int64_t coarse = fa_min((int64_t)(COARSE_PIECES * shares / (double)chunks) + 1, panels);
    if (plan->products.integers[0]) {
        int64_t one_each = (int64_t)ceil(shares / (double)chunks);
        coarse = fa_min(coarse, fa_max(one_each, panels * panel_rows / INTEGER_PIECE_ROWS));
    }
    return fa_max(fewest, fa_max(fine, coarse));
}

// Whether each chunk of a piece should be a task of its own.
static bool splits(const fa_plan *plan, const fa_subject *subject, const fa_piece *piece) {
    const fa_problem *p = plan->problem;
    int64_t keys = piece->end_key - piece->first_key;
    if (keys <= piece->chunk_keys) return false;
    int64_t key_bytes = (p->features + p->value_features) * fa_type_size(p->k.type);
    if (piece->family && (double)keys * (double)(key_bytes * piece->kv_heads) > SHARED_BYTES)
        return true;
    double cost = piece->cost * piece->kv_heads;
    return plan->threads > 1 && cost * (piece->few ? FEW_PIECES : COARSE_PIECES) > subject->share;
}

static bool add_priced(fa_plan *plan, fa_piece *piece) {
    piece->rank = piece->cost * piece->kv_heads;
    return fa_add_piece(plan, piece);
}

static bool add_chunks(fa_plan *plan, const fa_subject *subject, const fa_piece *rows) {
    const fa_problem *p = plan->problem;
    fa_piece piece = *rows;
    piece.parts = fa_blocks(rows->end_key - rows->first_key, rows->chunk_keys);
    size_t state_bytes = plan->kernels->state_bytes(p, piece.rows * piece.kv_heads);
    int64_t records = plan->units / p->kv_heads * fa_blocks(p->kv_heads, piece.kv_heads);
    piece.record = plan->record_bytes;
    piece.record_bytes = FA_RECORD_HEADER + (size_t)piece.parts * state_bytes;
    plan->record_bytes += (size_t)records * piece.record_bytes;
    for (piece.part = 0; piece.part < piece.parts; piece.part++) {
        piece.first_key = rows->first_key + piece.part * piece.chunk_keys;
        piece.end_key = fa_min(rows->end_key, piece.first_key + piece.chunk_keys);
        piece.cost = fa_piece_cost(plan, subject, &piece);
        if (!add_priced(plan, &piece)) return false;
    }
    return true;
}

// The rows of queries past a sequence's length see no key, and have no say in its kernel.
static bool add_padding(fa_plan *plan, const fa_subject *subject) {
    const fa_problem *p = plan->problem;
    if (p->picked || plan->pass == FA_PASS_ONLY_FEW) return true;
    int64_t end = subject->sequence.queries * fa_group_size(p);
    fa_piece piece = subject->whole;
    piece.few = p->additive.data || p->weights.data;
    piece.end_key = 0;
    piece.chunk_keys = 1;
    for (piece.first_row = subject->whole.rows; piece.first_row < end;
         piece.first_row += piece.rows) {
        piece.rows = fa_min(end - piece.first_row, piece.few ? FA_FEW_ROWS : EFFICIENT_ROWS);
        piece.cost = fa_piece_cost(plan, subject, &piece);
        if (!add_priced(plan, &piece)) return false;
    }
    return true;
}

bool fa_cut_forward(fa_plan *plan, const fa_subject *subject) {
    const fa_problem *p = plan->problem;
    if (!add_padding(plan, subject)) return false;
    fa_piece whole = subject->whole;
    whole.few = takes_few(plan, whole.rows, whole.end_key);
    if (!whole.rows || (plan->pass == FA_PASS_ONLY_FEW && !whole.few)) return true;
    whole.chunk_keys = chunk_keys(plan, whole.few, whole.rows, whole.end_key);
    if (subject->own) whole.family = family_of(p, whole.sequence);
    if (subject->own && !p->picked && whole.end_key > whole.chunk_keys)
        fa_keys_in_reach(subject, whole.chunk_keys, &whole.first_key, &whole.end_key);
    int64_t chunks = fa_max(1, fa_blocks(whole.end_key - whole.first_key, whole.chunk_keys));
    plan->chunked |= chunks > 1;
    whole.kv_heads = spanned_heads(plan, subject, &whole, chunks);

    int64_t step = whole.few ? FA_FEW_ROWS : plan->kernels->panel_rows;
    int64_t steps = fa_blocks(whole.rows, step);
    int64_t pieces = whole.few ? steps : count_row_pieces(plan, subject, steps, chunks);
    fa_piece piece = whole;
    for (int64_t i = 0; i < pieces; i++) {
        piece.rows = fa_min(fa_even_part(steps, pieces, i) * step, whole.rows - piece.first_row);
        if (pieces > 1) piece.cost = fa_piece_cost(plan, subject, &piece);
        bool split = splits(plan, subject, &piece);
        if (!(split ? add_chunks(plan, subject, &piece) : add_priced(plan, &piece))) return false;
        piece.first_row += piece.rows;
    }
    return true;
}
