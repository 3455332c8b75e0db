#include "cache/page.h"

#include <stdatomic.h>
#include <stdlib.h>

#include "runtime/os.h"
#include "tuning/cache.h"

enum { HEADER_BYTES = 64 };

typedef struct {
    atomic_int_least64_t holders;
    atomic_int filled;  // no holder sees a token from here on
    void *block;        // from malloc, or NULL if the page is part of a mapping
    size_t mapped_bytes;
} header;

_Static_assert(sizeof(header) <= HEADER_BYTES, "page header");

static atomic_int_least64_t live_pages;

static header *header_of(char *page) { return (header *)(page - HEADER_BYTES); }

static char *start_page(char *at, void *block, size_t mapped_bytes, int filled) {
    header *h = (header *)at;
    atomic_init(&h->holders, 1);
    atomic_init(&h->filled, filled);
    h->block = block;
    h->mapped_bytes = mapped_bytes;
    atomic_fetch_add(&live_pages, 1);
    return at + HEADER_BYTES;
}

char *fa_new_page(size_t bytes, int filled) {
    char *block = malloc(2 * HEADER_BYTES + bytes + FA_PAGE_SLACK);
    if (!block) return NULL;
    return start_page(block + -(uintptr_t)block % HEADER_BYTES, block, 0, filled);
}

bool fa_new_huge_pages(char **pages, int count, size_t bytes) {
    if ((double)count * (double)bytes < FA_HUGE_WAVE_BYTES) return false;
    size_t unit = fa_os_page_bytes();
    size_t step = (HEADER_BYTES + bytes + FA_PAGE_SLACK + unit - 1) / unit * unit;
    if (step < FA_HUGE_LEAST_OS_PAGES * unit || step > SIZE_MAX / (size_t)count) return false;
    char *mapping = fa_os_map_huge(step * (size_t)count);
    if (!mapping) return false;
    for (int i = 0; i < count; i++)
        pages[i] = start_page(mapping + (size_t)i * step, NULL, step, FA_PAGE_TOKENS);
    return true;
}

void fa_hold_page(char *page) { atomic_fetch_add(&header_of(page)->holders, 1); }

void fa_drop_page(char *page) {
    header *h = header_of(page);
    if (atomic_fetch_sub(&h->holders, 1) > 1) return;
    atomic_fetch_sub(&live_pages, 1);
    if (h->block)
        free(h->block);
    else
        fa_os_unmap(h, h->mapped_bytes);
}

bool fa_claim_tokens(char *page, int held, int wanted, bool alone) {
    FA_ASSERT(0 < held && held < wanted && wanted <= FA_PAGE_TOKENS);
    header *h = header_of(page);
    int expected = held;
    if (atomic_compare_exchange_strong(&h->filled, &expected, wanted)) return true;
    if (!alone || atomic_load(&h->holders) > 1) return false;
    atomic_store(&h->filled, wanted);
    return true;
}

int64_t fa_live_pages(void) { return atomic_load(&live_pages); }
