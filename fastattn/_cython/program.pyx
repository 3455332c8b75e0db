"""Checks a score program, so that none can lead the kernels out of bounds, and describes it to C."""

cimport cython
from libc.stdlib cimport calloc, free

from .arrays cimport OTHER_INTEGER, Array, read
from .c_api cimport (
    FA_BOOL, FA_FLOAT64, FA_HIGHEST, FA_INT64, FA_MAX_INSTRUCTIONS, FA_MAX_SLOTS, FA_OP_CHECK, FA_OP_COUNT,
    FA_OP_GATHER, FA_OP_LOAD, FA_OP_SCORE, fa_instruction, fa_operand_count, fa_operation, fa_operation_name,
    fa_problem, fa_table, fa_table_view, fa_type,
)
from .masks cimport bias_kind
from .problem cimport HLD, Problem

MOST_INSTRUCTIONS, MOST_SLOTS = FA_MAX_INSTRUCTIONS, FA_MAX_SLOTS
cdef dict OPERATIONS = {}
for number in range(<int>FA_OP_COUNT):
    OPERATIONS[fa_operation_name(number).decode().lower()] = number


@cython.final
cdef class Program:
    """A program and its tables, for one call. After the forward pass, `faults` has its checks' bits.

    An instruction is ``(name, operands, table or number)``: see csrc/program/. A table is
    ``(values, gradient or None, by_distance)``. Its arrays broadcast to (B, H, L, S, slots), or
    by distance, for ``j - i + L - 1``, to (B, H, 1, L + S - 1, slots).
    """

    def __cinit__(self, instructions, tables):
        instructions, tables = tuple(instructions), tuple(tables)
        if not 1 <= len(instructions) <= FA_MAX_INSTRUCTIONS or len(tables) > FA_MAX_INSTRUCTIONS:
            raise ValueError(f"a program must have from 1 to {FA_MAX_INSTRUCTIONS} instructions, and no more tables")
        cdef fa_instruction *code = <fa_instruction *>calloc(len(instructions), sizeof(fa_instruction))
        cdef fa_table *held = <fa_table *>calloc(len(tables) + 1, sizeof(fa_table))
        self.c.instructions, self.c.tables, self.c.faults = code, held, &self.faults
        if code == NULL or held == NULL:
            raise MemoryError
        self.c.length, self.c.table_count = len(instructions), len(tables)
        self.arrays, self.gradients = [], []
        cdef int i
        for i, (values, gradient, by_distance) in enumerate(tables):
            self.arrays.append(read("a table", values))
            self.gradients.append(None if gradient is None else read("a table's gradient", gradient))
            held[i].by_distance, held[i].slots = by_distance, (<Array>self.arrays[i]).size(1)
        cdef int scores = 0
        for i, (name, operands, detail) in enumerate(instructions):
            take_instruction(&code[i], i, name, operands, detail, len(tables))
            scores += code[i].operation == FA_OP_SCORE
        if scores > 1:
            raise ValueError("a program may read the score only once")

    def __dealloc__(self):
        free(<void *>self.c.instructions)
        free(<void *>self.c.tables)

    cdef int join(self, Problem p) except -1:
        """Become part of a problem that has its sizes and its other options."""
        cdef fa_problem *c = &p.c
        if p.form != HLD or c.batch.axes > 1 or c.bias.data or bias_kind(p) or c.softcap or c.slopes.data:
            raise ValueError("a program needs the layout (B, H, L, D), and no other score option")
        cdef fa_table *tables = <fa_table *>self.c.tables
        cdef Array gradient
        cdef int i
        for i in range(self.c.table_count):
            place(c, &tables[i], &tables[i].values, self.arrays[i])
            gradient = self.gradients[i]
            if gradient is None:
                continue
            if gradient.read_only or (gradient.kind != c.arithmetic and gradient.kind != FA_FLOAT64):
                raise TypeError("a table's gradient must be writable, and of the sums' type or float64")
            place(c, &tables[i], &tables[i].gradient, gradient)
        for i in range(self.c.length):
            if self.c.instructions[i].operation == FA_OP_GATHER:
                if tables[self.c.instructions[i].table].values.type != c.arithmetic:
                    raise TypeError("a table that is gathered from must be of the sums' type")
        c.program, c.precision = &self.c, FA_HIGHEST


cdef int take_instruction(fa_instruction *to, int place, name, operands, detail, int tables) except -1:
    if name not in OPERATIONS:
        raise ValueError(f"{name!r} is not an operation of a program")
    to.operation = <fa_operation><int>OPERATIONS[name]
    if len(operands) != fa_operand_count(to.operation):
        raise ValueError(f"{name} takes {fa_operand_count(to.operation)} operands, not {len(operands)}")
    for which in range(fa_operand_count(to.operation)):
        to.operands[which] = operands[which]
        if not 0 <= to.operands[which] < place:
            raise ValueError(f"the operands of {name} must be earlier instructions")
    if to.operation == FA_OP_LOAD or to.operation == FA_OP_GATHER:
        to.table = detail
        if not 0 <= to.table < tables:
            raise ValueError(f"{name} reads table {detail}, of {tables}")
    else:
        to.number = <int>detail if to.operation == FA_OP_CHECK else detail


cdef int place(const fa_problem *c, const fa_table *table, fa_table_view *to, Array a) except -1:
    batch = c.batch.sizes[0] if c.batch.axes else 1
    cdef list wanted = [batch, c.heads, c.queries, c.keys]
    if table.by_distance:
        wanted[2:] = 1, c.queries + c.keys - 1
    fits = a.ndim == 5 and a.size(1) == table.slots and 1 <= table.slots <= FA_MAX_SLOTS
    for axis in range(4):
        fits = fits and (a.sizes[axis] == 1 or a.sizes[axis] == wanted[axis])
    if not fits:
        raise ValueError(f"a table has shape {a.shape}, but must broadcast to {tuple(wanted)} and then have slots")
    if a.kind == OTHER_INTEGER and a.unsigned and a.itemsize > 1:
        raise TypeError(f"a table must not be {a.type_name()}")
    to.data, to.integer_bytes = a.data, a.itemsize
    to.type = <fa_type>(a.kind if a.kind != OTHER_INTEGER else FA_BOOL if a.unsigned else FA_INT64)  # a bool is read as a byte
    to.entry, to.head, to.key, to.slot = a.stride(5), a.stride(4), a.stride(2), a.stride(1)
    to.query = -to.key if table.by_distance else a.stride(3)
    to.origin = (c.queries - 1) * to.key if table.by_distance else 0
