// runtime/os.h on Linux, macOS and other POSIX systems.
#define _GNU_SOURCE
#include "runtime/os.h"

#ifndef _WIN32
#include <sched.h>
#include <signal.h>
#include <time.h>
#include <unistd.h>

enum { SECOND = 1000000000 };

static int64_t read_clock(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return (int64_t)time.tv_sec * SECOND + time.tv_nsec;
}

int64_t fa_os_now(void) { return read_clock(CLOCK_MONOTONIC); }

void fa_os_yield(void) { sched_yield(); }

bool fa_os_start_thread(fa_thread *thread, void *(*body)(void *), void *argument) {
    // A thread inherits its creator's signal mask.
    sigset_t all, before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    bool started = pthread_create(thread, NULL, body, argument) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return started;
}

void fa_os_after_fork(void (*in_child)(void)) { pthread_atfork(NULL, NULL, in_child); }

#ifndef __linux__
int fa_os_cpu_count(void) {
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 1 ? (int)online : 1;
}
#endif

size_t fa_os_page_bytes(void) { return (size_t)sysconf(_SC_PAGESIZE); }

void fa_os_init_monitor(fa_monitor *monitor) {
    pthread_mutex_init(&monitor->lock, NULL);
    pthread_cond_init(&monitor->condition, NULL);
}

void fa_os_lock(fa_monitor *monitor) { pthread_mutex_lock(&monitor->lock); }

void fa_os_unlock(fa_monitor *monitor) { pthread_mutex_unlock(&monitor->lock); }

void fa_os_wait(fa_monitor *monitor, int64_t timeout) {
    if (timeout == FA_FOREVER) {
        pthread_cond_wait(&monitor->condition, &monitor->lock);
        return;
    }
    int64_t end = read_clock(CLOCK_REALTIME) + timeout;  // macOS waits on no other clock
    struct timespec deadline = {.tv_sec = end / SECOND, .tv_nsec = end % SECOND};
    pthread_cond_timedwait(&monitor->condition, &monitor->lock, &deadline);
}

void fa_os_wake_one(fa_monitor *monitor) { pthread_cond_signal(&monitor->condition); }

void fa_os_wake_all(fa_monitor *monitor) { pthread_cond_broadcast(&monitor->condition); }

#endif
