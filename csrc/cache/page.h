// The memory of a KVCache's pages. A page is known by the address of its first byte, which is
// aligned to a cache line, and is freed by whichever thread lets go of it last.
//
//   | header | the page's bytes | FA_PAGE_SLACK bytes that kernels may read and must ignore |
//            ^ page
#ifndef FASTATTN_CACHE_PAGE_H
#define FASTATTN_CACHE_PAGE_H

#include "types.h"

enum { FA_PAGE_SLACK = 64 };

// A page with one holder, whose first `filled` tokens are about to be written. NULL without memory.
char *fa_new_page(size_t bytes, int filled);

// Makes `count` full pages in huge pages of the operating system. False, with none made, where
// that is not worthwhile or not possible.
bool fa_new_huge_pages(char **pages, int count, size_t bytes);

void fa_hold_page(char *page);
void fa_drop_page(char *page);

// Asks to write tokens `held` to `wanted` in place. That is granted if no holder can see them:
// either nobody has written there yet, or the page has one holder, which is the caller's `alone`.
bool fa_claim_tokens(char *page, int held, int wanted, bool alone);

// The pages that exist in this process, by which tests find leaks.
int64_t fa_live_pages(void);

#endif
