"""The pages of a KVCache."""

cimport cython
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memcpy, memset

from .arrays cimport Array, allocate, dtype_of, from_numpy, integers, operand
from .c_api cimport (
    FA_BFLOAT16, FA_QUANTIZED_INT4, FA_QUANTIZED_INT8, FA_FLOAT16, FA_FLOAT32, FA_FLOAT64, FA_INT64, FA_NO_MEMORY,
    FA_OVERFLOW, FA_PAGE_TOKENS, FA_UNQUANTIZED, fa_append_tokens, fa_array, fa_cache, fa_cache_format,
    fa_first_needed, fa_free_cache, fa_gather_cache, fa_head_bytes, fa_live_pages, fa_new_cache, fa_page_list,
    fa_read_tokens, fa_tokens, fa_truncate_cache, fa_type,
)
from .problem cimport Form, HLD, LHD, PACKED
from .python_api cimport multiply_overflows
from .runtime cimport THREADED_ELEMENTS, check, prepare_runner

import numpy as np

from .. import _arrays

cdef object np_empty = np.empty
# Each type of cache: that of its float pages, and its coding.
CACHE_TYPES = {
    "float32": (<int>FA_FLOAT32, <int>FA_UNQUANTIZED),
    "float16": (<int>FA_FLOAT16, <int>FA_UNQUANTIZED),
    "bfloat16": (<int>FA_BFLOAT16, <int>FA_UNQUANTIZED),
    "float64": (<int>FA_FLOAT64, <int>FA_UNQUANTIZED),
    "int8": (<int>FA_FLOAT32, <int>FA_QUANTIZED_INT8),
    "int4": (<int>FA_FLOAT32, <int>FA_QUANTIZED_INT4),
}
PAGE_TOKENS = <int>FA_PAGE_TOKENS


def live_pages():
    return fa_live_pages()


cdef Form cache_form(object layout) except *:
    if layout is "HLD":  # the usual case, told quickly
        return HLD
    if not isinstance(layout, str) or layout not in ("HLD", "LHD", "packed"):
        raise ValueError(f"layout must be 'HLD', 'LHD' or 'packed', not {layout!r}")
    return HLD if layout == "HLD" else LHD if layout == "LHD" else PACKED


cdef object copy_of_integers(const int64_t *numbers, int64_t count):
    copy = np_empty(count, dtype_of(FA_INT64))
    memcpy(from_numpy("the copy", copy, FA_INT64).data, numbers, count * sizeof(int64_t))
    return copy


cdef Array one_for_each(object lengths, int64_t batch):
    """Return a dense copy of the argument, which nobody else can change."""
    given = integers("lengths", lengths)
    if given.shape != (batch,):
        if given.shape not in ((), (1,)):
            raise ValueError(f"lengths has shape {given.shape}, but must be one number or {batch}")
        given = np.full(batch, given, np.int64)
    return from_numpy("lengths", given, FA_INT64)


cdef void place_tokens(fa_array *to, Array a, Form form) noexcept:
    to.data, to.type = a.data, <fa_type>a.kind
    to.batch[0], to.column = a.stride(4), a.stride(1)
    to.head, to.row = a.stride(3 if form == HLD else 2), a.stride(2 if form == HLD else 3)


cdef Contents contents_of(fa_cache *c):
    """Take over what a function of cache.h has made."""
    cdef Contents contents
    if c == NULL:
        raise MemoryError("cannot allocate the cache's pages")
    try:
        contents = Contents.__new__(Contents)
    except MemoryError:
        fa_free_cache(c)
        raise
    contents.c = c
    return contents


def empty_contents(int64_t batch, int64_t kv_heads, int features, int value_features, str dtype, int64_t window):
    """The caller has checked the sizes."""
    cdef fa_cache_format f
    f.kv_heads, f.features, f.value_features, f.window = kv_heads, features, value_features, window
    f.type, f.quantization = CACHE_TYPES[dtype]
    if int(kv_heads) * <object>fa_head_bytes(&f, False) >> 52:
        raise MemoryError(f"cannot allocate a page of {kv_heads} heads")
    return contents_of(fa_new_cache(&f, batch))


@cython.final
@cython.no_gc
cdef class Contents:
    """What a KVCache holds. It never changes: each change returns another, which shares its pages.

    Only one append at a time may start from it, since an append may write where only the Contents
    that it starts from has a page. A Cell sees to that.
    """

    def __init__(self):
        raise TypeError("Contents are made by empty_contents")

    def __dealloc__(self):
        fa_free_cache(self.c)

    @property
    def lengths(self):
        return copy_of_integers(self.c.lengths, self.c.batch)

    @property
    def format(self):
        """(kv_heads, head_dim, value_dim, dtype, window), where a window of 0 is none."""
        cdef fa_cache_format *f = &self.c.format
        return f.kv_heads, f.features, f.value_features, self.type_name(), f.window

    @property
    def nbytes(self):
        cdef const fa_page_list *pages
        cdef int64_t b, i
        cdef set tables = set(), floats = set(), coded = set()
        for b in range(self.c.batch):
            pages = &self.c.lists[b]
            if <uintptr_t>pages.entries not in tables:
                tables.add(<uintptr_t>pages.entries)
                for i in range(pages.count):
                    (coded if pages.first + i < pages.quantized_end else floats).add(pages.entries[i])
        cdef fa_cache_format *f = &self.c.format
        return f.kv_heads * (len(floats) * fa_head_bytes(f, False) + len(coded) * fa_head_bytes(f, f.quantization != FA_UNQUANTIZED))

    cdef str type_name(self):
        wanted = (<int>self.c.format.type, <int>self.c.format.quantization)
        return [name for name, codes in CACHE_TYPES.items() if codes == wanted][0]

    cdef int64_t count_tokens(self, str name, Array a, int64_t features, Form form, n) except -1:
        """Check the shape of new keys or values. A batch of one may leave out its batch axis."""
        cdef int64_t heads = self.c.format.kv_heads, tokens = a.size(2 if form == HLD else 3)
        cdef bint fits = a.ndim == 3 if form == PACKED else a.ndim in (3, 4) and a.size(4) == self.c.batch
        if fits and a.size(1) == features and a.size(3 if form == HLD else 2) == heads:
            if n is None or n == tokens:
                return tokens
        shown = n if n is not None else tokens if a.ndim > 2 else "n"
        wanted = [heads, shown, features] if form == HLD else [shown, heads, features]
        if form != PACKED:
            wanted.insert(0, self.c.batch)
        raise ValueError(
            f"{name} has shape {a.shape}, but must be ({', '.join(map(str, wanted))})"
            + (": (lengths.sum(), kv_heads, features)" if form == PACKED else "")
        )

    cpdef Contents append(self, k, v, lengths, layout):
        cdef fa_cache_format *f = &self.c.format
        cdef Form form = cache_form(layout)
        cdef Array keys = operand("k", k), values = operand("v", v), counts
        cdef fa_tokens t
        memset(&t, 0, sizeof(t))
        total = None
        if lengths is not None:
            counts = one_for_each(lengths, self.c.batch)
            t.counts = <const int64_t *>counts.data
        if form == PACKED:
            if lengths is None:
                raise ValueError("lengths is required with layout='packed': pass each sequence's number of tokens")
            if keys.ndim != 3:
                raise ValueError(
                    f"k has shape {keys.shape}, but must be (lengths.sum(), kv_heads, features) with layout='packed'"
                )
            _arrays.check_range("lengths", counts.owner, keys.size(3))
            total = sum(counts.owner.tolist())
        cdef int64_t n = self.count_tokens("k", keys, f.features, form, total)
        self.count_tokens("v", values, f.value_features, form, n)
        if form != PACKED and lengths is not None:
            _arrays.check_range("lengths", counts.owner, n)

        t.packed = form == PACKED
        t.count = counts.owner.max(initial=0) if t.packed else n
        place_tokens(&t.k, keys, form)
        place_tokens(&t.v, values, form)
        prepare_runner(&t.runner, None, self.is_large(n, 1 if t.packed else self.c.batch))
        cdef fa_cache *grown = NULL
        with nogil:
            status = fa_append_tokens(self.c, &t, &grown)
        if status == FA_OVERFLOW:
            raise self.refusal("k" if t.refused_keys else "v")
        if status != FA_NO_MEMORY:
            check(status)
        return contents_of(grown)

    cdef bint is_large(self, int64_t tokens, int64_t batch) noexcept:
        cdef fa_cache_format *f = &self.c.format
        cdef int64_t elements = f.kv_heads * (f.features + f.value_features)
        if multiply_overflows(elements, tokens, &elements) or multiply_overflows(elements, batch, &elements):
            return True
        return elements >= THREADED_ELEMENTS

    cdef object refusal(self, str name):
        if self.c.format.quantization == FA_UNQUANTIZED:
            return ValueError(
                f"{name} holds a finite value that is too large for a {self.type_name()} cache: use a wider dtype"
            )
        return ValueError(
            f"{name} holds a value that is not finite, or is 2**126 or more in size, "
            f"which an {self.type_name()} cache cannot store: use a float dtype"
        )

    cdef Contents truncate(self, lengths):
        cdef Array given = one_for_each(lengths, self.c.batch)
        cdef const int64_t *ends = <const int64_t *>given.data
        cdef int64_t b
        for b in range(self.c.batch):
            if not 0 <= ends[b] <= self.c.lengths[b]:
                raise ValueError(f"lengths is {given.owner}, but must be from 0 to the current {self.lengths}")
            if ends[b] and fa_first_needed(&self.c.format, ends[b]) < self.freed(b):
                raise ValueError(
                    f"lengths holds {ends[b]} for sequence {b}, but sliding_window has freed its first "
                    f"{self.freed(b)} tokens: it can be cut to 0, or to {self.freed(b) + self.c.format.window - 1} or more"
                )
        return contents_of(fa_truncate_cache(self.c, ends))

    cdef Contents reorder(self, indices):
        cdef Array given = from_numpy("indices", integers("indices", indices), FA_INT64)
        cdef int64_t *picked = <int64_t *>given.data
        cdef int64_t i, batch = self.c.batch
        if given.ndim != 1:
            raise ValueError(f"indices has shape {given.shape}, but must be a sequence of indices")
        for i in range(given.sizes[0]):
            if not -batch <= picked[i] < batch:
                raise ValueError(f"indices holds {picked[i]}, but there are only {batch} to pick from")
            picked[i] += batch if picked[i] < 0 else 0
        return contents_of(fa_gather_cache(self.c, picked, given.sizes[0]))

    cdef Contents copy(self):
        return contents_of(fa_gather_cache(self.c, NULL, self.c.batch))

    def read(self):
        cdef fa_cache_format *f = &self.c.format
        cdef tuple rows = (self.c.batch, f.kv_heads, self.c.longest)
        cdef Array k = allocate((*rows, f.features), f.type, True)
        cdef Array v = allocate((*rows, f.value_features), f.type, True)
        cdef fa_tokens t
        memset(&t, 0, sizeof(t))
        place_tokens(&t.k, k, HLD)
        place_tokens(&t.v, v, HLD)
        prepare_runner(&t.runner, None, self.is_large(self.c.longest, self.c.batch))
        with nogil:
            status = fa_read_tokens(self.c, &t)
        check(status)
        return k.owner, v.owner
