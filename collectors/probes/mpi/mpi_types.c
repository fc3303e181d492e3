#include "mpi_types.h"

#include <pthread.h>
#include <time.h>

#include "mpi_calls.h"

uint64_t type_freed_at[1 << TYPE_BITS];

/* Keeps the program from freeing a datatype while we ask about it. */
static pthread_mutex_t asking = PTHREAD_MUTEX_INITIALIZER;

/* Another thread may free a datatype while a call still uses it. Its handle is then no longer valid. */
const struct known_type *look_up_type(struct known_type *entry, word handle, uint64_t call_start) {
    static const struct known_type nothing;
    if (!handle || handle == mpi.null_datatype)
        return &nothing;
    int64_t bytes = -1;
    pthread_mutex_lock(&asking);
    bool valid = type_freed_at[hash_of_handle(handle, TYPE_BITS)] <= call_start;
    struct muted_errors muted = mute_errors();
    bool known = valid && mpi.Type_size_x(handle, &bytes) == 0 && bytes >= 0;
    unmute_errors(muted);
    pthread_mutex_unlock(&asking);
    if (!known)
        return NULL;
    *entry = (struct known_type){handle, (uint64_t)bytes, call_start};
    return entry;
}

/* For a second at most: this thread may hold a lock of MPI's that the one who asks is waiting for. */
static void wait_until_nobody_asks(void) {
    if (pthread_mutex_timedlock(&asking, &(struct timespec){.tv_sec = time(NULL) + 1}) == 0)
        pthread_mutex_unlock(&asking);
}

static int free_type(enum form form, word datatype) {
    if (recording && datatype) {
        type_freed_at[hash_of_handle(handle_at(datatype, 0), TYPE_BITS)] = now_ticks();
        if (threaded)
            wait_until_nobody_asks();
    }
    return call_next(F_Type_free, form, datatype, 0, 0, 0);
}

PROBE_EXPORT int MPI_Type_free(word datatype);
PROBE_EXPORT int PMPI_Type_free(word datatype);

int MPI_Type_free(word datatype) {
    return free_type(PLAIN, datatype);
}

int PMPI_Type_free(word datatype) {
    return free_type(PROFILING, datatype);
}
