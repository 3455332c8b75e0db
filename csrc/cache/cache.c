// Caches and their tables of pages: what moves no token.
#include "cache/cache.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "cache/page.h"
#include "cache/quantization.h"

typedef struct {
    atomic_int_least64_t holders;
    int64_t entries[];
} table;

static table *table_of(const fa_page_list *list) {
    return (table *)((uintptr_t)list->entries - offsetof(table, entries));
}

ptrdiff_t fa_values_offset(const fa_cache_format *f) {
    return FA_PAGE_TOKENS * fa_type_size(f->type) * f->features;
}

ptrdiff_t fa_head_bytes(const fa_cache_format *f, bool quantized) {
    if (quantized) return fa_quantized_values(f->quantization, f->features, f->value_features).end;
    return FA_PAGE_TOKENS * fa_type_size(f->type) * (f->features + f->value_features);
}

int64_t fa_first_needed(const fa_cache_format *f, int64_t position) {
    return f->window && position >= f->window ? position - f->window + 1 : 0;
}

fa_paging fa_paging_of(const fa_cache *cache) {
    const fa_cache_format *f = &cache->format;
    return (fa_paging){.lists = cache->lists,
                       .page_keys = FA_PAGE_TOKENS,
                       .v_origin = (uintptr_t)fa_values_offset(f),
                       .k_step = 1,
                       .v_step = 1,
                       .quantization = f->quantization,
                       .quantized_bytes = f->quantization ? fa_head_bytes(f, true) : 0};
}

int64_t *fa_give_table(fa_cache *cache, int64_t sequence, fa_page_list list) {
    FA_ASSERT(!cache->lists[sequence].entries);
    table *t = calloc(1, sizeof(table) + sizeof(int64_t) * (size_t)list.count);
    if (!t) return NULL;
    atomic_init(&t->holders, 1);
    list.entries = t->entries;
    cache->lists[sequence] = list;
    return t->entries;
}

void fa_share_table(fa_cache *cache, int64_t sequence, fa_page_list list) {
    FA_ASSERT(!cache->lists[sequence].entries);
    if (list.entries) atomic_fetch_add(&table_of(&list)->holders, 1);
    cache->lists[sequence] = list;
}

bool fa_is_shared(const fa_page_list *list) { return atomic_load(&table_of(list)->holders) > 1; }

static void drop_table(const fa_page_list *list) {
    if (!list->entries || atomic_fetch_sub(&table_of(list)->holders, 1) > 1) return;
    for (int64_t number = list->first; number < list->first + list->count; number++)
        if (fa_page_at(list, number)) fa_drop_page(fa_page_at(list, number));
    free(table_of(list));
}

void fa_set_length(fa_cache *cache, int64_t sequence, int64_t start, int64_t length) {
    FA_ASSERT(0 <= start && start <= length);
    cache->lengths[sequence] = length;
    cache->starts[sequence] = start;
    cache->counts[sequence] = length - start;
    cache->longest = fa_max(cache->longest, length);
}

// One block: | fa_cache | lists | lengths | starts | counts |
fa_cache *fa_new_cache(const fa_cache_format *format, int64_t batch) {
    size_t each = sizeof(fa_page_list) + 3 * sizeof(int64_t);
    if ((uint64_t)batch > PTRDIFF_MAX / each / 2) return NULL;
    fa_cache *cache = calloc(1, sizeof(fa_cache) + each * (size_t)batch);
    if (!cache) return NULL;
    cache->format = *format;
    cache->batch = batch;
    cache->appended = -1;
    cache->lists = (fa_page_list *)(cache + 1);
    cache->lengths = (int64_t *)(cache->lists + batch);
    cache->starts = cache->lengths + batch;
    cache->counts = cache->starts + batch;
    return cache;
}

void fa_free_cache(fa_cache *cache) {
    for (int64_t b = 0; cache && b < cache->batch; b++) drop_table(&cache->lists[b]);
    free(cache);
}

fa_cache *fa_gather_cache(const fa_cache *old, const int64_t *indices, int64_t count) {
    fa_cache *cache = fa_new_cache(&old->format, count);
    if (!cache) return NULL;
    cache->appended = old->appended;
    for (int64_t b = 0; b < count; b++) {
        int64_t from = indices ? indices[b] : b;
        FA_ASSERT(0 <= from && from < old->batch);
        fa_share_table(cache, b, old->lists[from]);
        fa_set_length(cache, b, old->starts[from], old->lengths[from]);
    }
    return cache;
}

// A page that is cut keeps its bytes and its quantization until an append reaches it.
static bool cut_sequence(fa_cache *cache, int64_t sequence, const fa_page_list *old) {
    int64_t end = fa_blocks(cache->lengths[sequence], FA_PAGE_TOKENS);
    FA_ASSERT(old->first <= end && end <= old->first + old->count);
    if (end == old->first + old->count) {
        fa_share_table(cache, sequence, *old);
        return true;
    }
    fa_page_list list = {NULL, old->first, end - old->first, fa_min(old->quantized_end, end)};
    int64_t *entries = fa_give_table(cache, sequence, list);
    for (int64_t i = 0; entries && i < list.count; i++) {
        entries[i] = old->entries[i];
        fa_hold_page(fa_page_at(old, old->first + i));
    }
    return entries;
}

fa_cache *fa_truncate_cache(const fa_cache *old, const int64_t *lengths) {
    fa_cache *cache = fa_new_cache(&old->format, old->batch);
    for (int64_t b = 0; cache && b < old->batch; b++) {
        fa_set_length(cache, b, lengths[b], lengths[b]);
        if (lengths[b] && !cut_sequence(cache, b, &old->lists[b])) {
            fa_free_cache(cache);
            return NULL;
        }
    }
    return cache;
}
