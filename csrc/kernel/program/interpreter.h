// Runs a score program on a tile: span by span, with one pass over the span for each instruction.
// Hidden pairs are computed like the others, and then overwritten.
#ifndef FASTATTN_KERNEL_PROGRAM_INTERPRETER_H
#define FASTATTN_KERNEL_PROGRAM_INTERPRETER_H

#include <stdatomic.h>

#include "kernel/common/arena.h"
#include "kernel/program/tables.h"

// Each instruction's value for one span, and the memory in which it may lie.
typedef struct {
    value *values;
    real *memory;
} frame;

typedef struct program_space {
    frame frames;
    bool keeps_values;  // every span of a tile has a frame of its own, for the backward pass
} program_space;

// Values that are a power of two apart would share cache sets.
enum { VALUE_SIZE = SPAN_SIZE + 128 / sizeof(real) };

static program_space lay_out_program(arena *a, const fa_program *program, int64_t kept_spans) {
    int64_t count = program ? program->length * fa_max(kept_spans, 1) : 0;
    value *values = TAKE(a, value, count);
    return (program_space){{values, TAKE(a, real, count * VALUE_SIZE)}, kept_spans > 0};
}

INLINE frame next_frame(frame f, const fa_program *program) {
    return (frame){f.values + program->length, f.memory + program->length * VALUE_SIZE};
}

// Operand `which` of an instruction. One that it does not have is the first once more.
#define OPERAND(instruction, values, which, count) \
    (values)[(instruction)->operands[(which) < (count) ? (which) : 0]]

INLINE vec next_vector(value *x) {
    vec found = load(x->data);
    x->data += x->step;
    return found;
}

static void operate(const fa_instruction *instruction, const value *values, real *to,
                    ptrdiff_t step, int vectors) {
#define VALUE_CASE(name, count, result, ...)                                           \
    case FA_OP_##name: {                                                               \
        value xs[3];                                                                   \
        UNROLLED(i, 3) xs[i] = OPERAND(instruction, values, i, count);                 \
        _Pragma("GCC unroll 2") for (int n = 0; n < vectors; n++, to += step) {        \
            vec a = next_vector(xs), b = next_vector(xs + 1), c = next_vector(xs + 2); \
            (void)b, (void)c;                                                          \
            store(to, result);                                                         \
        }                                                                              \
        break;                                                                         \
    }
#define FLAT_VALUE_CASE(name, count, result) VALUE_CASE(name, count, result, )
    switch (instruction->operation) {
        FA_OPERATIONS(VALUE_CASE, FLAT_VALUE_CASE)
        default:
            FA_ASSERT(false);
    }
}

static bool is_kept(const tile *t, int row, int key) {
    ptrdiff_t at = t->rows_across ? key * t->stride + row : row * t->stride + key;
    if (row >= t->row_count || key >= t->keys) return false;
    if (t->biased && t->bias[at] == -INFINITY) return false;
    return t->rows[row].first <= t->first_key + key && t->first_key + key < t->rows[row].end;
}

static bool passes_check(const fa_instruction *instruction, const value *values, const span *s) {
    value xs[3];
    UNROLLED(i, 3) xs[i] = OPERAND(instruction, values, i, 3);
    for (int n = 0; n < s->vectors; n++) {
        vec x = next_vector(xs);
        bits outside = ~((bits)(next_vector(xs + 1) <= x) & (bits)(x <= next_vector(xs + 2)));
        if (!any_lane(outside)) continue;
        for (int lane = 0; lane < LANES; lane++) {
            int row = s->tile->rows_across ? lane : 0;
            int key = s->tile->rows_across ? n : n * LANES + lane;
            if (outside[lane] && is_kept(s->tile, s->row + row, s->key + key)) return false;
        }
    }
    return true;
}

INLINE void copy_vectors(real *to, ptrdiff_t step, value from, int vectors) {
    for (int n = 0; n < vectors; n++, to += step) store(to, next_vector(&from));
}

static void run_span(const fa_program *program, frame f, bool keeps_values, const span *s) {
    real *scores = s->tile->scores + s->at;
    for (int i = 0; i < program->length; i++) {
        const fa_instruction *instruction = &program->instructions[i];
        real *to = f.memory + i * VALUE_SIZE;
        value result = {to, LANES};
        switch (instruction->operation) {
            case FA_OP_SCORE:
                if (keeps_values)
                    copy_vectors(to, LANES, (value){scores, s->step}, s->vectors);
                else
                    result = (value){scores, s->step};
                break;
            case FA_OP_CONSTANT:
                store(to, splat((real)instruction->number));
                result.step = 0;
                break;
            case FA_OP_LOAD:
                result = load_entries(to, &program->tables[instruction->table].values, s);
                break;
            case FA_OP_GATHER:
                result = gather_entries(to, &program->tables[instruction->table],
                                        f.values[instruction->operands[0]], s);
                break;
            case FA_OP_CHECK:
                result = f.values[instruction->operands[0]];
                if (!keeps_values && !passes_check(instruction, f.values, s))
                    atomic_fetch_or((atomic_int *)program->faults, (int)instruction->number);
                break;
            default:
                if (i == program->length - 1 && !keeps_values) {
                    to = scores;
                    result = (value){scores, s->step};
                }
                operate(instruction, f.values, to, result.step, s->vectors);
        }
        f.values[i] = result;
    }
    value last = f.values[program->length - 1];
    if (last.data != scores) copy_vectors(scores, s->step, last, s->vectors);
}

// The tile's bias, if it has one, holds only the holes of masks.
OUTLINE void run_program(const tile *shape) {
    const fa_program *program = shape->sequence->problem->program;
    frame f = shape->program->frames;
    EACH_SPAN(s, shape) {
        run_span(program, f, shape->program->keeps_values, &s);
        if (shape->program->keeps_values) f = next_frame(f, program);
    }
    const tile t = *shape;
    if (!t.biased) return;
    EACH_VECTOR(t) {
        vec bias = load(t.bias + at);
        store(t.scores + at, WHERE(bias == splat(-INFINITY), bias, load(t.scores + at)));
    }
}

#endif
