// The part of runtime/os.h that only Linux has: CPU affinity, the threads of an OpenMP runtime, and
// huge pages. No runtime is linked or loaded here. One is only used if the program has loaded it.
#define _GNU_SOURCE
#include "runtime/os.h"

#ifdef __linux__
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <link.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "fastattn.h"

static void *loaded_library(const char *name) { return dlopen(name, RTLD_LAZY | RTLD_NOLOAD); }

// ISO C has no cast from a data pointer to a function pointer, so `function` points to the latter.
static bool find_function(void *library, const char *name, void *function) {
    void *symbol = dlsym(library, name);
    memcpy(function, &symbol, sizeof symbol);
    return symbol != NULL;
}

// ---- The CPUs that the process was given ----

// With one of these set, an OpenMP runtime divides the process's CPUs into places, and binds the
// main thread to the first. GNU's does that on loading, so `import torch` leaves a single CPU.
static bool openmp_may_bind(void) {
    return getenv("OMP_PROC_BIND") || getenv("OMP_PLACES") || getenv("GOMP_CPU_AFFINITY") ||
           getenv("KMP_AFFINITY");
}

typedef struct {
    int to_skip;
    char tiles[PATH_MAX];
} runtime_search;

static int match_runtime(struct dl_phdr_info *library, size_t size, void *argument) {
    (void)size;
    runtime_search *search = argument;
    const char *tiles = library->dlpi_name;
    // Wheels bundle their own copies, under names such as libgomp-a34b3233.so.1.
    if (!strstr(tiles, "/libgomp") && !strstr(tiles, "/libomp") && !strstr(tiles, "/libiomp"))
        return 0;
    if (search->to_skip-- > 0) return 0;
    snprintf(search->tiles, sizeof search->tiles, "%s", tiles);
    return 1;
}

// Adds all the runtime's places to `given`, if `own` is one of them. Any other affinity is the
// program's choice.
static void add_places(void *runtime, const cpu_set_t *own, cpu_set_t *given) {
    int (*count_places)(void);
    int (*count_cpus)(int place);
    void (*list_cpus)(int place, int *cpus);
    if (!find_function(runtime, "omp_get_num_places", &count_places) ||
        !find_function(runtime, "omp_get_place_num_procs", &count_cpus) ||
        !find_function(runtime, "omp_get_place_proc_ids", &list_cpus))
        return;
    cpu_set_t all = *given;
    bool is_bound = false;
    for (int place = 0; place < count_places(); place++) {
        int cpus[CPU_SETSIZE];
        int count = count_cpus(place);
        if (count > CPU_SETSIZE) return;
        list_cpus(place, cpus);
        cpu_set_t members;
        CPU_ZERO(&members);
        for (int i = 0; i < count; i++) CPU_SET(cpus[i], &members);
        is_bound |= CPU_EQUAL(&members, own);
        CPU_OR(&all, &all, &members);
    }
    if (is_bound) *given = all;
}

static void undo_binding(const cpu_set_t *own, cpu_set_t *given) {
    // One walk for each runtime, because dlopen may deadlock inside a walk.
    for (int index = 0;; index++) {
        runtime_search search = {.to_skip = index};
        if (!dl_iterate_phdr(match_runtime, &search)) return;
        void *runtime = loaded_library(search.tiles);
        if (!runtime) continue;
        add_places(runtime, own, given);
        dlclose(runtime);
    }
}

// The calling thread's affinity, as it would be had no OpenMP runtime narrowed it.
static bool given_cpus(cpu_set_t *cpus) {
    static _Thread_local struct {
        cpu_set_t own, given;
    } last;
    cpu_set_t own;
    if (sched_getaffinity(0, sizeof own, &own)) return false;
    if (!CPU_EQUAL(&own, &last.own)) {
        last.own = own;
        last.given = own;
        if (openmp_may_bind()) undo_binding(&own, &last.given);
    }
    *cpus = last.given;
    return true;
}

int fa_os_cpu_count(void) {
    cpu_set_t cpus;
    if (given_cpus(&cpus)) return CPU_COUNT(&cpus);
    long online = sysconf(_SC_NPROCESSORS_ONLN);
    return online > 1 ? (int)online : 1;
}

// The first `count` of the pool's threads have this affinity.
static struct {
    cpu_set_t cpus;
    int count;
} placed;

void fa_os_place_threads(const fa_thread *threads, int count) {
    cpu_set_t cpus;
    int callers = sched_getcpu();
    if (callers < 0 || !given_cpus(&cpus)) return;
    if (CPU_COUNT(&cpus) > 1) CPU_CLR(callers, &cpus);
    if (!CPU_EQUAL(&cpus, &placed.cpus)) {
        placed.cpus = cpus;
        placed.count = 0;
    }
    for (; placed.count < count; placed.count++)
        pthread_setaffinity_np(threads[placed.count], sizeof cpus, &cpus);
}

// ---- Borrowing the threads of PyTorch's runtime ----

static const char GNU_OPENMP[] = "libgomp.so.1";

static struct {
    bool was_forked;
    atomic_bool searching, found;  // the functions are written by one thread, before `found`
    void (*start)(void (*body)(void *), void *argument, unsigned threads);
    void (*end)(void);
    int (*team_size)(void);
} openmp;

// Whether this process is a fork that has started no new program. True if that cannot be told.
static bool is_a_fork(void) {
    enum { PF_FORKNOEXEC = 0x40 };  // from the kernel's <linux/sched.h>
    char line[256] = "";
    int file = open("/proc/self/stat", O_RDONLY | O_CLOEXEC);
    if (file < 0) return true;
    bool was_read = read(file, line, sizeof line - 1) > 0;
    close(file);
    // pid (name) state parent group session terminal foreground flags ...
    char *field = was_read ? strrchr(line, ')') : NULL;
    for (int i = 0; field && i < 7; i++) field = strchr(field + 1, ' ');
    if (!field) return true;
    unsigned flags = 0;
    for (field++; *field >= '0' && *field <= '9'; field++) flags = 10 * flags + (*field - '0');
    return flags & PF_FORKNOEXEC;
}

static void forget_threads(void) {
    openmp.was_forked = true;
    placed.count = 0;
}

void fa_os_init(void) {
    openmp.was_forked = loaded_library(GNU_OPENMP) && is_a_fork();
    fa_os_after_fork(forget_threads);
}

static bool find_openmp(void) {
    if (atomic_load(&openmp.found)) return true;
    if (atomic_exchange(&openmp.searching, true)) return false;
    void *runtime = loaded_library(GNU_OPENMP);
    bool found = runtime && find_function(runtime, "GOMP_parallel_start", &openmp.start) &&
                 find_function(runtime, "GOMP_parallel_end", &openmp.end) &&
                 find_function(runtime, "omp_get_max_threads", &openmp.team_size);
    // After a success `searching` stays set, so that nobody writes the functions again.
    atomic_store(found ? &openmp.found : &openmp.searching, found);
    return found;
}

static void *pass_gate(void *gate) {
    pthread_mutex_lock(gate);
    pthread_mutex_unlock(gate);
    return NULL;
}

static bool can_start_threads(int count) {
    fa_thread threads[FA_MAX_THREADS];
    pthread_mutex_t gate = PTHREAD_MUTEX_INITIALIZER;
    int started = 0;
    pthread_mutex_lock(&gate);  // keeps them all alive at once
    while (started < count && fa_os_start_thread(&threads[started], pass_gate, &gate)) started++;
    pthread_mutex_unlock(&gate);
    for (int i = 0; i < started; i++) pthread_join(threads[i], NULL);
    return started == count;
}

bool fa_os_start_team(void (*body)(void *), void *argument, int size) {
    if (openmp.was_forked || !find_openmp()) return false;
    // Always the team that the program itself would get: the runtime ends the threads that a
    // smaller one omits.
    int whole = openmp.team_size();
    if (size > whole || whole > FA_MAX_THREADS) return false;
    // The runtime ends the process if it cannot create a thread, so try that first. Each thread
    // of the program has a team of its own.
    static _Thread_local int tried;
    if (whole != tried && !can_start_threads(whole - 1)) return false;
    tried = whole;
    openmp.start(body, argument, (unsigned)whole);
    return true;
}

void fa_os_end_team(void) { openmp.end(); }

// ---- Memory ----

// Linux refuses while any thread has a signal stack that is too small for the tiles.
bool fa_os_request_tiles(void) {
#ifdef __x86_64__
    enum { REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };
    return syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA) == 0;
#else
    return false;
#endif
}

void *fa_os_map_huge(size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
}

void fa_os_unmap(void *at, size_t bytes) {
    // A hole splits the mapping, which fails once a process has about 65,000 of them. Then the
    // addresses stay taken, but the memory still goes back.
    if (munmap(at, bytes)) madvise(at, bytes, MADV_DONTNEED);
}

#endif
