// Random attention problems, with the combinations of options that the Python API can ask for.
#include <math.h>
#include <string.h>

#include "harness.h"

// In multiply-adds: enough for several threads, and little enough for an emulator.
static const int64_t MOST_WORK[] = {
    [ANY_PROBLEM] = 5000000, [TILED_PROBLEM] = 2000000, [BFLOAT16_PROBLEM] = 1000000};

static int64_t feature_count(void) {
    return one_in(12) ? between(129, 300) : one_in(2) ? between(1, 70) : 8 * between(1, 12);
}

static void choose_sizes(fa_problem *p, bool additive, problem_style style) {
    p->batch.axes = (int)between(0, 2);
    for (int axis = 0; axis < p->batch.axes; axis++) p->batch.sizes[axis] = between(1, 3);
    p->kv_heads = additive ? 1 : between(1, 3);
    p->heads = p->kv_heads * (additive || one_in(2) ? 1 : between(2, 5));
    p->features = feature_count();
    p->value_features = one_in(2) ? p->features : feature_count();
    static const int64_t ranges[][4] = {
        {1, 20, 0, 40},        // edges everywhere
        {1, 4, 1, 300},        // decode
        {1, 3, 500, 3000},     // decode, with KV splits
        {17, 70, 1600, 4500},  // prefill, likewise
        {10, 150, 10, 300},    // a few tiles
        {100, 700, 100, 500},  // several work items
    };
    const int64_t *range = ranges[between(0, sizeof ranges / sizeof *ranges - 1)];
    p->queries = between(range[0], range[1]);
    p->keys = between(range[2], range[3]);
    if (style == BFLOAT16_PROBLEM) {
        p->queries = one_in(5) ? between(4, 20) : between(17, 100);
        p->keys = 1 + any_edge(one_in(8) ? 2500 : 400);
    }
    if (style == TILED_PROBLEM) {
        p->features = between(1, 20);
        p->value_features = between(1, 20);
        p->queries = 1 + any_edge(one_in(4) ? 20 : 200);
        p->keys = 130 + any_edge(one_in(8) ? 2000 : 500);
    }

    while (entries_of(&p->batch) * p->heads * p->queries * p->keys *
               (p->features * (additive ? 8 : 1) + p->value_features + 12) >
           MOST_WORK[style]) {
        int64_t choice = between(0, 9);
        int64_t *last = &p->batch.sizes[p->batch.axes ? p->batch.axes - 1 : 0];
        if (choice < 2 && *last > 1) --*last;
        if (choice == 2 && p->batch.axes) p->batch.axes--;
        if (choice == 3 && p->heads > p->kv_heads) p->heads -= p->kv_heads;
        if (choice == 4 && p->kv_heads > 1) {
            p->heads -= p->heads / p->kv_heads;
            p->kv_heads--;
        }
        if (choice == 5 || choice == 6) p->features = (p->features + 1) / 2;
        if (choice == 7 || choice == 8) p->value_features = (p->value_features + 1) / 2;
        if (choice == 9) p->queries -= p->queries / 4;
    }
}

// Some sequences come out empty.
static const int64_t *cut(int64_t tokens, int64_t sequences) {
    int64_t *starts = test_memory((size_t)(sequences + 1) * sizeof *starts);
    for (int64_t i = 1; i < sequences; i++)
        starts[i] = starts[i - 1] + (one_in(5) ? 0 : any_edge(tokens - starts[i - 1]));
    starts[sequences] = tokens;
    return starts;
}

// The shape of an array with a row for each token. Packed arrays have no batch axis.
static shape by_token(const fa_problem *p, int64_t heads, int64_t tokens, int64_t columns) {
    shape s = {p->batch, heads, tokens, columns};
    if (p->query_starts) s.batch.sizes[0] = 1;
    return s;
}

static shape broadcast(shape s, int batch_odds, int other_odds) {
    for (int axis = 0; axis < s.batch.axes; axis++)
        if (one_in(batch_odds)) s.batch.sizes[axis] = 1;
    if (other_odds && one_in(other_odds)) s.heads = 1;
    if (other_odds && one_in(other_odds)) s.rows = 1;
    if (other_odds && one_in(5 * other_odds)) s.columns = 1;
    return s;
}

// The shape that an input was made with.
static shape shape_of(const fa_array *array, shape s) {
    for (int axis = 0; axis < s.batch.axes; axis++)
        if (!array->batch[axis]) s.batch.sizes[axis] = 1;
    if (!array->head && s.heads) s.heads = 1;
    if (!array->row && s.rows) s.rows = 1;
    if (!array->column && s.columns) s.columns = 1;
    return s;
}

static fa_array random_array(fa_type type, shape s, double low, double high) {
    fa_array array = new_array(type, s);
    fill(&array, s, low, high);
    return array;
}

static fa_array random_mask(shape s) { return with_pattern(random_array(FA_BOOL, s, 1, 1), s, 0); }

// An integer for each batch entry: `origin`, plus an edge.
static fa_array edges(const fa_problem *p, int64_t origin, int64_t limit) {
    shape s = broadcast((shape){p->batch, 1, 1, 1}, 3, 0);
    fa_array array = new_array(FA_INT64, s);
    EACH_ELEMENT(s)
    put(FA_INT64, element(&array, &s.batch, entry, 0, 0, 0), (double)(origin + any_edge(limit)));
    return array;
}

// Many masks together leave few keys, so a pattern is also drawn alone, in one of its three forms.
static void choose_one_pattern(fa_problem *p) {
    shape s = broadcast((shape){p->batch, p->heads, p->queries, p->keys}, 2, 12);
    int64_t form = between(0, 2);
    if (form == 0) p->masks[0] = random_mask(s);
    if (form == 1) p->bias = with_pattern(random_array(any_float_type(), s, -3, 3), s, -INFINITY);
    if (form == 2) add_random_mask(p, s);
}

static void choose_visibility(fa_problem *p, bool tiled) {
    if ((p->has_left = one_in(tiled ? 8 : 4))) p->left = one_in(8) ? INT64_MAX : any_edge(p->keys);
    if ((p->has_right = one_in(tiled ? 3 : 2)) && one_in(3))
        p->right = one_in(8) ? INT64_MAX : any_edge(p->keys);
    int64_t early = one_in(2) ? p->queries / 2 : 0;
    if (one_in(4)) p->offsets = edges(p, -early, p->keys + early);
    if (p->query_starts) return;

    shape scores = {p->batch, p->heads, p->queries, p->keys};
    int odds = tiled ? 6 : 3;  // that an axis is broadcast
    if (one_in(4)) p->kv_lengths = edges(p, 0, p->keys);
    if (one_in(tiled ? 2 : 4)) p->masks[0] = random_mask(broadcast(scores, 2, odds));
    if (one_in(5)) p->masks[1] = random_mask(broadcast((shape){p->batch, 1, 1, p->keys}, 3, 0));
    if (one_in(3)) {
        shape s = broadcast(scores, 2, odds);
        double size = one_in(4) ? 0 : 3;  // a bias of zeros and holes is a mask
        p->bias = random_array(any_float_type(), s, -size, size);
        if (one_in(2)) with_pattern(p->bias, s, -1e4);
        if (one_in(2)) with_pattern(p->bias, s, -INFINITY);
    } else if (one_in(2)) {
        shape first = broadcast(scores, 2, odds);
        add_random_bias(p, first, broadcast(scores, 2, odds));
    }
    if (one_in(3)) add_random_mask(p, broadcast(scores, 2, odds + 2));
    // As in Python, a guess at the positions is refused.
    if (p->kv_lengths.data && p->queries > 1 && !p->offsets.data) p->offsets = edges(p, 0, p->keys);
}

// Keys and values that no query sees become NaN or infinite.
static void poison_hidden_keys(fa_problem *p) {
    for (int axis = 0; !p->query_starts && axis < p->batch.axes; axis++)
        if (p->batch.sizes[axis] > 1 && !(p->k.batch[axis] && p->v.batch[axis])) return;
    int64_t group = p->heads / p->kv_heads;
    for (int64_t unit = 0; unit < entries_of(&p->batch) * p->kv_heads; unit++) {
        sequence s = sequence_of(p, unit / p->kv_heads);
        for (int64_t key = 0, kv_head = unit % p->kv_heads; key < s.keys; key++) {
            bool seen = false;
            for (int64_t row = 0; row < s.queries * group && !seen; row++)
                seen = is_visible(p, &s, kv_head * group + row % group, row / group, key);
            for (int i = 0; i < 2 && !seen; i++) {
                const fa_array *array = i ? &p->v : &p->k;
                int64_t column = between(0, (i ? p->value_features : p->features) - 1);
                char *at = element(array, &p->batch, s.entry, kv_head, s.first_key + key, column);
                put(array->type, at, one_in(2) ? NAN : INFINITY);
            }
        }
    }
}

static fa_type operand_type(fa_type arithmetic) {
    fa_type type = any_float_type();
    return type == FA_FLOAT64 || one_in(4) ? arithmetic : type;
}

static fa_type result_type(const fa_problem *p) {
    bool same = p->q.type == p->k.type && (!p->v.data || p->v.type == p->k.type);
    return same && p->arithmetic == FA_FLOAT32 ? p->q.type : p->arithmetic;
}

fa_problem random_problem(fa_type arithmetic, problem_style style) {
    bool tiled = style == TILED_PROBLEM, narrow = style == BFLOAT16_PROBLEM;
    fa_problem problem = {.arithmetic = arithmetic}, *p = &problem;
    bool additive = !narrow && one_in(tiled ? 30 : 10), weights = !narrow && one_in(tiled ? 16 : 8);
    bool packed = !additive && !weights && one_in(tiled ? 16 : 5);
    choose_sizes(p, additive, style);
    if (packed) {
        p->batch = (fa_batch){1, {between(1, 6)}};
        p->query_starts = cut(p->queries, p->batch.sizes[0]);
        p->key_starts = cut(p->keys, p->batch.sizes[0]);
    }

    bool mixed = !narrow && one_in(4);
    fa_type type = arithmetic == FA_FLOAT64 ? arithmetic : operand_type(arithmetic);
    if (narrow) type = FA_BFLOAT16;
    fa_array *operands[] = {&p->q, &p->k, &p->v};
    for (int i = 0; i < 3; i++) {
        shape s = by_token(p, i ? p->kv_heads : p->heads, i ? p->keys : p->queries,
                           i == 2 ? p->value_features : p->features);
        s = broadcast(s, 8, 0);
        *operands[i] = random_array(mixed ? operand_type(arithmetic) : type, s, -2, 2);
    }

    p->scale = (one_in(4) ? uniform(-4, 4) : 1) / sqrt((double)p->features);
    if (tiled && !packed && one_in(2))
        choose_one_pattern(p);
    else if (!narrow || !one_in(3))
        choose_visibility(p, tiled);
    if (additive) {
        p->additive = random_array(any_float_type(), (shape){{0}, 1, 1, p->features}, -1, 1);
    } else {
        shape by_head = broadcast((shape){p->batch, p->heads, 1, 1}, 2, 4);
        if (one_in(5)) p->softcap = uniform(0.5, 20);
        if (one_in(5)) p->slopes = random_array(any_float_type(), by_head, 0, 0.05);
        if (one_in(4)) p->sinks = random_array(any_float_type(), by_head, -2, 8);
        if (!weights && one_in(5)) {
            p->dropout = uniform(0.05, 0.7);
            p->seed = random_bits();
        }
        if (!packed && one_in(10)) p->q_lengths = edges(p, 0, p->queries);
    }
    if (one_in(2)) poison_hidden_keys(p);

    if (weights) {
        p->v = (fa_array){0};
        p->value_features = 0;
    }
    if (weights && one_in(2)) {
        p->picked_count = between(1, 20);
        int64_t *picked = test_memory((size_t)p->picked_count * sizeof *picked);
        for (int64_t i = 0; i < p->picked_count; i++) picked[i] = between(0, p->queries - 1);
        p->picked = picked;
    }
    return problem;
}

static fa_array paged_copy(const fa_problem *p, const fa_array *from, shape pages, int64_t columns,
                           const int64_t *table) {
    pages.columns = columns;
    fa_array pool = new_array(from->type, pages);
    int64_t pages_each = pages.batch.sizes[0] / entries_of(&p->batch);
    shape tokens = {p->batch, p->kv_heads, p->keys, columns};
    EACH_ELEMENT(tokens) {
        int64_t page = table[entry * pages_each + row / pages.rows];
        memcpy(element(&pool, &pages.batch, page, head, row % pages.rows, column),
               element(from, &p->batch, entry, head, row, column), size_of(pool.type));
    }
    return pool;
}

fa_problem in_pages(fa_problem p) {
    int64_t page_keys = tile_scale(p.keys), pages_each = p.keys / page_keys + 1;
    int64_t sequences = entries_of(&p.batch), count = sequences * pages_each;
    int64_t *table = test_memory((size_t)count * sizeof *table);
    for (int64_t i = 0; i < count; i++) {
        int64_t other = between(0, i);
        table[i] = table[other];
        table[other] = i;
    }
    fa_page_list *lists = test_memory((size_t)sequences * sizeof *lists);
    for (int64_t i = 0; i < sequences; i++)
        lists[i] = (fa_page_list){.entries = table + i * pages_each, .count = pages_each};
    shape pages = {{1, {count}}, p.kv_heads, page_keys, 0};
    p.k = paged_copy(&p, &p.k, pages, p.features, table);
    p.v = paged_copy(&p, &p.v, pages, p.value_features, table);
    p.paging = (fa_paging){.lists = lists,
                           .page_keys = page_keys,
                           .k_origin = (uintptr_t)p.k.data,
                           .v_origin = (uintptr_t)p.v.data,
                           .k_step = p.k.batch[0],
                           .v_step = p.v.batch[0]};
    p.k.batch[0] = p.v.batch[0] = 0;
    return p;
}

static fa_array new_result(const char *name, fa_type type, shape s, bool adds) {
    return as_result(name, new_array(type, s), s, adds);
}

void add_results(fa_problem *p, bool for_backward) {
    if (!p->v.data) {
        shape s = by_token(p, p->heads, p->picked ? p->picked_count : p->queries, p->keys);
        p->weights = new_result("weights", result_type(p), s, true);
        return;
    }
    shape rows = by_token(p, p->heads, p->queries, p->value_features);
    p->out = new_result("out", result_type(p), rows, false);
    rows.columns = 1;
    if (one_in(2)) p->lse = new_result("lse", p->arithmetic, rows, false);
    rows.columns = 2;
    if (for_backward) p->stats = new_array(p->arithmetic, rows);
}

static void add_gradient(const fa_problem *p, const char *name, fa_array *gradient,
                         const fa_array *input, shape s) {
    if (input->data && !one_in(6))
        *gradient = new_result(name, p->arithmetic, shape_of(input, s), true);
}

void add_gradients(fa_problem *p) {
    shape rows = by_token(p, p->heads, p->queries, p->value_features);
    p->d_out = random_array(one_in(4) ? any_float_type() : p->out.type, rows, -1, 1);
    rows.columns = 1;
    if (one_in(3)) p->d_lse = random_array(p->arithmetic, rows, -1, 1);
    add_gradient(p, "dq", &p->dq, &p->q, by_token(p, p->heads, p->queries, p->features));
    add_gradient(p, "dk", &p->dk, &p->k, by_token(p, p->kv_heads, p->keys, p->features));
    add_gradient(p, "dv", &p->dv, &p->v, by_token(p, p->kv_heads, p->keys, p->value_features));
    add_gradient(p, "d_bias", &p->d_bias, &p->bias, by_token(p, p->heads, p->queries, p->keys));
    for (int part = 0; part < bias_parts(p); part++) {
        fa_structure *bias = (fa_structure *)p->structure;
        add_gradient(p, "d_parts", &bias->d_parts[part], &bias->parts[part],
                     (shape){p->batch, p->heads, p->queries, bias->widths[part]});
    }
    add_gradient(p, "d_sinks", &p->d_sinks, &p->sinks, (shape){p->batch, p->heads, 1, 1});
}
