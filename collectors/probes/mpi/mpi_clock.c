#include "mpi_clock.h"

#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#define CALIBRATION_NS 2000000

bool counter_is_steady;

/* The kernel offers the counter as a clock only while it runs at one rate, and alike on every core.
 * A container may hide that list; the processor's own word for the rate then has to do. */
void choose_clock(void) {
#if defined(__x86_64__)
    char clocks[256];
    unsigned a, b, c, power_features;
    if (probe_read_text("/sys/devices/system/clocksource/clocksource0/available_clocksource", clocks, sizeof clocks))
        counter_is_steady = strstr(clocks, "tsc ") != NULL;
    else
        counter_is_steady = __get_cpuid(0x80000007, &a, &b, &c, &power_features) && power_features >> 8 & 1;
#endif
}

/* The tightest of a few tries, since any one of them can be interrupted. */
struct moment moment_now(void) {
    struct moment best = {0, 0};
    uint64_t tightest = UINT64_MAX;
    for (int try = 0; try < 4; try++) {
        uint64_t before = now_ticks(), ns = probe_monotonic_ns(), width = now_ticks() - before;
        if (width < tightest) {
            tightest = width;
            best = (struct moment){before + width / 2, ns};
        }
    }
    return best;
}

double ns_per_tick_since(struct moment earlier) {
    struct moment now;
    do
        now = moment_now();
    while (now.ns - earlier.ns < CALIBRATION_NS); /* MPI_Init has nearly always taken longer */
    return (double)(now.ns - earlier.ns) / (double)(now.ticks - earlier.ticks);
}
