"""Takes a KVCache's contents apart for a pickle, and puts them together.

_cache_pickle.py has the format. Everything that a kernel will trust is checked here.
"""

cimport cython
from libc.stdint cimport int64_t, uintptr_t

from .arrays cimport Array, read
from .c_api cimport (
    FA_PAGE_TOKENS, FA_UNQUANTIZED, fa_cache, fa_cache_format, fa_drop_page, fa_first_needed, fa_give_table,
    fa_hold_page, fa_load_page, fa_new_cache, fa_page_list, fa_save_page, fa_saved_bytes, fa_set_length,
)
from .cache cimport Contents, contents_of, copy_of_integers

import numpy as np

cdef object ndarray = np.ndarray, np_empty = np.empty, BYTE = np.dtype(np.uint8)


@cython.final
@cython.no_gc
cdef class Page:
    """A hold on a page, which keeps its first `tokens` as they are."""

    cdef char *data
    cdef fa_cache_format format
    cdef readonly bint coded
    cdef readonly int tokens

    def __init__(self):
        raise TypeError("a Page comes from pages_of or load_page")

    def __dealloc__(self):
        if self.data:
            fa_drop_page(self.data)

    @property
    def address(self):
        return <uintptr_t>self.data

    def save(self):
        saved = np_empty(fa_saved_bytes(&self.format, self.coded, self.tokens), BYTE)
        fa_save_page(&self.format, self.coded, self.tokens, self.data, read("the page", saved).data)
        return saved


def last_append(Contents contents not None):
    """Return its number of tokens, or -1 after `truncate`, and where it began in each sequence."""
    return contents.c.appended, copy_of_integers(contents.c.starts, contents.c.batch)


def pages_of(Contents contents not None):
    """Return a list of Page for each sequence. Those that share a page get the same object."""
    cdef const fa_page_list *pages
    cdef Page page
    cdef int64_t b, i
    cdef dict known = {}
    cdef list sequences = []
    for b in range(contents.c.batch):
        pages = &contents.c.lists[b]
        sequences.append([])
        for i in range(pages.count):
            page = known.get(pages.entries[i])
            if page is None:
                known[pages.entries[i]] = page = Page.__new__(Page)
                page.format, page.coded = contents.c.format, pages.first + i < pages.quantized_end
                page.data = <char *><uintptr_t>pages.entries[i]
                fa_hold_page(page.data)
            page.tokens = max(page.tokens, tokens_in(contents.c.lengths[b], pages.first + i))
            sequences[b].append(page)
    return sequences


cdef int tokens_in(int64_t length, int64_t page_number) noexcept:
    return min(length - page_number * FA_PAGE_TOKENS, <int64_t>FA_PAGE_TOKENS)


def load_page(Contents like not None, bint coded, int64_t tokens, saved):
    """Copy what `Page.save` returned, for a cache of the same format as `like`."""
    cdef fa_cache_format *f = &like.c.format
    if not 0 < tokens <= FA_PAGE_TOKENS or (coded and f.quantization == FA_UNQUANTIZED):
        raise ValueError("a page is of a kind that this cache cannot have")
    if type(saved) is not ndarray or saved.dtype != BYTE or not saved.flags.c_contiguous:
        raise ValueError("a page is not an array of bytes")
    cdef Array a = read("a page", saved)
    if not a.has_shape((fa_saved_bytes(f, coded, tokens),)):
        raise ValueError(f"a page has shape {a.shape}, but must have {fa_saved_bytes(f, coded, tokens)} bytes")
    cdef Page page = Page.__new__(Page)
    page.format, page.coded, page.tokens = f[0], coded, tokens
    page.data = fa_load_page(f, coded, tokens, a.data)
    if not page.data:
        raise MemoryError("cannot allocate the cache's pages")
    return page


cdef bint same_pages(const fa_cache_format *a, const fa_cache_format *b) noexcept:
    return (
        a.kv_heads == b.kv_heads and a.features == b.features and a.value_features == b.value_features
        and a.type == b.type and a.quantization == b.quantization
    )


cdef int fill_sequence(fa_cache *c, int64_t b, int64_t start, int64_t length, tuple pages) except -1:
    """The pages are the sequence's last ones."""
    if not 0 <= start <= length < <int64_t>1 << 62 or length - start > max(c.appended, 0):
        raise ValueError(f"sequence {b} has {length} tokens, of which the last append began at {start}")
    cdef fa_page_list listed
    cdef Page page
    listed.count = len(pages)
    listed.first = listed.quantized_end = (length + FA_PAGE_TOKENS - 1) // FA_PAGE_TOKENS - listed.count
    if not 0 <= listed.first <= fa_first_needed(&c.format, start) // FA_PAGE_TOKENS:
        raise ValueError(f"sequence {b} has {listed.count} pages for {length} tokens")
    cdef int64_t i
    for i in range(listed.count):
        page = <Page?>pages[i]
        if page is None or not page.data or not same_pages(&page.format, &c.format):
            raise ValueError(f"sequence {b} has a page of another cache")
        if page.tokens < tokens_in(length, listed.first + i):
            raise ValueError(f"sequence {b} has a page with too few tokens")
        if page.coded and listed.quantized_end != listed.first + i:
            raise ValueError(f"sequence {b} has an integer page after a float one")
        listed.quantized_end += page.coded
    cdef int64_t *entries = fa_give_table(c, b, listed)
    if entries == NULL:
        raise MemoryError("cannot allocate the cache's pages")
    for i in range(listed.count):
        page = pages[i]
        fa_hold_page(page.data)
        entries[i] = <int64_t><uintptr_t>page.data
    fa_set_length(c, b, start, length)


def assemble(Contents like not None, int64_t appended, tuple sequences not None):
    """Return Contents in the format of `like`, from each sequence's (start, length, pages)."""
    if appended < -1:
        raise ValueError(f"the last append has {appended} tokens")
    cdef Contents contents = contents_of(fa_new_cache(&like.c.format, len(sequences)))
    contents.c.appended = appended
    for b, (start, length, pages) in enumerate(sequences):
        fill_sequence(contents.c, b, start, length, tuple(pages))
    return contents
