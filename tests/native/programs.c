// Random score programs. A tame one adds exact arithmetic on tables to the score, so it must equal
// a bias. A wild one does anything to anything, and must only stay in bounds and keep its bits.
#include <math.h>
#include <string.h>

#include "harness.h"

enum { MOST_TABLES = 5, MOST_STEPS = 24 };

typedef struct {
    fa_program program;
    fa_instruction code[MOST_TABLES + MOST_STEPS + 8];
    fa_table tables[MOST_TABLES];
    size_t gradient_bytes[MOST_TABLES];
    int faults;
} sample;

static fa_status forward(const void *problem) { return fa_forward(problem); }
static fa_status backward(const void *problem) { return fa_backward(problem); }

// One that a program may join.
static fa_problem plain_problem(fa_type arithmetic) {
    fa_problem p = random_problem(arithmetic, one_in(3) ? ANY_PROBLEM : TILED_PROBLEM);
    while (p.query_starts || p.additive.data || !p.v.data)
        p = random_problem(arithmetic, TILED_PROBLEM);
    if (p.batch.axes > 1) p.batch.axes = 1;
    if (p.bias.data || bias_parts(&p) || p.q_lengths.data) {  // which may have hidden NaNs
        fill(&p.k, (shape){p.batch, p.kv_heads, p.keys, p.features}, -2, 2);
        fill(&p.v, (shape){p.batch, p.kv_heads, p.keys, p.value_features}, -2, 2);
    }
    if (p.structure) ((fa_structure *)p.structure)->bias_kind = FA_NO_BIAS;
    p.bias = p.slopes = p.q_lengths = (fa_array){0};
    p.softcap = 0;
    return p;
}

// A dense view of (B, H, L, S, slots), in which `sizes` may have 1. Returns its bytes.
static size_t new_view(fa_table_view *view, fa_type type, const int64_t sizes[5], bool by_distance,
                       int64_t queries) {
    *view = (fa_table_view){.type = type, .integer_bytes = 8};
    ptrdiff_t *strides[] = {&view->entry, &view->head, &view->query, &view->key, &view->slot};
    size_t bytes = size_of(type);
    for (int axis = 4; axis >= 0; bytes *= (size_t)sizes[axis--])
        *strides[axis] = sizes[axis] > 1 ? (ptrdiff_t)bytes : 0;
    if (by_distance) {
        view->query = -view->key;
        view->origin = (queries - 1) * view->key;
    }
    view->data = test_memory(bytes);
    return bytes;
}

static void add_table(sample *s, const fa_problem *p, bool is_gathered, bool wild) {
    int number = s->program.table_count++;
    fa_table *table = &s->tables[number];
    table->by_distance = one_in(3);
    table->slots = is_gathered ? between(1, 5) : 1;
    int64_t sizes[] = {entries_of(&p->batch), p->heads, p->queries, p->keys, table->slots};
    for (int axis = 0; axis < 4; axis++)
        if (one_in(2)) sizes[axis] = 1;
    if (table->by_distance) {
        sizes[2] = 1;
        sizes[3] = p->queries + p->keys - 1;
    }
    fa_type type = is_gathered ? p->arithmetic : one_in(4) ? FA_INT64 : any_float_type();
    size_t bytes = new_view(&table->values, type, sizes, table->by_distance, p->queries);
    const double extremes[] = {NAN, INFINITY, -INFINITY, 1e30, -1e30};
    for (size_t at = 0; at < bytes; at += size_of(type)) {
        double x = (double)between(-2, 2);
        if (type != FA_INT64 && wild && one_in(50)) x = extremes[between(0, 4)];
        put(type, table->values.data + at, x);
    }
    type = one_in(2) ? p->arithmetic : FA_FLOAT64;
    s->gradient_bytes[number] =
        new_view(&table->gradient, type, sizes, table->by_distance, p->queries);
}

static int emit(sample *s, fa_operation operation, int a, int b) {
    int place = s->program.length++;
    s->code[place] = (fa_instruction){.operation = operation,
                                      .operands = {a, b, place ? (int)between(0, place - 1) : 0},
                                      .table = s->program.table_count - 1,
                                      .number = (double)between(1, 3)};
    return place;
}

static int any_value(const sample *s) { return (int)between(0, s->program.length - 1); }

static int emit_read(sample *s, const fa_problem *p, bool wild) {
    bool gathers = s->program.length && one_in(2);
    add_table(s, p, gathers, wild);
    return gathers ? emit(s, FA_OP_GATHER, any_value(s), 0) : emit(s, FA_OP_LOAD, 0, 0);
}

// A tame program ends with: the term, the last table, their sum, the score, and the result.
static void draw_program(sample *s, const fa_problem *p, bool wild) {
    const fa_operation tame[] = {FA_OP_SUBTRACT, FA_OP_ABSOLUTE, FA_OP_MAXIMUM,
                                 FA_OP_AT_MOST,  FA_OP_SELECT,   FA_OP_LESS};
    s->program = (fa_program){.instructions = s->code, .tables = s->tables, .faults = &s->faults};
    if (wild) emit(s, FA_OP_SCORE, 0, 0);
    emit_read(s, p, wild);
    for (int64_t steps = between(0, wild ? MOST_STEPS : 6); steps; steps--) {
        fa_operation operation =
            wild ? (fa_operation)between(0, FA_OP_COUNT - 1) : tame[between(0, 5)];
        bool reads = operation == FA_OP_LOAD || operation == FA_OP_GATHER || one_in(4);
        if (reads && s->program.table_count < MOST_TABLES - 1)
            emit_read(s, p, wild);
        else if (!reads && operation != FA_OP_SCORE)
            emit(s, operation, any_value(s), any_value(s));
    }
    if (wild) return;
    int term = emit(s, FA_OP_DETACH, s->program.length - 1, 0);
    int sum = emit(s, FA_OP_ADD, term, emit_read(s, p, false));
    emit(s, FA_OP_ADD, emit(s, FA_OP_SCORE, 0, 0), sum);
}

static ptrdiff_t offset_in(const fa_table_view *view, const int64_t pair[4], int64_t slot) {
    return view->origin + pair[0] * view->entry + pair[1] * view->head + pair[2] * view->query +
           pair[3] * view->key + slot * view->slot;
}

// What a tame program adds to a pair's score. `slot` becomes the one that it reads last.
static double term_of(const sample *s, const int64_t pair[4], int64_t *slot) {
    double values[sizeof s->code / sizeof *s->code] = {0};
    for (int i = 0; i < s->program.length; i++) {
        const fa_instruction *step = &s->code[i];
        fa_operation is = step->operation;
        double a = values[step->operands[0]], b = values[step->operands[1]];
        if (is == FA_OP_LOAD || is == FA_OP_GATHER) {
            const fa_table *table = &s->tables[step->table];
            *slot = (int64_t)fmin(fmax(a, 0), (double)table->slots - 1);
            values[i] = get(table->values.type,
                            table->values.data + offset_in(&table->values, pair, *slot));
        }
        if (is == FA_OP_ADD || is == FA_OP_SUBTRACT) values[i] = is == FA_OP_ADD ? a + b : a - b;
        if (is == FA_OP_ABSOLUTE || is == FA_OP_DETACH)
            values[i] = is == FA_OP_DETACH ? a : fabs(a);
        if (is == FA_OP_MAXIMUM) values[i] = fmax(a, b);
        if (is == FA_OP_AT_MOST) values[i] = fmin(a, b);
        if (is == FA_OP_SELECT) values[i] = values[step->operands[2]] ? a : b;
        if (is == FA_OP_LESS) values[i] = a < b;
    }
    return values[s->program.length - 1];
}

// Runs the backward pass on one thread and on several. The tables' gradients must have equal bits.
static void check_threads(const sample *s, fa_problem p) {
    p.dq = p.dk = p.dv = p.d_sinks = (fa_array){0};
    char *first[MOST_TABLES];
    for (int run = 0; run < 2; run++) {
        p.runner.threads = run ? (int)between(2, 7) : 1;
        for (int i = 0; i < s->program.table_count; i++)
            memset(s->tables[i].gradient.data, 0, s->gradient_bytes[i]);
        run_once(backward, &p, FA_OK);
        for (int i = 0; i < s->program.table_count; i++) {
            size_t bytes = s->gradient_bytes[i];
            if (!run) first[i] = memcpy(test_memory(bytes), s->tables[i].gradient.data, bytes);
            if (memcmp(first[i], s->tables[i].gradient.data, bytes))
                fail("the gradient of table %d differs between 1 thread and %d", i,
                     p.runner.threads);
        }
    }
}

// The last table's gradient must be the sum of the bias's, over the pairs that read each entry.
static void check_last_table(const sample *s, fa_problem biased, shape all) {
    biased.dq = biased.dk = biased.dv = biased.d_sinks = (fa_array){0};
    biased.d_bias = new_dense_array(FA_FLOAT64, all);
    fill(&biased.d_bias, all, 0, 0);
    run_once(backward, &biased, FA_OK);
    int last = s->program.table_count - 1;
    const fa_table_view *view = &s->tables[last].gradient;
    size_t size = size_of(view->type), count = s->gradient_bytes[last] / size;
    double *sums = test_memory(2 * count * sizeof *sums), *sizes = sums + count;
    EACH_ELEMENT(all) {
        int64_t pair[] = {entry, head, row, column}, slot = 0;
        term_of(s, pair, &slot);
        double x = get(FA_FLOAT64, element(&biased.d_bias, &all.batch, entry, head, row, column));
        sums[(size_t)offset_in(view, pair, slot) / size] += x;
        sizes[(size_t)offset_in(view, pair, slot) / size] += fabs(x);
    }
    for (size_t i = 0; i < count; i++) {
        double found = get(view->type, view->data + i * size);
        if (!(fabs(found - sums[i]) <= 256 * epsilon_of(biased.arithmetic) * sizes[i] + 1e-37))
            fail("a table's gradient has %.17g at %zu, not %.17g", found, i, sums[i]);
    }
}

static void check_tame(const sample *s, fa_problem p) {
    shape all = {p.batch, p.heads, p.queries, p.keys};
    fa_problem biased = p;
    biased.bias = new_dense_array(p.arithmetic, all);
    EACH_ELEMENT(all) {
        int64_t pair[] = {entry, head, row, column}, slot;
        put(p.arithmetic, element(&biased.bias, &p.batch, entry, head, row, column),
            term_of(s, pair, &slot));
    }
    add_results(&biased, true);
    expect_forward(&biased);
    fa_array bias = biased.bias;
    p = biased;
    p.bias = (fa_array){0};
    p.program = &s->program;
    run_and_check(forward, &p, &p.runner);

    add_gradients(&p);
    biased = p;
    biased.bias = bias;
    biased.program = NULL;
    expect_backward(&biased);
    run_and_check(backward, &p, &p.runner);
    check_threads(s, p);
    check_last_table(s, biased, all);
}

void test_program(fa_type arithmetic) {
    fa_problem p = plain_problem(arithmetic);
    if (!p.queries || !p.keys || !p.heads || !entries_of(&p.batch)) return;
    // A program does not change how products are rounded, and other tests cover that.
    bool wild = one_in(2) || (p.q.type == FA_BFLOAT16 && p.k.type == FA_BFLOAT16);
    sample *s = test_memory(sizeof *s);
    draw_program(s, &p, wild);
    if (!wild) {
        check_tame(s, p);
        return;
    }
    p.program = &s->program;
    p.runner.threads = 3;
    add_results(&p, true);
    run_once(forward, &p, FA_OK);
    add_gradients(&p);
    run_once(backward, &p, FA_OK);
    check_threads(s, p);
}
