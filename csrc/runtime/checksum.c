// A checksum of a strided array, by which a backward pass learns that an input has changed.
// It finds accidents, and is no defence against an attacker.
#include <stdlib.h>
#include <string.h>

#include "runtime/pool.h"
#include "sizes.h"

enum { TASK_BYTES = 1 << 18, CHAINS = 4, WORD = sizeof(uint64_t) };

// The array as `runs` blocks of `run_bytes` adjacent bytes, along the axes from `first_axis` on.
typedef struct {
    fa_strided array;
    int first_axis;
    int64_t runs, run_bytes;
    int64_t runs_per_task, tasks_per_run;  // one of the two is 1
    atomic_uint_least64_t *sum;
} checksum_job;

// One-to-one in each argument, so a change of a single word always shows.
static inline uint64_t mix(uint64_t state, uint64_t word) {
    state ^= word;
    return (state << 29 | state >> 35) * 0x9E3779B97F4A7C15;
}

static inline uint64_t word_at(const char *bytes) {
    uint64_t word;
    memcpy(&word, bytes, WORD);
    return word;
}

static uint64_t mix_bytes(uint64_t state, const char *bytes, int64_t count) {
    uint64_t a = 1, b = 2, c = 3, d = 4;  // independent chains hide the multiplication's latency
    for (; count >= CHAINS * WORD; count -= CHAINS * WORD, bytes += CHAINS * WORD) {
        a = mix(a, word_at(bytes));
        b = mix(b, word_at(bytes + WORD));
        c = mix(c, word_at(bytes + 2 * WORD));
        d = mix(d, word_at(bytes + 3 * WORD));
    }
    for (; count >= WORD; count -= WORD, bytes += WORD) a = mix(a, word_at(bytes));
    uint64_t rest = 0;
    while (count > 0) rest = rest << 8 | (unsigned char)bytes[--count];
    return mix(state, mix(mix(a, b), mix(mix(c, d), rest)));
}

static uint64_t sum_of_task(const checksum_job *c, int64_t task) {
    const fa_strided *array = &c->array;
    int64_t run = task / c->tasks_per_run * c->runs_per_task;
    int64_t runs = fa_min(c->runs_per_task, c->runs - run);
    int64_t skipped = task % c->tasks_per_run * TASK_BYTES;
    int64_t bytes = fa_min(c->run_bytes - skipped, TASK_BYTES);
    int64_t index[FA_MAX_DIMS];
    ptrdiff_t at = (ptrdiff_t)skipped;
    for (int axis = c->first_axis; axis < array->axes; run /= array->sizes[axis++]) {
        index[axis] = run % array->sizes[axis];
        at += index[axis] * array->strides[axis];
    }
    uint64_t state = mix((uint64_t)task, UINT64_MAX);
    while (runs--) {
        state = mix_bytes(state, array->data + at, bytes);
        for (int axis = c->first_axis; axis < array->axes; axis++) {
            at += array->strides[axis];
            if (++index[axis] < array->sizes[axis]) break;
            at -= index[axis] * array->strides[axis];
            index[axis] = 0;
        }
    }
    return state;
}

static void add_tasks(fa_worker *worker) {
    const checksum_job *c = worker->job->context;
    for (int64_t task; (task = fa_claim(worker)) >= 0;)
        atomic_fetch_add(c->sum, sum_of_task(c, task));
}

// The same elements, with the axes in the order of memory.
static void sort_axes(fa_strided *sorted, const fa_strided *array) {
    sorted->data = array->data;
    sorted->axes = array->axes;
    for (int axis = 0; axis < array->axes; axis++) {
        int64_t size = array->sizes[axis];
        ptrdiff_t stride = size > 1 ? (ptrdiff_t)llabs(array->strides[axis]) : 0;
        if (array->strides[axis] < 0) sorted->data -= stride * (size - 1);
        int place = axis;
        for (; place && sorted->strides[place - 1] > stride; place--) {
            sorted->sizes[place] = sorted->sizes[place - 1];
            sorted->strides[place] = sorted->strides[place - 1];
        }
        sorted->sizes[place] = size;
        sorted->strides[place] = stride;
    }
}

fa_status fa_checksum(const fa_strided *array, const fa_runner *runner, uint64_t *checksum) {
    for (int axis = 0; axis < array->axes; axis++)
        if (!array->sizes[axis]) return FA_OK;
    atomic_uint_least64_t sum;
    checksum_job c;
    c.sum = &sum;
    sort_axes(&c.array, array);

    // An axis that leaves no gap joins the run, so broadcast and overlapping elements count once.
    int axis = 0;
    for (c.run_bytes = array->item_bytes; axis < array->axes; axis++) {
        if (c.array.strides[axis] > c.run_bytes) break;
        c.run_bytes += c.array.strides[axis] * (c.array.sizes[axis] - 1);
    }
    c.first_axis = axis;
    for (c.runs = 1; axis < array->axes; axis++) c.runs *= c.array.sizes[axis];
    c.tasks_per_run = fa_blocks(c.run_bytes, TASK_BYTES);
    c.runs_per_task = fa_max(1, TASK_BYTES / fa_max(c.run_bytes, CHAINS * WORD));

    int64_t tasks = fa_blocks(c.runs, c.runs_per_task) * c.tasks_per_run;
    if (tasks == 1) {
        *checksum = mix(*checksum, sum_of_task(&c, 0));
        return FA_OK;
    }
    fa_job job = {.work = add_tasks, .context = &c, .tasks = tasks, .runner = *runner};
    fa_status status;
    do {
        atomic_init(&sum, 0);
        status = fa_run(&job, (int)fa_min(runner->threads, tasks / 2));
    } while (status == FA_FORKED);
    *checksum = mix(*checksum, atomic_load(&sum));
    return status;
}
