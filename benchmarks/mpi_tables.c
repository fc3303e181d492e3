/* mpi_tables KIND COUNT: prints the CPU nanoseconds per call while one rank uses COUNT requests, communicators,
 * datatypes or threads in turn. It is the best of several rounds. */
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define ROUNDS 7
#define CALLS 280000

static int count, value;
static MPI_Request *requests;
static MPI_Comm *comms;
static MPI_Datatype *types;
static pthread_barrier_t together;

static double cpu_ns(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * 1e9 + used.tv_nsec;
}

static void use_requests(void) {
    for (int i = 0; i < CALLS / 2; i++)
        MPI_Start(&requests[i % count]), MPI_Wait(&requests[i % count], MPI_STATUS_IGNORE);
}

static void use_comms(void) {
    for (int i = 0; i < CALLS; i++)
        MPI_Barrier(comms[i % count]);
}

static void use_types(void) {
    for (int i = 0; i < CALLS; i++)
        MPI_Bcast(&value, 1, types[i % count], 0, MPI_COMM_SELF);
}

/* In twenty size classes, so that enough threads overflow the probe's cells. */
static void *broadcast(void *unused) {
    static char buffer[1 << 20];
    for (int i = 0; i < 10 * CALLS / count; i++)
        MPI_Bcast(buffer, 1 << i % 20, MPI_BYTE, 0, MPI_COMM_SELF);
    pthread_barrier_wait(&together);
    return unused;
}

static void use_threads(void) {
    pthread_t threads[count];
    for (int i = 0; i < count; i++)
        pthread_create(&threads[i], NULL, broadcast, NULL);
    for (int i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

int main(int argc, char **argv) {
    int level, threads = !strcmp(argv[1], "threads");
    void (*use)(void) = use_threads;
    count = atoi(argv[2]);
    MPI_Init_thread(&argc, &argv, threads ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    pthread_barrier_init(&together, NULL, count);
    if (!strcmp(argv[1], "requests")) {
        use = use_requests, requests = calloc(count, sizeof *requests);
        for (int i = 0; i < count; i++)
            MPI_Send_init(&value, 1, MPI_INT, MPI_PROC_NULL, 0, MPI_COMM_SELF, &requests[i]);
    } else if (!strcmp(argv[1], "communicators")) {
        use = use_comms, comms = calloc(count, sizeof *comms);
        for (int i = 0; i < count; i++)
            MPI_Comm_dup(MPI_COMM_SELF, &comms[i]);
    } else if (!strcmp(argv[1], "datatypes")) {
        use = use_types, types = calloc(count, sizeof *types);
        for (int i = 0; i < count; i++)
            MPI_Type_contiguous(1, MPI_INT, &types[i]), MPI_Type_commit(&types[i]);
    }
    double best_ns = 1e18;
    for (int round = 0; round < ROUNDS; round++) {
        double start_ns = cpu_ns();
        use();
        double spent_ns = cpu_ns() - start_ns;
        best_ns = spent_ns < best_ns ? spent_ns : best_ns;
    }
    printf("%.1f\n", best_ns / CALLS / (threads ? 10 : 1));
    return MPI_Finalize();
}
