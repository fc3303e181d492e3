/* mpi_awkward CASE: things that programs do and that a probe must survive. Prints what MPI told it. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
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
/* Where handles are pointers, MPI checks only for a null one. */
#define INVALID(type) ((type)(sizeof(type) == sizeof(int) ? 12345L : 0))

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

static void abort_on_error(MPI_Comm *comm, int *error, ...) {
    MPI_Abort(WORLD, 9);
}

static void handle_errors_with(MPI_Comm_errhandler_function *function) {
    MPI_Errhandler handler;
    MPI_Comm_create_errhandler(function, &handler);
    MPI_Comm_set_errhandler(WORLD, handler), MPI_Comm_set_errhandler(MPI_COMM_SELF, handler);
}

/* Errors are handled on one communicator only, so an error on any other ends the job. */
static void invalid_types(int with_handler) {
    MPI_Comm comm;
    MPI_Request request;
    MPI_Datatype types[3] = {INVALID(MPI_Datatype)};
    int refused = 0, result;
    MPI_Errhandler handler = MPI_ERRORS_RETURN;
    if (with_handler)
        MPI_Comm_create_errhandler(on_error, &handler);
    MPI_Comm_dup(WORLD, &comm), MPI_Comm_set_errhandler(comm, handler);
    MPI_Type_contiguous(1, MPI_INT, &types[1]); /* never committed */
    types[2] = MPI_DATATYPE_NULL;
    for (int i = 0; i < 3; i++) {
        refused += MPI_Send(&value, 1, types[i], 0, 0, comm) != MPI_SUCCESS;
        refused += MPI_Irecv(&value, 1, types[i], 0, 0, comm, &request) != MPI_SUCCESS;
        refused += MPI_Bcast(&value, 1, types[i], 0, comm) != MPI_SUCCESS;
        refused += MPI_Alltoallw(&value, (int[]){1}, (int[]){0}, &types[i], &result, (int[]){1}, (int[]){0},
                                 &types[i], comm) != MPI_SUCCESS;
    }
#ifdef MPICH /* in Open MPI, this would point to freed memory */
    MPI_Datatype stale = types[1];
    MPI_Type_commit(&types[1]), MPI_Bcast(&value, 1, types[1], 0, comm), MPI_Type_free(&types[1]);
    MPI_Bcast(&value, 1, stale, 0, comm);
#endif
    printf("%d refused\n", refused);
}

static void invalid_comms(void) {
    MPI_Comm made, stale;
    handle_errors_with(on_error);
    MPI_Comm_dup(WORLD, &made), MPI_Barrier(made);
    stale = made;
    MPI_Comm_free(&made);
#ifdef MPICH /* in Open MPI, this would point to freed memory */
    MPI_Barrier(stale);
#endif
    MPI_Send(&value, 1, MPI_INT, 0, 0, INVALID(MPI_Comm));
    MPI_Barrier(INVALID(MPI_Comm));
}

/* What a program could notice of a guest in its process. */
static void show_state(void) {
    errno = EXDEV;
    MPI_Bcast(&value, 1, MPI_INT, 0, WORLD);
    printf("errno %d\n", errno);
    dlerror();
    MPI_Barrier(WORLD);
    printf("dlerror %s\n", dlerror() ? "set" : "clear");
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    for (int number = 1; number < 32; number++) {
        struct sigaction action;
        Dl_info owner = {.dli_fname = ""};
        sigaction(number, NULL, &action);
        dladdr(action.sa_handler, &owner);
        printf("signal %d: %d %d %s\n", number, sigismember(&blocked, number), action.sa_handler == SIG_IGN,
               owner.dli_fname ? owner.dli_fname : "");
    }
}

static void *receive(void *datatype) {
    int received[3];
    MPI_Send(&rank, 1, MPI_INT, 0, 1, WORLD);
    MPI_Recv(received, 1, *(MPI_Datatype *)datatype, 0, 2, WORLD, IGNORE);
    return NULL;
}

/* MPI lets a program free a datatype while a call of another thread's still uses it. */
static void free_type_in_use(void) {
    pthread_t thread;
    MPI_Datatype datatype, copy;
    MPI_Type_contiguous(3, MPI_INT, &datatype), MPI_Type_commit(&datatype);
    copy = datatype;
    pthread_create(&thread, NULL, receive, &copy);
    MPI_Recv(&value, 1, MPI_INT, 0, 1, WORLD, IGNORE);
    idle();
    MPI_Type_free(&datatype);
    MPI_Send((int[]){1, 2, 3}, 3, MPI_INT, 0, 2, WORLD);
    pthread_join(thread, NULL);
}

/* MPI-IO too frees datatypes in the middle of a call. These are enough to hit every slot of a hash table. */
static void free_other_types(void *in, void *out, int *count, MPI_Datatype *datatype) {
    static MPI_Datatype others[5000];
    for (int i = 0; i < 5000; i++)
        MPI_Type_contiguous(2, MPI_INT, &others[i]);
    for (int i = 0; i < 5000; i++)
        MPI_Type_free(&others[i]);
}

static void free_types_during_call(void) {
    MPI_Op op;
    MPI_Op_create(free_other_types, 1, &op);
    MPI_Reduce(&rank, &value, 1, MPI_INT, op, 0, WORLD);
}

/* Each new datatype gets the handle of the last, with another size. */
static void reuse_types(void) {
    for (int count = 1; count <= 4; count++) {
        MPI_Datatype datatype;
        MPI_Type_contiguous(count, MPI_INT, &datatype), MPI_Type_commit(&datatype);
        MPI_Bcast((int[4]){0}, 1, datatype, 0, WORLD);
        MPI_Type_free(&datatype);
    }
}

/* The function in the MPI library itself, which the probe does not see. */
static void *unseen(const char *name) {
    Dl_info library;
    dladdr(dlsym(RTLD_DEFAULT, "PMPI_Comm_rank"), &library);
    return dlsym(dlopen(library.dli_fname, RTLD_LAZY), name);
}

/* Only rank 0 uses the communicator before its first collective. */
static void unseen_comm(void) {
    MPI_Comm comm;
    ((int (*)(MPI_Comm, MPI_Comm *))unseen("PMPI_Comm_dup"))(WORLD, &comm);
    if (!rank)
        MPI_Sendrecv_replace(&value, 1, MPI_INT, 0, 0, 0, 0, comm, IGNORE);
    MPI_Allgather(MPI_IN_PLACE, 0, MPI_INT, (int[2]){0}, 1, MPI_INT, comm);
}

/* The probe sees every rank's request being made, except rank 0's. */
static void unseen_request(void) {
    MPI_Request request;
    __typeof__(&MPI_Send_init) send_init = rank ? MPI_Send_init : unseen("PMPI_Send_init");
    send_init(&rank, 1, MPI_INT, rank, 0, WORLD, &request);
    MPI_Start(&request), MPI_Recv(&value, 1, MPI_INT, rank, 0, WORLD, IGNORE), MPI_Wait(&request, IGNORE);
}

/* Request i sends i % 7 bytes. Every other one is freed before the rest are started. */
static void many_requests(void) {
    enum { COUNT = 7000 };
    static MPI_Request requests[COUNT];
    char buffer[8] = {0}, received[8];
    for (int i = 0; i < COUNT; i++)
        MPI_Send_init(buffer, i % 7, MPI_BYTE, 0, 0, WORLD, &requests[i]);
    for (int i = 1; i < COUNT; i += 2)
        MPI_Request_free(&requests[i]);
    for (int i = 0; i < COUNT; i += 2)
        MPI_Start(&requests[i]), MPI_Recv(received, 8, MPI_BYTE, 0, 0, WORLD, IGNORE), MPI_Wait(&requests[i], IGNORE);
}

static void mistakes(void) {
    handle_errors_with(on_error);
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

#ifdef OWN_ASAN_DEFAULTS
const char *__asan_default_options(void) {
    return "exitcode=33";
}
#endif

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
    CASE("invalid_types") invalid_types(argc > 2);
    CASE("invalid_comms") invalid_comms();
    CASE("fatal_mistake") MPI_Send(&value, 1, INVALID(MPI_Datatype), 0, 0, WORLD);
    CASE("abort_in_handler") handle_errors_with(abort_on_error), MPI_Barrier(MPI_COMM_NULL);
    CASE("state") show_state();
    CASE("signal") raise(SIGTERM);
    CASE("overflow") ((volatile char *)malloc(1))[argc] = 1;
    CASE("free_type_threads") free_type_in_use();
    CASE("free_other_types") free_types_during_call();
    CASE("reuse_types") reuse_types();
    CASE("unseen_comm") unseen_comm();
    CASE("unseen_request") unseen_request();
    CASE("many_requests") many_requests();
    CASE("orphans") {
        if (!fork())
            idle(), _exit(0);
        system("until [ -e finish ]; do sleep 0.1; done &");
    }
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
