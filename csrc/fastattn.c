// The entry points: each plans a job and runs it on the selected target.
#include <math.h>

#include "float_state.h"
#include "plan.h"

// Plans are estimated in floating point, which must raise no flag or trap in the caller.
static bool make_plan(fa_plan *plan, const fa_problem *problem, fa_pass pass) {
    uint64_t saved = enter_float_state();
    bool made = fa_make_plan(plan, problem, fa_kernels_for(problem->arithmetic), pass);
    restore_float_state(saved);
    return made;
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

static fa_status run_pass(const fa_problem *problem, fa_pass pass) {
    fa_plan plan;
    fa_status status = FA_NO_MEMORY;
    if (make_plan(&plan, problem, pass)) {
        const fa_kernels *kernels = plan.kernels;
        fa_job job = {.context = &plan, .tasks = plan.tasks, .runner = problem->runner};
        if (pass == FA_PASS_BACKWARD) {
            job.work = kernels->backward, job.scratch_bytes = kernels->backward_scratch(&plan);
            job.tasks += plan.units && problem->d_sinks.data;
        } else {
            job.work = kernels->forward, job.scratch_bytes = kernels->forward_scratch(&plan);
        }
        status = fa_run(&job, plan.threads);
    }
    fa_release_plan(&plan);
    return status;
}

fa_status fa_forward(const fa_problem *problem) {
    if (!problem->stats.data) return run_pass(problem, FA_PASS_FORWARD);
    fa_status status = run_pass(problem, FA_PASS_STATS);
    return status == FA_OK ? run_pass(problem, FA_PASS_ONLY_FEW) : status;
}

fa_status fa_backward(const fa_problem *problem) { return run_pass(problem, FA_PASS_BACKWARD); }

int64_t fa_task_costs(const fa_problem *problem, bool backward, double *costs, int64_t capacity) {
    fa_plan plan;
    int64_t tasks =
        make_plan(&plan, problem, backward ? FA_PASS_BACKWARD : FA_PASS_FORWARD) ? plan.tasks : -1;
    for (int64_t i = 0; i < fa_min(tasks, capacity); i++)
        costs[i] = fa_find_task(&plan, i).piece->cost;
    fa_release_plan(&plan);
    return tasks;
}

// A task takes fa_rows_per_task rows of one of the matrices.
static fa_status run_elementwise(fa_job *job, int64_t matrices, int64_t rows, int64_t columns) {
    job->tasks = columns ? matrices * fa_blocks(rows, fa_rows_per_task(columns)) : 0;
    int64_t worth = matrices * rows * columns >> 16;
    return fa_run(job, (int)fa_clamp(worth, 1, job->runner.threads));
}

fa_status fa_copy(const fa_copy_problem *p) {
    bool wide = p->from.type == FA_FLOAT64 || p->to.type == FA_FLOAT64;
    fa_job job = {.work = fa_kernels_for(wide ? FA_FLOAT64 : FA_FLOAT32)->copy,
                  .context = p,
                  .runner = p->runner};
    return run_elementwise(&job, fa_batch_size(&p->batch) * p->heads, p->rows, p->columns);
}

fa_status fa_activate(const fa_matrix_problem *p) {
    fa_job job = {.work = fa_kernels_for(p->type)->activate, .context = p, .runner = p->runner};
    return run_elementwise(&job, 1, p->rows, p->columns);
}

fa_status fa_normalize(const fa_matrix_problem *p) {
    fa_job job = {.work = fa_kernels_for(p->type)->normalize, .context = p, .runner = p->runner};
    return run_elementwise(&job, 1, p->rows, p->columns);
}
