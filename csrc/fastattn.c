// The entry points: each plans a job and runs it on the selected target.
//
// A job that a fork has cut short is run again if it only overwrites its results.
#include <math.h>

#include "plan/plan.h"
#include "runtime/float_state.h"

enum { THREAD_ELEMENTS = 1 << 16 };  // an elementwise pass over this many is worth a thread

// Plans are estimated in floating point, which must raise no flag or trap in the caller.
static fa_status make_plan(fa_plan *plan, const fa_problem *problem, const fa_kernels *kernels,
                           fa_pass pass) {
    fa_job planning = {.runner = problem->runner};
    fa_worker planner = {.job = &planning,
                         .polls = problem->runner.interrupted != NULL,
                         .float_state = enter_float_state()};
    bool made = fa_make_plan(plan, problem, kernels, pass, &planner);
    restore_float_state(planner.float_state);
    if (made) return FA_OK;
    return atomic_load(&planning.status) == FA_INTERRUPTED ? FA_INTERRUPTED : FA_NO_MEMORY;
}

bool fa_wants_threads(const fa_problem *problem) {
    uint64_t saved = enter_float_state();
    bool wants = fa_worth_threads(problem);
    restore_float_state(saved);
    return wants;
}

double fa_default_scale(int64_t features) {
    uint64_t saved = enter_float_state();
    volatile int64_t count = features;  // volatile keeps the arithmetic between the two switches
    volatile double scale = 1 / sqrt((double)count);
    restore_float_state(saved);
    return scale;
}

static fa_status run_forward(const fa_problem *problem, const fa_kernels *kernels, fa_pass pass) {
    fa_status status;
    do {
        fa_plan plan;
        status = make_plan(&plan, problem, kernels, pass);
        if (status == FA_OK) {
            fa_job job = {.work = kernels->forward,
                          .context = &plan,
                          .tasks = plan.tasks,
                          .scratch_bytes = kernels->forward_scratch(&plan),
                          .unit = plan.gemm.unit,
                          .runner = problem->runner};
            status = fa_run(&job, plan.threads);
        }
        fa_release_plan(&plan);
    } while (status == FA_FORKED);
    return status;
}

fa_status fa_forward(const fa_problem *problem) {
    const fa_kernels *kernels = fa_kernels_for(problem->arithmetic);
    if (problem->stats.data && !problem->only_to_merge) {
        fa_status status = run_forward(problem, kernels, FA_PASS_STATS);
        return status == FA_OK ? run_forward(problem, kernels, FA_PASS_DECODE_ONLY) : status;
    }
    fa_problem folded;
    if (fa_fold_beams(&folded, problem, kernels)) problem = &folded;
    return run_forward(problem, kernels, FA_PASS_FORWARD);
}

fa_status fa_backward(const fa_problem *problem) {
    const fa_kernels *kernels = fa_kernels_for(problem->arithmetic);
    fa_plan plan;
    fa_status status = make_plan(&plan, problem, kernels, FA_PASS_BACKWARD);
    if (status == FA_OK) {
        bool sinks = plan.units && problem->d_sinks.data;  // they are one more claim
        fa_job job = {.work = kernels->backward,
                      .context = &plan,
                      .tasks = plan.runs + sinks,
                      .scratch_bytes = kernels->backward_scratch(&plan),
                      .unit = plan.gemm.unit,
                      .runner = problem->runner};
        status = fa_run(&job, plan.threads);
    }
    if (status == FA_OK) {
        uint64_t saved = enter_float_state();
        fa_join_runs(&plan);
        restore_float_state(saved);
    }
    fa_release_plan(&plan);
    return status;
}

int64_t fa_list_tasks(const fa_problem *problem, bool backward, fa_task_report *reports,
                      int64_t capacity, int *threads) {
    const fa_kernels *kernels = fa_kernels_for(problem->arithmetic);
    fa_problem folded;
    if (!backward && fa_fold_beams(&folded, problem, kernels)) problem = &folded;
    fa_plan plan;
    fa_pass pass = backward ? FA_PASS_BACKWARD : FA_PASS_FORWARD;
    bool made = make_plan(&plan, problem, kernels, pass) == FA_OK;
    int64_t count = 0;
    for (int64_t number = 0; made && number < plan.tasks; number++) {
        fa_task task = fa_find_task(&plan, number);
        const fa_work_item *item = task.item;
        if (!task.kv_heads || count++ >= capacity) continue;
        reports[count - 1] = (fa_task_report){.sequence = task.sequence,
                                              .kv_head = task.kv_head,
                                              .kv_heads = task.kv_heads,
                                              .first_row = item->first_row,
                                              .rows = item->rows,
                                              .first_key = item->first_key,
                                              .end_key = item->end_key,
                                              .decode = item->decode,
                                              .cost = item->cost * task.kv_heads};
    }
    *threads = plan.threads;
    fa_release_plan(&plan);
    return made ? count : -1;
}

// A task takes fa_rows_per_task rows of one of the matrices.
static fa_status run_elementwise(fa_job *job, int64_t matrices, int64_t rows, int64_t columns) {
    job->tasks = columns ? matrices * fa_blocks(rows, fa_rows_per_task(columns)) : 0;
    int64_t worth = matrices * rows * columns / THREAD_ELEMENTS;
    fa_status status;
    do {
        status = fa_run(job, (int)fa_clamp(worth, 1, job->runner.threads));
    } while (status == FA_FORKED);
    return status;
}

fa_status fa_copy(const fa_copy_problem *p) {
    bool wide = p->from.type == FA_FLOAT64 || p->to.type == FA_FLOAT64;
    fa_job job = {.work = fa_kernels_for(wide ? FA_FLOAT64 : FA_FLOAT32)->copy,
                  .context = p,
                  .runner = p->runner};
    return run_elementwise(&job, fa_batch_size(&p->batch) * p->heads, p->rows, p->columns);
}

fa_status fa_merge(const fa_merge_problem *p) {
    fa_job job = {.work = fa_kernels_for(p->lse.type)->merge,
                  .context = p,
                  .scratch_bytes = (size_t)p->parts * FA_MERGE_SCRATCH,
                  .runner = p->runner};
    return run_elementwise(&job, 1, p->rows, p->columns + 1);  // lse is one more column
}

static fa_status run_on_matrix(void (*work)(fa_worker *), const fa_matrix_problem *p) {
    fa_job job = {.work = work, .context = p, .runner = p->runner};
    // Work in place cannot be repeated, so no signal handler may run, and fork, in the middle.
    if (p->out == p->x || p->out == p->residual) job.runner.interrupted = NULL;
    return run_elementwise(&job, 1, p->rows, p->columns);
}

fa_status fa_activate(const fa_matrix_problem *p) {
    return run_on_matrix(fa_kernels_for(p->type)->activate, p);
}

fa_status fa_normalize(const fa_matrix_problem *p) {
    return run_on_matrix(fa_kernels_for(p->type)->normalize, p);
}
