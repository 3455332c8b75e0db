// Adds to a gradient in the caller's memory. Its type is `real`, or float64 where it takes so many
// additions that their rounding would show.
#ifndef FASTATTN_KERNEL_BACKWARD_SUMS_H
#define FASTATTN_KERNEL_BACKWARD_SUMS_H

#include "kernel/common/pack.h"

INLINE void add_number(fa_type type, char *to, double x) {
    FA_ASSERT(type == REAL_TYPE || type == FA_FLOAT64);
    if (type == REAL_TYPE) {
        add_one(to, (real)x);
        return;
    }
    double sum;
    memcpy(&sum, to, sizeof sum);
    sum += x;
    memcpy(to, &sum, sizeof sum);
}

// to[i] += from[i] * factor, for elements `step` bytes apart.
INLINE void add_row(fa_type type, char *to, ptrdiff_t step, const real *from, int count,
                    real factor) {
    int done = 0;
    if (type == REAL_TYPE && step == sizeof(real)) {
        for (; done + LANES <= count; done += LANES)
            store(to + done * step,
                  fmadd(load(from + done), splat(factor), load(to + done * step)));
    } else if (step == sizeof(double) && type == FA_FLOAT64) {
        typedef double wide
            __attribute__((vector_size(LANES * sizeof(double)), aligned(1), may_alias));
        for (; done + LANES <= count; done += LANES)
            *(wide *)(to + done * step) +=
                __builtin_convertvector(load(from + done) * splat(factor), wide);
    }
    for (; done < count; done++) add_number(type, to + done * step, from[done] * factor);
}

INLINE real sum_row(const real *from, int count) {
    vec sums = splat(0);
    int done = 0;
    for (; done + LANES <= count; done += LANES) sums += load(from + done);
    real sum = sum_lanes(sums)[0];
    for (; done < count; done++) sum += from[done];
    return sum;
}

#endif
