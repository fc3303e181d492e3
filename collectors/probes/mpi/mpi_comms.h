/* What the probe knows of a communicator, kept as an attribute of it. It asks MPI only about handles that it
 * knows to be valid: asking about any other would raise an error of our own. */
#pragma once

#include "mpi_library.h"

#pragma GCC visibility push(hidden)

struct comm {
    int rank, size;
    int peers; /* the size of the remote group, or of its own */
    int sources, destinations; /* neighbours in its topology */
    bool inter;
    struct group *group; /* NULL if its collectives cannot be matched across ranks */
    int32_t world_ranks[]; /* of the peers; NONE for those of another world */
};

#define CACHED_COMMS 8

/* One to a thread, so that looking a communicator up takes no lock. */
struct comm_cache {
    uint64_t deletions;
    struct {
        word handle;
        const struct comm *comm;
    } entries[CACHED_COMMS];
    unsigned oldest;
};

/* MPI reuses handles, so every deletion empties the caches. */
extern uint64_t comm_deletions;

bool begin_comms(word parent);

/* The program has just been given this handle, or is about to free it. */
void note_new_comm(word handle);
void note_freed_comm(word handle);

/* For a handle that was unknown before a call of the program's, and that the call has accepted. */
COLD const struct comm *accept_comm(struct comm_cache *cache, word argument, uint64_t call_start);

const struct comm *look_up_comm(struct comm_cache *cache, word handle);

/* NULL for a handle that is not known to be valid. */
ALWAYS_INLINE const struct comm *find_comm(struct comm_cache *cache, word argument) {
    word handle = argument & mpi.handle_mask;
    if (UNLIKELY(cache->deletions != __atomic_load_n(&comm_deletions, __ATOMIC_RELAXED)) ||
        UNLIKELY(cache->entries[0].handle != handle))
        return look_up_comm(cache, handle);
    return cache->entries[0].comm;
}

ALWAYS_INLINE int32_t world_rank(const struct comm *comm, int peer) {
    if (comm && peer >= 0 && peer < comm->peers)
        return comm->world_ranks[peer];
    return peer == mpi.any_source ? ANY_PEER : NONE;
}

/* All but the group and the world ranks. False for a null handle. */
bool measure_comm(word handle, struct comm *comm);

#pragma GCC visibility pop
