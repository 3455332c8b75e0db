// The work items of a forward pass: runs of rows, against all keys or one KV split of them.
#include <math.h>
#include <stdlib.h>

#include "plan/parts.h"
#include "tuning/decode.h"
#include "tuning/gemm.h"

bool fa_uses_decode(const fa_kernels *kernels, const fa_gemm *entry, int64_t rows, int64_t keys) {
    if (entry != kernels->gemm && rows >= FEWEST_BFLOAT16_ROWS) return false;
    return rows <= (keys >= LONG_CACHE ? 2 * kernels->decode_rows : kernels->decode_rows);
}

// The rows that decide a sequence's kernel and KV splits. Folded beams keep those of one beam.
static int64_t deciding_rows(const fa_problem *p, int64_t rows) {
    return p->folded ? fa_group_size(p) : rows;
}

static bool uses_decode(const fa_plan *plan, int64_t rows, int64_t keys) {
    const fa_problem *p = plan->problem;
    if (plan->pass == FA_PASS_STATS) return false;
    if (p->additive.data || p->weights.data) return true;
    return fa_uses_decode(plan->kernels, plan->gemm.entry, deciding_rows(p, rows), keys);
}

static int64_t shortest_split(const fa_plan *plan, bool decode) {
    const fa_problem *p = plan->problem;
    if (decode) return DECODE_SPLIT_KEYS;
    int64_t tiles = SPLIT_TILES * SPLIT_FEATURES / (p->features + p->value_features);
    return fa_clamp(tiles, FEWEST_SPLIT_TILES, SPLIT_TILES) * plan->gemm.entry->tile_keys;
}

// More than `keys` if there are no KV splits.
static int64_t split_keys(const fa_plan *plan, bool decode, int64_t rows, int64_t keys) {
    const fa_problem *p = plan->problem;
    if (deciding_rows(p, rows) > MOST_SPLIT_ROWS || p->weights.data) return keys + 1;
    int64_t step = shortest_split(plan, decode);
    return step * fa_max(1, fa_blocks(keys, step * MOST_SPLITS));
}

// Whether a shorter sequence might get another kernel or other KV splits than the longest.
bool fa_lengths_change_bits(const fa_plan *plan) {
    const fa_problem *p = plan->problem;
    if (p->q_lengths.data) return true;
    int64_t rows = (p->picked ? p->picked_count : p->queries) * fa_group_size(p);
    bool decode = uses_decode(plan, rows, p->keys);
    return decode != uses_decode(plan, rows, 0) ||
           p->keys > split_keys(plan, decode, rows, p->keys);
}

static int64_t first_page(const fa_paging *paging, int64_t sequence) {
    const fa_page_list *list = &paging->lists[sequence];
    return list->count > 0 ? list->entries[0] : -1;
}

// Names the pages that a sequence shares with a neighbour in the batch. 0 if it shares none.
static uintptr_t shared_pages_of(const fa_problem *p, int64_t sequence) {
    if (!p->paging.lists) return 0;
    int64_t page = first_page(&p->paging, sequence);
    bool before = sequence > 0 && first_page(&p->paging, sequence - 1) == page;
    bool after =
        sequence + 1 < fa_batch_size(&p->batch) && first_page(&p->paging, sequence + 1) == page;
    return before || after ? (uintptr_t)page + 1 : 0;
}

// Where the KV heads of a token, or of a short page, lie side by side, one task takes several, and
// reads memory in order. It takes fewer only if its KV splits would not go round the threads.
static int spanned_heads(const fa_plan *plan, const fa_subject *subject, const fa_work_item *whole,
                         int64_t splits) {
    const fa_problem *p = plan->problem;
    bool tokens_first = p->k.head && llabs(p->k.head) < llabs(p->k.row);
    bool same_keys = !p->masks[0].data || !p->masks[0].head;
    bool plain = !p->additive.data && !p->weights.data && !p->structure;
    bool short_pages = p->paging.lists && p->paging.page_keys <= SHORT_PAGE_KEYS && p->k.row > 0 &&
                       p->k.head == p->paging.page_keys * p->k.row;
    bool adjacent = tokens_first || short_pages;
    if (!(whole->decode && whole->rows <= FA_DECODE_ROWS && adjacent && same_keys && plain))
        return 1;
    int64_t most = fa_min(plan->kernels->most_kv_heads, MOST_SPANNED_ROWS / whole->rows);
    if (!tokens_first) most = fa_min(most, STAGE_BYTES / p->k.head);
    bool in_lanes = llabs(p->k.row) < llabs(p->k.column);  // fewer heads would take no less time
    if (plan->threads > 1 && !in_lanes) {
        double split_cost = whole->cost / (double)splits;
        double fitting = subject->share / COARSE_ITEMS / split_cost;
        if (fitting < (double)most) most = (int64_t)fitting;
    }
    return (int)fa_blocks(p->kv_heads, fa_blocks(p->kv_heads, fa_max(most, 1)));
}

// Into how many work items to cut a sequence's rows, for the prefill kernel.
static int64_t count_row_items(const fa_plan *plan, const fa_subject *subject, int64_t panels,
                               int64_t splits) {
    const fa_problem *p = plan->problem;
    int64_t panel_rows = plan->kernels->panel_rows;
    int64_t row_bytes = p->features * plan->gemm.entry->operand_bytes +
                        p->value_features * fa_type_size(p->arithmetic);
    int64_t factor = plan->gemm.integers[0] ? INTEGER_ITEM_FACTOR : 1;
    int64_t most_panels =
        fa_max(1, factor * fa_min(ITEM_BYTES / row_bytes, MOST_ROWS) / panel_rows);
    int64_t fewest = fa_blocks(panels, most_panels);
    if (plan->threads == 1) return fewest;
    double shares = subject->whole.cost / subject->share;
    int64_t efficient = panels / fa_blocks(factor * EFFICIENT_ROWS, panel_rows);
    int64_t fine = fa_min((int64_t)(FINE_ITEMS * shares) + 1, efficient);
    int64_t coarse = fa_min((int64_t)(COARSE_ITEMS * shares / (double)splits) + 1, panels);
    if (plan->gemm.integers[0]) {
        int64_t one_each = (int64_t)ceil(shares / (double)splits);
        coarse = fa_min(coarse, fa_max(one_each, panels * panel_rows / INTEGER_ITEM_ROWS));
    }
    return fa_max(fewest, fa_max(fine, coarse));
}

// Whether each KV split of a work item should be a task of its own.
static bool splits_are_tasks(const fa_plan *plan, const fa_subject *subject,
                             const fa_work_item *item) {
    const fa_problem *p = plan->problem;
    int64_t keys = item->end_key - item->first_key;
    if (keys <= item->split_keys) return false;
    int64_t key_bytes = (p->features + p->value_features) * fa_type_size(p->k.type);
    if (item->shared_pages && (double)keys * (double)(key_bytes * item->kv_heads) > SHARED_BYTES)
        return true;
    double cost = item->cost * item->kv_heads;
    return plan->threads > 1 &&
           cost * (item->decode ? DECODE_ITEMS : COARSE_ITEMS) > subject->share;
}

static bool add_priced(fa_plan *plan, fa_work_item *item) {
    item->rank = item->cost * item->kv_heads;
    return fa_add_item(plan, item);
}

static bool add_splits(fa_plan *plan, const fa_subject *subject, const fa_work_item *rows) {
    const fa_problem *p = plan->problem;
    fa_work_item item = *rows;
    item.parts = fa_blocks(rows->end_key - rows->first_key, rows->split_keys);
    size_t state_bytes = plan->kernels->state_bytes(p, item.rows * item.kv_heads);
    int64_t records = plan->units / p->kv_heads * fa_blocks(p->kv_heads, item.kv_heads);
    item.record = plan->record_bytes;
    item.record_bytes = FA_RECORD_HEADER + (size_t)item.parts * state_bytes;
    plan->record_bytes += (size_t)records * item.record_bytes;
    for (item.part = 0; item.part < item.parts; item.part++) {
        item.first_key = rows->first_key + item.part * item.split_keys;
        item.end_key = fa_min(rows->end_key, item.first_key + item.split_keys);
        item.cost = fa_item_cost(plan, subject, &item);
        if (!add_priced(plan, &item)) return false;
    }
    return true;
}

// The rows of queries past a sequence's length see no key, and have no say in its kernel.
static bool add_padding(fa_plan *plan, const fa_subject *subject) {
    const fa_problem *p = plan->problem;
    if (p->picked || plan->pass == FA_PASS_DECODE_ONLY) return true;
    int64_t end = subject->sequence.queries * fa_group_size(p);
    fa_work_item item = subject->whole;
    item.decode = p->additive.data || p->weights.data;
    item.end_key = 0;
    item.split_keys = 1;
    for (item.first_row = subject->whole.rows; item.first_row < end; item.first_row += item.rows) {
        item.rows = fa_min(end - item.first_row, item.decode ? FA_DECODE_ROWS : EFFICIENT_ROWS);
        item.cost = fa_item_cost(plan, subject, &item);
        if (!add_priced(plan, &item)) return false;
    }
    return true;
}

// The last rows of a sequence that would leave a vector of the prefill kernel nearly empty, as a
// class token does. The decode kernel takes those.
static int64_t odd_rows(const fa_plan *plan, const fa_work_item *whole) {
    const fa_kernels *kernels = plan->kernels;
    int64_t odd = whole->rows % kernels->lanes;
    bool plain =
        plan->pass != FA_PASS_STATS && plan->gemm.entry == kernels->gemm && !plan->gemm.integers[0];
    int64_t cost = odd * ODD_ROW_LANES * (whole->rows < SHORT_ROWS ? 2 : 1);
    bool pays =
        cost <= kernels->lanes && whole->rows > kernels->lanes && whole->rows < MOST_EVEN_ROWS;
    return plain && pays && !whole->decode && whole->end_key - whole->first_key <= whole->split_keys
               ? odd
               : 0;
}

static bool add_odd_rows(fa_plan *plan, const fa_subject *subject, fa_work_item item, int64_t odd) {
    item.decode = true;
    item.first_row = item.rows - odd;
    item.rows = odd;
    item.cost = fa_item_cost(plan, subject, &item);
    return add_priced(plan, &item);
}

bool fa_cut_forward(fa_plan *plan, const fa_subject *subject) {
    const fa_problem *p = plan->problem;
    if (!add_padding(plan, subject)) return false;
    fa_work_item whole = subject->whole;
    whole.decode = uses_decode(plan, whole.rows, whole.end_key);
    if (!whole.rows) return true;
    whole.split_keys = split_keys(plan, whole.decode, whole.rows, whole.end_key);
    if (subject->own) whole.shared_pages = shared_pages_of(p, whole.sequence);
    if (subject->own && !p->picked && whole.end_key > whole.split_keys)
        fa_keys_in_reach(subject, whole.split_keys, &whole.first_key, &whole.end_key);
    int64_t odd = odd_rows(plan, &whole);
    if (odd && !add_odd_rows(plan, subject, whole, odd)) return false;
    if (plan->pass == FA_PASS_DECODE_ONLY && !whole.decode) return true;
    whole.rows -= odd;
    int64_t splits = fa_max(1, fa_blocks(whole.end_key - whole.first_key, whole.split_keys));
    plan->has_splits |= splits > 1;
    whole.kv_heads = spanned_heads(plan, subject, &whole, splits);

    int64_t step = whole.decode ? FA_DECODE_ROWS : plan->kernels->panel_rows;
    int64_t steps = fa_blocks(whole.rows, step);
    int64_t items = whole.decode ? steps : count_row_items(plan, subject, steps, splits);
    fa_work_item item = whole;
    for (int64_t i = 0; i < items; i++) {
        item.rows = fa_min(fa_even_part(steps, items, i) * step, whole.rows - item.first_row);
        if (items > 1) item.cost = fa_item_cost(plan, subject, &item);
        bool as_tasks = splits_are_tasks(plan, subject, &item);
        if (!(as_tasks ? add_splits(plan, subject, &item) : add_priced(plan, &item))) return false;
        item.first_row += item.rows;
    }
    return true;
}
