// Threads: a job is a number of tasks, which workers claim in order from one counter.
#ifndef FASTATTN_RUNTIME_POOL_H
#define FASTATTN_RUNTIME_POOL_H

#include <stdatomic.h>

#include "fastattn.h"

typedef struct fa_worker fa_worker;

// A matrix unit whose registers each thread must set up. Other code on that thread, such as
// PyTorch's, expects its own set-up to last, so `enter` saves that in `saved` and `leave` restores
// it.
enum { FA_UNIT_STATE_BYTES = 64 };
typedef struct {
    void (*enter)(void *saved), (*leave)(const void *saved);
} fa_matrix_unit;

typedef struct {
    void (*work)(fa_worker *);  // claims tasks until none is left
    const void *context;
    int64_t tasks;
    size_t scratch_bytes;  // for each thread
    fa_runner runner;
    const fa_matrix_unit *unit;  // NULL, or the tasks use it

    // fa_run sets the rest.
    char *scratch;
    unsigned forks;     // the count of forks when the job began
    bool has_helpers;   // false if the caller works alone
    atomic_int status;  // anything but FA_OK cancels the job
    _Alignas(64) atomic_int_least64_t next;
} fa_job;

struct fa_worker {
    fa_job *job;
    char *scratch;  // 64-byte aligned, uninitialised
    uint64_t float_state;
    char unit_state[FA_UNIT_STATE_BYTES];
    bool polls;
    unsigned checks;
    int64_t next_poll;
};

// Runs the job on up to `threads` threads, the caller's among them, with round-to-nearest
// and flush-to-zero set.
//
// It returns FA_FORKED in the child of a signal handler that forked during the job. The helpers
// do not exist there, and their tasks are left half done: start again, or do not poll.
fa_status fa_run(fa_job *job, int threads);

// The next task's number, or -1 when there is none or the job is cancelled.
int64_t fa_claim(fa_worker *worker);

// Tasks ask this between tiles.
bool fa_cancelled(fa_worker *worker);

// Waits until another task has published a value of at most `limit`. That task must have been
// claimed earlier, so that it is running or finished. False if the job is cancelled.
bool fa_wait_until_at_most(fa_worker *worker, const atomic_int_least64_t *counter, int64_t limit);

// Stores a value, and wakes those who wait for it. They see all that was written before.
void fa_publish(atomic_int_least64_t *counter, int64_t value);

void fa_pool_init(void);

#endif
