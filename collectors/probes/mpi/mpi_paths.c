/* Counts the ways from one call of MPI to the next, each call with its whole stack.
 * Unwinding takes microseconds, so it is done once for each path. After that, it is enough to see that the same
 * return addresses lie in the same places. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unwind.h>

#include "../shared/collective_sampling.h"
#include "mpi_calls.h"

#define MAX_FRAMES 256
#define BUCKET_BITS 14

struct frame {
    int32_t offset; /* of its return address, in bytes from the stack pointer at the call of MPI */
    uint32_t site;  /* the lower half of that address */
};

/* What the probe keeps to itself of a path. A place is a hash of a call's kind and its sites. */
struct known_path {
    struct known_path *next; /* in its bucket */
    uintptr_t stack;
    uint32_t kind, source_place, place;
    uint16_t number, depth;
    struct frame frames[]; /* the innermost first */
};

struct unwinding {
    __typeof__(_Unwind_GetIPInfo) *address_of;
    __typeof__(_Unwind_GetCFA) *stack_of;
    uintptr_t stack, below;
    unsigned depth;
    struct frame frames[MAX_FRAMES];
};

static struct known_path *buckets[1 << BUCKET_BITS];
static struct known_path before_all, *previous = &before_all;

/* The return address is the last word of the called function's frame on x86-64, and somewhere in it on Arm. */
static _Unwind_Reason_Code note_frame(struct _Unwind_Context *context, void *state) {
    struct unwinding *found = state;
    uintptr_t below = found->below, top = found->below = found->stack_of(context);
    int interrupted = 0; /* by a signal, whose handler may have a stack of its own */
    uint32_t site = (uint32_t)found->address_of(context, &interrupted);
    if (top < found->stack)
        return _URC_NO_REASON; /* one of the probe's own */
    if (!site || interrupted || top - found->stack > INT32_MAX || found->depth == MAX_FRAMES)
        return _URC_END_OF_STACK;
    for (uintptr_t at = top - sizeof at; at >= below; at -= sizeof at)
        if (*(const uint32_t *)at == site) {
            found->frames[found->depth++] = (struct frame){(int32_t)(at - found->stack), site};
            break;
        }
    return _URC_NO_REASON;
}

/* The library is closed again, because the job may later want to load another version of it. */
static bool unwind(struct unwinding *found) {
    static char *full_name; /* which spares later calls the search */
    void *library = dlopen(full_name ? full_name : "libgcc_s.so.1", RTLD_LAZY);
    if (!library) {
        dlerror(); /* the miss is not the program's to find */
        return false;
    }
    __typeof__(_Unwind_Backtrace) *backtrace = dlsym(library, "_Unwind_Backtrace");
    found->address_of = dlsym(library, "_Unwind_GetIPInfo");
    found->stack_of = dlsym(library, "_Unwind_GetCFA");
    Dl_info about;
    if (!full_name && dladdr((void *)backtrace, &about))
        full_name = strdup(about.dli_fname);
    if (backtrace && found->address_of && found->stack_of)
        backtrace(note_frame, found);
    dlclose(library);
    return found->depth && found->depth < MAX_FRAMES;
}

static uint32_t site_at(const struct known_path *path, unsigned level) {
    return level < path->depth ? path->frames[path->depth - 1 - level].site : path->kind;
}

static COLD struct known_path *add_path(struct path_table *table, uintptr_t stack, uint32_t kind) {
    static struct unwinding found;
    found.stack = stack, found.below = (uintptr_t)__builtin_frame_address(0), found.depth = 0;
    if (file->facts.paths_used >= MAX_PATHS || file->facts.sites_used >= MAX_SITES - MAX_FRAMES || !unwind(&found))
        return NULL;
    struct known_path *path = malloc(sizeof *path + found.depth * sizeof *path->frames);
    if (!path)
        return NULL;
    *path = (struct known_path){.stack = stack, .kind = kind, .source_place = previous->place,
                                .number = (uint16_t)file->facts.paths_used, .depth = (uint16_t)found.depth};
    memcpy(path->frames, found.frames, found.depth * sizeof *path->frames);
    uint16_t shared = 0;
    while (shared < path->depth && shared < previous->depth && site_at(path, shared) == site_at(previous, shared))
        shared++;
    for (unsigned level = 0; level <= path->depth; level++) {
        path->place = (uint32_t)((((uint64_t)path->place << 32) + site_at(path, level)) * GOLDEN_RATIO >> 32);
        if (level >= shared)
            table->sites[file->facts.sites_used++] = site_at(path, level);
    }
    table->paths[path->number] =
        (struct path){.previous = previous->number, .shared = shared, .own = (uint16_t)(path->depth + 1 - shared)};
    __atomic_store_n(&file->facts.paths_used, path->number + 1, __ATOMIC_RELEASE);
    return path;
}

/* It stops at the first difference, since what lies above that need not be this stack's memory. */
static bool is_taken(const struct known_path *path, uintptr_t stack, uint32_t kind) {
    if (path->source_place != previous->place || path->stack != stack || path->kind != kind)
        return false;
    for (const struct frame *frame = path->frames; frame < path->frames + path->depth; frame++)
        if (*(const uint32_t *)(stack + frame->offset) != frame->site)
            return false;
    return true;
}

/* A count with gaps would give a wrong step, so the first path that cannot be kept ends the counting. */
void count_path(struct thread *thread, uintptr_t stack, uint32_t kind, uint64_t start) {
    uint64_t key = (stack << 16) + ((uint64_t)previous->place << 24) + kind;
    struct known_path **bucket = &buckets[key * GOLDEN_RATIO >> (64 - BUCKET_BITS)], *path = *bucket;
    while (path && !is_taken(path, stack, kind))
        path = path->next;
    if (UNLIKELY(!path)) {
        int jobs_errno = errno;
        path = add_path(thread->paths, stack, kind);
        errno = jobs_errno;
        if (!path) {
            thread->paths = NULL;
            return;
        }
        path->next = *bucket;
        *bucket = path;
    }
    struct path *counts = &thread->paths->paths[path->number];
    uint64_t work_ticks = start > thread->left_place_at ? start - thread->left_place_at : 0;
    counts->hollow_calls += 16 * (double)work_ticks * (double)counts->calls < (double)counts->work_ticks;
    counts->work_ticks += work_ticks;
    counts->calls++;
    counts->last = thread->left_place_at = thread->current->counted_to;
    previous = path;
}
