// All that the core asks of the operating system, beyond malloc. runtime/os_posix.c or
// runtime/os_windows.c defines it, and runtime/os_linux.c adds what only Linux offers.
#ifndef FASTATTN_RUNTIME_OS_H
#define FASTATTN_RUNTIME_OS_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

// A monitor is a lock with one condition to wait for.
#ifdef _WIN32
typedef void *fa_thread;

typedef struct {
    void *lock, *condition;  // an SRWLOCK and a CONDITION_VARIABLE, without <windows.h>
} fa_monitor;
#else
#include <pthread.h>

typedef pthread_t fa_thread;

typedef struct {
    pthread_mutex_t lock;
    pthread_cond_t condition;
} fa_monitor;
#endif

// Nanoseconds on a clock that never goes back.
int64_t fa_os_now(void);

// Offers this CPU to another thread.
void fa_os_yield(void);

// Starts a thread that receives no signals, which are the program's. False if it cannot.
bool fa_os_start_thread(fa_thread *thread, void *(*body)(void *), void *argument);

// Has `in_child` called in the child of every fork, where there are forks.
void fa_os_after_fork(void (*in_child)(void));

// The number of CPUs that the calling thread's helpers may run on.
int fa_os_cpu_count(void);

size_t fa_os_page_bytes(void);

enum { FA_FOREVER = -1 };

void fa_os_init_monitor(fa_monitor *monitor);
void fa_os_lock(fa_monitor *monitor);
void fa_os_unlock(fa_monitor *monitor);
// Gives up the lock until woken, or for `timeout` nanoseconds, or FA_FOREVER. It may return early.
void fa_os_wait(fa_monitor *monitor, int64_t timeout);
void fa_os_wake_one(fa_monitor *monitor);
void fa_os_wake_all(fa_monitor *monitor);

#ifdef __linux__

// Moves the threads off the caller's CPU. Linux tends to wake a thread on its waker's, where the
// two would take turns. `threads` may only grow between calls, and one caller calls at a time.
void fa_os_place_threads(const fa_thread *threads, int count);

// Call once. It notes whether an OpenMP runtime came through a fork, and so has lost its threads.
void fa_os_init(void);

// Has the other threads of the caller's OpenMP team each run `body`. False, with nothing started,
// unless a runtime is loaded and safe to enter, and its team has at least `size` threads.
bool fa_os_start_team(void (*body)(void *), void *argument, int size);

// Waits for the team.
void fa_os_end_team(void);

// Asks for the registers of AMX, on a CPU that has them. Other systems need no asking.
bool fa_os_request_tiles(void);

// Zeroed memory, in huge pages where the system grants them. NULL if there is none: use malloc.
void *fa_os_map_huge(size_t bytes);

// Gives back any part of such memory that is made of whole pages of fa_os_page_bytes().
void fa_os_unmap(void *at, size_t bytes);

#else

static inline void fa_os_place_threads(const fa_thread *threads, int count) {
    (void)threads;
    (void)count;
}

static inline void fa_os_init(void) {}

static inline bool fa_os_start_team(void (*body)(void *), void *argument, int size) {
    (void)body;
    (void)argument;
    (void)size;
    return false;
}

static inline void fa_os_end_team(void) {}

static inline bool fa_os_request_tiles(void) { return true; }

static inline void *fa_os_map_huge(size_t bytes) {
    (void)bytes;
    return NULL;
}

static inline void fa_os_unmap(void *at, size_t bytes) {
    (void)at;
    (void)bytes;
}

#endif
#endif
