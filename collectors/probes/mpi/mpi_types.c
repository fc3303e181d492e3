#include "mpi_types.h"

#include <pthread.h>
#include <time.h>

#include "mpi_calls.h"

uint64_t type_freed_at[1 << TYPE_BITS];

/* By hash, datatypes that were committed and not yet freed. Asking about these cannot fail. */
static word committed[1 << TYPE_BITS];

/* Keeps the program from freeing a datatype while we ask about it. */
static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER;

/* When each handle was last freed. A hash would not do: MPI-IO frees datatypes of its own during a call. */
struct freed_type {
    struct handle_entry entry;
    uint64_t at; /* in ticks */
};
static struct handle_table freed_types;
static uint64_t unlisted_at; /* the last free for whose entry there was no memory */
static pthread_mutex_t listing = PTHREAD_MUTEX_INITIALIZER;

static void note_freed_type(word handle, uint64_t now) {
    pthread_mutex_lock(&listing);
    struct freed_type *freed = add_handle(&freed_types, handle, sizeof *freed);
    *(freed ? &freed->at : &unlisted_at) = now;
    pthread_mutex_unlock(&listing);
}

static uint64_t last_freed_at(word handle) {
    pthread_mutex_lock(&listing);
    const struct freed_type *freed = find_handle(&freed_types, handle);
    uint64_t at = freed ? freed->at : unlisted_at;
    pthread_mutex_unlock(&listing);
    return at;
}

/* Another thread may free a datatype while a call still uses it. Its handle is then no longer valid. */
const struct known_type *look_up_type(struct handle_table *types, word handle, uint64_t call_start) {
    static const struct known_type nothing;
    if (!handle || handle == mpi.null_datatype)
        return &nothing;
    size_t hash = hash_of_handle(handle, TYPE_BITS);
    int64_t bytes = -1;
    if (threaded)
        pthread_mutex_lock(&asking);
    bool valid = last_freed_at(handle) <= call_start;
    struct muted_errors muted = committed[hash] == handle ? (struct muted_errors){0} : mute_errors();
    bool known = valid && mpi.Type_size_x(handle, &bytes) == 0 && bytes >= 0;
    unmute_errors(muted);
    if (threaded)
        pthread_mutex_unlock(&asking);
    struct known_type *type = known ? add_handle(types, handle, sizeof *type) : NULL;
    if (type)
        *type = (struct known_type){type->entry, (uint64_t)bytes, call_start};
    return type;
}

/* For a second at most: this thread may hold a lock of MPI's that the one who asks is waiting for. */
static void wait_until_nobody_asks(void) {
    if (pthread_mutex_timedlock(&asking, &(struct timespec){.tv_sec = time(NULL) + 1}) == 0)
        pthread_mutex_unlock(&asking);
}

static int commit_type(enum form form, word datatype) {
    int error = call_next(F_Type_commit, form, datatype, 0, 0, 0);
    if (recording && datatype && !error)
        committed[hash_of_handle(handle_at(datatype, 0), TYPE_BITS)] = handle_at(datatype, 0);
    return error;
}

static int free_type(enum form form, word datatype) {
    if (recording && datatype) {
        word handle = handle_at(datatype, 0);
        size_t hash = hash_of_handle(handle, TYPE_BITS);
        uint64_t now = now_ticks();
        note_freed_type(handle, now);
        type_freed_at[hash] = now;
        committed[hash] = 0;
        if (threaded)
            wait_until_nobody_asks();
    }
    return call_next(F_Type_free, form, datatype, 0, 0, 0);
}

#define EXPORT(prefix, form) \
    PROBE_EXPORT int prefix##_Type_commit(word); \
    PROBE_EXPORT int prefix##_Type_free(word); \
    int prefix##_Type_commit(word datatype) { \
        return commit_type(form, datatype); \
    } \
    int prefix##_Type_free(word datatype) { \
        return free_type(form, datatype); \
    }

EXPORT(MPI, PLAIN)
EXPORT(PMPI, PROFILING)
