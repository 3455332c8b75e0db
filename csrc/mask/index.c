#include "mask/index.h"

#include <stdlib.h>

#include "tuning/masks.h"

static ptrdiff_t add_axis(ptrdiff_t *bytes, ptrdiff_t model_stride, int64_t size) {
    ptrdiff_t stride = model_stride ? *bytes : 0;
    if (model_stride && __builtin_mul_overflow(*bytes, size, bytes)) *bytes = PTRDIFF_MAX;
    return stride;
}

// Lays out an array with a head or batch axis only where `model` has one. `bytes` is the size of
// one head's part. Returns the size of the whole.
static ptrdiff_t lay_out_like(fa_array *array, const fa_array *model, const fa_problem *p,
                              ptrdiff_t bytes) {
    array->head = add_axis(&bytes, model->head, p->heads);
    for (int axis = 0; axis < p->batch.axes; axis++)
        array->batch[axis] = add_axis(&bytes, model->batch[axis], p->batch.sizes[axis]);
    return bytes;
}

// Makes room for `count` summaries of each of the model's rows, unless that is too much memory.
static bool add_summaries(fa_array *summaries, const fa_array *model, const fa_problem *p,
                          int count) {
    if (!model->data || !model->column || p->keys > INT32_MAX) return true;
    ptrdiff_t each = count * (ptrdiff_t)sizeof(fa_summary);
    ptrdiff_t bytes = each;
    summaries->row = add_axis(&bytes, model->row, p->queries);
    bytes = lay_out_like(summaries, model, p, bytes);
    bool short_rows = p->keys * fa_type_size(model->type) < each * FA_SUMMARY_SHARE;
    if (!bytes || (bytes > FA_SUMMARY_BYTES && short_rows)) return true;
    summaries->data = calloc((size_t)bytes, 1);
    return summaries->data;
}

// The lists of a Mask are made in two passes: one counts the ranges, and one writes them.
typedef struct {
    fa_range *lists;   // of one matrix
    fa_range *ranges;  // NULL in the first pass, in which lists[group].end counts
    fa_range *last;    // for each group, its range that may still grow
    int64_t *written;  // for each group
    fa_worker *planner;
} transposer;

// Ends a group's last range. If the Mask changed between the passes, the list may be full.
static void close_range(transposer *t, int64_t group) {
    fa_range *list = &t->lists[group];
    if (!t->last[group].end) return;
    if (!t->ranges)
        list->end++;
    else if (list->first + t->written[group] < list->end)
        t->ranges[list->first + t->written[group]++] = t->last[group];
}

static void add_queries(transposer *t, fa_row_runs runs, fa_range queries, int64_t keys) {
    int64_t key = fa_next_kept(runs, 0, keys);
    while (key < keys) {
        // A row of bits is taken a group at a time, since its runs are short.
        int64_t end = runs.count < 0 ? key + 1 : fa_next_hidden(runs, key + 1, keys);
        int64_t group = key / FA_GROUP_KEYS;
        for (; group * FA_GROUP_KEYS < end; group++) {
            fa_range *last = &t->last[group];
            if (!last->end || queries.first - last->end > FA_BRIDGED_QUERIES) {
                close_range(t, group);
                last->first = queries.first;
            }
            last->end = queries.end;
        }
        key = fa_next_kept(runs, fa_min(group * FA_GROUP_KEYS, keys), keys);
    }
}

static bool transpose_matrix(transposer *t, const fa_problem *p, const char *entries) {
    const fa_structure *mask = p->structure;
    int64_t groups = fa_blocks(p->keys, FA_GROUP_KEYS);
    memset(t->last, 0, (size_t)groups * sizeof *t->last);
    memset(t->written, 0, (size_t)groups * sizeof *t->written);
    fa_range queries = {0, 0};
    for (; queries.first < p->queries; queries.first = queries.end) {
        if (fa_cancelled(t->planner)) return false;
        fa_row_runs runs = fa_read_runs(mask, entries + queries.first * mask->entries.row);
        queries.end = mask->entries.row ? queries.first + 1 : p->queries;
        while (queries.end < p->queries &&
               fa_same_runs(runs, fa_read_runs(mask, entries + queries.end * mask->entries.row)))
            queries.end++;
        add_queries(t, runs, queries, p->keys);
    }
    for (int64_t group = 0; group < groups; group++) close_range(t, group);
    return true;
}

// One pass over every distinct matrix of the Mask. False if cancelled.
static bool transpose_mask(transposer *t, const fa_problem *p, const fa_array *lists) {
    const fa_array *entries = &p->structure->entries;
    fa_batch distinct = p->batch;
    for (int axis = 0; axis < distinct.axes; axis++)
        if (!entries->batch[axis]) distinct.sizes[axis] = 1;
    for (int64_t number = 0; number < fa_batch_size(&distinct); number++) {
        int64_t index[FA_MAX_AXES];
        fa_unravel(&distinct, number, index);
        for (int64_t head = 0; head < (entries->head ? p->heads : 1); head++) {
            t->lists = (void *)(fa_entry(lists, &distinct, index) + head * lists->head);
            const char *matrix = fa_entry(entries, &distinct, index) + head * entries->head;
            if (!transpose_matrix(t, p, matrix)) return false;
        }
    }
    return true;
}

// Turns the counts of the first pass into places, and allocates those.
static bool place_lists(fa_mask_index *mask_index, size_t count) {
    fa_range *lists = (void *)mask_index->lists.data;
    int64_t total = 0;
    for (size_t i = 0; i < count; i++) {
        lists[i] = (fa_range){total, total + lists[i].end};
        total = lists[i].end;
    }
    mask_index->ranges = calloc((size_t)total + 1, sizeof *mask_index->ranges);
    return mask_index->ranges;
}

static bool add_lists(fa_mask_index *mask_index, const fa_problem *p, fa_worker *planner) {
    size_t groups = (size_t)fa_blocks(p->keys, FA_GROUP_KEYS);
    size_t bytes = (size_t)lay_out_like(&mask_index->lists, &p->structure->entries, p,
                                        (ptrdiff_t)(groups * sizeof(fa_range)));
    if (!bytes) return true;
    mask_index->lists.data = calloc(bytes, 1);
    transposer t = {.last = calloc(groups, sizeof *t.last),
                    .written = calloc(groups, sizeof *t.written),
                    .planner = planner};
    bool made = mask_index->lists.data && t.last && t.written;
    made = made && transpose_mask(&t, p, &mask_index->lists);
    made = made && place_lists(mask_index, bytes / sizeof(fa_range));
    t.ranges = mask_index->ranges;
    made = made && transpose_mask(&t, p, &mask_index->lists);
    free(t.last);
    free(t.written);
    return made;
}

bool fa_make_mask_index(fa_mask_index *mask_index, const fa_problem *p, bool backward,
                        fa_worker *planner) {
    for (int which = 0; which < 2; which++)
        if (!add_summaries(&mask_index->masks[which], &p->masks[which], p, 1)) return false;
    if (fa_may_have_negligible_keys(p)) {
        size_t units = (size_t)(fa_batch_size(&p->batch) * p->kv_heads);
        mask_index->magnitudes = calloc(units, sizeof *mask_index->magnitudes);
        if (!mask_index->magnitudes || !add_summaries(&mask_index->bias, &p->bias, p, 2))
            return false;
    }
    return !backward || !fa_has_row_runs(p) || add_lists(mask_index, p, planner);
}

void fa_release_mask_index(fa_mask_index *mask_index) {
    free(mask_index->masks[0].data);
    free(mask_index->masks[1].data);
    free(mask_index->bias.data);
    free(mask_index->magnitudes);
    free(mask_index->lists.data);
    free(mask_index->ranges);
}

// Both ends of a band rise with the query, so the queries that reach some keys are one range.
static int64_t before_by_position(const fa_sequence *s, int64_t first_key, int64_t end_key,
                                  int64_t query) {
    int64_t first, end;
    int64_t low = 0;  // queries below `low` start before end_key, and those from `query` on do not
    for (int64_t probe = query - 1; low < query; probe = low + (query - low) / 2) {
        fa_query_band(s, probe, &first, &end);
        if (first < end_key)
            low = probe + 1;
        else
            query = probe;
    }
    if (!query) return 0;
    fa_query_band(s, query - 1, &first, &end);
    return end > first_key ? query : 0;
}

static int64_t before_in_list(const fa_range *ranges, fa_range list, int64_t query) {
    int64_t low = list.first;  // becomes the first range that starts at `query` or later
    while (low < list.end) {
        int64_t middle = low + (list.end - low) / 2;
        if (ranges[middle].first < query)
            low = middle + 1;
        else
            list.end = middle;
    }
    return low > list.first ? fa_min(ranges[low - 1].end, query) : 0;
}

int64_t fa_queries_before(const fa_sequence *s, int64_t kv_head, int64_t first_key, int64_t end_key,
                          int64_t query) {
    FA_ASSERT(0 <= first_key && first_key < end_key && end_key <= s->keys);
    const fa_problem *p = s->problem;
    if (p->has_left || p->has_right) query = before_by_position(s, first_key, end_key, query);
    if (!fa_has_row_runs(p)) return query;

    const fa_array *lists = &s->mask_index->lists;
    int64_t members = p->heads / p->kv_heads;
    int64_t found = 0;
    for (int64_t member = 0; member < (lists->head ? members : 1); member++) {
        const fa_range *by_group = (const void *)(fa_entry(lists, &p->batch, s->index) +
                                                  (kv_head * members + member) * lists->head);
        int64_t group = first_key / FA_GROUP_KEYS;
        for (; group * FA_GROUP_KEYS < end_key && found < query; group++)
            found = fa_max(found, before_in_list(s->mask_index->ranges, by_group[group], query));
    }
    return found;
}
