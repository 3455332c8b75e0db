// How long threads spin and sleep, in nanoseconds.
#ifndef FASTATTN_TUNING_THREADS_H
#define FASTATTN_TUNING_THREADS_H

enum {
    // A worker without a job spins this long. More slows the matrix product that follows a call
    // in a model.
    FA_IDLE_SPIN = 40000,

    // The caller spins this long for its helpers' last tasks. Being woken takes about 50 us,
    // which is then a small part of the wait.
    FA_FINISH_SPIN = 2000000,

    // A task spins this long for another. It outlasts a wake-up, or two tasks that wait for each
    // other would sleep in turns. It is far below the time slice for which a busy process can
    // keep the other task from running.
    FA_TASK_SPIN = 100000,

    // A sleeper looks this often whether its job was cancelled.
    FA_NAP = 10000000,

    // The caller asks this often about Ctrl-C, which takes the GIL.
    FA_POLL_PERIOD = 50000000,
};

enum {
    // The caller reads the clock once in this many calls of fa_cancelled.
    FA_CHECKS_PER_CLOCK = 16,

    // Between jobs, a spinning thread offers its CPU once in this many rounds: the thread that it
    // waits for may need it.
    FA_ROUNDS_PER_YIELD = 64,

    // Counters share this many bells, so that a change of one wakes few who wait for another.
    FA_BELLS = 61,

    // Threads' scratch areas lie this far apart or more, since CPUs fetch cache lines in pairs.
    FA_SCRATCH_ALIGNMENT = 128,
};

#endif
