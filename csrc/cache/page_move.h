// What cache/tokens.c asks of a target's kernels: each task is one head of one move.
#ifndef FASTATTN_CACHE_PAGE_MOVE_H
#define FASTATTN_CACHE_PAGE_MOVE_H

#include <stdatomic.h>

#include "cache/cache.h"

// Writing:  target = | `kept` tokens of `source` | `added` tokens from k and v |
// Reading:  k and v receive `kept` tokens of `source`.
typedef struct {
    const char *source;
    char *target;  // it is `source` where tokens are added in place
    bool source_quantized, target_quantized;
    bool is_first;  // of its sequence
    int kept, added;
    char *k, *v;  // head 0 of the first token that is added or read
} fa_page_move;

typedef struct {
    const fa_cache_format *format;
    const fa_tokens *tokens;
    atomic_bool refused_keys;
    int count;
    fa_page_move moves[FA_WAVE_PAGES];
} fa_page_moves;

#endif
