// A plan cuts a problem into tasks. It lists work items, and a task is one work item of one unit.
//
//   sequences alike:   the work items of one sequence    x  units: each KV head of each batch entry
//   sequences differ:  the work items of every sequence  x  units: each KV head
//
// The choice of kernel and the edges of tiles and KV splits depend on a sequence's own shape alone.
// The threads and the other sequences decide only how those are grouped, which changes no bit.
#ifndef FASTATTN_PLAN_PLAN_H
#define FASTATTN_PLAN_PLAN_H

#include "mask/index.h"
#include "runtime/kernel_sets.h"
#include "runtime/kernels.h"

// The decode kernel's limits. Its keys lie across the lanes of a score tile.
enum { FA_DECODE_ROWS = 16, FA_DECODE_KEYS = 128 };

typedef struct {
    int64_t sequence;  // 0 if the sequences are alike
    int64_t first_row, rows;
    int64_t first_key, end_key;
    double cost;             // in multiply-adds
    double rank;             // work items of higher rank are handed out first
    uintptr_t shared_pages;  // work items that read the same memory have the same one, and run side
                             // by side

    // Forward: the work item is KV split `part` of `parts`, if that is over 1, and leaves its state
    // in a record. Backward: it is block `part` of the `parts` blocks of keys that its rows have.
    int64_t part, parts;

    // Forward only.
    bool decode;                  // it takes the decode kernel
    int kv_heads;                 // one task takes this many together
    int64_t split_keys;           // the states of KV splits are merged in order
    size_t record, record_bytes;  // where its first task's record lies, and the size of each
} fa_work_item;

typedef enum {
    FA_PASS_FORWARD,
    // The backward pass recomputes scores with the prefill kernel, and the saved maxima must
    // match them to the bit. So a forward pass that saves them uses that kernel throughout, and
    // then redoes the results that a plain call would take from the decode kernel.
    FA_PASS_STATS,
    FA_PASS_DECODE_ONLY,
    FA_PASS_BACKWARD,
} fa_pass;

struct fa_plan {
    const fa_problem *problem;
    const fa_kernels *kernels;
    fa_gemm_choice gemm;
    fa_pass pass;
    fa_worker *planner;  // only while the plan is made
    int threads;
    int64_t units, tasks;
    int64_t wave;  // this many units take turns, work item by work item
    fa_work_item *items;
    int64_t count, capacity;
    int64_t most_rows, most_keys;  // of any task; the rows are those of all its KV heads
    int most_kv_heads;
    double unit_keys;  // that the work items read for each unit
    fa_mask_index mask_index;

    // Forward.
    bool has_splits;  // some work item has more than one KV split
    char *records;
    size_t record_bytes;

    // Backward. Task t has made its additions for all queries from progress[t] on.
    atomic_int_least64_t *progress;
    bool chained;  // several units add to one gradient, so every task follows those before it
    // Where many batch entries share a small bias, nothing is chained. A worker claims `run_tasks`
    // tasks at once, and each such run adds to a copy of d_bias of its own.
    int64_t runs, run_tasks;
    char *d_bias_copies;
    size_t d_bias_bytes;

    fa_work_item first_items[4];
};

// A record:  | the count of finished parts | state of part 0 | state of part 1 | ...
//              FA_RECORD_HEADER bytes
enum { FA_RECORD_HEADER = 64 };

typedef struct {
    const fa_work_item *item;
    int64_t sequence, kv_head;
    int kv_heads;     // from `kv_head` on; 0 if another task has taken this one's head
    int64_t spacing;  // task numbers between one work item of this unit and the next
    char *record;     // NULL unless the work item is one KV split of several
} fa_task;

// False when out of memory, or if the planner's job is cancelled. Release the plan either way.
bool fa_make_plan(fa_plan *plan, const fa_problem *problem, const fa_kernels *kernels, fa_pass pass,
                  fa_worker *planner);
void fa_release_plan(fa_plan *plan);
fa_task fa_find_task(const fa_plan *plan, int64_t number);

// Adds the runs' copies to d_bias, once a backward pass has finished.
void fa_join_runs(const fa_plan *plan);

// Where the entries of a batch axis, such as beams, have one query each and the same keys, this
// describes them as the queries of one entry, so that the keys are read once. False if it does not.
bool fa_fold_beams(fa_problem *folded, const fa_problem *problem, const fa_kernels *kernels);

// fa_wants_threads, for a caller that has set the floating-point state.
bool fa_worth_threads(const fa_problem *problem);

enum { FA_MERGE_SCRATCH = 64 };  // bytes for each part of a merge

// The rows that a task of an elementwise pass takes.
static inline int64_t fa_rows_per_task(int64_t columns) {
    enum { TASK_ELEMENTS = 16384, ROW_OVERHEAD = 16 };
    return 1 + TASK_ELEMENTS / (columns + ROW_OVERHEAD);
}

#endif
