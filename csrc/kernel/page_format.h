// What a coding of pages must offer. formats.h has the table of them.
#ifndef FASTATTN_KERNEL_PAGE_FORMAT_H
#define FASTATTN_KERNEL_PAGE_FORMAT_H

#include "../plan.h"
#include "loader.h"
#include "pacer.h"

// The keys and values of one KV head in a coded page.
typedef struct {
    const char *data;
    int features, value_features;
} coded_page;

// The products below take rows this many at a time, and their arrays have room for whole passes.
enum { CODED_PASS_ROWS = 4 };

typedef struct {
    // Convert tokens first..first + count of the page to rows of `real`, as pack() does.
    void (*pack_keys)(packed to, coded_page page, int first, int count);
    void (*pack_values)(packed to, coded_page page, int first, int count);

    // Optional products for the few-query kernel, always on a whole page. Queries and `out` are
    // [row][padded features], scores and weights [row][FA_FEW_KEYS]. A format has both or
    // neither. Only with `resumes` is the result added to what is there. Each pass tells the pacer
    // of the bytes that it reads.
    void (*score)(coded_page page, const real *queries, int rows, real *scores, pacer *pace);
    void (*add_values)(coded_page page, const real *weights, int rows, real *out, bool resumes,
                       pacer *pace);
} page_format;

#endif
