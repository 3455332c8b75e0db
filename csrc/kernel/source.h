// A source owns where the keys and values of one KV head live, and how they are stored.
#ifndef FASTATTN_KERNEL_SOURCE_H
#define FASTATTN_KERNEL_SOURCE_H

#include "loader.h"
#include "prefetch.h"

typedef struct {
    matrix k, v;
} source;

INLINE source source_of(const fa_sequence *s, int64_t kv_head) {
    const fa_problem *p = s->problem;
    source from = {.k = keys_of(&p->k, s, kv_head, p->features)};
    if (p->v.data) from.v = keys_of(&p->v, s, kv_head, p->value_features);
    return from;
}

// These two always work: they convert `count` tokens, from `first` on, to rows of `real`.
INLINE void pack_keys(packed to, const source *from, int64_t first, int count) {
    matrix k = from_row(from->k, first);
    pack(to, &k, NULL, count);
}

INLINE void pack_values(packed to, const source *from, int64_t first, int count) {
    matrix v = from_row(from->v, first);
    pack(to, &v, NULL, count);
}

// These two offer the tokens where they lie, if they are the evenly spaced rows of one matrix.
INLINE bool keys_in_place(matrix *k, const source *from, int64_t first, int count) {
    (void)count;
    *k = from_row(from->k, first);
    return true;
}

INLINE bool values_in_place(matrix *v, const source *from, int64_t first, int count) {
    (void)count;
    *v = from_row(from->v, first);
    return true;
}

// Asks for the memory of `count` tokens, which may be 0 or less.
static void wish_for_tokens(wish_list *wishes, const source *from, int64_t first, int64_t count) {
    wish_for(wishes, region_of(from->v, first, count));
    wish_for(wishes, region_of(from->k, first, count));
}

#endif
