// runtime/os.h on Windows.
#include "runtime/os.h"

#ifdef _WIN32
#define WIN32_LEAN_AND_MEAN
#include <stdlib.h>
#include <windows.h>

enum { SECOND = 1000000000, MILLISECOND = 1000000 };

_Static_assert(sizeof(SRWLOCK) == sizeof(void *) && sizeof(CONDITION_VARIABLE) == sizeof(void *),
               "fa_monitor holds each in a pointer");

int64_t fa_os_now(void) {
    LARGE_INTEGER ticks, rate;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&rate);
    // In two parts, because ticks * SECOND overflows within hours.
    int64_t seconds = ticks.QuadPart / rate.QuadPart;
    return seconds * SECOND + ticks.QuadPart % rate.QuadPart * SECOND / rate.QuadPart;
}

void fa_os_yield(void) { SwitchToThread(); }

typedef struct {
    void *(*body)(void *);
    void *argument;
} thread_start;

static DWORD WINAPI enter_thread(void *allocated) {
    thread_start start = *(thread_start *)allocated;
    free(allocated);
    start.body(start.argument);
    return 0;
}

// Windows divides the CPUs into groups of up to 64, and an affinity mask describes only one. This
// is that mask if it leaves some CPU out, and otherwise 0: the process may then use every group.
static DWORD_PTR restricted_mask(void) {
    DWORD_PTR allowed = 0, present = 0;
    GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);
    return allowed == present ? 0 : allowed;
}

// Before Windows 11, a thread stays in its creator's group unless it is moved. Workers fill that
// group first, beside the caller, and then the others in turn.
static void choose_group(HANDLE thread, DWORD worker) {
    WORD groups = GetActiveProcessorGroupCount();
    GROUP_AFFINITY own;
    if (groups < 2 || restricted_mask() || !GetThreadGroupAffinity(GetCurrentThread(), &own))
        return;
    DWORD place = (worker + 1) % (DWORD)fa_os_cpu_count();
    for (WORD i = 0; i < groups; i++) {
        WORD group = (WORD)((own.Group + i) % groups);
        DWORD size = GetActiveProcessorCount(group);
        if (place < size) {
            GROUP_AFFINITY affinity = {.Group = group, .Mask = ~(KAFFINITY)0};
            if (size < 8 * sizeof affinity.Mask) affinity.Mask = ((KAFFINITY)1 << size) - 1;
            if (group != own.Group) SetThreadGroupAffinity(thread, &affinity, NULL);
            return;
        }
        place -= size;
    }
}

// Ctrl-C is handled on a thread that Windows starts for it, so there is nothing to block.
bool fa_os_start_thread(fa_thread *thread, void *(*body)(void *), void *argument) {
    thread_start *start = malloc(sizeof *start);
    if (!start) return false;
    *start = (thread_start){body, argument};
    *thread = CreateThread(NULL, 0, enter_thread, start, 0, NULL);
    if (!*thread) {
        free(start);
        return false;
    }
    static LONG workers;
    choose_group(*thread, (DWORD)InterlockedIncrement(&workers) - 1);
    return true;
}

void fa_os_after_fork(void (*in_child)(void)) { (void)in_child; }

int fa_os_cpu_count(void) {
    DWORD_PTR allowed = restricted_mask();
    if (allowed) return __builtin_popcountll(allowed);
    DWORD active = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
    return active > 1 ? (int)active : 1;
}

size_t fa_os_page_bytes(void) {
    SYSTEM_INFO system;
    GetSystemInfo(&system);
    return system.dwPageSize;
}

static SRWLOCK *lock_of(fa_monitor *monitor) { return (SRWLOCK *)&monitor->lock; }

static CONDITION_VARIABLE *condition_of(fa_monitor *monitor) {
    return (CONDITION_VARIABLE *)&monitor->condition;
}

void fa_os_init_monitor(fa_monitor *monitor) {
    InitializeSRWLock(lock_of(monitor));
    InitializeConditionVariable(condition_of(monitor));
}

void fa_os_lock(fa_monitor *monitor) { AcquireSRWLockExclusive(lock_of(monitor)); }

void fa_os_unlock(fa_monitor *monitor) { ReleaseSRWLockExclusive(lock_of(monitor)); }

void fa_os_wait(fa_monitor *monitor, int64_t timeout) {
    DWORD milliseconds = timeout == FA_FOREVER ? INFINITE : (DWORD)(timeout / MILLISECOND + 1);
    SleepConditionVariableSRW(condition_of(monitor), lock_of(monitor), milliseconds, 0);
}

void fa_os_wake_one(fa_monitor *monitor) { WakeConditionVariable(condition_of(monitor)); }

void fa_os_wake_all(fa_monitor *monitor) { WakeAllConditionVariable(condition_of(monitor)); }

#endif
