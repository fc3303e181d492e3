/* The hooks that stand in for the driver's functions. Each passes its call on unchanged. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

/* One call of a hooked function. None has more arguments than these, and each of them fits a register. */
#define MAX_ARGUMENTS 11
struct call {
    int (*function)(uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t, uintptr_t,
                    uintptr_t, uintptr_t, uintptr_t);
    uintptr_t arguments[MAX_ARGUMENTS];
    bool is_per_thread; /* a NULL stream means the thread's own */
};

/* Makes the call that the job asked for, and gives its result. */
static inline int pass_on(const struct call *call) {
    const uintptr_t *a = call->arguments;
    return call->function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10]);
}

extern atomic_bool has_hooked_any;
/* False until the probe has started, and in a forked child. The hooks then only pass calls on. */
extern __attribute__((visibility("hidden"))) atomic_bool is_hooked;

/* By a name that the driver exports, such as cuLaunchKernel_ptsz. It calls nothing that a sanitizer intercepts. */
bool is_hooked_symbol(const char *name);

/* The hook for a function of that name, or else the function itself. */
void *hook_symbol(const char *name, void *function);
