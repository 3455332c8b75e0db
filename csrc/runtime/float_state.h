// The floating-point control state that kernels run under: round to nearest, denormals flushed to
// zero and no traps. Real models have enough denormal weights to slow a kernel several times over.
#ifndef FASTATTN_RUNTIME_FLOAT_STATE_H
#define FASTATTN_RUNTIME_FLOAT_STATE_H

#include <stdint.h>

// toolchain.py drops such flags, but cannot see those that a wrapper of the compiler adds.
#if defined(__FAST_MATH__) || defined(__ASSOCIATIVE_MATH__) || defined(__RECIPROCAL_MATH__) || \
    __FINITE_MATH_ONLY__
#error "fastattn needs IEEE arithmetic: build it without -ffast-math and its parts"
#endif

#if defined(__x86_64__)
#include <xmmintrin.h>

static inline void restore_float_state(uint64_t saved) { _mm_setcsr((unsigned)saved); }

static inline uint64_t enter_float_state(void) {
    enum { NO_TRAPS = 0x1f80, FLUSH_INPUTS = 0x40, FLUSH_RESULTS = 0x8000 };
    uint64_t saved = _mm_getcsr();
    _mm_setcsr(NO_TRAPS | FLUSH_INPUTS | FLUSH_RESULTS);
    return saved;
}

#elif defined(__aarch64__)

// The control register lies in the high half, and the status register in the low.
static inline void restore_float_state(uint64_t saved) {
    __asm__ volatile("msr fpcr, %0; msr fpsr, %1" ::"r"(saved >> 32), "r"(saved & 0xffffffff)
                     : "memory");
}

static inline uint64_t enter_float_state(void) {
    uint64_t control, status, flush = UINT64_C(1) << 24;
    __asm__ volatile("mrs %0, fpcr; mrs %1, fpsr" : "=r"(control), "=r"(status));
    restore_float_state(flush << 32);
    return control << 32 | status;
}

#else
#include <fenv.h>

// Standard C can neither flush denormals nor mask single traps, so only rounding is set.
static inline void restore_float_state(uint64_t saved) { fesetround((int)saved); }

static inline uint64_t enter_float_state(void) {
    int saved = fegetround();
    fesetround(FE_TONEAREST);
    return (uint64_t)saved;
}

#endif
#endif
