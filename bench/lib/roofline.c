// What the hardware allows: the peak rate of each unit that multiplies, and of reading memory.
// roofline.py compiles this for the CPU at hand, with -ffp-contract=fast to get FMA instructions.
#define _GNU_SOURCE
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

// Enough independent sums to fill every FMA pipe, and few enough to stay in registers.
#if defined(__AVX512F__)
enum { WIDTH = 64, SUMS = 16 };
#elif defined(__AVX__)
enum { WIDTH = 32, SUMS = 12 };
#elif defined(__aarch64__)
enum { WIDTH = 16, SUMS = 24 };
#else
enum { WIDTH = 16, SUMS = 12 };
#endif
enum { STEPS = 1 << 13, STREAMS = 4, LINE = 64, MAX_PIECE = 1 << 22 };
enum { LEAST_PIECES = 64 };  // for each thread: fewer are too short to time

typedef uint64_t words __attribute__((vector_size(WIDTH), may_alias));

// Pieces of equal size, which threads claim as they become free.
typedef struct job {
    double (*piece)(const struct job *, int64_t);
    int64_t pieces, per_pass, piece_bytes;
    const char *data;
    atomic_llong next, done;
    atomic_int ready, go;
} job;

static volatile float unknown = 0.5f;

#define DEFINE_FMA_PIECE(name, real)                                                         \
    static double name(const job *work, int64_t index) {                                     \
        typedef real vec __attribute__((vector_size(WIDTH)));                                \
        (void)work;                                                                          \
        (void)index;                                                                         \
        vec x = (vec){0} + (real)unknown, sum[SUMS];                                         \
        _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sum[i] = x + (real)i;        \
        for (int step = 0; step < STEPS; step++) {                                           \
            _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sum[i] = sum[i] * x + x; \
        }                                                                                    \
        _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) x += sum[i];                 \
        double total = 0;                                                                    \
        for (size_t lane = 0; lane < WIDTH / sizeof(real); lane++) total += x[lane];         \
        return total;                                                                        \
    }
DEFINE_FMA_PIECE(fma_float, float)
DEFINE_FMA_PIECE(fma_double, double)

// The shortest way to add a vector's worth of integer products to `sum`. `t` is free to use.
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#ifdef __AVX512VNNI__
#define ENCODING ""
#else
#define ENCODING "%{vex%} "
#endif
#define INT8_PRODUCTS ENCODING "vpdpbusd %[x], %[x], %[sum]"
#define INT16_PRODUCTS ENCODING "vpdpwssd %[x], %[x], %[sum]"
#define VECTOR "v"
#elif defined(__AVX2__)
#define INT8_PRODUCTS "vpmaddubsw %[x], %[x], %[t]\n vpaddw %[t], %[sum], %[sum]"
#define INT16_PRODUCTS "vpmaddwd %[x], %[x], %[t]\n vpaddd %[t], %[sum], %[sum]"
#define VECTOR "v"
#elif defined(__aarch64__)
#ifdef __ARM_FEATURE_DOTPROD
#define INT8_PRODUCTS "sdot %[sum].4s, %[x].16b, %[x].16b"
#else
#define INT8_PRODUCTS "smlal %[sum].8h, %[x].8b, %[x].8b\n smlal2 %[sum].8h, %[x].16b, %[x].16b"
#endif
#define INT16_PRODUCTS "smlal %[sum].4s, %[x].4h, %[x].4h\n smlal2 %[sum].4s, %[x].8h, %[x].8h"
#define VECTOR "w"
#endif

#ifdef VECTOR
#define DEFINE_PIECE(name, instructions)                                                       \
    static double name(const job *work, int64_t index) {                                       \
        (void)work;                                                                            \
        words x = (words){0} + (uint64_t)index * 0x0102030405060708, sums[SUMS], t;            \
        _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) sums[i] = x;                   \
        for (int step = 0; step < STEPS; step++) {                                             \
            _Pragma("GCC unroll 24") for (int i = 0; i < SUMS; i++) __asm__ volatile(          \
                instructions : [sum] "+" VECTOR(sums[i]), [t] "=&" VECTOR(t) : [x] VECTOR(x)); \
        }                                                                                      \
        return 0;                                                                              \
    }
DEFINE_PIECE(int8_piece, INT8_PRODUCTS)
DEFINE_PIECE(int16_piece, INT16_PRODUCTS)
#endif
#ifdef __AVX512BF16__
DEFINE_PIECE(bf16_dot_piece, "vdpbf16ps %[x], %[x], %[sum]")
#endif
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
DEFINE_PIECE(bf16_matrix_piece, "bfmmla %[sum].4s, %[x].8h, %[x].8h")
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
DEFINE_PIECE(int8_matrix_piece, "smmla %[sum].4s, %[x].16b, %[x].16b")
#endif

#if defined(__AMX_BF16__) && defined(__linux__)
#define HAS_TILES
enum { TILE_STEPS = 512, TILE_SUMS = 6, REQUEST_PERMISSION = 0x1023, TILE_DATA = 18 };

static int tiles_allowed(void) { return !syscall(SYS_arch_prctl, REQUEST_PERMISSION, TILE_DATA); }

static double bf16_tile_piece(const job *work, int64_t index) {
    (void)work;
    struct {
        uint8_t palette, reserved[15];
        uint16_t bytes[16];
        uint8_t rows[16];
    } __attribute__((aligned(64))) ours = {.palette = 1}, theirs;
    for (int i = 0; i < 8; i++) ours.bytes[i] = 64, ours.rows[i] = 16;
    // Zeros would draw less power, and so get a faster clock than real numbers do.
    uint16_t numbers[16 * 32];
    for (int i = 0; i < 16 * 32; i++) numbers[i] = 0x3c00 | ((i + index) * 40503 & 0x83ff);
    // PyTorch remembers how it configured this thread's tiles, so that is put back.
    __asm__ volatile("sttilecfg %0\n ldtilecfg %1" : "=m"(theirs) : "m"(ours));
    __asm__ volatile("tileloadd (%0,%1), %%tmm6\n tileloadd (%0,%1), %%tmm7"
                     :
                     : "r"(numbers), "r"(64L), "m"(numbers));
#define MULTIPLY(sum) "tdpbf16ps %%tmm7, %%tmm6, %%tmm" #sum "\n"
    for (int step = 0; step < TILE_STEPS; step++)
        __asm__ volatile(MULTIPLY(0) MULTIPLY(1) MULTIPLY(2) MULTIPLY(3) MULTIPLY(4) MULTIPLY(5)
                         :
                         :);
    __asm__ volatile("ldtilecfg %0" : : "m"(theirs));
    return 0;
}
#endif

// Several streams keep more cache misses in flight than one does.
static double read_piece(const job *work, int64_t index) {
    const words *start = (const words *)(work->data + index % work->per_pass * work->piece_bytes);
    int64_t count = work->piece_bytes / STREAMS / WIDTH;
    words seen = {0};
    for (int64_t i = 0; i < count; i++)
        seen |= (start[i] | start[count + i]) | (start[2 * count + i] | start[3 * count + i]);
    uint64_t any = 0;
    for (size_t lane = 0; lane < WIDTH / sizeof any; lane++) any |= seen[lane];
    return (double)any;
}

static void drain(job *work) {
    for (int64_t index; (index = work->next++) < work->pieces; work->done++) {
        volatile double kept = work->piece(work, index);
        (void)kept;
    }
}

static void *worker(void *argument) {
    job *work = argument;
    work->ready++;
    while (!work->go) sched_yield();
    drain(work);
    return NULL;
}

static double now(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return (double)t.tv_sec + 1e-9 * (double)t.tv_nsec;
}

// Returns the seconds that the pieces took once every thread was running, or -1 if one was not.
static double run(job *work, int threads) {
    pthread_t *ids = malloc(sizeof *ids * (size_t)threads);
    pthread_attr_t attributes;
    if (!ids || pthread_attr_init(&attributes)) {
        free(ids);
        return -1;
    }
#ifdef __linux__
    // A new thread may start on its creator's CPU, and share it for milliseconds.
    cpu_set_t others;
    if (!sched_getaffinity(0, sizeof others, &others) && CPU_COUNT(&others) > 1) {
        CPU_CLR(sched_getcpu(), &others);
        pthread_attr_setaffinity_np(&attributes, sizeof others, &others);
    }
#endif
    int started = 0;
    while (started < threads - 1 && !pthread_create(&ids[started], &attributes, worker, work))
        started++;
    while (work->ready < started) sched_yield();
    double start = now();
    work->go = 1;
    drain(work);
    while (work->done < work->pieces) sched_yield();
    double seconds = now() - start;
    for (int i = 0; i < started; i++) pthread_join(ids[i], NULL);
    pthread_attr_destroy(&attributes);
    free(ids);
    return started == threads - 1 ? seconds : -1;
}

// Each way to multiply that this CPU has, and the operations in one piece of it.
#define VECTOR_OPERATIONS(itemsize) (2.0 * STEPS * SUMS * (WIDTH / (itemsize)))
static const struct {
    const char *name;
    double (*piece)(const job *, int64_t);
    double operations;
    int (*is_allowed)(void);
} UNITS[] = {
    {"float32", fma_float, VECTOR_OPERATIONS(4)},
    {"float64", fma_double, VECTOR_OPERATIONS(8)},
#ifdef VECTOR
    {"int16", int16_piece, VECTOR_OPERATIONS(2)},
    {"int8", int8_piece, VECTOR_OPERATIONS(1)},
#endif
#ifdef __AVX512BF16__
    {"bfloat16-dot", bf16_dot_piece, VECTOR_OPERATIONS(2)},
#endif
// A matrix instruction uses each of its numbers twice.
#ifdef __ARM_FEATURE_BF16_VECTOR_ARITHMETIC
    {"bfloat16-matrix", bf16_matrix_piece, 2 * VECTOR_OPERATIONS(2)},
#endif
#ifdef __ARM_FEATURE_MATMUL_INT8
    {"int8-matrix", int8_matrix_piece, 2 * VECTOR_OPERATIONS(1)},
#endif
#ifdef HAS_TILES
    {"bfloat16-tiles", bf16_tile_piece, 2.0 * TILE_STEPS * TILE_SUMS * 16 * 16 * 32, tiles_allowed},
#endif
};

// Does about `operations` operations on a unit. Returns operations a second, or 0 if it is missing.
double peak_rate(const char *unit, double operations, int threads) {
    for (size_t i = 0; i < sizeof UNITS / sizeof *UNITS; i++) {
        if (strcmp(unit, UNITS[i].name)) continue;
        if (UNITS[i].is_allowed && !UNITS[i].is_allowed()) break;
        job work = {.piece = UNITS[i].piece, .pieces = (int64_t)(operations / UNITS[i].operations)};
        if (work.pieces < LEAST_PIECES * threads) work.pieces = LEAST_PIECES * threads;
        return UNITS[i].operations * (double)work.pieces / run(&work, threads);
    }
    return 0;
}

// Reads `data`, which is aligned to a cache line, `passes` times. Returns bytes a second.
double read_rate(const char *data, int64_t size, int64_t passes, int threads) {
    int64_t per_pass = threads * (1 + size / threads / MAX_PIECE);
    job work = {.piece = read_piece,
                .pieces = per_pass * passes,
                .per_pass = per_pass,
                .piece_bytes = size / per_pass / (STREAMS * LINE) * (STREAMS * LINE),
                .data = data};
    return (double)work.piece_bytes * (double)work.pieces / run(&work, threads);
}
