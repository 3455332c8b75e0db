# Checks the masks and the bias of a call.


cdef int take_masks(Problem p, Options options) except -1:
    cdef Array a
    x = options.get(MASK)
    if x is not None:
        a = read("mask", x)
        if a.kind != FA_BOOL:
            raise TypeError(
                f"mask is {a.type_name()}, but must be bool: pass mask != 0 if 1 keeps a key, "
                "or pass it as bias if it is to be added to the scores"
            )
        p.broadcast("mask", &p.c.masks[0], a, True, True, True)
    x = options.get(KEY_MASK)
    if x is not None:
        a = read("key_mask", x)
        if a.is_float() and not a.is_empty():
            raise TypeError(f"key_mask is {a.type_name()}, but must be bool or 0/1 integers: pass key_mask != 0")
        if a.kind != FA_BOOL:
            a = read("key_mask", _arrays.as_bool("key_mask", a.numpy()))
        p.broadcast("key_mask", &p.c.masks[1], a, False, False, True)
    x = options.get(BIAS)
    if x is not None:
        a = read("bias", x)
        if not a.is_float():
            raise TypeError(
                f"bias is {a.type_name()}, but must be a float array: pass a bool array as mask, "
                "or convert the numbers to floats"
            )
        p.broadcast("bias", &p.c.bias, a, True, True, True)
