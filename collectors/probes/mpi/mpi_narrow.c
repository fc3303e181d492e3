/* We export the large-count functions even beside an MPI that has none. mpi_binding.c hides them again, but not
 * from dlsym, nor in a program built for gprof. Such a call is made through the function's int form, as a
 * caller that found no large-count form would have made it. */
#include <limits.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#include "mpi_comms.h"
#include "mpi_handles.h"

#define MAX_ARGUMENTS 13
#define NO_SUCH_FUNCTION 16 /* MPI_ERR_OTHER or MPI_ERR_INTERN, depending on the MPI */

/* A nonblocking call needs its arrays until it completes, which it has when its handle is given out again. */
struct narrowed {
    struct handle_entry entry;
    int *arrays;
};

static struct handle_table in_use;
static pthread_mutex_t keeping = PTHREAD_MUTEX_INITIALIZER;

static void keep_until_reused(int *arrays, word request) {
    pthread_mutex_lock(&keeping);
    struct narrowed *kept = add_handle(&in_use, request, sizeof *kept);
    if (kept) {
        free(kept->arrays);
        kept->arrays = arrays;
    }
    pthread_mutex_unlock(&keeping);
}

static bool fits(int64_t count) {
    return count >= INT_MIN && count <= INT_MAX;
}

static int entries(char mark, const struct comm *comm, bool neighbors) {
    if (mark == 'l')
        return comm->size;
    if (mark == 's' || mark == 'r')
        return !neighbors ? comm->peers : mark == 's' ? comm->destinations : comm->sources;
    return 0;
}

/* Points `a` at int copies of its arrays. False if a count does not fit. */
static bool narrow(const char *counts, word *a, int **arrays) {
    const char *comm_mark = strpbrk(counts, "CT");
    struct comm comm = {0};
    if (comm_mark && mpi.Comm_size)
        measure_comm(a[comm_mark - counts] & mpi.handle_mask, &comm);
    bool neighbors = comm_mark && *comm_mark == 'T';
    size_t total = 0;
    for (const char *mark = counts; *mark; mark++)
        total += (size_t)entries(*mark, &comm, neighbors);
    if (total && !(*arrays = malloc(total * sizeof **arrays)))
        return false;
    int *copy = *arrays;
    for (int i = 0; counts[i]; i++) {
        if (counts[i] == 'n' && !fits((int64_t)a[i]))
            return false;
        const int64_t *wide = (const int64_t *)a[i];
        int length = wide ? entries(counts[i], &comm, neighbors) : 0;
        if (length)
            a[i] = (word)copy;
        for (int entry = 0; entry < length; entry++) {
            if (!fits(wide[entry]))
                return false;
            *copy++ = (int)wide[entry];
        }
    }
    return true;
}

int call_absent(enum function function, enum form form, const char *counts, const word *arguments, int number) {
    int (*next)(word, word, word, word, word, word, word, word, word, word, word, word, word) =
        form & LARGE ? next_function(function, form & PROFILING) : NULL;
    if (!next || (strpbrk(counts, "CT") && !mpi.Comm_size))
        return NO_SUCH_FUNCTION;
    word a[MAX_ARGUMENTS] = {0};
    memcpy(a, arguments, (size_t)number * sizeof *a);
    int *arrays = NULL;
    if (!narrow(counts, a, &arrays)) {
        free(arrays);
        if (!mpi.Comm_call_errhandler)
            return NO_SUCH_FUNCTION;
        mpi.Comm_call_errhandler(mpi.world, mpi.bad_argument);
        return mpi.bad_argument;
    }
    /* A function ignores arguments beyond its own, and the caller clears the stack. */
    int error = next(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9], a[10], a[11], a[12]);
    const char *request_mark = strchr(counts, 'Q');
    if (arrays && request_mark && !error)
        keep_until_reused(arrays, handle_at(a[request_mark - counts], 0));
    else
        free(arrays);
    return error;
}
