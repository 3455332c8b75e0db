// A score program replaces each score by a function of it, and of tables that the pair indexes.
#ifndef FASTATTN_PROGRAM_PROGRAM_H
#define FASTATTN_PROGRAM_PROGRAM_H

#include "program/operations.h"
#include "types.h"

enum { FA_MAX_INSTRUCTIONS = 256, FA_MAX_SLOTS = 1 << 23 };

#define FA_ENUMERATOR(name, ...) FA_OP_##name,
typedef enum {
    FA_OPERATIONS(FA_ENUMERATOR, FA_ENUMERATOR) FA_SPECIAL_OPERATIONS(FA_ENUMERATOR) FA_OP_COUNT
} fa_operation;

static inline const char *fa_operation_name(int operation) {
#define FA_NAME(name, ...) #name,
    static const char *const names[] = {FA_OPERATIONS(FA_NAME, FA_NAME)
                                            FA_SPECIAL_OPERATIONS(FA_NAME)};
    return names[operation];
}

static inline int fa_operand_count(int operation) {
#define FA_COUNT(name, ...) FA_FIRST(__VA_ARGS__, ),
#define FA_FIRST(count, ...) count
    static const int counts[] = {FA_OPERATIONS(FA_COUNT, FA_COUNT) FA_SPECIAL_OPERATIONS(FA_COUNT)};
    return counts[operation];
}

// Its value has the number of its place in the program. The last one's is the new score.
typedef struct {
    fa_operation operation;
    int operands[3];  // earlier instructions
    int table;
    double number;
} fa_instruction;

// A pair's entry lies at `data`, plus `origin`, plus each of the strides in bytes times its index.
// A stride is 0 on an axis that is broadcast. In a table of distances, `query` is minus `key`.
typedef struct {
    char *data;
    fa_type type;
    int integer_bytes;  // of an FA_INT64, which stands for any signed integer here
    ptrdiff_t origin, entry, head, query, key, slot;
} fa_table_view;

typedef struct {
    fa_table_view values;    // if there are several slots, of the arithmetic type
    fa_table_view gradient;  // no data, or added to: of the arithmetic type, or float64
    int64_t slots;
    bool by_distance;
} fa_table;

// A problem with a program has at most one batch axis, and no packed sequences, no bias, no other
// score option and no lower precision.
typedef struct {
    const fa_instruction *instructions;
    const fa_table *tables;
    int length, table_count;
    int *faults;  // the forward pass sets bits here: see FA_OP_CHECK
} fa_program;

static inline bool fa_has_table_gradients(const fa_program *program) {
    for (int i = 0; program && i < program->table_count; i++)
        if (program->tables[i].gradient.data) return true;
    return false;
}

#endif
