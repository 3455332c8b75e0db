// The types that every part of the C interface is made of.
#ifndef FASTATTN_TYPES_H
#define FASTATTN_TYPES_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// States a contract. Builds with FA_DEBUG, such as the self-test's, check it.
#ifdef FA_DEBUG
#include <assert.h>
#define FA_ASSERT(condition) assert(condition)
#else
#define FA_ASSERT(condition) ((void)sizeof(!(condition)))
#endif

enum { FA_MAX_AXES = 32, FA_MAX_FEATURES = 1 << 20, FA_MAX_THREADS = 1024 };

typedef enum { FA_FLOAT32, FA_FLOAT64, FA_FLOAT16, FA_BFLOAT16, FA_BOOL, FA_INT64 } fa_type;
typedef enum { FA_OK, FA_NO_MEMORY, FA_INTERRUPTED, FA_OVERFLOW, FA_FORKED } fa_status;
typedef enum { FA_HIGHEST, FA_HIGH, FA_LOW } fa_precision;
typedef enum { FA_IDENTITY, FA_RELU, FA_GELU } fa_activation;

// An array [batch...][head][row][column] of any alignment. Strides are in bytes, and 0 on an axis
// that is broadcast or missing. `data` is NULL when the array was not given.
typedef struct {
    char *data;
    fa_type type;
    ptrdiff_t head, row, column, batch[FA_MAX_AXES];
} fa_array;

typedef struct {
    int axes;
    int64_t sizes[FA_MAX_AXES];
} fa_batch;

typedef struct {
    int threads;
    bool openmp;                // use an OpenMP runtime, if one is loaded and safe to enter
    bool (*interrupted)(void);  // NULL, or polled on the calling thread about every 50 ms
} fa_runner;

#endif
