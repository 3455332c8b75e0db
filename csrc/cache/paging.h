// Keys and values that lie in pages. Key j of a sequence is key j % page_keys of its page number
// j / page_keys, and a page holds those keys and their values for every KV head.
//
//   lists[b].entries   | e0 | e1 | e2 | e3 |     the pages from number `first` on
//                        quantized---  float---      those before number `quantized_end` are
//                        quantized
//
// In a float page, feature c of key r of KV head h is at
//
//   k_origin + entry * k_step + h * k.head + r * k.row + c * k.column
//
// where `k` is the problem's array, of which the type and those three strides are used. Values are
// found in the same way. So an entry is an index into a caller's array of pages or, with steps of
// 1, the address of a page that was allocated by itself.
//
// In a quantized page, the keys and values of head h are the `quantized_bytes` from address
// entry + h * quantized_bytes on. Their layout is the business of the quantization's row in
// kernel/kv/formats.h.
#ifndef FASTATTN_CACHE_PAGING_H
#define FASTATTN_CACHE_PAGING_H

#include <stddef.h>
#include <stdint.h>

typedef enum { FA_UNQUANTIZED, FA_QUANTIZED_INT8, FA_QUANTIZED_INT4 } fa_quantization;

// The pages of one sequence. A key that is in none of them reads as zeros.
typedef struct {
    const int64_t *entries;
    int64_t first, count;  // entries[i] is page number first + i, for i < count
    int64_t quantized_end;
} fa_page_list;

// Nothing here may change during a call.
typedef struct fa_paging {
    const fa_page_list *lists;  // one for each batch entry; NULL if there are no pages
    int64_t page_keys;
    uintptr_t k_origin, v_origin;
    ptrdiff_t k_step, v_step;
    fa_quantization quantization;
    ptrdiff_t quantized_bytes;
} fa_paging;

#endif
