// The lower precisions, held to their ceilings against the exact kernel, which reference.c checks.
#include <math.h>

#include "harness.h"

// What the queries, keys and values look like.
typedef enum {
    PLAIN,
    SHIFTED,  // all keys share a large vector
    UNEVEN,   // queries of many lengths, so that neighbouring rows take different gemms
    // Every token is one vector, or minus it. Each sum of integers is then as large as it can be.
    PARALLEL,
    SPIKED,  // likewise, but a few features have all of that vector's length
    // From here on, a result may be exact throughout.
    HOSTILE,  // sinks, and outlying features and tokens, anywhere
    MASKED,   // likewise, under a mask
    KINDS,
} kind;

static bool is_parallel(kind how) { return how == PARALLEL || how == SPIKED; }

static fa_status forward(const void *problem) { return fa_forward(problem); }

static double read_at(const fa_array *array, int64_t head, int64_t row, int64_t column) {
    return get(array->type, element(array, &(fa_batch){0}, 0, head, row, column));
}

static const double *random_vector(kind how, int64_t features) {
    double *common = test_memory((size_t)features * sizeof *common);
    for (int64_t c = 0; c < features; c++) {
        common[c] = how == SHIFTED ? uniform(-30, 30) : uniform(-1.7, 1.7);
        if (how == SPIKED) common[c] = c % 16 < 2 ? 2.5 : 0;
    }
    return common;
}

// `role` is 'q', 'k' or 'v'.
static fa_array tokens_of(kind how, char role, fa_type type, shape s, const double *common) {
    fa_array array = new_array(type, s);
    double size = 1;
    EACH_ELEMENT(s) {
        if (column == 0) size = how == UNEVEN ? exp2(uniform(-3, 7)) : one_in(2) ? 1 : -1;
        double x = uniform(-1.7, 1.7);
        if (how == SHIFTED && role == 'k') x += common[column];
        if (how == UNEVEN && role == 'q') x *= size;
        if (is_parallel(how)) x = role == 'v' ? size + x / 8 + 0.5 : size * common[column];
        put(type, element(&array, &s.batch, entry, head, row, column), x);
    }
    return array;
}

// Multiplies a row or a column by `factor`. The other is -1.
static void scale_slice(fa_array *array, shape s, int64_t which_row, int64_t which_column,
                        double factor) {
    EACH_ELEMENT(s) {
        char *at = element(array, &s.batch, entry, head, row, column);
        if (row == which_row || column == which_column)
            put(array->type, at, get(array->type, at) * factor);
    }
}

static void add_outliers(fa_array *array, shape s) {
    if (one_in(3)) scale_slice(array, s, -1, between(0, s.columns - 1), one_in(2) ? 10 : 100);
    for (int64_t left = one_in(3) ? between(1, 3) : 0; left; left--)
        scale_slice(array, s, between(0, s.rows - 1), -1, one_in(2) ? 0.1 : 7);
}

// Gives some keys a high score in every row, through feature 0, and short values.
static void add_sinks(fa_problem *p, shape queries, shape keys, shape values) {
    queries.columns = 1;
    fill(&p->q, queries, 4, 4);
    scale_slice(&p->k, keys, -1, 0, 0);
    double score = uniform(5, 12), shrink = exp2(uniform(-8, 0));
    for (int64_t left = one_in(4) ? between(2, 70) : 1; left; left--) {
        int64_t key = any_edge(p->keys - 1);
        put(p->k.type, element(&p->k, &keys.batch, 0, 0, key, 0), score / 4 / p->scale);
        scale_slice(&p->v, values, key, -1, shrink);
    }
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
    p.scale = is_parallel(how) ? 0.5 / (double)p.features : 1 / sqrt((double)p.features);
    p.has_right = one_in(3);
    if (one_in(5)) p.softcap = 30;

    fa_type type = one_in(4) ? FA_FLOAT16 : FA_FLOAT32;
    const double *common = random_vector(how, p.features);
    shape queries = {{0}, p.heads, p.queries, p.features};
    shape keys = {{0}, 1, p.keys, p.features}, values = {{0}, 1, p.keys, p.value_features};
    p.q = tokens_of(how, 'q', type, queries, common);
    p.k = tokens_of(how, 'k', type, keys, common);
    p.v = tokens_of(how, 'v', type, values, common);
    if (how < HOSTILE) return p;

    if (!one_in(3)) add_sinks(&p, queries, keys, values);
    add_outliers(&p.q, queries);
    add_outliers(&p.k, keys);
    add_outliers(&p.v, values);
    shape scores = {{0}, 1, one_in(2) ? 1 : p.queries, p.keys};
    if (how == MASKED && one_in(2)) {
        add_random_mask(&p, scores);
    } else if (how == MASKED) {
        p.bias = new_array(FA_FLOAT32, scores);
        fill(&p.bias, scores, -1, 1);
        with_pattern(p.bias, scores, -INFINITY);
    }
    return p;
}

// The root mean square of a - b. `b` may be NULL.
static double distance(const fa_array *a, const fa_array *b, shape s) {
    double squares = 0;
    EACH_ELEMENT(s) {
        double x = read_at(a, head, row, column), y = b ? read_at(b, head, row, column) : 0;
        if (x != y) squares += (x - y) * (x - y);  // a row without keys has an lse of -infinity
    }
    return sqrt(squares / (double)(s.heads * s.rows * s.columns));
}

// No single number may be off by more than many times `most`, the limit for the root mean square.
// With outliers, one row or feature may have all of the error.
static fa_array result_near(const char *name, const fa_array *exact, shape s, double most,
                            kind how) {
    most *= how < HOSTILE ? 12 : sqrt((double)(s.heads * s.rows * s.columns));
    fa_array result = as_result(name, new_array(FA_FLOAT32, s), s, false);
    EACH_ELEMENT(s) {
        expect(&result, element(&result, &s.batch, entry, head, row, column),
               read_at(exact, head, row, column), most);
    }
    return result;
}

static void check_precision(const fa_problem *exact, fa_precision precision, kind how) {
    shape rows = {{0}, exact->heads, exact->queries, exact->value_features};
    shape sums = {{0}, exact->heads, exact->queries, 1};
    double ceiling = precision == FA_LOW ? 4e-2 : 2e-3;
    double size = distance(&exact->out, NULL, rows);
    fa_problem p = *exact;
    p.precision = precision;
    p.out = result_near("out", &exact->out, rows, ceiling * size, how);
    p.lse = result_near("lse", &exact->lse, sums, ceiling, how);
    run_and_check(forward, &p, &p.runner);

    double error = distance(&p.out, &exact->out, rows);
    double lse_error = distance(&p.lse, &exact->lse, sums);
    if (!(error <= ceiling * size && lse_error <= ceiling))
        fail("the error is %.3g, and that of lse %.3g, with a ceiling of %g", error / size,
             lse_error, ceiling);
    if (error == 0 && how < HOSTILE) fail("the result is exact, so no other gemm was tested");
}

void test_precision(fa_type arithmetic) {
    const kernel_set *set = selected_set();
    if (arithmetic != FA_FLOAT32 || !set->serves_low) return;
    kind how = (kind)between(0, KINDS - 1);
    fa_problem p = problem_for_integers(how);
    p.out = new_dense_array(FA_FLOAT32, (shape){{0}, p.heads, p.queries, p.value_features});
    p.lse = new_dense_array(FA_FLOAT32, (shape){{0}, p.heads, p.queries, 1});
    run_once(forward, &p, FA_OK);
    check_precision(&p, FA_LOW, how);
    if (set->serves_high) check_precision(&p, FA_HIGH, how);
}
