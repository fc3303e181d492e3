/* The processor's own counter where it is steady: clock_gettime would triple the cost of a call. */
#pragma once

#include "mpi_library.h"

#pragma GCC visibility push(hidden)

extern bool counter_is_steady;

ALWAYS_INLINE uint64_t now_ticks(void) {
#if defined(__x86_64__)
    if (!UNLIKELY(!counter_is_steady))
        return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t ticks;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(ticks));
    return ticks;
#endif
    return probe_monotonic_ns();
}

/* Both clocks at one moment. */
struct moment {
    uint64_t ticks, ns;
};

void choose_clock(void);
struct moment moment_now(void);
double ns_per_tick_since(struct moment earlier);

#pragma GCC visibility pop
