#include "mpi_comms.h"

#include <pthread.h>
#include <stdlib.h>

#include "mpi_calls.h"
#include "mpi_handles.h"

struct valid_comm {
    struct handle_entry entry;
    const struct comm *comm; /* NULL until its first use */
};

uint64_t comm_deletions;

static int attribute;
static int runs_used;
static pthread_mutex_t describing = PTHREAD_MUTEX_INITIALIZER;

static struct handle_table valid_comms;
static uint64_t last_freed_at; /* in ticks */
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER; /* never held across an MPI call */

static void list_as_valid(word handle, const struct comm *comm) {
    pthread_mutex_lock(&listing);
    struct valid_comm *valid = add_handle(&valid_comms, handle, sizeof *valid);
    if (valid)
        valid->comm = comm;
    pthread_mutex_unlock(&listing);
}

void note_new_comm(word handle) {
    if (handle && handle != mpi.null_comm)
        list_as_valid(handle, NULL);
}

void note_freed_comm(word handle) {
    pthread_mutex_lock(&listing);
    remove_handle(&valid_comms, handle);
    last_freed_at = now_ticks();
    pthread_mutex_unlock(&listing);
}

static int copy_nothing(word handle, int key, void *extra, void *value, void *copy, int *copied) {
    (void)handle, (void)key, (void)extra, (void)value, (void)copy;
    *copied = 0;
    return 0;
}

/* MPI may hold a lock of its own here, so this must not wait for `describing`. */
static int forget(word handle, int key, void *comm, void *extra) {
    (void)key, (void)extra;
    note_freed_comm(handle & mpi.handle_mask);
    __atomic_fetch_add(&comm_deletions, 1, __ATOMIC_SEQ_CST);
    free(comm);
    return 0;
}

bool begin_comms(word parent) {
    note_new_comm(mpi.world);
    note_new_comm(parent);
    return mpi.Comm_create_keyval(copy_nothing, forget, &attribute, NULL) == 0;
}

bool measure_comm(word handle, struct comm *comm) {
    int inter = 0, topology = 0, weighted;
    if (!handle || handle == mpi.null_comm || mpi.Comm_test_inter(handle, &inter) != 0)
        return false;
    *comm = (struct comm){.inter = inter};
    mpi.Comm_rank(handle, &comm->rank);
    mpi.Comm_size(handle, &comm->size);
    comm->peers = comm->size;
    if (inter)
        mpi.Comm_remote_size(handle, &comm->peers);
    else
        mpi.Topo_test(handle, &topology);
    if (topology == mpi.distributed_graph) {
        mpi.Dist_graph_neighbors_count(handle, &comm->sources, &comm->destinations, &weighted);
    } else if (topology == mpi.graph) {
        mpi.Graph_neighbors_count(handle, comm->rank, &comm->sources);
        comm->destinations = comm->sources;
    } else if (topology == mpi.cartesian) {
        mpi.Cartdim_get(handle, &comm->sources);
        comm->destinations = comm->sources *= 2;
    }
    return true;
}

/* Whether every peer is a rank of our world. */
static bool translate_peers(word handle, struct comm *comm) {
    word members = 0, world = 0;
    int *peers = malloc(sizeof *peers * (size_t)comm->peers);
    bool translated = false;
    if (peers && (comm->inter ? mpi.Comm_remote_group : mpi.Comm_group)(handle, &members) == 0) {
        for (int peer = 0; peer < comm->peers; peer++)
            peers[peer] = peer;
        if (mpi.Comm_group(mpi.world, &world) == 0) {
            translated = mpi.Group_translate_ranks(members, comm->peers, peers, world, comm->world_ranks) == 0;
            mpi.Group_free(&world);
        }
        mpi.Group_free(&members);
    }
    free(peers);
    bool all = true;
    for (int peer = 0; peer < comm->peers; peer++) {
        if (!translated || comm->world_ranks[peer] < 0 || comm->world_ranks[peer] >= file->facts.size) {
            comm->world_ranks[peer] = NONE;
            all = false;
        }
    }
    return all;
}

static struct group *add_group(uint64_t id, const int32_t *ranks, int size) {
    int runs = runs_used;
    for (int at = 0; at < size; at += file->runs[runs++].count) {
        if (runs == MAX_RUNS)
            return NULL;
        struct run run = {ranks[at], 1, at + 1 < size ? ranks[at + 1] - ranks[at] : 1};
        while (at + run.count < size && ranks[at + run.count] - ranks[at + run.count - 1] == run.stride)
            run.count++;
        file->runs[runs] = run;
    }
    struct group *group = &file->groups[file->facts.groups_used];
    *group = (struct group){.id = id, .first_run = (uint16_t)runs_used, .runs = (uint16_t)(runs - runs_used)};
    runs_used = runs;
    __atomic_fetch_add(&file->facts.groups_used, 1, __ATOMIC_RELEASE);
    return group;
}

static struct group *group_of(const int32_t *ranks, int size) {
    uint64_t hash = 0xcbf29ce484222325;
    for (int i = 0; i < size; i++) {
        hash = (hash ^ (uint32_t)ranks[i]) * GOLDEN_RATIO;
        hash ^= hash >> 29;
    }
    uint64_t id = hash >> 12; /* JSON readers hold 53 bits */
    for (int i = 0; i < file->facts.groups_used; i++)
        if (file->groups[i].id == id)
            return &file->groups[i];
    return file->facts.groups_used < MAX_GROUPS ? add_group(id, ranks, size) : NULL;
}

static const struct comm *describe(word handle) {
    struct comm *comm = NULL, measured;
    int found = 0;
    if (mpi.Comm_get_attr(handle, attribute, &comm, &found) != 0 || found)
        return found ? comm : NULL;
    if (!measure_comm(handle, &measured))
        return NULL;
    comm = malloc(sizeof *comm + sizeof *comm->world_ranks * (size_t)measured.peers);
    if (!comm)
        return NULL;
    *comm = measured;
    if (translate_peers(handle, comm) && !comm->inter && comm->size > 1)
        comm->group = group_of(comm->world_ranks, comm->size);
    if (mpi.Comm_set_attr(handle, attribute, comm) == 0)
        return comm;
    free(comm);
    return NULL;
}

static const struct comm *find_valid(word handle) {
    pthread_mutex_lock(&listing);
    const struct valid_comm *valid = find_handle(&valid_comms, handle);
    const struct comm *comm = valid ? valid->comm : NULL;
    pthread_mutex_unlock(&listing);
    if (valid && !comm) {
        pthread_mutex_lock(&describing);
        struct muted_errors muted = mute_errors();
        comm = describe(handle);
        unmute_errors(muted);
        pthread_mutex_unlock(&describing);
        if (comm)
            list_as_valid(handle, comm);
        else
            note_freed_comm(handle);
    }
    return comm;
}

/* The communicator goes to the front of the cache, where `find_comm` looks. */
const struct comm *look_up_comm(struct comm_cache *cache, word handle) {
    uint64_t deletions = __atomic_load_n(&comm_deletions, __ATOMIC_ACQUIRE);
    if (cache->deletions != deletions)
        *cache = (struct comm_cache){.deletions = deletions};
    unsigned index = 1;
    while (index < CACHED_COMMS && cache->entries[index].handle != handle)
        index++;
    const struct comm *comm = index < CACHED_COMMS ? cache->entries[index].comm : find_valid(handle);
    if (!comm)
        return NULL;
    if (index == CACHED_COMMS)
        index = 1 + cache->oldest++ % (CACHED_COMMS - 1);
    cache->entries[index] = cache->entries[0];
    cache->entries[0].handle = handle;
    cache->entries[0].comm = comm;
    return comm;
}

const struct comm *accept_comm(struct comm_cache *cache, word argument, uint64_t call_start) {
    if (__atomic_load_n(&last_freed_at, __ATOMIC_RELAXED) > call_start) /* by another thread, and perhaps this one */
        return NULL;
    note_new_comm(argument & mpi.handle_mask);
    return find_comm(cache, argument);
}
