/* What the files of the NCCL probe share. None of them takes a lock once NCCL has started the probe. */
#pragma once

#include "../shared/probe_file.h"
#include "nccl_file.h"
#include "nccl_interface.h"

#pragma GCC visibility push(hidden)

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_RELAXED)

/* nccl_loading.c */
extern struct nccl_file *file;

/* nccl_other_plugin.c: whether NCCL would have done something else without our variable. If so, `name` says what,
 * and `library` is the plugin that it would have loaded, or NULL. */
bool find_other_plugin(void **library, char *name, size_t capacity);

/* nccl_calls.c */
extern const struct profiler our_profiler;

/* nccl_mode.c */
void start_mode(int *events, void *function_of_nccl);
void change_mode(enum mode mode);
void note_capture(void);
void move_window(uint64_t sequence);

static inline bool is_timing(void) {
    return LOAD(file->facts.mode) <= TIMING_WINDOWS;
}

static inline bool is_counting(void) {
    return LOAD(file->facts.mode) < OFF_FOR_GRAPH;
}

#pragma GCC visibility pop
