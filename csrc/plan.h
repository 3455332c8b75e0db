// A plan cuts a problem into tasks. It lists the pieces of one unit, and a task is one piece of one
// unit. A unit is a KV head of a batch entry or, when sequences are packed, of all of them.
//
// The choice of kernel and the edges of tiles and chunks depend on a sequence's shape alone.
// The thread count decides only how they are grouped into pieces, which changes no bit.
#ifndef FASTATTN_PLAN_H
#define FASTATTN_PLAN_H

#include "kernel_table.h"
#include "sequence.h"

// The few-query kernel's limits. Its keys lie across the lanes of a score tile.
enum { FA_FEW_ROWS = 16, FA_FEW_KEYS = 128 };

typedef struct {
    int64_t sequence;  // when sequences are packed
    int64_t first_row, rows, first_key, end_key;
    double cost, rank;  // pieces of higher rank are handed out first

    // Forward: keys are attended to in chunks, whose states are merged in order. When `parts` is
    // over 1, this piece is one chunk, and leaves its state in the record at byte `record`.
    bool few;
    int64_t chunk_keys;
    int part, parts;  // backward: the piece's place among its sequence's
    size_t record;
} fa_piece;

typedef enum {
    FA_PASS_FORWARD,
    // The backward pass recomputes scores with the many-query kernel, and the saved maxima must
    // match them to the bit. So a forward pass that saves them uses that kernel throughout, and
    // then redoes the results that a plain call would take from the few-query kernel.
    FA_PASS_STATS,
    FA_PASS_ONLY_FEW,
    FA_PASS_BACKWARD,
} fa_pass;

struct fa_plan {
    const fa_problem *problem;
    const fa_kernels *kernels;
    fa_pass pass;
    int threads;
    int64_t units, tasks;
    int64_t wave;  // this many units take turns, piece by piece
    fa_piece *pieces;
    int64_t count, capacity, most_rows, most_keys;
    fa_array summaries[2];

    // Forward. A record is FA_RECORD_HEADER bytes that count finished parts, then their states.
    bool chunked;  // some piece has more than one chunk
    char *records;
    size_t unit_records;

    // Backward. Task t has made its additions for all queries from progress[t] on.
    atomic_int_least64_t *progress;
    bool chained;  // several units add to one gradient

    fa_piece first_pieces[4];
};

enum { FA_RECORD_HEADER = 64 };

typedef struct {
    const fa_piece *piece;
    int64_t unit, sequence, kv_head;
    int64_t spacing;  // task numbers between one piece of this unit and the next
} fa_task;

// Release the plan whether or not this succeeds.
bool fa_make_plan(fa_plan *plan, const fa_problem *problem, const fa_kernels *kernels,
                  fa_pass pass);
void fa_release_plan(fa_plan *plan);
fa_task fa_find_task(const fa_plan *plan, int64_t number);

// fa_wants_threads, for a caller that has set the floating-point state.
bool fa_worth_threads(const fa_problem *problem);

// Elementwise passes give each task about this many elements.
static inline int64_t fa_rows_per_task(int64_t columns) { return 1 + 16384 / (columns + 16); }

#endif
