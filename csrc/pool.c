// A pthread pool of our own: a linked OpenMP runtime hangs after fork and clashes with PyTorch's.
#define _GNU_SOURCE
#include "pool.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "float_state.h"

// Nanoseconds. A longer spin slows the matrix product that follows a call in a model.
enum { IDLE_SPIN = 40000, FINISH_SPIN = 2000000, FINISH_NAP = 100000, POLL_PERIOD = 50000000 };

// A caller opens seats at its job, works, closes those that nobody took, and waits for the rest.
// So it never waits for a thread that is still waking up.
static struct {
    pthread_mutex_t lock;
    pthread_cond_t wake;
    atomic_bool busy;
    atomic_int sleepers;
    fa_job *job;
    int size;
    pthread_t threads[FA_MAX_THREADS];
#ifdef __linux__
    cpu_set_t cpus;
    int placed;
#endif
    _Alignas(64) atomic_int seats;
    atomic_int finished;
} pool = {.lock = PTHREAD_MUTEX_INITIALIZER, .wake = PTHREAD_COND_INITIALIZER};

static bool forked;

static int64_t now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * INT64_C(1000000000) + time.tv_nsec;
}

void fa_pause(int rounds) {
    if (rounds % 64 == 63) sched_yield();  // the awaited thread may need this CPU
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void poll_interrupt(fa_worker *worker) {
    int64_t time = now();
    if (!worker->next_poll) worker->next_poll = time + POLL_PERIOD;
    if (time < worker->next_poll) return;
    restore_float_state(worker->float_state);  // the callback runs the caller's code
    if (worker->job->runner.interrupted()) {
        atomic_store(&worker->job->status, FA_INTERRUPTED);
        worker->polls = false;
    }
    worker->float_state = enter_float_state();
    worker->next_poll = now() + POLL_PERIOD;
}

bool fa_cancelled(fa_worker *worker) {
    if (worker->polls && ++worker->checks % 16 == 0) poll_interrupt(worker);
    return atomic_load_explicit(&worker->job->status, memory_order_relaxed) != FA_OK;
}

int64_t fa_claim(fa_worker *worker) {
    if (fa_cancelled(worker)) return -1;
    int64_t task = atomic_fetch_add_explicit(&worker->job->next, 1, memory_order_relaxed);
    return task < worker->job->tasks ? task : -1;
}

// Seat 0 is the caller's.
static fa_worker sit(fa_job *job, int seat) {
    return (fa_worker){.job = job,
                       .scratch = job->scratch + (size_t)seat * job->scratch_bytes,
                       .polls = seat == 0 && job->runner.interrupted,
                       .float_state = enter_float_state()};
}

static void help(fa_job *job, int seat) {
    fa_worker worker = sit(job, seat);
    job->work(&worker);
    restore_float_state(worker.float_state);
}

static int take_seat(atomic_int *seats) {
    int seat = atomic_load(seats);
    while (seat > 0 && !atomic_compare_exchange_weak(seats, &seat, seat - 1)) continue;
    return seat;
}

// The caller's part: work, close the seats, and wait for those who took one.
static void lead(fa_job *job, int opened, atomic_int *seats, atomic_int *finished) {
    fa_worker worker = sit(job, 0);
    job->work(&worker);
    int helpers = opened ? opened - atomic_exchange(seats, 0) : 0;
    int64_t start = helpers ? now() : 0;
    for (int rounds = 0; helpers && atomic_load(finished) < helpers; rounds++) {
        if (worker.polls) poll_interrupt(&worker);
        if (now() - start < FINISH_SPIN)
            fa_pause(rounds);
        else
            nanosleep(&(struct timespec){.tv_nsec = FINISH_NAP}, NULL);
    }
    restore_float_state(worker.float_state);
}

static void wait_for_seats(void) {
    int64_t start = now();
    for (int rounds = 0; now() - start < IDLE_SPIN; rounds++) {
        if (atomic_load(&pool.seats) > 0) return;
        fa_pause(rounds);
    }
    pthread_mutex_lock(&pool.lock);
    atomic_fetch_add(&pool.sleepers, 1);
    while (atomic_load(&pool.seats) == 0) pthread_cond_wait(&pool.wake, &pool.lock);
    atomic_fetch_sub(&pool.sleepers, 1);
    pthread_mutex_unlock(&pool.lock);
}

static void *serve(void *unused) {
    for (;;) {
        wait_for_seats();
        int seat = take_seat(&pool.seats);
        if (!seat) continue;
        help(pool.job, seat);
        atomic_fetch_add(&pool.finished, 1);
    }
    return unused;
}

// Stops short if threads cannot be created. Workers block signals, which are the program's.
static void grow(int size) {
    if (pool.size >= size) return;
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    while (pool.size < size && !pthread_create(&pool.threads[pool.size], NULL, serve, NULL))
        pool.size++;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

// Linux tends to wake a thread on its waker's CPU, where the two would take turns.
static void keep_off_callers_cpu(void) {
#ifdef __linux__
    cpu_set_t cpus;
    int cpu = sched_getcpu();
    if (cpu < 0 || sched_getaffinity(0, sizeof cpus, &cpus)) return;
    if (CPU_COUNT(&cpus) > 1) CPU_CLR(cpu, &cpus);
    if (!CPU_EQUAL(&cpus, &pool.cpus)) pool.cpus = cpus, pool.placed = 0;
    for (; pool.placed < pool.size; pool.placed++)
        pthread_setaffinity_np(pool.threads[pool.placed], sizeof cpus, &cpus);
#endif
}

static bool run_on_pool(fa_job *job, int helpers) {
    if (atomic_exchange(&pool.busy, true)) return false;
    grow(helpers);
    keep_off_callers_cpu();
    if (helpers > pool.size) helpers = pool.size;
    pool.job = job;
    atomic_store(&pool.finished, 0);
    atomic_store(&pool.seats, helpers);
    int sleepers = atomic_load(&pool.sleepers);
    if (sleepers) {
        // Passing through the lock ensures that a counted sleeper has begun to wait.
        pthread_mutex_lock(&pool.lock);
        pthread_mutex_unlock(&pool.lock);
        if (helpers >= sleepers)
            pthread_cond_broadcast(&pool.wake);
        else
            for (int i = 0; i < helpers; i++) pthread_cond_signal(&pool.wake);
    }
    lead(job, helpers, &pool.seats, &pool.finished);
    atomic_store(&pool.busy, false);
    return true;
}

typedef void parallel_function(void (*)(void *), void *, unsigned threads, unsigned flags);

typedef struct {
    fa_job *job;
    pthread_t caller;
    int helpers;
    atomic_int seats, finished;
} team;

static void join_team(void *argument) {
    team *t = argument;
    if (pthread_equal(pthread_self(), t->caller)) {
        lead(t->job, t->helpers, &t->seats, &t->finished);
        return;
    }
    int seat = take_seat(&t->seats);
    if (!seat) return;
    help(t->job, seat);
    atomic_fetch_add(&t->finished, 1);
}

static parallel_function *find_openmp(void) {
    static _Atomic(parallel_function *) found;
    parallel_function *parallel = atomic_load(&found);
    if (parallel) return parallel;
    void *library = dlopen("libgomp.so.1", RTLD_LAZY | RTLD_NOLOAD);
    void *symbol = library ? dlsym(library, "GOMP_parallel") : NULL;
    memcpy(&parallel, &symbol, sizeof parallel);
    atomic_store(&found, parallel);
    return parallel;
}

// PyTorch's workers spin after each of its operations, so borrowing them beats competing with them.
static bool run_on_openmp(fa_job *job, int helpers) {
    parallel_function *parallel = job->runner.openmp && !forked ? find_openmp() : NULL;
    if (!parallel) return false;
    team t = {.job = job, .caller = pthread_self(), .helpers = helpers, .seats = helpers};
    // The whole team, even for fewer seats: the runtime ends the threads that a smaller one omits.
    parallel(join_team, &t, (unsigned)job->runner.threads, 0);
    return true;
}

fa_status fa_run(fa_job *job, int threads) {
    if (!job->tasks) return FA_OK;
    if (threads > job->tasks) threads = (int)job->tasks;
    job->scratch_bytes = (job->scratch_bytes + 127) / 128 * 128;
    char *memory = malloc((size_t)threads * job->scratch_bytes + 128);
    if (!memory) return FA_NO_MEMORY;
    job->scratch = memory + (-(uintptr_t)memory & 127);
    if (threads == 1 || !(run_on_openmp(job, threads - 1) || run_on_pool(job, threads - 1)))
        lead(job, 0, NULL, NULL);
    free(memory);
    return (fa_status)atomic_load(&job->status);
}

// A child has none of its parent's threads, and may have been forked in the middle of a job.
static void forget_threads(void) {
    memset(&pool, 0, sizeof pool);
    pthread_mutex_init(&pool.lock, NULL);
    pthread_cond_init(&pool.wake, NULL);
    forked = true;
}

void fa_pool_init(void) { pthread_atfork(NULL, NULL, forget_threads); }

int fa_allowed_cpus(void) {
#ifdef __linux__
    cpu_set_t cpus;
    if (!sched_getaffinity(0, sizeof cpus, &cpus)) return CPU_COUNT(&cpus);
#endif
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 1 ? (int)online : 1;
}
