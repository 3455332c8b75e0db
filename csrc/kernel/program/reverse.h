// The backward pass of a score program: its instructions from last to first, on the values that
// run_program has kept for the tile.
#ifndef FASTATTN_KERNEL_PROGRAM_REVERSE_H
#define FASTATTN_KERNEL_PROGRAM_REVERSE_H

#include "kernel/program/interpreter.h"
#include "kernel/program/table_gradients.h"

typedef struct {
    program_space forward;
    bool *is_wanted;  // for each instruction: its gradient reaches the score or a table's
    frame gradients;  // of a span's values. One whose `data` is NULL has none so far.
    real *masked;     // one span
    table_gradient *tables;
} reverse_space;

INLINE int sloped_operands(fa_operation operation) {
#define SLOPED(name, count, ...) [FA_OP_##name] = count < 2 ? count : 2,
#define NOT_SLOPED(...)
    static const int counts[FA_OP_COUNT] = {FA_OPERATIONS(SLOPED, NOT_SLOPED)};
    return counts[operation];
}

static void find_wanted(bool *is_wanted, const fa_program *program) {
    for (int i = 0; i < program->length; i++) {
        const fa_instruction *instruction = &program->instructions[i];
        fa_operation operation = instruction->operation;
        is_wanted[i] = operation == FA_OP_SCORE;
        if (operation == FA_OP_LOAD || operation == FA_OP_GATHER)
            is_wanted[i] = program->tables[instruction->table].gradient.data;
        for (int which = 0; which < sloped_operands(operation); which++)
            is_wanted[i] |= is_wanted[instruction->operands[which]];
    }
}

// A tile has up to `tile_keys` keys, and a task `most_keys`.
static reverse_space lay_out_reverse(arena *a, const fa_problem *p, int tile_keys,
                                     int64_t most_keys) {
    const fa_program *program = p->program;
    reverse_space r = {0};
    if (!program) return r;
    int64_t spans = fa_blocks(BACKWARD_ROWS, LANES) * fa_blocks(tile_keys, SPAN_VECTORS);
    r.forward = lay_out_program(a, program, spans);
    r.gradients = lay_out_program(a, program, 0).frames;
    r.masked = TAKE(a, real, SPAN_SIZE);
    r.is_wanted = TAKE(a, bool, program->length);
    r.tables = TAKE(a, table_gradient, program->table_count);
    if (a->base) find_wanted(r.is_wanted, program);
    for (int i = 0; i < program->table_count; i++) {
        table_gradient g = lay_out_table_gradient(a, p, &program->tables[i], most_keys);
        if (a->base) r.tables[i] = g;
    }
    return r;
}

// Stores `before` plus what the gradient `slope` of instruction i gives to its operand `which`.
static void pull_back(const fa_instruction *instruction, const value *values, int i, int which,
                      value slope, value before, real *to, int vectors) {
#define SLOPE_LOOP(term)                                                           \
    for (int n = 0; n < vectors; n++, to += LANES) {                               \
        vec a = next_vector(xs), b = next_vector(xs + 1), c = next_vector(xs + 2); \
        vec y = next_vector(&result), d = next_vector(&slope);                     \
        (void)a, (void)b, (void)c, (void)y, (void)d;                               \
        store(to, next_vector(&before) + (term));                                  \
    }
#define SLOPE_CASE(name, count, ignored, to_a, to_b)                   \
    case FA_OP_##name:                                                 \
        UNROLLED(k, 3) xs[k] = OPERAND(instruction, values, k, count); \
        if (count == 1 || which == 0) {                                \
            SLOPE_LOOP(to_a)                                           \
        } else {                                                       \
            SLOPE_LOOP(to_b)                                           \
        }                                                              \
        break;
    value xs[3], result = values[i];
    switch (instruction->operation) {
        FA_OPERATIONS(SLOPE_CASE, NOT_SLOPED)
        default:
            FA_ASSERT(false);
    }
}

// Stores `x`, with 0 wherever the new score has no gradient. A hidden pair has none, and its values
// may be anything.
static void keep_live(real *to, ptrdiff_t step, value x, value d_result, const span *s) {
    bits rows = (bits)(lane_numbers() < splat((real)s->rows));
    for (int n = 0, count = s->vectors; n < count; n++, to += step) {
        bits live = rows & (bits)(next_vector(&d_result) != ZERO);
        store(to, IF(live, next_vector(&x)));
    }
}

static void reverse_span(reverse_space *r, const fa_program *program, const value *values,
                         real *d_scores, const span *s) {
    static const real zeros[LANES];
    const value none = {zeros, 0}, d_result = {d_scores, s->step};
    value *gradients = r->gradients.values, d_score = none;
    memset(gradients, 0, sizeof(value) * (size_t)program->length);
    gradients[program->length - 1] = d_result;
    for (int i = program->length - 1; i >= 0; i--) {
        const fa_instruction *instruction = &program->instructions[i];
        fa_operation operation = instruction->operation;
        if (!r->is_wanted[i] || !gradients[i].data) continue;
        if (operation == FA_OP_SCORE) d_score = gradients[i];
        if (operation == FA_OP_LOAD || operation == FA_OP_GATHER) {
            const fa_table_view *to = &r->tables[instruction->table].target;
            keep_live(r->masked, LANES, gradients[i], d_result, s);
            if (operation == FA_OP_LOAD)
                add_to_entries(to, r->masked, s);
            else
                add_to_slots(to, &program->tables[instruction->table],
                             values[instruction->operands[0]], r->masked, s);
        }
        for (int which = 0; which < sloped_operands(operation); which++) {
            int operand = instruction->operands[which];
            if (!r->is_wanted[operand]) continue;
            value before = gradients[operand];
            if (operation == FA_OP_ADD && !before.data) {
                gradients[operand] = gradients[i];
                continue;
            }
            real *to = r->gradients.memory + operand * VALUE_SIZE;
            pull_back(instruction, values, i, which, gradients[i], before.data ? before : none, to,
                      s->vectors);
            gradients[operand] = (value){to, LANES};
        }
    }
    if (d_score.data != d_scores) keep_live(d_scores, s->step, d_score, d_result, s);
}

// Turns the gradient of the new scores into that of the old ones, and adds to the tables'.
OUTLINE void reverse_program(reverse_space *r, const tile *t, real *d_scores) {
    const fa_program *program = t->sequence->problem->program;
    FA_ASSERT(t->rows_across && t->program == &r->forward);
    frame f = r->forward.frames;
    EACH_SPAN(s, t) {
        reverse_span(r, program, f.values, d_scores + s.at, &s);
        f = next_frame(f, program);
    }
}

#endif
