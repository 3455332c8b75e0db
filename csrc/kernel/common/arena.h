// Lays arrays out in a worker's scratch. With a base of NULL it only adds up their sizes.
#ifndef FASTATTN_KERNEL_COMMON_ARENA_H
#define FASTATTN_KERNEL_COMMON_ARENA_H

#include "kernel/common/target.h"
#include "types.h"

typedef struct {
    char *base;
    size_t used;
} arena;

#define TAKE(arena, type, count) ((type *)take(arena, sizeof(type) * (size_t)(count)))
INLINE void *take(arena *a, size_t bytes) {
    void *start = a->base ? a->base + a->used : NULL;
    a->used += (bytes + 63) / 64 * 64;
    return start;
}

#endif
