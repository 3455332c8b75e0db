// The sizes of a KVCache's pages, and of the work on them.
#ifndef FASTATTN_TUNING_CACHE_H
#define FASTATTN_TUNING_CACHE_H

enum {
    // Tokens in a page. Fewer would spend more on the scales of quantized keys, and more would
    // waste
    // more in each sequence's last page. Pickles depend on it.
    FA_PAGE_TOKENS = 64,

    // A page is quantized once this many tokens follow it, so that cutting off as many rejected
    // drafts
    // never reopens it. With more, a third page would be float, and int8 would pass 0.30 of
    // float32's bytes at 4,096 tokens.
    FA_FLOAT_TOKENS = 64,

    // An append allocates and fills this many pages at a time, and looks for Ctrl-C in between.
    FA_WAVE_PAGES = 256,

    // Full pages of one wave come from one mapping of huge pages if they fill this many bytes,
    // which saves page faults now and TLB misses in every later step.
    FA_HUGE_WAVE_BYTES = 4 << 20,

    // Each page in such a mapping is rounded up to whole pages of the operating system. It must
    // span this many of them, or that would waste too much.
    FA_HUGE_LEAST_OS_PAGES = 8,

    // An append that writes this many bytes first asks whether the machine could hold them.
    FA_LARGE_APPEND_BYTES = 64 << 20,

    // Copying this many elements pays for waking one more thread.
    FA_COPY_ELEMENTS_PER_THREAD = 1 << 16,
};

#endif
