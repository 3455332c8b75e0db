// A KVCache's pages and formats: random changes to caches that share pages, against plain arrays.
#include "cache/cache.h"

#include <math.h>
#include <string.h>

#include "harness.h"

enum { SEQUENCES = 2, MOST_TOKENS = 330, STEPS = 6 };
// Only one scenario in this many is repeated for each of its allocations, which takes long.
enum { FAILURES_EVERY = 16 };

// What the test knows of a cache. Its arrays are dense, in the type of the float pages.
typedef struct {
    fa_cache *cache;
    fa_array k, v;
} model;

typedef struct {
    fa_runner runner;
    fa_cache_format format;
    uint64_t seed;
    fa_array k, v;  // each append takes its tokens from these
    fa_array q, out;
    int64_t heads, queries;
    model models[2];
    fa_array read_k, read_v;
    char *saved;  // room for a saved page
} scenario;

static const fa_batch BATCH = {1, {SEQUENCES}};

static shape tokens_shape(const scenario *s, int columns) {
    return (shape){BATCH, s->format.kv_heads, MOST_TOKENS, columns};
}

static size_t dense_bytes(const scenario *s, int columns) {
    return size_of(s->format.type) *
           (size_t)(SEQUENCES * s->format.kv_heads * MOST_TOKENS * columns);
}

static char *at(const fa_array *array, int64_t b, int64_t head, int64_t token, int64_t column) {
    return element(array, &BATCH, b, head, token, column);
}

#define EACH_HELD(cache, columns)                                                               \
    for (int64_t b = 0; b < SEQUENCES; b++)                                                     \
        for (int64_t h = 0; h < (cache)->format.kv_heads; h++)                                  \
            for (int64_t t = (cache)->lists[b].first * FA_PAGE_TOKENS; t < (cache)->lengths[b]; \
                 t++)                                                                           \
                for (int64_t c = 0; c < (columns); c++)

// From then on the model holds what was read, so that roundings do not add up.
static void compare(const fa_cache *cache, const fa_array *got, fa_array *want, int columns,
                    double allowed) {
    EACH_HELD(cache, columns) {
        double x = get(got->type, at(got, b, h, t, c));
        double y = get(want->type, at(want, b, h, t, c));
        if (!(fabs(x - y) <= allowed)) fail("token %d holds %g, not %g", (int)t, x, y);
        put(want->type, at(want, b, h, t, c), x);
    }
}

static void replace(model *m, fa_cache *cache) {
    fa_free_cache(m->cache);
    m->cache = cache;
}

static fa_status check_tokens(scenario *s, model *m, bool may_round) {
    fa_tokens read = {.runner = s->runner, .k = s->read_k, .v = s->read_v};
    fa_status status = fa_read_tokens(m->cache, &read);
    if (status != FA_OK) {
        if (may_round) replace(m, NULL);  // the model can no longer follow it
        return status;
    }
    // Half a step, for numbers from -1 to 1.
    double step = s->format.quantization == FA_QUANTIZED_INT8 ? 1.02 / 255 : 1.02 / 15;
    double allowed = s->format.quantization && may_round ? step : 0;
    compare(m->cache, &s->read_k, &m->k, s->format.features, allowed);
    compare(m->cache, &s->read_v, &m->v, s->format.value_features, allowed);
    return FA_OK;
}

static void add_to_model(const fa_cache *cache, fa_array *to, const fa_array *from, int columns) {
    EACH_HELD(cache, columns) {
        if (t < cache->starts[b]) continue;
        double x = get(from->type, at(from, b, h, t - cache->starts[b], c));
        put(to->type, at(to, b, h, t, c), round_to(to->type, x));
    }
}

static fa_status append(scenario *s, model *m) {
    int64_t counts[SEQUENCES];
    for (int b = 0; b < SEQUENCES; b++) {
        int64_t room = MOST_TOKENS - m->cache->lengths[b];
        counts[b] = between(0, one_in(2) && room > 3 ? 3 : room);
    }
    fa_tokens tokens = {s->runner, s->k, s->v, MOST_TOKENS, counts, false, false};
    fa_cache *grown;
    fa_status status = fa_append_tokens(m->cache, &tokens, &grown);
    if (status != FA_OK) return status;
    replace(m, grown);
    add_to_model(grown, &m->k, &s->k, s->format.features);
    add_to_model(grown, &m->v, &s->v, s->format.value_features);
    return check_tokens(s, m, true);
}

static fa_status cut(scenario *s, model *m) {
    int64_t lengths[SEQUENCES];
    for (int b = 0; b < SEQUENCES; b++) {
        int64_t freed = m->cache->lists[b].first * FA_PAGE_TOKENS;
        lengths[b] = between(0, m->cache->lengths[b]);
        if (fa_first_needed(&s->format, lengths[b]) < freed) lengths[b] = m->cache->starts[b];
    }
    fa_cache *cache = fa_truncate_cache(m->cache, lengths);
    if (!cache) return FA_NO_MEMORY;
    replace(m, cache);
    return FA_OK;
}

static fa_status gather(scenario *s, model *to, const model *from) {
    int64_t indices[SEQUENCES] = {between(0, 1), between(0, 1)};
    fa_cache *cache = fa_gather_cache(from->cache, indices, SEQUENCES);
    if (!cache) return FA_NO_MEMORY;
    replace(to, cache);
    for (int b = 0; b < SEQUENCES; b++) {
        memcpy(at(&to->k, b, 0, 0, 0), at(&from->k, indices[b], 0, 0, 0),
               dense_bytes(s, s->format.features) / SEQUENCES);
        memcpy(at(&to->v, b, 0, 0, 0), at(&from->v, indices[b], 0, 0, 0),
               dense_bytes(s, s->format.value_features) / SEQUENCES);
    }
    return FA_OK;
}

// Gives sequence 0 pages of its own, through their saved form.
static fa_status reload(scenario *s, model *m) {
    const fa_cache *old = m->cache;
    const fa_page_list *list = &old->lists[0];
    fa_cache *cache = fa_new_cache(&s->format, SEQUENCES);
    int64_t *entries = cache ? fa_give_table(cache, 0, *list) : NULL;
    bool complete = entries;
    for (int64_t i = 0; complete && i < list->count; i++) {
        bool quantized = list->first + i < list->quantized_end;
        int64_t left = old->lengths[0] - (list->first + i) * FA_PAGE_TOKENS;
        int tokens = left < FA_PAGE_TOKENS ? (int)left : FA_PAGE_TOKENS;
        fa_save_page(&s->format, quantized, tokens, fa_page_at(list, list->first + i), s->saved);
        entries[i] = (int64_t)(uintptr_t)fa_load_page(&s->format, quantized, tokens, s->saved);
        complete = entries[i];
    }
    if (!complete) {
        fa_free_cache(cache);
        return FA_NO_MEMORY;
    }
    fa_share_table(cache, 1, old->lists[1]);
    for (int b = 0; b < SEQUENCES; b++) fa_set_length(cache, b, old->starts[b], old->lengths[b]);
    replace(m, cache);
    return FA_OK;
}

static void check_row(const scenario *s, const model *m, const fa_problem *p, int64_t b,
                      int64_t head, int64_t query) {
    const fa_cache_format *f = &s->format;
    int64_t kv_head = head / (s->heads / f->kv_heads);
    int64_t first = fa_first_needed(f, m->cache->starts[b] + query);
    double weights[MOST_TOKENS];
    double sum = 0;
    for (int64_t t = first; t < m->cache->lengths[b]; t++) {
        double score = 0;
        for (int c = 0; c < f->features; c++)
            score += get(s->q.type, at(&s->q, b, head, query, c)) *
                     get(f->type, at(&m->k, b, kv_head, t, c));
        sum += weights[t] = exp(score * p->scale);
    }
    double allowed = f->quantization == FA_QUANTIZED_INT4 ? 2e-2 : f->quantization ? 1e-4 : 1e-5;
    for (int c = 0; c < f->value_features; c++) {
        double want = 0;
        for (int64_t t = first; t < m->cache->lengths[b]; t++)
            want += weights[t] / sum * get(f->type, at(&m->v, b, kv_head, t, c));
        double got = get(s->out.type, at(&s->out, b, head, query, c));
        if (!(fabs(got - want) <= allowed)) fail("attention gives %g, not %g", got, want);
    }
}

static fa_status attend(const scenario *s, const model *m) {
    const fa_cache_format *f = &s->format;
    fa_problem p = {.runner = s->runner, .arithmetic = s->out.type, .batch = BATCH};
    p.heads = s->heads;
    p.kv_heads = f->kv_heads;
    p.queries = s->queries;
    p.keys = m->cache->longest;
    p.features = f->features;
    p.value_features = f->value_features;
    p.scale = fa_default_scale(f->features);
    p.q = s->q;
    p.out = s->out;
    p.has_left = f->window;
    p.left = f->window - 1;
    p.offsets = (fa_array){(char *)m->cache->starts, FA_INT64, .batch = {sizeof(int64_t)}};
    p.kv_lengths = (fa_array){(char *)m->cache->lengths, FA_INT64, .batch = {sizeof(int64_t)}};
    ptrdiff_t size = (ptrdiff_t)size_of(f->type);
    ptrdiff_t head = fa_head_bytes(f, false);
    p.k = (fa_array){s->q.data, f->type, head, size * f->features, size, {0}};
    p.v = (fa_array){s->q.data, f->type, head, size * f->value_features, size, {0}};
    p.paging = fa_paging_of(m->cache);
    fa_status status = fa_forward(&p);
    for (int64_t b = 0; status == FA_OK && b < SEQUENCES; b++) {
        check_row(s, m, &p, b, 0, 0);
        check_row(s, m, &p, b, s->heads - 1, s->queries - 1);
    }
    return status;
}

// A scenario begins with a prompt and a fork of it.
static fa_status take_step(scenario *s, int step) {
    int which = step < 2 ? step : (int)between(0, 1);
    int64_t kind = step < 2 ? step : between(0, 4);
    model *m = &s->models[which];
    if (kind == 1) return gather(s, m, &s->models[!which]);
    if (kind == 2) return cut(s, m);
    return kind == 3 ? reload(s, m) : append(s, m);
}

// The harness calls this again and again, with each allocation failing in turn.
static fa_status run_scenario(const void *problem) {
    scenario *s = (scenario *)problem;
    seed_random(s->seed);
    for (int i = 0; i < 2; i++) s->models[i].cache = fa_new_cache(&s->format, SEQUENCES);
    fa_status status = s->models[0].cache && s->models[1].cache ? FA_OK : FA_NO_MEMORY;
    for (int step = 0; step < STEPS && status == FA_OK; step++) status = take_step(s, step);

    // No change, made or failed, may have touched the pages of the other cache or the old state.
    for (int i = 0; i < 2; i++) {
        fa_status read = s->models[i].cache ? check_tokens(s, &s->models[i], false) : FA_OK;
        if (status == FA_OK) status = read;
    }
    if (status == FA_OK) status = attend(s, &s->models[between(0, 1)]);
    for (int i = 0; i < 2; i++) replace(&s->models[i], NULL);
    return status;
}

void test_cache(fa_type arithmetic) {
    scenario s = {.queries = one_in(4) ? between(5, 30) : between(1, 2)};
    fa_cache_format *f = &s.format;
    f->kv_heads = between(1, 2);
    f->features = (int)between(1, one_in(8) ? 140 : 20);
    f->value_features = (int)between(1, one_in(8) ? 70 : 20);
    f->window = one_in(3) ? between(1, 150) : 0;
    f->quantization = one_in(2)   ? FA_UNQUANTIZED
                      : one_in(2) ? FA_QUANTIZED_INT8
                                  : FA_QUANTIZED_INT4;
    s.heads = f->kv_heads * between(1, 5);

    // A float64 cache is written by the float64 kernels, and any other from narrow types by the
    // float32 ones. The build may hold only one of the two.
    if (arithmetic == FA_FLOAT64) f->quantization = FA_UNQUANTIZED;
    fa_type given = any_float_type();
    f->type = arithmetic == FA_FLOAT64 || f->quantization ? arithmetic : any_float_type();
    if (arithmetic == FA_FLOAT32 && f->type == FA_FLOAT64) f->type = FA_FLOAT32;
    if (arithmetic == FA_FLOAT32 && given == FA_FLOAT64 && !f->quantization) given = FA_FLOAT32;

    shape keys = tokens_shape(&s, f->features);
    shape values = tokens_shape(&s, f->value_features);
    shape queries = {BATCH, s.heads, s.queries, f->features};
    s.k = new_array(given, keys);
    s.v = new_array(given, values);
    s.q = new_array(arithmetic, queries);
    fill(&s.k, keys, -1, 1);
    fill(&s.v, values, -1, 1);
    fill(&s.q, queries, -2, 2);
    s.out = new_array(arithmetic, (shape){BATCH, s.heads, s.queries, f->value_features});
    s.read_k = new_dense_array(f->type, keys);
    s.read_v = new_dense_array(f->type, values);
    for (int i = 0; i < 2; i++) {
        s.models[i].k = new_dense_array(f->type, keys);
        s.models[i].v = new_dense_array(f->type, values);
    }
    ptrdiff_t quantized = f->quantization ? fa_saved_bytes(f, true, FA_PAGE_TOKENS) : 0;
    s.saved = test_memory((size_t)(fa_saved_bytes(f, false, FA_PAGE_TOKENS) + quantized));
    s.seed = random_bits();
    s.runner.threads = (int)between(1, 3);
    if (one_in(FAILURES_EVERY))
        run_and_check(run_scenario, &s, &s.runner);
    else
        run_once(run_scenario, &s, FA_OK);
}
