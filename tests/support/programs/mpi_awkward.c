/* mpi_awkward CASE: things that programs do and that a probe must survive. Prints what MPI told it. */
#define _GNU_SOURCE
#include <mpi.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define IGNORE MPI_STATUS_IGNORE

static int rank, size, value, calls_each;
static pthread_barrier_t together;

static void idle(void) {
    while (access("finish", F_OK))
        usleep(10000);
}

/* In every size class, so that enough threads overflow the file's cells. */
static void *count_calls(void *comm) {
    static char buffer[1 << 20];
    pthread_barrier_wait(&together);
    for (int i = 0; i < calls_each; i++)
        MPI_Bcast(buffer, 1 << i % 20, MPI_BYTE, 0, *(MPI_Comm *)comm);
    pthread_barrier_wait(&together);
    return NULL;
}

static void *reduce(void *comm) {
    int sum;
    for (int i = 0; i < calls_each; i++)
        MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, *(MPI_Comm *)comm);
    return NULL;
}

static void in_threads(int number, int calls, void *(*job)(void *), MPI_Comm like) {
    pthread_t threads[200];
    MPI_Comm comms[200];
    calls_each = calls;
    pthread_barrier_init(&together, NULL, number);
    for (int i = 0; i < number; i++)
        MPI_Comm_dup(like, &comms[i]);
    for (int i = 0; i < number; i++)
        pthread_create(&threads[i], NULL, job, &comms[i]);
    for (int i = 0; i < number; i++)
        pthread_join(threads[i], NULL), MPI_Comm_free(&comms[i]);
}

static void huge(void) {
    size_t bytes = (size_t)3 << 30;
    void *untouched = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    MPI_Bcast(untouched, bytes / 8, MPI_DOUBLE, 0, MPI_COMM_SELF);
#if MPI_VERSION >= 4
    MPI_Bcast_c(untouched, bytes, MPI_BYTE, 0, MPI_COMM_SELF);
#else
    MPI_Datatype block;
    MPI_Type_contiguous(bytes / 8, MPI_DOUBLE, &block), MPI_Type_commit(&block);
    MPI_Bcast(untouched, 1, block, 0, MPI_COMM_SELF);
#endif
}

static void on_error(MPI_Comm *comm, int *error, ...) {
    int class;
    MPI_Error_class(*error, &class);
    printf("class %d on %s\n", class, *comm == WORLD ? "the world" : "another");
}

static void mistakes(void) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(on_error, &handler);
    MPI_Comm_set_errhandler(WORLD, handler), MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
    MPI_Send(&value, 1, MPI_DATATYPE_NULL, 0, 0, WORLD);
    MPI_Send(&value, 1, MPI_INT, 0, 0, MPI_COMM_NULL);
    MPI_Send(&value, 1, MPI_INT, 99, 0, WORLD);
    MPI_Send(&value, -1, MPI_INT, 0, 0, WORLD);
    MPI_Barrier(MPI_COMM_NULL);
}

/* Each new communicator gets the handle of the last, with its ranks in the opposite order. */
static void reuse(void) {
    for (int i = 0; i < 6; i++) {
        MPI_Comm comm;
        int there;
        MPI_Comm_split(WORLD, 0, i % 2 ? -rank : rank, &comm);
        MPI_Comm_rank(comm, &there);
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 1 - there, 0, 1 - there, 0, comm, IGNORE);
        MPI_Comm_free(&comm);
    }
}

/* Rank 0 stays in a call until the last rank sees the file "finish". */
static void stuck(const char *in) {
    MPI_Comm reversed;
    MPI_Request request;
    MPI_Comm_split(WORLD, 0, -rank, &reversed);
    MPI_Barrier(reversed);
    if (rank)
        idle();
    if (!strcmp(in, "Barrier")) {
        MPI_Barrier(reversed);
    } else if (rank) {
        MPI_Send(&value, 1, MPI_INT, 1, 0, reversed);
    } else if (!strcmp(in, "Recv") || !strcmp(in, "any")) {
        MPI_Recv(&value, 1, MPI_INT, *in == 'a' ? MPI_ANY_SOURCE : 0, 0, reversed, IGNORE);
    } else {
        MPI_Irecv(&value, 1, MPI_INT, 0, 0, reversed, &request);
        for (int done = !strcmp(in, "Wait"); !done;)
            MPI_Test(&request, &done, IGNORE);
        MPI_Wait(&request, IGNORE);
    }
}

int main(int argc, char **argv) {
    int level;
#define CASE(name) if (!strcmp(argv[1], name))
    MPI_Init_thread(&argc, &argv, strstr(argv[1], "threads") ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    CASE("threads") in_threads(4, 20000, count_calls, MPI_COMM_SELF);
    CASE("many_threads") in_threads(200, 100, count_calls, MPI_COMM_SELF);
    CASE("collective_threads") in_threads(2, 50, reduce, WORLD);
    CASE("huge") huge();
    CASE("mistakes") mistakes();
    CASE("reuse") reuse();
    CASE("stuck") stuck(argv[2]);
    CASE("idle") idle();
    CASE("fork") {
        if (!fork())
            exit(0);
        wait(NULL);
        MPI_Barrier(WORLD);
        idle();
    }
    CASE("close") {
        for (int descriptor = 200; descriptor < 300; descriptor++)
            close(descriptor);
        MPI_Barrier(WORLD);
        idle();
    }
    CASE("die") {
        MPI_Barrier(WORLD);
        raise(SIGKILL);
    }
    CASE("use") {
        enum { BYTES = 64 << 20 };
        char *memory = memset(malloc(BYTES), 1, BYTES);
        FILE *sink = fopen("/dev/null", "w");
        fwrite(memory, 1, BYTES, sink), fclose(sink), free(memory);
    }
    CASE("spawn") {
        MPI_Comm family;
        MPI_Comm_get_parent(&family);
        if (family == MPI_COMM_NULL)
            MPI_Comm_spawn(argv[0], argv + 1, 1, MPI_INFO_NULL, 0, WORLD, &family, MPI_ERRCODES_IGNORE);
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 0, 0, 0, 0, family, IGNORE);
        MPI_Comm_disconnect(&family);
    }
    MPI_Allreduce(MPI_IN_PLACE, &size, 1, MPI_INT, MPI_SUM, WORLD);
    if (!rank)
        printf("sum %d\n", size);
    return MPI_Finalize();
}
