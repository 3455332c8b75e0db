// Runs a job on the calling thread and its helpers. They come from a pool of our own, because a
// linked OpenMP runtime hangs after fork and clashes with PyTorch's, or from PyTorch's own team.
#include "runtime/pool.h"

#include <stdlib.h>

#include "runtime/float_state.h"
#include "runtime/os.h"
#include "tuning/threads.h"

// ---- Sleeping until a counter changes ----

typedef struct {
    _Alignas(64) atomic_int sleepers;
    fa_monitor monitor;
} bell;

// Returns at once unless the counter still holds `seen`, and may return before it changes.
static void sleep_at(bell *b, const atomic_int_least64_t *counter, int64_t seen, int64_t timeout) {
    fa_os_lock(&b->monitor);
    // The sleeper counts itself and then reads. The waker writes and then reads that count. So at
    // least one of them sees the other.
    atomic_fetch_add(&b->sleepers, 1);
    if (atomic_load(counter) == seen) fa_os_wait(&b->monitor, timeout);
    atomic_fetch_sub(&b->sleepers, 1);
    fa_os_unlock(&b->monitor);
}

// Wakes up to `count` sleepers, after their counter has changed.
static void ring(bell *b, int count) {
    int sleepers = atomic_load(&b->sleepers);
    if (!sleepers) return;
    // Passing through the lock ensures that a counted sleeper has begun to wait.
    fa_os_lock(&b->monitor);
    fa_os_unlock(&b->monitor);
    if (count >= sleepers) {
        fa_os_wake_all(&b->monitor);
        return;
    }
    for (int i = 0; i < count; i++) fa_os_wake_one(&b->monitor);
}

static bell bells[FA_BELLS];

// The counter is not read, so it may have ceased to exist.
static bell *bell_of(const atomic_int_least64_t *counter) {
    return &bells[(uintptr_t)counter / sizeof *counter % FA_BELLS];
}

static void ring_for(const atomic_int_least64_t *counter) {
    enum { EVERYONE = INT32_MAX };
    ring(bell_of(counter), EVERYONE);
}

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

// One round of spinning between jobs. `rounds` counts those so far.
static void spin(int rounds) {
    if ((rounds + 1) % FA_ROUNDS_PER_YIELD == 0) fa_os_yield();
    relax();
}

// ---- What a task may ask ----

static unsigned forks;  // between fa_pool_init and this process

static bool lost_helpers(const fa_job *job) { return job->has_helpers && job->forks != forks; }

// Only the first reason counts.
static void cancel(fa_job *job, fa_status reason) {
    int running = FA_OK;
    atomic_compare_exchange_strong(&job->status, &running, (int)reason);
}

// Tasks run between these two, and the caller's code outside them.
static void enter_job(fa_worker *worker) {
    worker->float_state = enter_float_state();
    if (worker->job->unit) worker->job->unit->enter(worker->unit_state);
}

static void leave_job(fa_worker *worker) {
    if (worker->job->unit) worker->job->unit->leave(worker->unit_state);
    restore_float_state(worker->float_state);
}

static void poll_interrupt(fa_worker *worker) {
    fa_job *job = worker->job;
    int64_t time = fa_os_now();
    if (!worker->next_poll) worker->next_poll = time + FA_POLL_PERIOD;
    if (time < worker->next_poll) return;
    leave_job(worker);  // the callback runs the caller's code
    if (job->runner.interrupted()) {
        atomic_store(&job->status, FA_INTERRUPTED);
        worker->polls = false;
    }
    enter_job(worker);
    worker->next_poll = fa_os_now() + FA_POLL_PERIOD;
    if (lost_helpers(job)) cancel(job, FA_FORKED);
}

bool fa_cancelled(fa_worker *worker) {
    if (worker->polls && ++worker->checks % FA_CHECKS_PER_CLOCK == 0) poll_interrupt(worker);
    return atomic_load_explicit(&worker->job->status, memory_order_relaxed) != FA_OK;
}

int64_t fa_claim(fa_worker *worker) {
    if (fa_cancelled(worker)) return -1;
    int64_t task = atomic_fetch_add_explicit(&worker->job->next, 1, memory_order_relaxed);
    return task < worker->job->tasks ? task : -1;
}

static void nap(fa_worker *worker, const atomic_int_least64_t *counter, int64_t seen) {
    sleep_at(bell_of(counter), counter, seen, FA_NAP);
    if (worker->polls) poll_interrupt(worker);
}

bool fa_wait_until_at_most(fa_worker *worker, const atomic_int_least64_t *counter, int64_t limit) {
    if (atomic_load(counter) <= limit) return true;
    int64_t start = fa_os_now();
    for (;;) {
        int64_t seen = atomic_load(counter);
        if (seen <= limit) return true;
        if (lost_helpers(worker->job)) cancel(worker->job, FA_FORKED);
        if (fa_cancelled(worker)) return false;
        // No yield: a busy process would keep the CPU for a whole time slice.
        if (fa_os_now() - start < FA_TASK_SPIN)
            relax();
        else
            nap(worker, counter, seen);
    }
}

void fa_publish(atomic_int_least64_t *counter, int64_t value) {
    atomic_store(counter, value);
    ring_for(counter);
}

// ---- The caller and its helpers ----

// The caller opens seats at its job, works, closes those that nobody took, and waits for the
// helpers who took one. So it never waits for a thread that is still waking up.
typedef struct {
    _Alignas(64) atomic_int_least64_t open_seats;  // also the number of the next seat
    atomic_int_least64_t finished;
    fa_job *job;
} crew;

static void open_seats(crew *c, fa_job *job, int seats) {
    job->has_helpers = seats > 0;
    c->job = job;
    atomic_store(&c->finished, 0);
    atomic_store(&c->open_seats, seats);
}

// Seat 0 is the caller's.
static fa_worker sit(fa_job *job, int64_t seat) {
    fa_worker worker = {.job = job,
                        .scratch = job->scratch + (size_t)seat * job->scratch_bytes,
                        .polls = seat == 0 && job->runner.interrupted};
    enter_job(&worker);
    return worker;
}

// A helper's part, if a seat is still open.
static void help(void *argument) {
    crew *c = argument;
    int_least64_t seat = atomic_load(&c->open_seats);
    do {
        if (seat == 0) return;
    } while (!atomic_compare_exchange_weak(&c->open_seats, &seat, seat - 1));
    fa_worker worker = sit(c->job, seat);
    c->job->work(&worker);
    leave_job(&worker);
    atomic_fetch_add(&c->finished, 1);
    ring_for(&c->finished);
}

// Even a cancelled job is waited for, because the helpers use its memory.
static void wait_for_helpers(crew *c, fa_worker *caller, int64_t helpers) {
    int64_t start = fa_os_now();
    for (int rounds = 0; !lost_helpers(caller->job); rounds++) {
        int64_t finished = atomic_load(&c->finished);
        if (finished == helpers) return;
        if (fa_os_now() - start < FA_FINISH_SPIN)
            spin(rounds);
        else
            nap(caller, &c->finished, finished);
    }
}

// The caller's part. False in a child that was forked meanwhile, where the crew is gone.
static bool lead(crew *c, fa_job *job, int seats) {
    fa_worker caller = sit(job, 0);
    job->work(&caller);
    if (seats && !lost_helpers(job))
        wait_for_helpers(c, &caller, seats - atomic_exchange(&c->open_seats, 0));
    leave_job(&caller);
    if (!lost_helpers(job)) return true;
    cancel(job, FA_FORKED);
    return false;
}

// ---- Where helpers come from ----

// It serves one caller at a time. Another works alone, since the CPUs are taken.
static struct {
    crew crew;
    bell idle;
    atomic_bool busy;
    int size;
    fa_thread threads[FA_MAX_THREADS];
} pool;

static void wait_for_seats(void) {
    atomic_int_least64_t *seats = &pool.crew.open_seats;
    int64_t start = fa_os_now();
    for (int rounds = 0; fa_os_now() - start < FA_IDLE_SPIN; rounds++) {
        if (atomic_load(seats)) return;
        spin(rounds);
    }
    while (!atomic_load(seats)) sleep_at(&pool.idle, seats, 0, FA_FOREVER);
}

static void *serve(void *unused) {
    for (;;) {
        wait_for_seats();
        help(&pool.crew);
    }
    return unused;
}

static bool run_on_pool(fa_job *job, int helpers) {
    if (atomic_exchange(&pool.busy, true)) return false;
    while (pool.size < helpers && fa_os_start_thread(&pool.threads[pool.size], serve, NULL))
        pool.size++;
    if (!pool.size) {
        atomic_store(&pool.busy, false);
        return false;
    }
    int seats = helpers < pool.size ? helpers : pool.size;
    fa_os_place_threads(pool.threads, pool.size);
    open_seats(&pool.crew, job, seats);
    ring(&pool.idle, seats);
    if (lead(&pool.crew, job, seats)) atomic_store(&pool.busy, false);
    return true;
}

// PyTorch's workers spin after each of its operations, so borrowing them beats competing with them.
static bool run_on_openmp(fa_job *job, int helpers) {
    if (!job->runner.openmp) return false;
    crew team;
    open_seats(&team, job, helpers);
    if (!fa_os_start_team(help, &team, helpers + 1)) {
        job->has_helpers = false;
        return false;
    }
    if (lead(&team, job, helpers)) fa_os_end_team();
    return true;
}

fa_status fa_run(fa_job *job, int threads) {
    if (!job->tasks) return FA_OK;
    if (threads > job->tasks) threads = (int)job->tasks;
    size_t spare = FA_SCRATCH_ALIGNMENT - 1;
    job->scratch_bytes = (job->scratch_bytes + spare) & ~spare;
    char *memory = malloc((size_t)threads * job->scratch_bytes + spare);
    if (!memory) return FA_NO_MEMORY;
    job->scratch = memory + (-(uintptr_t)memory & spare);
    job->forks = forks;
    job->has_helpers = false;
    atomic_init(&job->status, FA_OK);
    atomic_init(&job->next, 0);

    int helpers = threads - 1;
    bool done = helpers > 0 && (run_on_openmp(job, helpers) || run_on_pool(job, helpers));
    if (!done) lead(NULL, job, 0);
    free(memory);
    return (fa_status)atomic_load(&job->status);
}

static void reset_bell(bell *b) {
    atomic_store(&b->sleepers, 0);
    fa_os_init_monitor(&b->monitor);
}

static void reset_pool(void) {
    for (int i = 0; i < FA_BELLS; i++) reset_bell(&bells[i]);
    reset_bell(&pool.idle);
    atomic_store(&pool.crew.open_seats, 0);
    atomic_store(&pool.busy, false);
    pool.size = 0;
}

// A child has none of its parent's threads, and may have been forked in the middle of a job.
static void begin_child(void) {
    reset_pool();
    forks++;
}

void fa_pool_init(void) {
    reset_pool();
    fa_os_after_fork(begin_child);
    fa_os_init();
}

int fa_allowed_cpus(void) { return fa_os_cpu_count(); }
