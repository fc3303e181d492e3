/* What the files of the NCCL probe share. */
#pragma once

#include <pthread.h>

#include "../shared/event_timer.h"
#include "../shared/probe_file.h"
#include "nccl_file.h"
#include "nccl_interface.h"

#pragma GCC visibility push(hidden)

#define LOAD(place) __atomic_load_n(&(place), __ATOMIC_ACQUIRE)
#define STORE(place, value) __atomic_store_n(&(place), value, __ATOMIC_RELEASE)
#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_RELAXED)

#define CALLS_IN_FLIGHT 4096 /* several times as many kernels as CUDA queues */

/* NCCL tells of a call's algorithm and peers only once it has planned the call, perhaps from another thread. */
struct plan {
    struct series *series;
    int peer; /* or NO_PEER if there are several, or PEER_NOT_TOLD */
};
#define PEER_NOT_TOLD (-2)

struct call {
    int function;
    uint64_t bytes;
    struct plan *plan;
    struct series *series;
    uint64_t number;   /* within its series, from 1 */
    uint64_t sequence; /* among its communicator's collectives, from 1; or 0 */
    unsigned stands_for; /* how many calls its time stands for; 0 if it is not timed */
};

/* nccl_loading.c */
extern struct nccl_file *file;

/* nccl_other_plugin.c: whether NCCL would have done something else without our variable. If so, `name` says what,
 * and `library` is the plugin that it would have loaded, or NULL. */
bool find_other_plugin(void **library, char *name, size_t capacity);

/* nccl_calls.c */
extern const struct profiler our_profiler;

/* nccl_counts.c */
struct counts;
void start_counting(int *events);
void raise_mode(enum mode mode);
struct counts *open_counts(uint64_t id, int size, int rank, struct communicator **shown);
struct series *series_of(struct counts *counts, int function, uint64_t bytes);
/* Fills in the call's series, its numbers, and whether it is timed. */
void count_call(struct counts *counts, struct call *call);
void take_back_call(struct counts *counts, const struct call *call);
void count_sent(struct counts *counts, int peer, uint64_t bytes);

/* nccl_launches.c. One thread at a time may launch on a communicator. */
struct launches;
struct launches *open_launches(struct communicator *shown);
/* False if the launch cannot be followed. Starting again, without a stop, moves its start. */
bool start_launch(struct launches *launches, const struct call *call, void *stream);
bool stop_launch(struct launches *launches);
void close_launches(struct launches *launches);

/* nccl_graphs.c */
void count_captured(struct series *series, uint64_t bytes, void *stream);
void count_replays(void);

static inline bool is_counting(void) {
    return LOAD(file->facts.mode) <= TIMING_SOME;
}

#pragma GCC visibility pop
