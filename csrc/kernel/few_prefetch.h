// What the few-query kernel fetches while it works on a tile.
//
//                  reads                       fetches
//   a small tile   | K | V |                   | next K and V |
//   in stages      | K0 | K1 | V0 | V1 |       | K1 | V0 | V1 | next K0 |
#ifndef FASTATTN_KERNEL_FEW_PREFETCH_H
#define FASTATTN_KERNEL_FEW_PREFETCH_H

#include "state.h"

// Sequences that share pages take turns on them, so most of those are in cache.
INLINE bool reads_memory(const workspace *w) {
    return w->from_memory && !w->now->task.piece->family;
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

// Keys and values of one size share their legs, which makes the strands twice as long.
static void list_whole(itinerary *route, stretch s, side first) {
    const fa_problem *p = s.from->problem;
    side last = last_side_to_fetch(s.from);
    bool alike = first != last && p->features == p->value_features && p->k.type == p->v.type;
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

static pacer pace_during(const workspace *w, const walk *path, const tile *t) {
    if (!w->looks_ahead) return idle_pacer();
    const few_space *few = &w->few;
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
        return start_pacer(route, 0, route->rounds, work, reads_memory(w));
    }
    stretch now = {from, w->kv_heads, t->first_key, t->keys};
    for (side which = KEYS; which <= last_side_to_fetch(from); which++)
        list_stages(few, now, which, now.count);
    int64_t rounds = route->rounds;
    int first_leg = head_start(route);
    list_stages(few, next, KEYS, few->stage_keys);
    return start_pacer(route, first_leg, rounds, work, reads_memory(w));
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
                       reads_memory(w));
}

#endif
