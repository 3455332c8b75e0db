// Appending to a cache and reading it: which pages are written, copied, quantized and let go.
#include <stdlib.h>

#include "cache/page.h"
#include "cache/page_move.h"
#include "plan/sequence.h"
#include "runtime/kernels.h"

// Moves that have not run yet. Where `entries[i]` is not NULL, move i still needs its target, which
// goes there.
typedef struct {
    fa_page_moves pending;
    int64_t *entries[FA_WAVE_PAGES];
    void (*work)(fa_worker *);
} wave;

static void start_wave(wave *w, const fa_cache_format *f, const fa_tokens *tokens, bool writes) {
    bool wide = tokens->k.type == FA_FLOAT64 || tokens->v.type == FA_FLOAT64;
    wide = !f->quantization && (wide || f->type == FA_FLOAT64);
    const fa_kernels *kernels = fa_kernels_for(wide ? FA_FLOAT64 : FA_FLOAT32);
    w->work = writes ? kernels->write_pages : kernels->read_pages;
    w->pending.format = f;
    w->pending.tokens = tokens;
    w->pending.count = 0;
    atomic_init(&w->pending.refused_keys, false);
}

static size_t page_bytes(const fa_cache_format *f, bool quantized) {
    return (size_t)(f->kv_heads * fa_head_bytes(f, quantized));
}

// Whether a move makes a page that will stay as it is.
static bool makes_final_page(const wave *w, int i) {
    const fa_page_move *move = &w->pending.moves[i];
    if (!w->entries[i] || move->kept + move->added < FA_PAGE_TOKENS) return false;
    return move->target_quantized || !w->pending.format->quantization;
}

static bool allocate_targets(wave *w) {
    const fa_cache_format *f = w->pending.format;
    char *huge[FA_WAVE_PAGES];
    int left = 0;
    for (int i = 0; i < w->pending.count; i++) left += makes_final_page(w, i);
    if (left && !fa_new_huge_pages(huge, left, page_bytes(f, f->quantization))) left = 0;

    // Every huge page reaches its table even after a failure, and is freed with it.
    bool complete = true;
    for (int i = 0, taken = 0; i < w->pending.count; i++) {
        fa_page_move *move = &w->pending.moves[i];
        if (!w->entries[i]) continue;
        if (taken < left && makes_final_page(w, i))
            move->target = huge[taken++];
        else
            move->target =
                fa_new_page(page_bytes(f, move->target_quantized), move->kept + move->added);
        *w->entries[i] = (int64_t)(uintptr_t)move->target;
        complete &= move->target != NULL;
    }
    return complete;
}

static fa_status run_wave(wave *w) {
    const fa_cache_format *f = w->pending.format;
    if (!allocate_targets(w)) return FA_NO_MEMORY;
    int64_t tokens = 0;
    bool converts = false;
    for (const fa_page_move *m = w->pending.moves; m < w->pending.moves + w->pending.count; m++) {
        tokens += m->added + (m->target == m->source ? 0 : m->kept);
        converts |= m->source_quantized || m->target_quantized;
    }
    fa_job job = {.work = w->work,
                  .context = &w->pending,
                  .tasks = w->pending.count * f->kv_heads,
                  .scratch_bytes = converts ? 2 * (size_t)fa_head_bytes(f, false) : 0,
                  .runner = w->pending.tokens->runner};
    int64_t elements = tokens * f->kv_heads * (f->features + f->value_features);
    int threads = (int)fa_clamp(elements / FA_COPY_ELEMENTS_PER_THREAD, 1, job.runner.threads);
    fa_status status;
    do status = fa_run(&job, threads);
    while (status == FA_FORKED);
    w->pending.count = 0;
    return status;
}

static fa_status add_move(wave *w, fa_page_move move, int64_t *entry) {
    w->entries[w->pending.count] = entry;
    w->pending.moves[w->pending.count++] = move;
    if (w->pending.count < FA_WAVE_PAGES) return FA_OK;
    fa_status status = run_wave(w);
    bool (*interrupted)(void) = w->pending.tokens->runner.interrupted;
    return status == FA_OK && interrupted && interrupted() ? FA_INTERRUPTED : status;
}

// One sequence's part of an append.
typedef struct {
    const fa_page_list *old;
    int64_t start, end;  // its lengths before and after
    char *k, *v;         // its first new token
} growth;

// The pages that a sequence will have.
static fa_page_list list_after(const fa_cache_format *f, const growth *g) {
    fa_page_list list = *g->old;
    list.first = fa_max(list.first, fa_first_needed(f, g->start) / FA_PAGE_TOKENS);
    list.count = fa_blocks(g->end, FA_PAGE_TOKENS) - list.first;
    if (f->quantization && g->end > g->start) {
        int64_t untouched = fa_min(list.quantized_end, g->start / FA_PAGE_TOKENS);
        list.quantized_end = fa_max(untouched, (g->end - FA_FLOAT_TOKENS) / FA_PAGE_TOKENS);
    }
    return list;
}

// What page `number` of the new list is made of. Its target is still to be found.
static fa_page_move move_for(const fa_tokens *tokens, const growth *g, const fa_page_list *list,
                             int64_t number) {
    int64_t first = number * FA_PAGE_TOKENS;
    fa_page_move move = {.target_quantized = number < list->quantized_end, .is_first = number == 0};
    move.kept = (int)fa_clamp(g->start - first, 0, FA_PAGE_TOKENS);
    move.added = (int)fa_min(g->end - first, FA_PAGE_TOKENS) - move.kept;
    if (move.kept) {
        move.source = fa_page_at(g->old, number);
        move.source_quantized = number < g->old->quantized_end;
    }
    if (move.added) {
        move.k = g->k + (first + move.kept - g->start) * tokens->k.row;
        move.v = g->v + (first + move.kept - g->start) * tokens->v.row;
    }
    return move;
}

// Makes the last page the target of its own move, if the new tokens can be written where it is.
static bool claim_last_page(const growth *g, fa_page_move *move) {
    if (!move->kept || !move->added || move->source_quantized || move->target_quantized)
        return false;
    char *page = fa_page_at(g->old, g->start / FA_PAGE_TOKENS);
    if (!fa_claim_tokens(page, move->kept, move->kept + move->added, !fa_is_shared(g->old)))
        return false;
    move->target = page;
    return true;
}

static fa_status grow_sequence(wave *w, fa_cache *cache, int64_t sequence, const growth *g) {
    fa_page_list list = list_after(&cache->format, g);
    int64_t last = g->start / FA_PAGE_TOKENS;
    fa_page_move tail = move_for(w->pending.tokens, g, &list, last);
    bool in_place = claim_last_page(g, &tail);
    fa_status status = in_place ? add_move(w, tail, NULL) : FA_OK;
    if (status != FA_OK) return status;

    // Most steps of a generation end here, whatever the sequence's length.
    bool same_pages = list.first == g->old->first && list.count == g->old->count &&
                      list.quantized_end == g->old->quantized_end;
    if (same_pages && (in_place || g->end == g->start)) {
        fa_share_table(cache, sequence, list);
        return FA_OK;
    }

    int64_t *entry = fa_give_table(cache, sequence, list);
    if (!entry) return FA_NO_MEMORY;
    for (int64_t number = list.first; number < list.first + list.count; number++, entry++) {
        fa_page_move move = move_for(w->pending.tokens, g, &list, number);
        bool unchanged = !move.added && move.source_quantized == move.target_quantized;
        if (unchanged || (in_place && number == last)) {
            char *page = fa_page_at(g->old, number);
            fa_hold_page(page);
            *entry = (int64_t)(uintptr_t)page;
        } else if ((status = add_move(w, move, entry)) != FA_OK) {
            return status;
        }
    }
    return FA_OK;
}

// A broadcast array can ask for more than the machine has. One request for all of it is refused at
// once, where requests for its pages would be granted until the process is killed. Only the tokens
// that are written count, since the rest of a page takes no memory until then.
static bool could_fit(const fa_cache *cache, const fa_tokens *tokens) {
    const fa_cache_format *f = &cache->format;
    int64_t written = 0;
    int64_t newest = 0;  // these stay floats in a quantized cache
    for (int64_t b = 0; b < cache->batch; b++) {
        int64_t count = tokens->counts ? tokens->counts[b] : tokens->count;
        if (count > INT64_MAX / 2 - cache->lengths[b]) return false;
        int64_t in_last_page = cache->lengths[b] % FA_PAGE_TOKENS;
        if (count && in_last_page && fa_is_shared(&cache->lists[b])) count += in_last_page;
        if (__builtin_add_overflow(written, count, &written)) return false;
        newest += fa_min(count, FA_FLOAT_TOKENS);
    }
    int64_t each_newest = (int64_t)page_bytes(f, false) / FA_PAGE_TOKENS;
    int64_t each = f->quantization ? (int64_t)page_bytes(f, true) / FA_PAGE_TOKENS : each_newest;
    size_t bytes, newest_bytes;
    if (__builtin_mul_overflow(written - newest, each, &bytes) ||
        __builtin_mul_overflow(newest, each_newest, &newest_bytes) ||
        __builtin_add_overflow(bytes, newest_bytes, &bytes))
        return false;
    if (bytes < FA_LARGE_APPEND_BYTES) return true;
    void *volatile block = malloc(bytes);
    bool fits = block != NULL;
    free(block);
    return fits;
}

fa_status fa_append_tokens(const fa_cache *old, fa_tokens *tokens, fa_cache **grown) {
    FA_ASSERT(tokens->counts || !tokens->packed);
    fa_cache *cache = could_fit(old, tokens) ? fa_new_cache(&old->format, old->batch) : NULL;
    if (!cache) return FA_NO_MEMORY;
    cache->appended = tokens->count;
    wave w;
    start_wave(&w, &old->format, tokens, true);
    fa_status status = FA_OK;
    int64_t row = 0;
    for (int64_t b = 0; b < old->batch && status == FA_OK; b++) {
        int64_t count = tokens->counts ? tokens->counts[b] : tokens->count;
        growth g = {.old = &old->lists[b], .start = old->lengths[b]};
        g.end = g.start + count;
        g.k = tokens->k.data + b * tokens->k.batch[0] + row * tokens->k.row;
        g.v = tokens->v.data + b * tokens->v.batch[0] + row * tokens->v.row;
        if (tokens->packed) row += count;
        fa_set_length(cache, b, g.start, g.end);
        status = grow_sequence(&w, cache, b, &g);
    }
    if (status == FA_OK) status = run_wave(&w);
    tokens->refused_keys = atomic_load(&w.pending.refused_keys);
    if (status == FA_OK)
        *grown = cache;
    else
        fa_free_cache(cache);
    return status;
}

fa_status fa_read_tokens(const fa_cache *cache, fa_tokens *tokens) {
    FA_ASSERT(tokens->k.type == cache->format.type && tokens->v.type == cache->format.type);
    wave w;
    start_wave(&w, &cache->format, tokens, false);
    for (int64_t b = 0; b < cache->batch; b++) {
        const fa_page_list *list = &cache->lists[b];
        for (int64_t number = list->first; number < list->first + list->count; number++) {
            int64_t first = number * FA_PAGE_TOKENS;
            fa_page_move move = {
                .source = fa_page_at(list, number),
                .source_quantized = number < list->quantized_end,
                .kept = (int)fa_min(cache->lengths[b] - first, FA_PAGE_TOKENS),
                .k = tokens->k.data + b * tokens->k.batch[0] + first * tokens->k.row,
                .v = tokens->v.data + b * tokens->v.batch[0] + first * tokens->v.row,
            };
            fa_status status = add_move(&w, move, NULL);
            if (status != FA_OK) return status;
        }
    }
    return run_wave(&w);
}
