// The C core's interface. It checks nothing: the caller vouches for every size and stride.
#ifndef FASTATTN_H
#define FASTATTN_H

#include "cache/cache.h"
#include "cache/paging.h"
#include "mask/structure.h"
#include "program/program.h"
#include "types.h"

typedef struct {
    fa_runner runner;
    fa_type arithmetic;      // FA_FLOAT32 or FA_FLOAT64
    fa_precision precision;  // a ceiling on the error of a plain forward pass
    fa_batch batch;
    int64_t heads, kv_heads, queries, keys, features, value_features;
    fa_array q, k, v;
    fa_paging paging;               // the pages that hold the keys and values, if it has `lists`
    const fa_structure *structure;  // NULL, or a mask and a bias that are not arrays
    const fa_program *program;      // NULL, or what replaces each score

    // Packed sequences: one batch axis counts them, and these give each one's first token.
    const int64_t *query_starts, *key_starts;
    // NULL, or the query of each of the `picked_count` rows of `weights`.
    const int64_t *picked;
    int64_t picked_count;

    bool folded;  // set by fa_fold_beams alone: every query has the position of query 0

    double scale, softcap, dropout;  // a softcap of 0 is none
    uint64_t seed;
    bool has_left, has_right;  // causal attention has a right side of 0
    int64_t left, right;
    fa_array additive;                        // [column]: the w of Bahdanau scores
    fa_array bias, masks[2];                  // [head][query][key]
    fa_array slopes, sinks;                   // [head]
    fa_array offsets, kv_lengths, q_lengths;  // one FA_INT64 for each batch entry

    // Results of the forward pass, which writes either `out` or `weights`. `weights` starts as
    // zeros. `stats` holds each row's maximum and sum, for the backward pass.
    fa_array out, lse, stats, weights;
    bool only_to_merge;  // `stats` will not reach a backward pass, so any kernel may write them

    // The backward pass adds to dq, dk, dv, d_bias and d_sinks, which have the arithmetic type.
    fa_array d_out, d_lse, dq, dk, dv, d_bias, d_sinks;
} fa_problem;

fa_status fa_forward(const fa_problem *problem);
fa_status fa_backward(const fa_problem *problem);

double fa_default_scale(int64_t features);

// False when the problem is too small for a second thread to help.
bool fa_wants_threads(const fa_problem *problem);
// For tests: plans use every thread, however small the problem.
void fa_share_small_work(bool always);

typedef struct {
    int64_t sequence, kv_head, kv_heads, first_row, rows, first_key, end_key;
    bool decode;  // it takes the decode kernel
    double cost;  // the planner's estimate
} fa_task_report;

// Describes up to `capacity` tasks, in the order that threads take them, and says how many threads
// would. Returns the number of tasks, or -1 when out of memory or interrupted.
int64_t fa_list_tasks(const fa_problem *problem, bool backward, fa_task_report *reports,
                      int64_t capacity, int *threads);

// Converts `from` to the type of `to`. Batch entry b copies counts[b] rows to row starts[b]; either
// array may be missing. Without `from`, it writes zeros.
typedef struct {
    fa_runner runner;
    fa_batch batch;
    int64_t heads, rows, columns;
    fa_array from, to, starts, counts;
    bool refuse_overflow;  // stop with FA_OVERFLOW if a finite number becomes infinite
} fa_copy_problem;

fa_status fa_copy(const fa_copy_problem *problem);

enum { FA_MAX_DIMS = FA_MAX_AXES + 3 };

// An array with any axes. Strides are in bytes.
typedef struct {
    const char *data;
    int axes, item_bytes;
    int64_t sizes[FA_MAX_DIMS];
    ptrdiff_t strides[FA_MAX_DIMS];
} fa_strided;

// Mixes the array's bytes into `*checksum`. The result does not depend on the threads.
fa_status fa_checksum(const fa_strided *array, const fa_runner *runner, uint64_t *checksum);

// Passes over a dense matrix of one type, for the layers around attention.
// fa_activate:  out = activation(x + bias).
// fa_normalize: out = layer_norm(x + residual) * weight + bias.
// `residual`, `weight` and `bias` may be NULL, and `out` may be `x`.
typedef struct {
    fa_runner runner;
    fa_type type;
    int64_t rows, columns;
    void *out;
    const void *x, *residual, *weight, *bias;
    fa_activation activation;
    double epsilon;
} fa_matrix_problem;

fa_status fa_activate(const fa_matrix_problem *problem);
fa_status fa_normalize(const fa_matrix_problem *problem);

// Joins `parts` results over disjoint sets of keys. Each of `outs` is [row][column], and each of
// `lses` is [row]. All `outs` have the type of `out`, whose rows are dense, and all `lses` have the
// type in which that is computed.
typedef struct {
    fa_runner runner;
    int64_t parts, rows, columns;
    const fa_array *outs, *lses;
    fa_array out, lse;
} fa_merge_problem;

fa_status fa_merge(const fa_merge_problem *problem);

// Call once, before anything else. Selects the best target.
void fa_init(void);
// The name of the index-th target that this CPU can run, or NULL after the last.
const char *fa_target_name(int index);
// False, with no change, if this CPU cannot run a target of that name.
bool fa_select_target(const char *name);
const char *fa_selected_target(void);
// The number of CPUs that the calling thread may run on.
int fa_allowed_cpus(void);

#endif
