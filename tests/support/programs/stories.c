/* Jobs that go on until they are ended: stories STORY. "exchange" and the listeners are healthy. */
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <string.h>
#include <unistd.h>

#include "give_way.h"

static int rank, size, value, sum;

static void allreduce(MPI_Comm comm) { MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, comm); }

static void *receive_from_next(void *unused)
{
    int word;
    MPI_Recv(&word, 1, MPI_INT, (rank + 1) % size, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return unused;
}

static void *compute(void *unused)
{
    for (volatile long step = 0;; step++)
        continue;
    return unused;
}

static void stay_away(void)
{
    for (;;)
        pause();
}

int main(int argc, char **argv)
{
    const char *story = argv[1];
    int provided;
    MPI_Comm half;
    MPI_Init_thread(&argc, &argv, strstr(story, "listener") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    MPI_Comm_split(MPI_COMM_WORLD, rank % 2, rank, &half);
    for (int step = 0; step < 3; step++)
        allreduce(MPI_COMM_WORLD);
    if (!strstr(story, "work") && strcmp(story, "main-is-listener") && strcmp(story, "exchange"))
        give_way();

    if (!strcmp(story, "absent") && rank != 1)
        allreduce(MPI_COMM_WORLD);
    if (!strcmp(story, "absent-from-half") && rank == 0)
        allreduce(half);
    if (!strcmp(story, "receives"))
        receive_from_next(NULL);
    if (!strcmp(story, "receive-and-barrier"))
        rank == 0 ? (void)receive_from_next(NULL) : (void)MPI_Barrier(MPI_COMM_WORLD);
    if (!strcmp(story, "killed"))
        rank == 1 ? (void)raise(SIGKILL) : (void)receive_from_next(NULL);
    if (!strcmp(story, "polling") && rank == 0) {
        MPI_Request request;
        MPI_Irecv(&value, 1, MPI_INT, 1, 7, MPI_COMM_WORLD, &request);
        for (int done = 0; !done;)
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
    if (!strcmp(story, "finalize-early") && rank == 0)
        MPI_Finalize();
    if (!strcmp(story, "listener")) {
        pthread_t listener;
        pthread_create(&listener, NULL, receive_from_next, NULL);
        for (;; usleep(100000))
            allreduce(MPI_COMM_WORLD);
    }
    if (!strcmp(story, "listener-beside-work")) {
        pthread_t listener;
        pthread_create(&listener, NULL, receive_from_next, NULL);
        compute(NULL);
    }
    if (!strcmp(story, "main-is-listener") || !strcmp(story, "receives-beside-work")) {
        pthread_t worker;
        pthread_create(&worker, NULL, compute, NULL);
        receive_from_next(NULL);
    }
    if (!strcmp(story, "exchange")) { /* until the file named after it exists; then it deadlocks */
        static char sent[1 << 24], received[1 << 24];
        for (; !sum; allreduce(MPI_COMM_WORLD)) {
            MPI_Sendrecv(sent, sizeof sent, MPI_BYTE, 1 - rank, 0, received, sizeof received, MPI_BYTE, 1 - rank, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            value = !access(argv[2], F_OK);
        }
        give_way();
        receive_from_next(NULL);
    }
    stay_away();
}
