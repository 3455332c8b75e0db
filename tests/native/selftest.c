// Tests the C core alone, on seeded random problems. check.py builds and runs it.
#include <inttypes.h>
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "harness.h"

static fa_status forward(const void *problem) { return fa_forward(problem); }
static fa_status backward(const void *problem) { return fa_backward(problem); }

static void check_both_passes(fa_type arithmetic, problem_style style) {
    fa_problem p = random_problem(arithmetic, style);
    bool plain = p.v.data && !p.additive.data;
    bool differentiates = plain && !p.q_lengths.data && !one_in(style == ANY_PROBLEM ? 2 : 4);
    add_results(&p, differentiates);
    expect_forward(&p);
    if (plain && !differentiates && !p.query_starts && one_in(2)) p = in_pages(p);
    run_and_check(forward, &p, &p.runner);
    if (!differentiates) return;
    add_gradients(&p);
    expect_backward(&p);
    run_and_check(backward, &p, &p.runner);
}

static void test_attention(fa_type arithmetic) { check_both_passes(arithmetic, ANY_PROBLEM); }
static void test_tiles(fa_type arithmetic) { check_both_passes(arithmetic, TILED_PROBLEM); }
void test_bfloat16(fa_type arithmetic) { check_both_passes(arithmetic, BFLOAT16_PROBLEM); }

// Whatever a Mask holds, both passes end, and stay within their arrays.
static void test_damaged_mask(fa_type arithmetic) {
    fa_problem p = random_problem(arithmetic, selected_set()->has_bfloat16 ? BFLOAT16_PROBLEM
                                              : one_in(2)                  ? ANY_PROBLEM
                                                                           : TILED_PROBLEM);
    while (p.query_starts) p = random_problem(arithmetic, TILED_PROBLEM);
    add_random_mask(&p, (shape){p.batch, p.heads, p.queries, p.keys});
    bool differentiates = p.v.data && !p.additive.data && !p.q_lengths.data;
    p.runner.threads = 3;
    add_results(&p, differentiates);
    damage_mask(&p);
    run_once(forward, &p, FA_OK);
    if (!differentiates) return;
    add_gradients(&p);
    damage_mask(&p);
    run_once(backward, &p, FA_OK);
}

static bool at_once(void) { return true; }

// Arrays that repeat one row make a problem that would take hours, in no memory.
static void test_interruption(fa_type arithmetic) {
    fa_problem p = {.runner = {.threads = 3, .interrupted = at_once}, .arithmetic = arithmetic};
    p.heads = p.kv_heads = 1;
    p.queries = p.keys = 1 << 20;
    p.features = p.value_features = 8;
    p.scale = 1;
    shape row = {.heads = 1, .rows = 1, .columns = 8};
    fa_array zeros = new_dense_array(arithmetic, row);
    fill(&zeros, row, 0, 0);
    p.q = p.k = p.v = zeros;
    row.rows = p.queries;
    p.out = new_dense_array(arithmetic, row);
    run_once(forward, &p, FA_INTERRUPTED);
    p.dq = p.out;
    p.out = p.d_out = p.stats = zeros;
    run_once(backward, &p, FA_INTERRUPTED);
}

typedef struct {
    pthread_t thread;
    fa_type arithmetic;
    uint64_t first, end, step;
    double worst;
} caller;

static void run(const char *name, void (*test)(fa_type), fa_type arithmetic, uint64_t seed) {
    begin_test(name, seed);
    test(arithmetic);
    end_test();
}

#define RUN(test, arithmetic, seed) run(#test, test, arithmetic, seed)

static void *call(void *argument) {
    caller *c = argument;
    const kernel_set *set = selected_set();
    for (uint64_t seed = c->first; seed < c->end; seed += c->step) {
        if (set->has_bfloat16) RUN(test_bfloat16, c->arithmetic, seed);
        if (set->has_bfloat16 && seed % 8 == 2) RUN(test_damaged_mask, c->arithmetic, seed);
        if (!set->is_base) {
            RUN(test_precision, c->arithmetic, seed);
            continue;
        }
        RUN(test_attention, c->arithmetic, seed);
        RUN(test_tiles, c->arithmetic, seed);
        if (seed % 3 == 0) RUN(test_precision, c->arithmetic, seed);
        if (seed % 3 == 1) RUN(test_cache, c->arithmetic, seed);
        if (seed % 3 == 2) RUN(test_damaged_mask, c->arithmetic, seed);
        if (seed % 2 == 0) RUN(test_program, c->arithmetic, seed);
        RUN(test_copy, c->arithmetic, seed);
        RUN(test_layer_pass, c->arithmetic, seed);
    }
    c->worst = worst_error();
    return NULL;
}

// Selects the target of a unit such as "avx512_bf16_float32", and returns its type.
static fa_type select_unit(const char *unit) {
    char target[32];
    const char *type = strrchr(unit, '_');
    snprintf(target, sizeof target, "%.*s", type ? (int)(type - unit) : 0, unit);
    if (strchr(target, '_')) *strchr(target, '_') = '-';
    begin_test(unit, 0);
    if (!type || !fa_select_target(target)) fail("this CPU cannot run that unit");
    return strcmp(type, "_float64") ? FA_FLOAT32 : FA_FLOAT64;
}

// The answer to a request for AMX lasts, so the refusal gets a process of its own.
static void run_with_tiles_refused(uint64_t seed) {
    pid_t child = fork();
    if (!child) {
        RUN(test_refused_tiles, FA_FLOAT32, seed);
        _Exit(0);
    }
    int status = -1;
    if (child < 0 || waitpid(child, &status, 0) < 0 || status) fail("the run without AMX failed");
}

int main(int count, char **words) {
    enum { MOST_CALLERS = 8 };
    int callers = count > 4 ? atoi(words[3]) : 0;
    if (callers < 1 || callers > MOST_CALLERS) {
        fputs("usage: selftest FIRST_SEED PROBLEMS CALLING_THREADS UNIT...\n", stderr);
        return 2;
    }
    uint64_t first = strtoull(words[1], NULL, 10), problems = strtoull(words[2], NULL, 10);
    report_crashes();
    fa_init();
    fa_share_small_work(true);  // or most problems would run on one thread, whatever they ask for
    for (char **unit = words + 4; *unit; unit++) {
        fa_type arithmetic = select_unit(*unit);
        bool is_amx = !strcmp(fa_selected_target(), "amx");
        if (is_amx) run_with_tiles_refused(first);
        caller all[MOST_CALLERS];
        for (int i = 0; i < callers; i++) {
            all[i] = (caller){.arithmetic = arithmetic, .step = (uint64_t)callers};
            all[i].first = first + (uint64_t)i;
            all[i].end = first + problems;
            if (pthread_create(&all[i].thread, NULL, call, &all[i])) fail("no thread to call from");
        }
        double worst = 0;
        for (int i = 0; i < callers; i++) {
            pthread_join(all[i].thread, NULL);
            worst = fmax(worst, all[i].worst);
        }
        if (is_amx) RUN(test_foreign_tiles, arithmetic, first);
        if (selected_set()->is_base) RUN(test_interruption, arithmetic, 0);
        printf("%s: %" PRIu64 " problems passed, with errors up to %.2f of those allowed\n", *unit,
               problems, worst);
        fflush(stdout);
    }
    return 0;
}
