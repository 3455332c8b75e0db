// Pages as pickles hold them.
#include <string.h>

#include "cache/cache.h"
#include "cache/page.h"
#include "cache/quantization.h"

ptrdiff_t fa_saved_bytes(const fa_cache_format *f, bool quantized, int tokens) {
    ptrdiff_t head = fa_head_bytes(f, quantized);
    return f->kv_heads * (quantized ? head : head / FA_PAGE_TOKENS * tokens);
}

// Copies the first `tokens` of a float page between layouts with room for different numbers.
static void copy_tokens(const fa_cache_format *f, int tokens, char *to, int to_room,
                        const char *from, int from_room) {
    ptrdiff_t size = fa_type_size(f->type);
    for (int64_t head = 0; head < f->kv_heads; head++) {
        memcpy(to, from, (size_t)(tokens * size * f->features));
        to += to_room * size * f->features;
        from += from_room * size * f->features;
        memcpy(to, from, (size_t)(tokens * size * f->value_features));
        to += to_room * size * f->value_features;
        from += from_room * size * f->value_features;
    }
}

static void erase_code(fa_quantization quantization, char *head, const fa_quantized_matrix *m,
                       int group, int column) {
    char *at = head + m->words +
               4 * ((ptrdiff_t)(group / fa_word_depth(quantization)) * m->columns + column);
    uint32_t word;
    memcpy(&word, at, sizeof word);
    word &=
        ~(((UINT32_C(1) << fa_code_bits(quantization)) - 1) << fa_code_shift(quantization, group));
    memcpy(at, &word, sizeof word);
}

static void erase_token(const fa_cache_format *f, char *head, int token) {
    fa_quantized_matrix keys = fa_quantized_keys(f->quantization, f->features);
    fa_quantized_matrix values =
        fa_quantized_values(f->quantization, f->features, f->value_features);
    for (int c = 0; c < f->features; c++) erase_code(f->quantization, head, &keys, c, token);
    for (int c = 0; c < f->value_features; c++)
        erase_code(f->quantization, head, &values, token, c);
    ptrdiff_t size = fa_type_size(FA_BFLOAT16);
    memset(head + values.centres + token * size, 0, (size_t)size);
    memset(head + values.steps + token * size, 0, (size_t)size);
}

void fa_save_page(const fa_cache_format *f, bool quantized, int tokens, const char *page,
                  char *to) {
    FA_ASSERT(0 < tokens && tokens <= FA_PAGE_TOKENS);
    if (!quantized) {
        copy_tokens(f, tokens, to, tokens, page, FA_PAGE_TOKENS);
        return;
    }
    memcpy(to, page, (size_t)fa_saved_bytes(f, true, tokens));
    for (int64_t head = 0; head < f->kv_heads; head++)
        for (int token = tokens; token < FA_PAGE_TOKENS; token++)
            erase_token(f, to + head * fa_head_bytes(f, true), token);
}

char *fa_load_page(const fa_cache_format *f, bool quantized, int tokens, const char *from) {
    FA_ASSERT(0 < tokens && tokens <= FA_PAGE_TOKENS);
    size_t bytes = (size_t)fa_saved_bytes(f, quantized, FA_PAGE_TOKENS);
    char *page = fa_new_page(bytes, tokens);
    if (!page) return NULL;
    if (quantized)
        memcpy(page, from, bytes);
    else
        copy_tokens(f, tokens, page, FA_PAGE_TOKENS, from, tokens);
    return page;
}
