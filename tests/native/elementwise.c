// Copies between types, activations and layer norms.
#include <math.h>

#include "harness.h"

static fa_status copy(const void *problem) { return fa_copy(problem); }
static fa_status activate(const void *problem) { return fa_activate(problem); }
static fa_status normalize(const void *problem) { return fa_normalize(problem); }

// Large enough for threads now and then.
static shape random_shape(void) {
    bool large = one_in(16);
    shape s = {.batch = {1, {between(1, 3)}}, .heads = between(1, 2)};
    s.rows = large ? between(500, 700) : between(0, 20);
    s.columns = large ? between(90, 130) : between(1, 70);
    return s;
}

// Spans float16's range and beyond. Many are ties between two numbers of `type`, or nearly so.
static double hard_number(fa_type type) {
    if (one_in(50)) return one_in(2) ? NAN : one_in(2) ? INFINITY : 0;
    double x = ldexp(uniform(-1, 1), (int)between(-26, 17)), below = round_to(type, x);
    if (one_in(2) || !below || isinf(below)) return x;
    return (below + ldexp(epsilon_of(type), ilogb(below) - 1)) *
           (1 + (double)between(-1, 1) * 1e-15);
}

void test_copy(fa_type arithmetic) {
    fa_type from, to;
    do {
        from = any_float_type();
        to = any_float_type();
    } while ((from == FA_FLOAT64 || to == FA_FLOAT64) != (arithmetic == FA_FLOAT64));
    shape s = random_shape(), room = s, by_entry = {s.batch, 1, 1, 1};
    fa_copy_problem p = {.batch = s.batch, .heads = s.heads, .rows = s.rows, .columns = s.columns};
    if (!one_in(8) || from == FA_FLOAT64) p.from = new_array(from, s);
    if (one_in(2)) {
        p.starts = new_array(FA_INT64, by_entry);
        p.counts = new_array(FA_INT64, by_entry);
        fill(&p.starts, by_entry, 0, 5.9);
        fill(&p.counts, by_entry, 0, (double)s.rows + 0.9);
        room.rows += 5;
    }
    p.to = as_result("the copy", new_array(to, room), room, false);

    bool overflows = false;
    EACH_ELEMENT(s) {
        double start = 0, x = 0;
        if (p.starts.data) {
            if ((double)row >= get(FA_INT64, element(&p.counts, &s.batch, entry, 0, 0, 0)))
                continue;
            start = get(FA_INT64, element(&p.starts, &s.batch, entry, 0, 0, 0));
        }
        if (p.from.data) {
            char *at = element(&p.from, &s.batch, entry, head, row, column);
            put(from, at, hard_number(to));
            x = get(from, at);
        }
        overflows |= isfinite(x) && isinf(round_to(to, x));
        char *at = element(&p.to, &s.batch, entry, head, (int64_t)start + row, column);
        expect(&p.to, at, round_to(to, x), 0);
    }
    run_and_check(copy, &p, &p.runner);
    p.refuse_overflow = true;
    run_once(copy, &p, overflows ? FA_OVERFLOW : FA_OK);
}

static const char *optional_matrix(fa_type type, int64_t rows, int64_t columns, bool given) {
    if (!given) return NULL;
    shape s = {.heads = 1, .rows = rows, .columns = columns};
    fa_array array = new_dense_array(type, s);
    fill(&array, s, -4, 4);
    return array.data;
}

static double at(const fa_matrix_problem *p, const void *array, int64_t i, double otherwise) {
    return array ? get(p->type, (const char *)array + (size_t)i * size_of(p->type)) : otherwise;
}

void test_layer_pass(fa_type type) {
    shape s = random_shape();
    s = (shape){.heads = 1, .rows = s.rows * s.batch.sizes[0], .columns = s.columns};
    bool normalizes = one_in(2);
    fa_matrix_problem p = {.type = type, .rows = s.rows, .columns = s.columns, .epsilon = 0.1};
    p.activation = (fa_activation)between(FA_IDENTITY, FA_GELU);
    p.x = optional_matrix(type, s.rows, s.columns, true);
    p.residual = optional_matrix(type, s.rows, s.columns, normalizes && one_in(2));
    p.weight = optional_matrix(type, 1, s.columns, normalizes && one_in(2));
    p.bias = optional_matrix(type, 1, s.columns, one_in(2));
    fa_array out = as_result("the layer's result", new_dense_array(type, s), s, false);
    p.out = out.data;

    double *x = test_memory((size_t)s.columns * sizeof *x), n = (double)s.columns;
    for (int64_t row = 0; row < s.rows; row++) {
        double mean = 0, variance = 0;
        for (int64_t c = 0, i = row * s.columns; c < s.columns; c++, i++)
            mean += (x[c] = at(&p, p.x, i, 0) + at(&p, p.residual, i, 0)) / n;
        for (int64_t c = 0; c < s.columns; c++) variance += (x[c] - mean) * (x[c] - mean) / n;
        for (int64_t c = 0; c < s.columns; c++) {
            double gain = normalizes ? at(&p, p.weight, c, 1) / sqrt(variance + p.epsilon) : 1;
            double y = (x[c] - (normalizes ? mean : 0)) * gain + at(&p, p.bias, c, 0);
            if (!normalizes && p.activation == FA_RELU) y = fmax(y, 0);
            if (!normalizes && p.activation == FA_GELU) y *= erfc(-y / sqrt(2)) / 2;
            double largest = 8 * fabs(gain) + 4;  // of any term
            expect(&out, element(&out, &s.batch, 0, 0, row, c), y, 4 * epsilon_of(type) * largest);
        }
    }
    run_and_check(normalizes ? normalize : activate, &p, &p.runner);
}
