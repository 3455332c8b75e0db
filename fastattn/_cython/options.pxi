# Checks the options of a call.

# The one table of options. Each is known to Python by its name here, in lower case.
cpdef enum Option:
    CAUSAL, SCALE, MASK, KEY_MASK, BIAS, WINDOW, Q_OFFSET, KV_LENGTHS, SOFTCAP, ALIBI_SLOPES, SINKS
    DROPOUT, SEED, LAYOUT, PRECISION, RETURN_LSE, OUT, THREADS
    ROWS, W, CU_SEQLENS_Q, CU_SEQLENS_K
    # No public function has these.
    UNPLACED  # the queries are not those of a KVCache's last append, so it has no place for them
    OPENMP  # run on PyTorch's threads
    STATES  # each row's maximum and sum are wanted for merging, not for gradients
    OPTION_COUNT

cdef dict OPTIONS = {
    sys.intern(name.lower()): int(number)
    for name, number in globals()["Option"].__members__.items()
    if number != OPTION_COUNT
}
cdef enum:
    SHORT_ARRAY = 4096

cdef tuple OPERANDS = ("q", "k", "v")  # a function's locals() hold these beside its options
cdef dict PRECISIONS = {"highest": FA_HIGHEST, "high": FA_HIGH, "low": FA_LOW}


@cython.final
@cython.no_gc
cdef class Options:
    cdef PyObject *values[<int>OPTION_COUNT]  # NULL where missing
    cdef object owner

    cdef inline bint has(self, Option option) noexcept:
        return self.values[<int>option] != NULL

    cdef inline object get(self, Option option):
        return <object>self.values[<int>option] if self.has(option) else None


cdef int option_number(object name) except -1:
    number = OPTIONS.get(name)
    if number is None:
        raise TypeError(f"{name!r} is not an option of attention")
    return number


cdef Options from_dict(dict given):
    cdef Options options = Options.__new__(Options)
    options.owner = given
    for name, value in given.items():
        if name in OPTIONS or name not in OPERANDS:
            options.values[option_number(name)] = <PyObject *>value
    return options


def option_order(names):
    """Look the names up once, for calls that pass their values as a tuple."""
    return bytes([option_number(name) for name in names])


cdef Options from_tuple(tuple given, bytes order):
    cdef Options options = Options.__new__(Options)
    cdef const unsigned char *numbers = order
    if len(given) != len(order):
        raise TypeError(f"{len(given)} values were given for {len(order)} options")
    options.owner = given
    for i in range(len(given)):
        options.values[numbers[i] % <int>OPTION_COUNT] = PyTuple_GetItem(given, i)
    return options


cdef bint switch(str name, object x) except -1:
    if x is True or x is False or isinstance(x, np.bool_) or (type(x) is int and x in (0, 1)):
        return bool(x)
    raise TypeError(f"{name} must be True or False, not {_arrays.describe(x)}")


cdef double finite_number(str name, object x) except? -1:
    cdef double number = x if type(x) is float else _arrays.as_number(name, x)
    if not isfinite(number):
        raise ValueError(f"{name} must be a finite number, not {number}")
    return number


cdef int take_window(fa_problem *c, object window) except -1:
    if isinstance(window, ndarray) and window.ndim == 1:
        window = window.tolist()
    if not isinstance(window, (tuple, list)) or len(window) != 2:
        raise (ValueError if isinstance(window, (tuple, list)) else TypeError)(
            f"window must be a pair (left, right), not {_arrays.describe(window)}: for a causal "
            "window of n keys, the query's own included, pass (n - 1, 0)"
        )
    sides = [None if x is None else whole_number("each side of window", x) for x in window]
    for side in sides:
        if side is not None and side < 0:
            raise ValueError(f"window is {tuple(window)}, but no side may be negative: None leaves a side open")
    left, right = sides
    c.has_left, c.has_right = left is not None, right is not None
    c.left, c.right = min(left or 0, 2**63 - 1), min(right or 0, 2**63 - 1)


cdef int take_integers(Problem p, str name, object x, fa_array *to, int64_t *number) except -1:
    if type(x) is int and -(2**63) <= x < 2**63:
        number[0], to.data, to.type = x, <char *>number, FA_INT64
    else:
        p.broadcast(name, to, read_integers(name, x), False, False, False)


cdef int check_lengths(Problem p) except -1:
    """Refuse kv_lengths outside the keys. NumPy is slow to start, so it gets only larger arrays."""
    cdef Array a = p.inputs.get("kv_lengths")
    cdef int64_t length = p.length
    cdef Py_ssize_t i
    if a is not None and (a.ndim > 1 or a.size(1) > SHORT_ARRAY):
        _arrays.check_range("kv_lengths", a.numpy(), p.c.keys)
        return 0
    for i in range(1 if a is None else a.size(1)):
        if a is not None:
            memcpy(&length, a.data + i * a.stride(1), sizeof(length))
        if not 0 <= length <= p.c.keys:
            _arrays.check_range("kv_lengths", length, p.c.keys)


cdef int take_positions(Problem p, Options options) except -1:
    cdef fa_problem *c = &p.c
    x = options.get(WINDOW)
    if x is not None:
        take_window(c, x)
    uses_positions = x is not None or c.slopes.data != NULL or bias_kind(p) == FA_RELATIVE_BIAS
    if options.has(CAUSAL) and switch("causal", options.get(CAUSAL)):
        c.has_right, c.right, uses_positions = True, 0, True

    x = options.get(KV_LENGTHS)
    if x is not None:
        take_integers(p, "kv_lengths", x, &c.kv_lengths, &p.length)
        check_lengths(p)

    x = options.get(Q_OFFSET)
    if x is not None:
        take_integers(p, "q_offset", x, &c.offsets, &p.offset)
    elif uses_positions and options.has(UNPLACED):
        raise ValueError(
            "q_offset is required, because the queries are not the tokens of the last append: "
            f"pass the position of the first of these {c.queries} in each sequence"
        )
    elif uses_positions and c.kv_lengths.data and c.queries > 1:
        raise ValueError(
            "q_offset is required with kv_lengths and several queries: 0 for a right-padded "
            "batch, kv_lengths - L when the queries are each sequence's last tokens"
        )


cdef int precision_named(object name) except -1:
    if name is "highest":  # the usual case, told quickly
        return FA_HIGHEST
    if not isinstance(name, str) or name not in PRECISIONS:
        raise ValueError(f"precision must be 'highest', 'high' or 'low', not {name!r}")
    return PRECISIONS[name]


cdef int take_numbers(fa_problem *c, Options options) except -1:
    if options.has(PRECISION):
        c.precision = <fa_precision>precision_named(options.get(PRECISION))
    x = options.get(SCALE)
    c.scale = fa_default_scale(c.features) if x is None else finite_number("scale", x)
    x = options.get(SOFTCAP)
    if x is not None:
        c.softcap = finite_number("softcap", x)
        if c.softcap <= 0:
            raise ValueError(f"softcap must be above 0, or None for no cap, not {x}")
    c.dropout = finite_number("dropout", options.get(DROPOUT)) if options.has(DROPOUT) else 0
    if not 0 <= c.dropout < 1:
        raise ValueError(f"dropout must be at least 0 and below 1, not {c.dropout}")
    x = options.get(SEED)
    if x is not None:
        x = whole_number("seed", x)
        if not 0 <= x < 2**64:
            raise ValueError(f"seed must be from 0 to 2**64 - 1, not {x}")
        c.seed = x
    elif c.dropout:
        c.seed = fresh_seed()


def fresh_seed():
    return int.from_bytes(os.urandom(8))


cdef Problem describe(q, k, v, Options options, bint has_values):
    cdef Problem p = Problem.__new__(Problem)
    cdef Array w
    if options.has(W):
        p.form = HEADLESS
    elif options.has(CU_SEQLENS_Q):
        p.form = PACKED
    else:
        p.form = LHD if options.has(LAYOUT) and tokens_first(options.get(LAYOUT)) else HLD
    p.take_operands(q, k, v, has_values)
    if p.form == PACKED:
        p.take_boundaries(options.get(CU_SEQLENS_Q), options.get(CU_SEQLENS_K))
    elif p.form == HEADLESS:
        p.inputs["w"] = w = operand("w", options.get(W))
        if w.shape != (p.c.features,):
            raise p.mismatch("q", "w", "w must have one entry for each feature")
        p.c.additive.data, p.c.additive.type, p.c.additive.column = w.data, <fa_type>w.kind, w.stride(1)
    take_options(p, options)
    return p


cdef int take_options(Problem p, Options options) except -1:
    """Take every option but the layout, once the problem has its sizes."""
    take_numbers(&p.c, options)
    take_masks(p, options)
    x = options.get(ALIBI_SLOPES)
    if x is not None:
        p.broadcast("alibi_slopes", &p.c.slopes, operand("alibi_slopes", x), True, False, False)
    x = options.get(SINKS)
    if x is not None:
        p.broadcast("sinks", &p.c.sinks, operand("sinks", x), True, False, False)
    take_positions(p, options)
    prepare_runner(&p.c.runner, options.get(THREADS), fa_wants_threads(&p.c))
    p.c.only_to_merge = options.get(STATES) is True
    p.c.runner.openmp = options.get(OPENMP) is True


def check_options(dict given not None):
    """Check the options that are not arrays, as a call would. Arrays are not looked at."""
    cdef Options options = from_dict(given)
    cdef fa_problem c
    memset(&c, 0, sizeof(c))
    c.features = 1
    take_numbers(&c, options)
    if options.get(WINDOW) is not None:
        take_window(&c, options.get(WINDOW))
    if options.has(CAUSAL):
        switch("causal", options.get(CAUSAL))
    if options.has(RETURN_LSE):
        switch("return_lse", options.get(RETURN_LSE))
    if options.has(LAYOUT):
        tokens_first(options.get(LAYOUT))
    if options.get(THREADS) is not None:
        thread_count("threads", options.get(THREADS))
