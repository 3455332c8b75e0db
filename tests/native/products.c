// The lower precisions, held to their ceilings against the exact kernel, which reference.c checks.
#include <math.h>

#include "harness.h"
#include "runtime/kernel_sets.h"

// What the queries, keys and values look like.
typedef enum {
    PLAIN,
    SHIFTED,  // all keys share a large vector
    UNEVEN,   // queries of many lengths, so that neighbouring rows take different products
    // Every token is one line, or minus it. Each sum of integers is then as large as it can be.
    PARALLEL,
    SPIKED,  // likewise, but a few features have all of the line's length
    KINDS,
} kind;

static fa_status forward(const void *problem) { return fa_forward(problem); }

static double read_at(const fa_array *array, int64_t head, int64_t row, int64_t column) {
    return get(array->type, element(array, &(fa_batch){0}, 0, head, row, column));
}

static const double *random_line(kind how, int64_t features) {
    double *line = test_memory((size_t)features * sizeof *line);
    for (int64_t c = 0; c < features; c++) {
        line[c] = how == SHIFTED ? uniform(-30, 30) : uniform(-1.7, 1.7);
        if (how == SPIKED) line[c] = c % 16 < 2 ? 2.5 : 0;
    }
    return line;
}

// `role` is 'q', 'k' or 'v'.
static fa_array tokens_of(kind how, char role, fa_type type, shape s, const double *line) {
    fa_array array = new_array(type, s);
    double size = 1;
    EACH_ELEMENT(s) {
        if (column == 0) size = how == UNEVEN ? exp2(uniform(-3, 7)) : one_in(2) ? 1 : -1;
        double x = uniform(-1.7, 1.7);
        if (how == SHIFTED && role == 'k') x += line[column];
        if (how == UNEVEN && role == 'q') x *= size;
        if (how >= PARALLEL) x = role == 'v' ? size + x / 8 + 0.5 : size * line[column];
        put(type, element(&array, &s.batch, entry, head, row, column), x);
    }
    return array;
}

static int64_t feature_count(void) {
    return one_in(8) ? between(129, 200) : one_in(2) ? between(16, 80) : 16 * between(1, 5);
}

static fa_problem problem_for_integers(kind how) {
    fa_problem p = {.arithmetic = FA_FLOAT32, .runner.threads = 1, .kv_heads = 1};
    p.heads = between(1, 2);
    p.queries = between(130, 150) / p.heads;
    p.keys = how == UNEVEN && one_in(2) ? between(800, 900) : between(220, 300);
    p.features = p.keys > 300 ? between(16, 40) : feature_count();
    p.value_features = p.keys > 300 ? between(16, 24) : feature_count();
    p.scale = how >= PARALLEL ? 0.5 / (double)p.features : 1 / sqrt((double)p.features);
    p.has_right = one_in(3);
    if (one_in(5)) p.softcap = 30;

    fa_type type = one_in(4) ? FA_FLOAT16 : FA_FLOAT32;
    const double *line = random_line(how, p.features);
    p.q = tokens_of(how, 'q', type, (shape){{0}, p.heads, p.queries, p.features}, line);
    p.k = tokens_of(how, 'k', type, (shape){{0}, 1, p.keys, p.features}, line);
    p.v = tokens_of(how, 'v', type, (shape){{0}, 1, p.keys, p.value_features}, line);
    return p;
}

// The root mean square of a - b. `b` may be NULL.
static double distance(const fa_array *a, const fa_array *b, shape s) {
    double squares = 0;
    EACH_ELEMENT(s) {
        double gap = read_at(a, head, row, column) - (b ? read_at(b, head, row, column) : 0);
        squares += gap * gap;
    }
    return sqrt(squares / (double)(s.heads * s.rows * s.columns));
}

// No single number may be off by more than many times `most`, the limit for the root mean square.
static fa_array result_near(const char *name, const fa_array *exact, shape s, double most) {
    fa_array result = as_result(name, new_array(FA_FLOAT32, s), s, false);
    EACH_ELEMENT(s) {
        expect(&result, element(&result, &s.batch, entry, head, row, column),
               read_at(exact, head, row, column), 12 * most);
    }
    return result;
}

static void check_precision(const fa_problem *exact, fa_precision precision) {
    shape rows = {{0}, exact->heads, exact->queries, exact->value_features};
    shape sums = {{0}, exact->heads, exact->queries, 1};
    double ceiling = precision == FA_LOW ? 4e-2 : 2e-3;
    double size = distance(&exact->out, NULL, rows);
    fa_problem p = *exact;
    p.precision = precision;
    p.out = result_near("out", &exact->out, rows, ceiling * size);
    p.lse = result_near("lse", &exact->lse, sums, ceiling);
    run_and_check(forward, &p, &p.runner);

    double error = distance(&p.out, &exact->out, rows) / size;
    double lse_error = distance(&p.lse, &exact->lse, sums);
    if (!(error <= ceiling && lse_error <= ceiling))
        fail("the error is %.3g, and that of lse %.3g, with a ceiling of %g", error, lse_error,
             ceiling);
    if (error == 0) fail("the result is exact, so no integers were tested");
}

void test_products(fa_type arithmetic) {
    if (arithmetic != FA_FLOAT32 || !fa_integer_bits(FA_LOW)) return;
    fa_problem p = problem_for_integers((kind)between(0, KINDS - 1));
    p.out = new_dense_array(FA_FLOAT32, (shape){{0}, p.heads, p.queries, p.value_features});
    p.lse = new_dense_array(FA_FLOAT32, (shape){{0}, p.heads, p.queries, 1});
    run_once(forward, &p, FA_OK);
    check_precision(&p, fa_integer_bits(FA_HIGH) && one_in(2) ? FA_HIGH : FA_LOW);
}
