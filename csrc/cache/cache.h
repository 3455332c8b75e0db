// The tokens of a KVCache. An fa_cache never changes: every operation makes a new one, which shares
// what it can with the old. So a failure leaves nothing half done, and a reader needs no lock.
//
//   cache            tables                  pages
//   lists[0] ---+--> | p0 | p1 | p2 |        a table holds its pages, and a cache its tables
//   lists[1] ---+
//   lists[2] ------> | p0 | p1 | p3 | p4 |
//
// A page holds FA_PAGE_TOKENS tokens of every head, head after head. One head of a float page is
//
//   | keys [token][feature] | values [token][feature] |
//
// which is read as plain arrays are, and takes a new token in two short copies.
// cache/quantization.h has that of a quantized page. In a quantized cache the newest pages are
// float32.
#ifndef FASTATTN_CACHE_CACHE_H
#define FASTATTN_CACHE_CACHE_H

#include "cache/paging.h"
#include "tuning/cache.h"
#include "types.h"

typedef struct {
    int64_t kv_heads;
    int features, value_features;
    fa_type type;  // of the float pages
    fa_quantization quantization;
    int64_t window;  // the most keys that a query sees up to its own, or 0 for all
} fa_cache_format;

typedef struct {
    fa_cache_format format;
    int64_t batch, longest;
    fa_page_list *lists;
    int64_t *lengths;

    // The last append: its tokens for each sequence, padding included, or -1 after a truncation;
    // where it began in each; and how many of its tokens were real there.
    int64_t appended;
    int64_t *starts, *counts;
} fa_cache;

// The bytes of one head of a page.
ptrdiff_t fa_head_bytes(const fa_cache_format *format, bool quantized);
// Where its values start, in a float page.
ptrdiff_t fa_values_offset(const fa_cache_format *format);

// These three return NULL when out of memory. A new cache's sequences are empty. Without `indices`,
// a gathered one has the same sequences. No length may grow, or need a token that was freed.
fa_cache *fa_new_cache(const fa_cache_format *format, int64_t batch);
fa_cache *fa_gather_cache(const fa_cache *old, const int64_t *indices, int64_t count);
fa_cache *fa_truncate_cache(const fa_cache *old, const int64_t *lengths);
void fa_free_cache(fa_cache *cache);

// The first key that a sequence must hold for a query at `position`.
int64_t fa_first_needed(const fa_cache_format *format, int64_t position);

// The cache must outlive every call that is given this.
fa_paging fa_paging_of(const fa_cache *cache);

// Tokens outside a cache, as arrays [sequence][head][token][feature].
typedef struct {
    fa_runner runner;
    fa_array k, v;
    int64_t count;          // of tokens for each sequence, padding included
    const int64_t *counts;  // NULL, or how many of them are real
    bool packed;            // the real tokens of each sequence follow those of the one before
    bool refused_keys;      // set with FA_OVERFLOW: it was a key that could not be stored
} fa_tokens;

// Sets `*grown` only on success.
fa_status fa_append_tokens(const fa_cache *old, fa_tokens *tokens, fa_cache **grown);
// Copies the tokens that the cache holds to their positions. Both arrays have the format's type.
fa_status fa_read_tokens(const fa_cache *cache, fa_tokens *tokens);

// For building a cache, before anything else can see it. This gives a sequence a new table for the
// list's pages, and returns its entries, all 0, or NULL without memory. The table takes over one
// hold on each page that is put there.
int64_t *fa_give_table(fa_cache *cache, int64_t sequence, fa_page_list list);
void fa_share_table(fa_cache *cache, int64_t sequence, fa_page_list list);
bool fa_is_shared(const fa_page_list *list);
void fa_set_length(fa_cache *cache, int64_t sequence, int64_t start, int64_t length);

static inline char *fa_page_at(const fa_page_list *list, int64_t number) {
    FA_ASSERT(list->first <= number && number < list->first + list->count);
    return (char *)(uintptr_t)list->entries[number - list->first];
}

// A page's first `tokens`, with no trace of the others. A float page is saved as
// [head] | keys [tokens][feature] | values [tokens][feature] |, and a quantized one as it is.
ptrdiff_t fa_saved_bytes(const fa_cache_format *format, bool quantized, int tokens);
void fa_save_page(const fa_cache_format *format, bool quantized, int tokens, const char *page,
                  char *to);
// NULL without memory.
char *fa_load_page(const fa_cache_format *format, bool quantized, int tokens, const char *from);

#endif
