// What the few-query kernel fetches while it works on a tile.
//
//                  reads                       fetches
//   a small tile   | K | V |                   | next K and V |
//   in stages      | K0 | K1 | V0 | V1 |       | K1 | V0 | V1 | next K0 |
#ifndef FASTATTN_KERNEL_FEW_PREFETCH_H
#define FASTATTN_KERNEL_FEW_PREFETCH_H

#include "../os.h"
#include "state.h"

// Sequences that share a page take turns on it, so only the first finds it in main memory.
INLINE bool reads_memory(const workspace *w, const source *from, int64_t token) {
    return w->from_memory && !shares_with_previous(from, token);
}

// Some tokens of some KV heads. There may be none.
typedef struct {
    const source *from;
    int heads;
    int64_t first;
    int count;
} stretch;

// The tile that comes next: of this piece, or the first of the next task.
static stretch tile_after(const workspace *w, const walk *path) {
    const assignment *a = w->now;
    int64_t first = next_key(path);
    int64_t end = fa_min(w->bands->end, a->task.piece->end_key);
    if (first >= end && w->next) {
        a = w->next;
        fa_query_band(&a->sequence, 0, &first, &end);
        first = fa_max(first, a->task.piece->first_key);
        end = fa_min(a->sequence.live_keys, a->task.piece->end_key);
    }
    end = fa_min(end, (first & -FA_FEW_KEYS) + FA_FEW_KEYS);
    return (stretch){&a->source, a->task.kv_heads, first, (int)fa_max(end - first, 0)};
}

// In a KVCache, a head's values follow its keys in each page. A tile of whole pages is then a few
// long stretches, which memory gives faster than short ones. False if it is not such a tile.
INLINE bool list_whole_pages(itinerary *route, const source *from, int64_t first, int count) {
    const fa_problem *p = from->problem;
    const fa_paging *paging = &p->paging;
    if (!from->pages || count != FA_FEW_KEYS || paging->page_keys != FA_PAGE_TOKENS) return false;
    enum { PAGES = FA_FEW_KEYS / FA_PAGE_TOKENS };
    int64_t number = first / FA_PAGE_TOKENS;
    int64_t place = number - from->pages->first;
    bool follow = paging->v_origin - paging->k_origin == (uintptr_t)(FA_PAGE_TOKENS * p->k.row) &&
                  p->k.head == FA_PAGE_TOKENS * (p->k.row + p->v.row) && p->k.row > 0 &&
                  p->v.row > 0;
    bool coded = number < from->pages->coded_end;
    if (!follow || place < 0 || coded != (number + PAGES <= from->pages->coded_end)) return false;
    ptrdiff_t bytes = coded ? paging->coded_bytes : p->k.head;
    UNROLLED(page, PAGES) {
        uintptr_t entry = (uintptr_t)from->pages->entries[place + page];
        uintptr_t start =
            coded ? entry + (uintptr_t)(from->kv_head * bytes) : start_in_page(from, KEYS, entry);
        add_stretch(route, start, bytes, STRANDS / PAGES);
    }
    return true;
}

// Keys and values of one size may share their legs, which makes the strands twice as long.
static void list_whole(itinerary *route, stretch s, side first) {
    const fa_problem *p = s.from->problem;
    if (first == KEYS && s.heads == 1 && list_whole_pages(route, s.from, s.first, s.count)) return;
    side last = last_side_to_fetch(s.from);
    bool alike = first != last && p->features == p->value_features && p->k.type == p->v.type &&
                 VECTOR_BYTES <= SIDE_BY_SIDE_VECTOR_BYTES;
    for (side which = first; s.count && which <= last; which++) {
        list_tokens(route, s.from, which, s.heads, s.first, s.count, alike ? STRANDS / 2 : STRANDS);
        if (!alike) finish_leg(route);
    }
}

// Lists at most `most` tokens of one side, stage by stage.
static void list_stages(const few_space *few, stretch s, side which, int most) {
    int stage = lies_by_features(s.from->sides[which]) ? s.count : few->stage_keys;
    for (int done = 0; done < fa_min(s.count, most); done += stage) {
        int count = (int)fa_min(stage, s.count - done);
        list_tokens(few->route, s.from, which, s.heads, s.first + done, count, STRANDS);
    }
    finish_leg(few->route);
}

// The number of legs at the start that hold one stage.
static int head_start(const itinerary *route) {
    int legs = 0;
    for (int64_t bytes = 0; legs < route->count && 2 * bytes < STAGE_BYTES; legs++)
        bytes += STRANDS * route->legs[legs].bytes;
    return legs;
}

// Whether the last tile came so fast that it must have been in cache. A size cannot tell: a small
// model's keys are in main memory too, once its weights have gone by. The answer changes no bit.
INLINE bool finds_cached(few_space *few, const tile *t) {
    if (!few->watched_bytes || t->keys < GROUP) return false;
    int64_t now = fa_os_now();
    bool quick = now < few->quick_until;
    few->quick_until = now + t->keys * few->watched_bytes / CACHED_BYTES_PER_NANOSECOND;
    return quick;
}

static pacer pace_during(workspace *w, const walk *path, const tile *t) {
    const few_space *few = &w->few;
    if (!w->looks_ahead || few->by_heads[KEYS] || few->by_heads[VALUES]) return idle_pacer();
    if (finds_cached(&w->few, t)) return idle_pacer();
    const source *from = &w->now->source;
    bool coded = is_coded(from, t->first_key);
    int64_t work = few->value_work + (few->ahead ? 0 : few->key_work);
    work = fa_max(1, t->keys * (coded ? few->coded_work : work));
    stretch next = tile_after(w, path);
    if (next.count < GROUP && !few->stage_keys) return idle_pacer();  // not worth its time
    itinerary *route = few->route;
    clear_itinerary(route);
    if (!few->stage_keys || few->ahead) {
        list_whole(route, next, few->ahead ? VALUES : KEYS);
        finish_leg(route);
        return start_pacer(route, 0, route->rounds, work, reads_memory(w, next.from, next.first));
    }
    stretch now = {from, w->kv_heads, t->first_key, t->keys};
    for (side which = KEYS; which <= last_side_to_fetch(from); which++)
        list_stages(few, now, which, now.count);
    int64_t rounds = route->rounds;
    int first_leg = head_start(route);
    list_stages(few, next, KEYS, few->stage_keys);
    return start_pacer(route, first_leg, rounds, work, reads_memory(w, from, t->first_key));
}

// For score_ahead: each feature of `count` keys, in the order in which dot_turned reads them.
static pacer pace_features(const workspace *w, int64_t first, int count) {
    if (!w->looks_ahead || w->kv_heads > 1) return idle_pacer();
    itinerary *route = w->few.route;
    matrix k = run_at(&w->now->source, KEYS, first, count).floats;
    clear_itinerary(route);
    for (int leaf = 0; leaf < LANES; leaf++)
        for (int c = lane_of_leaf(leaf); c < k.columns; c += LANES)
            add_strand(route, (uintptr_t)(k.data + c * k.column), count * k.row);
    finish_leg(route);
    return start_pacer(route, route->count / LANES, route->rounds, count * w->few.key_work,
                       w->from_memory);
}

#endif
