// What the decode kernel fetches while it works on a tile.
//
//                  reads                       fetches
//   a small tile   | K | V |                   | next K and V |
//   in stages      | K0 | K1 | V0 | V1 |       | K1 | V0 | V1 | next K0 |
#ifndef FASTATTN_KERNEL_DECODE_LOOKAHEAD_H
#define FASTATTN_KERNEL_DECODE_LOOKAHEAD_H

#include "kernel/common/workspace.h"
#include "kernel/kv/requests.h"
#include "runtime/os.h"

// Sequences that share a page take turns on it, so only the first finds it in main memory.
INLINE bool reads_memory(const workspace *w, const kv_view *from, int64_t token) {
    return w->from_memory && !shares_with_previous(from, token);
}

// Some tokens of some KV heads. There may be none.
typedef struct {
    const kv_view *from;
    int heads;
    int64_t first;
    int count;
} token_range;

// The tile that comes next: of this work item, or the first of the next task.
static token_range tile_after(const workspace *w, const tile_iterator *tiles) {
    const claimed_task *a = w->now;
    int64_t first = next_key(tiles);
    int64_t end = fa_min(w->bands->end, a->task.item->end_key);
    if (first >= end && w->next) {
        a = w->next;
        fa_query_band(&a->sequence, 0, &first, &end);
        first = fa_max(first, a->task.item->first_key);
        end = fa_min(a->sequence.live_keys, a->task.item->end_key);
    }
    end = fa_min(end, (first & -FA_DECODE_KEYS) + FA_DECODE_KEYS);
    return (token_range){&a->kv, a->task.kv_heads, first, (int)fa_max(end - first, 0)};
}

// Keys and values of one size may share their sets, which makes the streams twice as long.
static void list_whole(prefetch_schedule *schedule, token_range s, side first) {
    const fa_problem *p = s.from->problem;
    if (first == KEYS && s.heads == 1 && list_whole_pages(schedule, s.from, s.first, s.count))
        return;
    side last = last_side_to_fetch(s.from);
    bool alike = first != last && p->features == p->value_features && p->k.type == p->v.type &&
                 VECTOR_BYTES <= SIDE_BY_SIDE_VECTOR_BYTES;
    for (side which = first; s.count && which <= last; which++) {
        list_tokens(schedule, s.from, which, s.heads, s.first, s.count,
                    alike ? STREAMS / 2 : STREAMS);
        if (!alike) finish_set(schedule);
    }
}

// Lists at most `most` tokens of one side, stage by stage.
static void list_stages(const decode_space *decode, token_range s, side which, int most) {
    int stage = lies_by_features(s.from->sides[which]) ? s.count : decode->stage_keys;
    for (int done = 0; done < fa_min(s.count, most); done += stage) {
        int count = (int)fa_min(stage, s.count - done);
        list_tokens(decode->schedule, s.from, which, s.heads, s.first + done, count, STREAMS);
    }
    finish_set(decode->schedule);
}

// The number of sets at the start that hold one stage.
static int head_start(const prefetch_schedule *schedule) {
    int sets = 0;
    for (int64_t bytes = 0; sets < schedule->count && 2 * bytes < STAGE_BYTES; sets++)
        bytes += STREAMS * schedule->sets[sets].bytes;
    return sets;
}

// Whether the last tile came so fast that it must have been in cache. A size cannot tell: a small
// model's keys are in main memory too, once its weights have gone by. The answer changes no bit.
INLINE bool finds_cached(decode_space *decode, const tile *t) {
    if (!decode->watched_bytes || t->keys < GROUP) return false;
    int64_t now = fa_os_now();
    bool quick = now < decode->quick_until;
    decode->quick_until = now + t->keys * decode->watched_bytes / CACHED_BYTES_PER_NANOSECOND;
    return quick;
}

static prefetch_cursor prefetch_during(workspace *w, const tile_iterator *tiles, const tile *t) {
    const decode_space *decode = &w->decode;
    if (!w->looks_ahead || decode->sides[KEYS] == HEAD_MINOR || decode->sides[VALUES] == HEAD_MINOR)
        return idle_cursor();
    if (decode->streams_unaided || finds_cached(&w->decode, t)) return idle_cursor();
    const kv_view *from = &w->now->kv;
    bool quantized = is_quantized(from, t->first_key);
    int64_t work = decode->value_work + (decode->ahead ? 0 : decode->key_work);
    work = fa_max(1, t->keys * (quantized ? decode->quantized_work : work));
    token_range next = tile_after(w, tiles);
    if (next.count < GROUP && !decode->stage_keys) return idle_cursor();  // not worth its time
    prefetch_schedule *schedule = decode->schedule;
    clear_schedule(schedule);
    if (!decode->stage_keys || decode->ahead) {
        list_whole(schedule, next, decode->ahead ? VALUES : KEYS);
        finish_set(schedule);
        return start_cursor(schedule, 0, schedule->rounds, work,
                            reads_memory(w, next.from, next.first));
    }
    token_range now = {from, w->kv_heads, t->first_key, t->keys};
    for (side which = KEYS; which <= last_side_to_fetch(from); which++)
        list_stages(decode, now, which, now.count);
    int64_t rounds = schedule->rounds;
    int first_set = head_start(schedule);
    list_stages(decode, next, KEYS, decode->stage_keys);
    return start_cursor(schedule, first_set, rounds, work, reads_memory(w, from, t->first_key));
}

// For score_ahead: each feature of `count` keys, in the order in which dot_transposed reads them.
static prefetch_cursor prefetch_features(const workspace *w, int64_t first, int count) {
    if (!w->looks_ahead || w->kv_heads > 1) return idle_cursor();
    prefetch_schedule *schedule = w->decode.schedule;
    matrix k = run_at(&w->now->kv, KEYS, first, count).floats;
    clear_schedule(schedule);
    for (int leaf = 0; leaf < LANES; leaf++)
        for (int c = lane_of_leaf(leaf); c < k.columns; c += LANES)
            add_stream(schedule, (uintptr_t)(k.data + c * k.column), count * k.row);
    finish_set(schedule);
    return start_cursor(schedule, schedule->count / LANES, schedule->rounds,
                        count * w->decode.key_work, w->from_memory);
}

#endif
