// What a quantization of pages must offer. formats.h has the table of them.
#ifndef FASTATTN_KERNEL_KV_PAGE_FORMAT_H
#define FASTATTN_KERNEL_KV_PAGE_FORMAT_H

#include "kernel/common/pack.h"
#include "kernel/common/prefetch.h"
#include "plan/plan.h"

// The keys and values of one KV head in a quantized page.
typedef struct {
    const char *data;
    int features, value_features;
} quantized_page;

// The products below take rows this many at a time, and their arrays have room for whole passes.
enum { QUANTIZED_PASS_ROWS = 4 };

typedef struct {
    // Convert tokens first..first + count of the page to rows of `real`, as pack() does.
    void (*pack_keys)(packed to, quantized_page page, int first, int count);
    void (*pack_values)(packed to, quantized_page page, int first, int count);

    // Optional products for the decode kernel, always on a whole page. Queries and `out` are
    // [row][padded features], scores and weights [row][FA_DECODE_KEYS]. A format has both or
    // neither. Only with `resumes` is the result added to what is there. Each pass tells the
    // prefetch cursor of the bytes that it reads.
    void (*score)(quantized_page page, const real *queries, int rows, real *scores,
                  prefetch_cursor *cursor);
    void (*add_values)(quantized_page page, const real *weights, int rows, real *out, bool resumes,
                       prefetch_cursor *cursor);
} page_format;

#endif
