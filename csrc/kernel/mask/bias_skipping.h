// Many programs write a mask as a bias of -1e4, -1e9 or the lowest number. Such a bias is
// negligible, but hides nothing: a NaN behind it shows, and a row with no other keys gives these
// all its weight. This finds the negligible keys at both ends of some rows, and proves when their
// weights are exactly 0. Skipping those then changes no bit, so the proof may depend on anything.
#ifndef FASTATTN_KERNEL_MASK_BIAS_SKIPPING_H
#define FASTATTN_KERNEL_MASK_BIAS_SKIPPING_H

#include "kernel/common/tile.h"
#include "mask/index.h"

// One row of an array bias.
//
//   0          first                 end          keys
//   | negligible    | starts and ends high | negligible     |
typedef struct {
    int64_t first, end;
    float ceiling;  // no negligible bias is above this
    bool zero;      // the bias is 0 from first to end
} bias_summary;

enum { SCAN_KEYS = 256 };  // keys that are converted at a time

// Up to SCAN_KEYS entries of a row of the bias, as adjacent `real`s at any alignment.
INLINE const char *bias_block(real *buffer, const fa_array *bias, const char *row, int64_t first,
                              int count) {
    matrix from = {row + first * bias->column, bias->type, 0, bias->column, count};
    if (bias->type == REAL_TYPE && bias->column == sizeof(real)) return from.data;
    pack(by_rows(buffer, 0), &from, NULL, 1);
    return (const char *)buffer;
}

// Whether all of SCAN_KEYS entries are from `low` to `high`. If so, `top` rises to the largest.
INLINE bool block_within(const char *block, real low, real high, real *top) {
    bits inside = ~(bits){0};
    vec most[CHAINS];
    UNROLLED(i, CHAINS) most[i] = splat(*top);
    for (size_t at = 0; at < SCAN_KEYS * sizeof(real); at += CHAINS * sizeof(vec)) {
        UNROLLED(i, CHAINS) {
            vec x = load(block + at + i * sizeof(vec));
            inside &= (bits)(x >= splat(low));
            most[i] = maximum(most[i], x);
        }
    }
    UNROLLED(i, CHAINS - 1) most[0] = maximum(most[0], most[i + 1]);
    real largest = max_lanes(most[0])[0];
    if (any_lane(~inside) || largest > high) return false;
    *top = largest;
    return true;
}

// How many entries in a row, of the keys first..end, are from `low` to `high`: from the first on,
// or from the last back. `top` rises to the largest of them.
static int64_t count_within(const fa_array *bias, const char *row, int64_t first, int64_t end,
                            bool backwards, real low, real high, real *top) {
    real buffer[SCAN_KEYS];
    int64_t done = 0;
    while (done < end - first) {
        int count = (int)fa_min(SCAN_KEYS, end - first - done);
        const char *block =
            bias_block(buffer, bias, row, backwards ? end - done - count : first + done, count);
        int passed = count == SCAN_KEYS && block_within(block, low, high, top) ? count : 0;
        vec most = splat(*top);
        for (; passed + LANES <= count; passed += LANES) {
            vec x =
                load(block + (size_t)(backwards ? count - passed - LANES : passed) * sizeof(real));
            if (any_lane(~((bits)(x >= splat(low)) & (bits)(x <= splat(high))))) break;
            most = maximum(most, x);
        }
        *top = max_lanes(most)[0];
        for (; passed < count; passed++) {
            real x;
            memcpy(&x, block + (size_t)(backwards ? count - passed - 1 : passed) * sizeof x,
                   sizeof x);
            if (!(x >= low && x <= high)) return done + passed;
            *top = x > *top ? x : *top;
        }
        done += count;
    }
    return done;
}

static bias_summary scan_bias(const fa_array *bias, const char *row, int64_t keys) {
    real top = -INFINITY;
    real unused = 0;
    bias_summary found = {.end = keys};
    found.first = count_within(bias, row, 0, keys, false, -INFINITY, FA_NEGLIGIBLE_BIAS, &top);
    int64_t zeros_end =
        found.first + count_within(bias, row, found.first, keys, false, 0, 0, &unused);
    // Usually only negligible keys follow the zeros, and memory is read faster in order.
    int64_t after =
        count_within(bias, row, zeros_end, keys, false, -INFINITY, FA_NEGLIGIBLE_BIAS, &top);
    found.zero = zeros_end + after == keys;
    if (!found.zero)
        after = count_within(bias, row, zeros_end, keys, true, -INFINITY, FA_NEGLIGIBLE_BIAS, &top);
    found.end = keys - after;
    found.ceiling = top < -FLT_MAX && top != -INFINITY ? -FLT_MAX : (float)top;
    return found;
}

// The first stored word holds both ends, `zero`, and a bit that says that both words are there.
// The second holds the ceiling.
static bias_summary summary_of_bias(const fa_sequence *s, const fa_row *row) {
    const fa_array *bias = &s->problem->bias;
    const fa_array *stored = &s->mask_index->bias;
    const char *values = fa_by_query(bias, s) + fa_row_offset(bias, row);
    if (!stored->data) return scan_bias(bias, values, s->keys);

    fa_summary *slots = (void *)(fa_by_query(stored, s) + fa_row_offset(stored, row));
    uint64_t word = atomic_load_explicit(&slots[0], memory_order_acquire);
    uint32_t ceiling = (uint32_t)atomic_load_explicit(&slots[1], memory_order_relaxed);
    bias_summary found = {(int64_t)(word >> 33), (int64_t)(word >> 2) & INT32_MAX, 0, word & 2};
    memcpy(&found.ceiling, &ceiling, sizeof ceiling);
    if (word) return found;

    found = scan_bias(bias, values, s->keys);
    memcpy(&ceiling, &found.ceiling, sizeof ceiling);
    word = (uint64_t)found.first << 33 | (uint64_t)found.end << 2 | (uint64_t)found.zero << 1 | 1;
    atomic_store_explicit(&slots[1], ceiling, memory_order_relaxed);
    atomic_store_explicit(&slots[0], word, memory_order_release);
    return found;
}

// The largest Euclidean norm among some rows. Infinite if a square is not finite.
static double largest_norm(matrix m, int64_t rows) {
    real buffer[SCAN_KEYS];
    real most = 0;
    for (int64_t r = 0; r < rows; r++) {
        vec squares = splat(0);
        for (int first = 0; first < m.columns; first += SCAN_KEYS) {
            matrix part = from_row(m, r);
            part.data += first * m.column;
            part.columns = (int)fa_min(SCAN_KEYS, m.columns - first);
            pack(by_rows(buffer, 0), &part, NULL, 1);
            for (int c = 0; c < part.columns; c += LANES)
                squares = fmadd(load(buffer + c), load(buffer + c), squares);
        }
        real sum = sum_lanes(squares)[0];
        if (!(sum <= REAL_MAX)) return INFINITY;
        most = sum > most ? sum : most;
    }
    // Squares that underflowed add up to less than this.
    return sqrt(most + (FA_DOUBLE ? DBL_MIN : FLT_MIN) * (double)m.columns);
}

// The same for the rows that share a KV head, in an array [head][query][column].
static double largest_row_norm(const fa_array *array, const fa_sequence *s, int64_t kv_head,
                               int64_t columns) {
    int64_t group = s->problem->heads / s->problem->kv_heads;
    double most = 0;
    for (int64_t head = kv_head * group; head < (kv_head + 1) * group; head++) {
        matrix m = queries_of(array, s, columns);
        m.data += head * array->head;
        m.row = array->row;
        double norm = largest_norm(m, s->queries);
        most = norm > most ? norm : most;
    }
    return most;
}

// No score of this KV head is further from 0 than this, before its bias. Infinite unless all that
// a weight of 0 would multiply is finite.
static double find_score_bound(const fa_sequence *s, int64_t kv_head) {
    const fa_problem *p = s->problem;
    if (p->paging.lists || p->additive.data || p->slopes.data) return INFINITY;
    double others = 0;
    if (p->v.data)
        others += largest_norm(keys_of(&p->v, s, kv_head, p->value_features), s->live_keys);
    if (p->d_out.data) others += largest_row_norm(&p->d_out, s, kv_head, p->value_features);
    if (p->d_lse.data) others += largest_row_norm(&p->d_lse, s, kv_head, 1);
    if (others == INFINITY) return INFINITY;
    return (fabs(p->scale) + DBL_MIN) * largest_row_norm(&p->q, s, kv_head, p->features) *
           largest_norm(keys_of(&p->k, s, kv_head, p->features), s->live_keys);
}

static double score_bound(const fa_sequence *s, const fa_row *row) {
    const fa_problem *p = s->problem;
    int64_t kv_head = row->head / (p->heads / p->kv_heads);
    fa_summary *slot = &s->mask_index->magnitudes[s->number * p->kv_heads + kv_head];
    uint64_t word = atomic_load_explicit(slot, memory_order_relaxed);
    double bound;
    memcpy(&bound, &word, sizeof bound);
    if (word) return bound;
    bound = find_score_bound(s, kv_head) + 1;
    memcpy(&word, &bound, sizeof word);
    atomic_store_explicit(slot, word, memory_order_relaxed);
    return bound;
}

static real bias_at(const fa_sequence *s, const fa_row *row, int64_t key) {
    const fa_array *bias = &s->problem->bias;
    return read_one(bias, fa_by_query(bias, s) + fa_row_offset(bias, row) + key * bias->column);
}

// A glance at a row's ends spares other biases the cost of summaries.
static bool looks_like_mask(const fa_sequence *s, const fa_row *row) {
    real first = bias_at(s, row, 0);
    real last = bias_at(s, row, s->keys - 1);
    return first <= FA_NEGLIGIBLE_BIAS || last <= FA_NEGLIGIBLE_BIAS || (first == 0 && last == 0);
}

static bool has_finite_sum(const fa_sequence *s, const fa_row *row) {
    const fa_array *stats = &s->problem->stats;
    const char *at = fa_by_query(stats, s) + fa_row_offset(stats, row);
    return isfinite(read_one(stats, at + stats->column));
}

// Whether a row's negligible keys have no weight, because it sees a key that outweighs them.
static bool outweighs_negligible(const fa_sequence *s, const fa_band *band, const fa_row *row,
                                 bias_summary bias) {
    if (bias.ceiling == -INFINITY || (bias.first <= row->first && row->end <= bias.end))
        return true;
    int64_t witness = fa_min(bias.end, row->end) - 1;
    if (witness < fa_max(bias.first, row->first)) return false;
    if (band->holes[0] || band->holes[1] || band->run_holes) return false;
    // The backward pass spreads a row's NaN to every key that it sees.
    if (s->problem->d_out.data && !has_finite_sum(s, row)) return false;
    double level = bias.zero ? 0 : bias_at(s, row, witness);
    const double margin = 0.25;  // far more than any rounding, that of integer products included
    double highest_negligible = bias.ceiling * (1 - margin);
    double lowest_witness = level - fabs(level) * margin;
    return highest_negligible + 2 * (1 + margin) * score_bound(s, row) < lowest_witness + EXP_FLOOR;
}

// Fills in a band's notes on the bias.
static void find_negligible_keys(const fa_sequence *s, fa_band *band, const fa_row *rows,
                                 int count) {
    FA_ASSERT(s->mask_index->magnitudes);
    if (!looks_like_mask(s, rows)) return;
    fa_range needed_by_any = {s->keys, 0};
    fa_range clear = {0, s->keys};
    band->zero_bias = true;
    for (const fa_row *row = rows; row < rows + count; row++) {
        if (row->first >= row->end) continue;
        bias_summary bias = summary_of_bias(s, row);
        clear = (fa_range){fa_max(clear.first, bias.first), fa_min(clear.end, bias.end)};
        band->zero_bias &= bias.zero;
        fa_range needed = {bias.first, bias.end};
        if (!outweighs_negligible(s, band, row, bias)) needed = (fa_range){row->first, row->end};
        if (needed.first >= needed.end) continue;
        needed_by_any = (fa_range){fa_min(needed_by_any.first, needed.first),
                                   fa_max(needed_by_any.end, needed.end)};
    }
    band->bias_is_known = true;
    band->clear_first = clear.first;
    band->clear_end = clear.end;
    band->needed_first = needed_by_any.first;
    band->needed_end = needed_by_any.end;
}

#endif
