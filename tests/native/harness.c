// A test's arrays, its expectations, and the calls that are checked against them.
#define _DEFAULT_SOURCE
#include "harness.h"

#include <inttypes.h>
#include <math.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#include "runtime/cpu.h"

typedef struct {
    char *at;
    double value, error;
} expectation;

typedef struct {
    char *memory;
    size_t bytes;

    // Results only. An element's expectation is at its offset divided by its size.
    const char *name;
    fa_array array;
    expectation *expected;
    char *before, *first_run;
} block;

enum { MOST_BLOCKS = 128 };

static _Thread_local struct {
    const char *name;
    uint64_t seed;
    block blocks[MOST_BLOCKS], *results[8];
    int block_count, result_count;
    double worst;
    int64_t allocations, live, refused;  // allocation number `refused` fails; they count from 1
} test;

// check.py has the linker send the core's calls to the allocator, and no others, to __wrap_*.
static bool grant(void) {
    if (++test.allocations == test.refused) return false;
    test.live++;
    return true;
}

void *__wrap_malloc(size_t bytes) { return grant() ? malloc(bytes) : NULL; }
void *__wrap_calloc(size_t n, size_t bytes) { return grant() ? calloc(n, bytes) : NULL; }
void __wrap_free(void *memory) {
    test.live -= memory != NULL;
    free(memory);
}

// Shared with the parent process, since the core's workers block every signal.
static struct {
    const char *_Atomic name;
    _Atomic uint64_t seed;
} *newest;

void report_crashes(void) {
    newest = mmap(NULL, sizeof *newest, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    pid_t child = newest == MAP_FAILED ? -1 : fork();
    if (!child) return;
    int status = -1;
    if (child < 0 || waitpid(child, &status, 0) < 0)
        perror("selftest");
    else if (status)
        fprintf(stderr, "STOPPED with status %#x in %s, seed %" PRIu64 "\n", status, newest->name,
                (uint64_t)newest->seed);
    _Exit(status != 0);
}

// Wrapped too: the 16-bit products are tested on CPUs that gain nothing from them, too.
unsigned __wrap_fa_cpu_features(void) { return fa_cpu_features() | FA_FAST_INT16; }

void begin_test(const char *name, uint64_t seed) {
    test.name = name;
    test.seed = seed;
    newest->name = name;
    newest->seed = seed;
    seed_random(seed);
}

void end_test(void) {
    while (test.block_count) free(test.blocks[--test.block_count].memory);
    test.result_count = 0;
}

void fail(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    fprintf(stderr, "FAILED on %s, %s, seed %" PRIu64 ": ", fa_selected_target(), test.name,
            test.seed);
    vfprintf(stderr, format, arguments);
    fputc('\n', stderr);
    _Exit(1);
}

double worst_error(void) { return test.worst; }

void *test_memory(size_t bytes) {
    char *memory = calloc(bytes, 1);
    if (!memory || test.block_count == MOST_BLOCKS) fail("the test is out of memory");
    test.blocks[test.block_count++] = (block){.memory = memory, .bytes = bytes};
    return memory;
}

int64_t entries_of(const fa_batch *batch) {
    int64_t entries = 1;
    for (int axis = 0; axis < batch->axes; axis++) entries *= batch->sizes[axis];
    return entries;
}

char *element(const fa_array *array, const fa_batch *batch, int64_t entry, int64_t head,
              int64_t row, int64_t column) {
    ptrdiff_t offset = head * array->head + row * array->row + column * array->column;
    for (int axis = batch->axes - 1; axis >= 0 && entry; entry /= batch->sizes[axis--])
        offset += entry % batch->sizes[axis] * array->batch[axis];
    return array->data + offset;
}

typedef struct {
    ptrdiff_t *stride;
    int64_t size;
} axis;

static void swap(axis *a, axis *b) {
    axis kept = *a;
    *a = *b;
    *b = kept;
}

static fa_array lay_out(fa_type type, shape s, bool tokens_first, bool irregular) {
    fa_array array = {.type = type};
    axis axes[3 + FA_MAX_AXES] = {
        {&array.column, s.columns}, {&array.row, s.rows}, {&array.head, s.heads}};
    int count = 3;
    for (int i = s.batch.axes - 1; i >= 0; i--)
        axes[count++] = (axis){&array.batch[i], s.batch.sizes[i]};
    if (tokens_first) swap(&axes[1], &axes[2]);
    if (irregular && one_in(3)) swap(&axes[0], &axes[between(1, count - 1)]);

    ptrdiff_t size = (ptrdiff_t)size_of(type), span = size;
    ptrdiff_t skew = irregular && one_in(4) ? between(1, size) : 0, first = skew;
    for (axis *a = axes; a < axes + count; a++) {
        ptrdiff_t gap = irregular && one_in(4) ? between(1, 3) * (skew ? 1 : size) : 0;
        if (a->size == 1) continue;
        *a->stride = span + gap;
        span = a->size ? span + (a->size - 1) * *a->stride : 0;
        if (span && irregular && one_in(5)) {
            first += (a->size - 1) * *a->stride;
            *a->stride = -*a->stride;
        }
    }
    if (!entries_of(&s.batch) || !s.heads || !s.rows || !s.columns) {
        span = 0;
        first = skew;
    }
    char *memory = test_memory((size_t)(skew + span));
    memset(memory, 0xff, (size_t)(skew + span));
    array.data = memory + first;
    return array;
}

fa_array new_dense_array(fa_type type, shape s) { return lay_out(type, s, false, false); }

fa_array new_array(fa_type type, shape s) {
    bool tokens_first = one_in(2);
    return lay_out(type, s, tokens_first, one_in(2));
}

void fill(fa_array *array, shape s, double low, double high) {
    EACH_ELEMENT(s)
    put(array->type, element(array, &s.batch, entry, head, row, column), uniform(low, high));
}

// `array` must be the newest one.
fa_array as_result(const char *name, fa_array array, shape s, bool adds) {
    block *b = test.results[test.result_count++] = &test.blocks[test.block_count - 1];
    b->name = name;
    b->array = array;
    b->expected = test_memory((b->bytes / size_of(array.type) + 1) * sizeof(expectation));
    if (adds) fill(&array, s, 0, 0);
    if (adds)
        EACH_ELEMENT(s) expect(&array, element(&array, &s.batch, entry, head, row, column), 0, 0);
    b->before = memcpy(test_memory(b->bytes), b->memory, b->bytes);
    b->first_run = test_memory(b->bytes);
    return array;
}

void expect(const fa_array *result, char *at, double value, double error) {
    for (int i = 0; i < test.result_count; i++) {
        block *b = test.results[i];
        if (b->array.data != result->data) continue;
        expectation *e = &b->expected[(size_t)(at - b->memory) / size_of(result->type)];
        e->at = at;
        e->value += value;
        e->error += error;
        return;
    }
    fail("the test expects something of an array that is no result");
}

static void check_result(block *b) {
    fa_type type = b->array.type;
    size_t size = size_of(type);
    for (expectation *e = b->expected; e <= b->expected + b->bytes / size; e++) {
        if (!e->at) continue;
        double found = get(type, e->at), allowed = e->error;
        memcpy(b->before + (e->at - b->memory), e->at, size);
        if (found == e->value || (isnan(found) && isnan(e->value))) continue;
        if (allowed) allowed += epsilon_of(type) * fabs(e->value) + (type == FA_FLOAT16) * 0x1p-24;
        double error = fabs(found - e->value) / allowed;
        if (!(error <= 1))
            fail("%s has %.17g at byte %td, not %.17g within %.3g", b->name, found,
                 e->at - b->array.data, e->value, allowed);
        test.worst = fmax(test.worst, error);
    }
    if (memcmp(b->before, b->memory, b->bytes)) fail("a byte outside %s was written", b->name);
}

void run_once(fa_status (*call)(const void *), const void *problem, fa_status wanted) {
    test.allocations = test.live = 0;
    fa_status status = call(problem);
    if (test.refused && test.allocations >= test.refused) wanted = FA_NO_MEMORY;
    if (status != wanted) fail("the status is %d, not %d", status, wanted);
    if (test.live) fail("%" PRId64 " allocations leaked, with status %d", test.live, status);
}

#define EACH_RESULT(b) \
    for (block **at = test.results, *b; at < test.results + test.result_count && (b = *at); at++)

void run_and_check(fa_status (*call)(const void *), const void *problem, fa_runner *runner) {
    runner->threads = 1;
    run_once(call, problem, FA_OK);
    EACH_RESULT(b) memcpy(b->first_run, b->memory, b->bytes);

    runner->threads = (int)between(2, 7);
    do {
        EACH_RESULT(b) memcpy(b->memory, b->before, b->bytes);
        test.refused++;
        run_once(call, problem, FA_OK);
    } while (test.allocations >= test.refused);
    test.refused = 0;

    EACH_RESULT(b) {
        if (memcmp(b->first_run, b->memory, b->bytes))
            fail("%s differs between 1 thread and %d", b->name, runner->threads);
        check_result(b);
    }
    test.result_count = 0;
}
