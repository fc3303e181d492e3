/* Two ranks call every function that the probe wraps, and print "NAME BYTES" for each call they make.
 * With -DLARGE they use the large-count forms. */
#include <mpi.h>
#include <stdio.h>

#ifdef LARGE
#define WIDE(name) MPI_##name##_c
typedef MPI_Count count;
typedef MPI_Aint place;
#else
#define WIDE(name) MPI_##name
typedef int count;
typedef int place;
#endif

#define CALL(name, bytes, ...) (fprintf(calls, #name " %d\n", (int)(bytes)), MPI_##name(__VA_ARGS__))
#define SIZED(name, bytes, ...) (fprintf(calls, #name " %d\n", (int)(bytes)), WIDE(name)(__VA_ARGS__))
#define WAIT CALL(Wait, 0, &request, IGNORE)
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define HAS_MPI_4
#define START(bytes) CALL(Start, bytes, &request), WAIT, CALL(Request_free, 0, &request)
#define PERSISTENT(name, bytes, ...) (SIZED(name##_init, 0, __VA_ARGS__, MPI_INFO_NULL, &request), START(bytes))
#else
#define PERSISTENT(...) 0
#endif
/* A collective in its blocking, nonblocking and persistent forms. */
#define FORMS(name, twin, bytes, ...) \
    (SIZED(name, bytes, __VA_ARGS__), SIZED(twin, bytes, __VA_ARGS__, &request), WAIT, \
     PERSISTENT(name, bytes, __VA_ARGS__))
#define IGNORE MPI_STATUS_IGNORE
#define WORLD MPI_COMM_WORLD
#define INT MPI_INT
#define NO_TYPE MPI_DATATYPE_NULL

static FILE *calls;
static int rank, other, flag, which, out[64], in[64];
static MPI_Request request, pair[2];
static MPI_Status statuses[2];

static void post_pair(void) {
    SIZED(Irecv, 20, in, 5, INT, other, 0, WORLD, &pair[0]);
    SIZED(Isend, 20, out, 5, INT, other, 0, WORLD, &pair[1]);
}

static void point_to_point(void) {
    static char buffer[4096];
    MPI_Buffer_attach(buffer, sizeof buffer);
#define READY SIZED(Irecv, 12, in, 3, INT, other, 0, WORLD, &pair[0]), CALL(Barrier, 0, WORLD)
#define RECEIVED CALL(Wait, 0, &pair[0], IGNORE)
#define MODE(blocking, nonblocking, persistent) \
    READY, SIZED(blocking, 12, out, 3, INT, other, 0, WORLD), RECEIVED; \
    READY, SIZED(nonblocking, 12, out, 3, INT, other, 0, WORLD, &request), WAIT, RECEIVED; \
    SIZED(persistent, 0, out, 3, INT, other, 0, WORLD, &request); \
    READY, CALL(Start, 12, &request), WAIT, RECEIVED, CALL(Request_free, 0, &request);
    MODE(Send, Isend, Send_init)
    MODE(Bsend, Ibsend, Bsend_init)
    MODE(Ssend, Issend, Ssend_init)
    MODE(Rsend, Irsend, Rsend_init)
    SIZED(Recv_init, 0, in, 7, INT, other, 0, WORLD, &pair[0]);
    SIZED(Send_init, 0, out, 7, INT, other, 0, WORLD, &pair[1]);
    for (int i = 0; i < 3; i++)
        CALL(Startall, 56, 2, pair), CALL(Waitall, 0, 2, pair, statuses);
    CALL(Request_free, 0, &pair[0]), CALL(Request_free, 0, &pair[1]);
    SIZED(Sendrecv, 16, out, 2, MPI_DOUBLE, other, 0, in, 9, MPI_DOUBLE, other, 0, WORLD, IGNORE);
    SIZED(Sendrecv_replace, 6, in, 3, MPI_SHORT, other, 0, other, 0, WORLD, IGNORE);
    SIZED(Send, 0, out, 3, INT, MPI_PROC_NULL, 0, WORLD);

    MPI_Message message;
    for (int i = 0; i < 3; i++)
        SIZED(Bsend, 8, out, 2, INT, other, 0, WORLD);
    CALL(Probe, 0, other, 0, WORLD, IGNORE), CALL(Iprobe, 0, other, 0, WORLD, &flag, IGNORE);
    SIZED(Recv, 8, in, 2, INT, MPI_ANY_SOURCE, 0, WORLD, IGNORE);
    CALL(Mprobe, 0, other, 0, WORLD, &message, IGNORE), SIZED(Mrecv, 8, in, 2, INT, &message, IGNORE);
    for (flag = 0; !flag;)
        CALL(Improbe, 0, other, 0, WORLD, &flag, &message, IGNORE);
    SIZED(Imrecv, 8, in, 2, INT, &message, &request);
    CALL(Request_get_status, 0, request, &flag, IGNORE), CALL(Test, 0, &request, &flag, IGNORE), WAIT;
    SIZED(Irecv, 4, in, 1, INT, other, 99, WORLD, &request), CALL(Cancel, 0, &request), WAIT;

    int places[2];
    post_pair();
    CALL(Testany, 0, 2, pair, &which, &flag, IGNORE), CALL(Testsome, 0, 2, pair, &which, places, statuses);
    CALL(Testall, 0, 2, pair, &flag, statuses), CALL(Waitany, 0, 2, pair, &which, IGNORE);
    CALL(Waitsome, 0, 2, pair, &which, places, statuses), CALL(Waitall, 0, 2, pair, statuses);
}

static void mpi_4(void) {
#ifdef HAS_MPI_4
    CALL(Barrier_init, 0, WORLD, MPI_INFO_NULL, &request), START(0);
    SIZED(Isendrecv, 8, out, 2, INT, other, 0, in, 5, INT, other, 0, WORLD, &request), WAIT;
    SIZED(Isendrecv_replace, 12, in, 3, INT, other, 0, other, 0, WORLD, &request), WAIT;
    CALL(Precv_init, 0, in, 4, 2, INT, other, 0, WORLD, MPI_INFO_NULL, &pair[0]);
    CALL(Psend_init, 0, out, 4, 2, INT, other, 0, WORLD, MPI_INFO_NULL, &pair[1]);
    CALL(Startall, 64, 2, pair);
    CALL(Pready, 0, 0, pair[1]), CALL(Pready_range, 0, 1, 2, pair[1]), CALL(Pready_list, 0, 1, (int[]){3}, pair[1]);
    CALL(Parrived, 0, pair[0], 0, &flag), CALL(Waitall, 0, 2, pair, statuses);
    CALL(Request_free, 0, &pair[0]), CALL(Request_free, 0, &pair[1]);
#endif
}

static void collectives(void) {
    count uneven[] = {3, 5}, mine[] = {uneven[rank], uneven[rank]}, twos[] = {2, 2};
    place places[] = {0, 8}, byte_places[] = {0, 32};
    MPI_Datatype ints[] = {INT, INT};
    int own = 4 * (int)uneven[rank];
    CALL(Ibarrier, 0, WORLD, &request), WAIT;
    FORMS(Bcast, Ibcast, 28, in, 7, INT, 0, WORLD);
    FORMS(Reduce, Ireduce, 24, out, in, 6, INT, MPI_SUM, 1, WORLD);
    FORMS(Allreduce, Iallreduce, 40, out, in, 5, MPI_DOUBLE, MPI_SUM, WORLD);
    FORMS(Scan, Iscan, 4, out, in, 1, INT, MPI_SUM, WORLD);
    FORMS(Exscan, Iexscan, 8, out, in, 2, INT, MPI_SUM, WORLD);
    FORMS(Reduce_scatter, Ireduce_scatter, 32, out, in, uneven, INT, MPI_SUM, WORLD);
    FORMS(Reduce_scatter_block, Ireduce_scatter_block, 24, out, in, 3, INT, MPI_SUM, WORLD);
    FORMS(Gather, Igather, 12, out, 3, INT, in, 3, INT, 0, WORLD);
    FORMS(Gatherv, Igatherv, own, out, uneven[rank], INT, in, uneven, places, INT, 0, WORLD);
    FORMS(Allgather, Iallgather, 16, out, 4, INT, in, 4, INT, WORLD);
    FORMS(Allgatherv, Iallgatherv, own, out, uneven[rank], INT, in, uneven, places, INT, WORLD);
    FORMS(Scatter, Iscatter, 20, out, 5, INT, in, 5, INT, 1, WORLD);
    FORMS(Scatterv, Iscatterv, own, out, uneven, places, INT, in, uneven[rank], INT, 1, WORLD);
    FORMS(Alltoall, Ialltoall, 24, out, 3, INT, in, 3, INT, WORLD);
    FORMS(Alltoallv, Ialltoallv, 32, out, uneven, places, INT, in, mine, places, INT, WORLD);
    FORMS(Alltoallw, Ialltoallw, 32, out, uneven, byte_places, ints, in, mine, byte_places, ints, WORLD);

    /* In place, the send arguments mean nothing. */
    void *root_in_place = rank ? out : MPI_IN_PLACE;
    SIZED(Allreduce, 12, MPI_IN_PLACE, in, 3, INT, MPI_SUM, WORLD);
    SIZED(Allgather, 16, MPI_IN_PLACE, 77, NO_TYPE, in, 4, INT, WORLD);
    SIZED(Allgatherv, own, MPI_IN_PLACE, 77, NO_TYPE, in, uneven, places, INT, WORLD);
    SIZED(Gather, 12, root_in_place, rank ? 3 : 77, rank ? INT : NO_TYPE, in, 3, INT, 0, WORLD);
    SIZED(Scatter, 12, out, 3, INT, root_in_place, rank ? 3 : 77, rank ? INT : NO_TYPE, 0, WORLD);
    SIZED(Scatterv, own, out, uneven, places, INT, root_in_place, rank ? 5 : 77, INT, 0, WORLD);
    SIZED(Alltoall, 24, MPI_IN_PLACE, 77, NO_TYPE, in, 3, INT, WORLD);
    SIZED(Alltoallv, 16, MPI_IN_PLACE, NULL, NULL, NO_TYPE, in, twos, places, INT, WORLD);

    MPI_Comm line;
    MPI_Aint neighbor_places[] = {0, 32};
    CALL(Cart_create, 0, WORLD, 1, (int[]){2}, (int[]){0}, 0, &line);
    FORMS(Neighbor_allgather, Ineighbor_allgather, 12, out, 3, INT, in, 3, INT, line);
    FORMS(Neighbor_allgatherv, Ineighbor_allgatherv, 8, out, 2, INT, in, twos, places, INT, line);
    FORMS(Neighbor_alltoall, Ineighbor_alltoall, 24, out, 3, INT, in, 3, INT, line);
    FORMS(Neighbor_alltoallv, Ineighbor_alltoallv, 16, out, twos, places, INT, in, twos, places, INT, line);
    FORMS(Neighbor_alltoallw, Ineighbor_alltoallw, 16, out, twos, neighbor_places, ints, in, twos, neighbor_places,
         ints, line);
    MPI_Comm sub;
    CALL(Cart_sub, 0, line, (int[]){1}, &sub);
}

static void communicators(MPI_Group all) {
    MPI_Comm made, alone, inter;
    CALL(Comm_dup, 0, WORLD, &made), CALL(Comm_free, 0, &made);
    CALL(Comm_dup_with_info, 0, WORLD, MPI_INFO_NULL, &made), CALL(Comm_disconnect, 0, &made);
    CALL(Comm_idup, 0, WORLD, &made, &request), WAIT;
    CALL(Comm_create, 0, WORLD, all, &made), CALL(Comm_create_group, 0, WORLD, all, 1, &made);
    CALL(Comm_split_type, 0, WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &made);
    CALL(Graph_create, 0, WORLD, 2, (int[]){1, 2}, (int[]){1, 0}, 0, &made);
    SIZED(Neighbor_alltoall, 12, out, 3, INT, in, 3, INT, made);
    CALL(Dist_graph_create, 0, WORLD, 1, &rank, (int[]){1}, &other, (int[]){1}, MPI_INFO_NULL, 0, &made);
    CALL(Dist_graph_create_adjacent, 0, WORLD, 1, &other, (int[]){1}, 1, &other, (int[]){1}, MPI_INFO_NULL, 0, &made);
    SIZED(Neighbor_alltoall, 12, out, 3, INT, in, 3, INT, made);
    CALL(Comm_split, 0, WORLD, rank, 0, &alone), CALL(Intercomm_create, 0, alone, 0, WORLD, other, 5, &inter);

    /* On the root's side of an intercommunicator, half of the arguments mean nothing. */
    int root = rank ? 0 : MPI_ROOT;
    SIZED(Bcast, 12, in, 3, INT, root, inter);
    SIZED(Gather, rank ? 12 : 0, out, rank ? 3 : 77, INT, in, 3, INT, root, inter);
    SIZED(Scatter, rank ? 12 : 0, out, 3, INT, in, rank ? 3 : 77, INT, root, inter);
    SIZED(Alltoall, 12, out, 3, INT, in, 3, INT, inter);
    SIZED(Sendrecv, 4, out, 1, INT, 0, 0, in, 1, INT, 0, 0, inter, IGNORE);
    CALL(Intercomm_merge, 0, inter, rank, &made);
}

static void one_sided(MPI_Group all) {
    MPI_Win window, spare;
    void *base;
    SIZED(Win_create, 0, in, sizeof in, 4, MPI_INFO_NULL, WORLD, &spare), CALL(Win_free, 0, &spare);
    SIZED(Win_allocate_shared, 0, 64, 4, MPI_INFO_NULL, WORLD, &base, &spare), CALL(Win_free, 0, &spare);
    CALL(Win_create_dynamic, 0, MPI_INFO_NULL, WORLD, &spare), CALL(Win_free, 0, &spare);
    SIZED(Win_allocate, 0, 512, 4, MPI_INFO_NULL, WORLD, &base, &window);
    CALL(Win_fence, 0, 0, window);
    SIZED(Put, 12, out, 3, INT, other, 0, 3, INT, window), SIZED(Get, 8, in, 2, INT, other, 8, 2, INT, window);
    SIZED(Accumulate, 16, out, 4, INT, other, 16, 4, INT, MPI_SUM, window);
    CALL(Win_fence, 0, MPI_MODE_NOSUCCEED, window);
#define EPOCH CALL(Win_post, 0, all, 0, window), CALL(Win_start, 0, all, 0, window), CALL(Win_complete, 0, window)
    EPOCH, CALL(Win_wait, 0, window), EPOCH;
    for (flag = 0; !flag;)
        CALL(Win_test, 0, window, &flag);
    CALL(Barrier, 0, WORLD);
    CALL(Win_lock, 0, MPI_LOCK_SHARED, other, 0, window);
    SIZED(Get_accumulate, 8, out, 2, INT, in, 2, INT, other, 0, 2, INT, MPI_SUM, window);
    CALL(Win_flush, 0, other, window), CALL(Fetch_and_op, 4, out, in, INT, other, 0, MPI_SUM, window);
    CALL(Win_flush_local, 0, other, window), CALL(Compare_and_swap, 4, out, out + 1, in, INT, other, 9, window);
    CALL(Win_unlock, 0, other, window), CALL(Win_lock_all, 0, 0, window);
    SIZED(Rput, 4, out, 1, INT, other, 20, 1, INT, window, &request), WAIT;
    SIZED(Rget, 4, in, 1, INT, other, 21, 1, INT, window, &request), WAIT;
    SIZED(Raccumulate, 4, out, 1, INT, other, 22, 1, INT, MPI_SUM, window, &request), WAIT;
    SIZED(Rget_accumulate, 4, out, 1, INT, in, 1, INT, other, 23, 1, INT, MPI_SUM, window, &request), WAIT;
    CALL(Win_flush_all, 0, window), CALL(Win_flush_local_all, 0, window), CALL(Win_sync, 0, window);
    CALL(Win_unlock_all, 0, window), CALL(Win_free, 0, &window);
}

static void files(void) {
    MPI_File file;
    MPI_Offset offset;
    MPI_Info info;
    MPI_Info_create(&info);
    CALL(File_open, 0, WORLD, "data", MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file);
    CALL(File_set_info, 0, file, info), CALL(File_set_atomicity, 0, file, 0);
    CALL(File_preallocate, 0, file, 1024), CALL(File_set_size, 0, file, 4096), CALL(File_get_size, 0, file, &offset);
    CALL(File_set_view, 0, file, 0, INT, INT, "native", MPI_INFO_NULL);
#define ACCESS(verb) \
    BOTH_IO(verb, , 4, in, 1, INT), BOTH_IO(verb, _all, 8, in, 2, INT), BOTH_IO(verb, _shared, 12, in, 3, INT); \
    BOTH_IO(verb, _at, 16, 8 * rank, in, 4, INT), BOTH_IO(verb, _at_all, 20, 8 * rank, in, 5, INT); \
    SIZED(File_##verb##_ordered, 24, file, in, 6, INT, IGNORE); \
    SPLIT(verb, _all, 4, in, 1, INT), SPLIT(verb, _ordered, 8, in, 2, INT), SPLIT(verb, _at_all, 12, 0, in, 3, INT);
#define BOTH_IO(verb, how, bytes, ...) \
    SIZED(File_##verb##how, bytes, file, __VA_ARGS__, IGNORE), \
        SIZED(File_i##verb##how, bytes, file, __VA_ARGS__, &request), WAIT
#define SPLIT(verb, how, bytes, ...) \
    SIZED(File_##verb##how##_begin, bytes, file, __VA_ARGS__), CALL(File_##verb##how##_end, 0, file, in, statuses)
    ACCESS(write)
    CALL(File_sync, 0, file), CALL(File_seek_shared, 0, file, 0, MPI_SEEK_SET);
    CALL(File_get_position_shared, 0, file, &offset);
    ACCESS(read)
    CALL(File_close, 0, &file), CALL(Barrier, 0, WORLD);
    if (!rank)
        CALL(File_delete, 0, "data", MPI_INFO_NULL);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank);
    other = 1 - rank;
    calls = fopen(rank ? "calls.1" : "calls.0", "w");
    fputs("Init 0\nFinalize 0\n", calls);
    MPI_Group all;
    MPI_Comm_group(WORLD, &all);
    point_to_point();
    mpi_4();
    collectives();
    communicators(all);
    one_sided(all);
    files();
    return MPI_Finalize();
}
