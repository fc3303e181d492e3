/* Lets the preloaded probes look at each executable and library as it is loaded.
 *
 * The start-up code that compilers put in every object calls __gmon_start__, if anything defines it: it is gprof's
 * hook. By then the loader has bound the object, and its constructors have not yet run. Only the first probe's
 * definition is ever called, so it serves both. */
#pragma once

#include <errno.h>

#include "loaded_objects.h"
#include "probe_file.h"

PROBE_EXPORT __attribute__((weak)) void nvtop_py_bind_mpi(const struct object *object);
PROBE_EXPORT __attribute__((weak)) void nvtop_py_bind_cuda(const struct object *object);

static inline void bind_object_at(const void *address) {
    void (*const binders[])(const struct object *) = {nvtop_py_bind_mpi, nvtop_py_bind_cuda};
    int programs_errno = errno;
    struct object object;
    if (find_object_at(address, &object))
        for (size_t i = 0; i < 2; i++)
            if (binders[i])
                binders[i](&object);
    errno = programs_errno;
}

PROBE_EXPORT void __gmon_start__(void);

/* AddressSanitizer refuses to start behind a preloaded library, for fear that it replaces malloc. We do not.
 * `run` and `wrap` also say so in ASAN_OPTIONS, but a job script may set that anew. */
PROBE_EXPORT const char *__asan_default_options(void);

/* Each preloaded probe has this once. */
#define DEFINE_LOADER_HOOK                           \
    void __gmon_start__(void) {                      \
        bind_object_at(__builtin_return_address(0)); \
    }                                                \
    const char *__asan_default_options(void) {       \
        return "verify_asan_link_order=0";           \
    }
