// Turns beams that attend to the same keys into the queries of one sequence.
//
//   before:  batch (..., beams, ...), one query    k and v broadcast over the beams
//   after:   batch (..., 1, ...), `beams` queries  all at the same position
//
// The decode kernel gives a row the same bits whatever rows are beside it, as long as they see
// the same keys. So folding changes no bit.
#include "plan/parts.h"

// Whether the entries along an axis differ only in their queries, biases and results.
static bool holds_beams(const fa_problem *p, int axis) {
    const fa_array *common[] = {&p->k,     &p->v,       &p->masks[0],  &p->masks[1],
                                &p->sinks, &p->offsets, &p->kv_lengths};
    for (size_t i = 0; i < sizeof common / sizeof *common; i++)
        if (common[i]->data && common[i]->batch[axis]) return false;
    return p->batch.sizes[axis] > 1;
}

static bool may_fold(const fa_problem *p, const fa_kernels *kernels) {
    if (p->queries != 1 || !p->kv_heads || p->query_starts || p->paging.lists) return false;
    if (p->weights.data || p->stats.data || p->q_lengths.data) return false;
    // These depend on a query's number.
    if (p->slopes.data || p->dropout || p->structure || p->program) return false;
    // A mask that differs between heads would give the rows beside a row other bands.
    if (p->masks[0].data && p->masks[0].head) return false;
    const fa_gemm *entry = fa_choose_gemm(p, kernels, FA_HIGHEST).entry;
    return fa_uses_decode(kernels, entry, fa_group_size(p), p->kv_lengths.data ? 0 : p->keys);
}

bool fa_fold_beams(fa_problem *folded, const fa_problem *p, const fa_kernels *kernels) {
    if (!may_fold(p, kernels)) return false;
    int axis = p->batch.axes - 1;
    while (axis >= 0 && !holds_beams(p, axis)) axis--;
    if (axis < 0) return false;

    *folded = *p;
    folded->folded = true;
    folded->queries = p->batch.sizes[axis];
    folded->batch.sizes[axis] = 1;
    fa_array *by_query[] = {&folded->q,    &folded->out,      &folded->lse,
                            &folded->bias, &folded->masks[0], &folded->masks[1]};
    for (size_t i = 0; i < sizeof by_query / sizeof *by_query; i++)
        by_query[i]->row = by_query[i]->batch[axis];
    return true;
}
