/* mpi_planted CASE STEPS: a job whose waiting is planted, and which times itself.
 *
 * Each rank writes "times.RANK": its time in MPI_Init, and for every step when it reached the exchange and
 * when it left it. It then idles outside MPI until a file named "finish" appears. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define LARGE (2 << 20) /* doubles: 16 MB */
#define HALO (32 << 10)

static const char *planted;
static int rank, size;
static double *out, *in;
static MPI_Comm half;

static double now_s(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

static int is(const char *name) {
    return !strcmp(planted, name);
}

static void work(int step) {
    int last = rank == size - 1;
    if (is("rapid"))
        for (double until_s = now_s() + (last ? 7e-6 : 3e-6); now_s() < until_s;)
            continue;
    else if (is("steps"))
        usleep(10000 * (rank + 1));
    else if (is("rotating"))
        usleep(step % size == rank ? 20000 : 5000);
    else if (!strstr(planted, "large") && !is("overlap"))
        usleep(last ? 20000 : 5000);
}

static void halo(int count) {
    MPI_Request requests[4];
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    MPI_Irecv(in, count, MPI_DOUBLE, left, 0, WORLD, &requests[0]);
    MPI_Irecv(in + count, count, MPI_DOUBLE, right, 1, WORLD, &requests[1]);
    MPI_Isend(out, count, MPI_DOUBLE, right, 0, WORLD, &requests[2]);
    MPI_Isend(out, count, MPI_DOUBLE, left, 1, WORLD, &requests[3]);
    MPI_Waitall(4, requests, (MPI_Status[4]){0});
}

/* Whether the ranks have agreed to stop. */
static int exchange(int hurried) {
    int left = (rank + size - 1) % size, right = (rank + 1) % size, done = 0;
    MPI_Request request;
    if (is("late_root")) {
        MPI_Bcast(out, 8, MPI_DOUBLE, size - 1, WORLD);
    } else if (is("ring") || is("large_ring")) {
        int count = is("ring") ? 8 : LARGE;
        MPI_Sendrecv(out, count, MPI_DOUBLE, right, 0, in, count, MPI_DOUBLE, left, 0, WORLD, MPI_STATUS_IGNORE);
    } else if (is("halo") || is("large_halo")) {
        halo(is("halo") ? HALO : LARGE / 2);
    } else if (is("overlap")) { /* all work, though with polls in it */
        for (clock_t until = clock() + CLOCKS_PER_SEC / 1000; clock() < until;)
            continue;
        for (int poll = 0; poll < 100; poll++)
            MPI_Iprobe(left, 0, WORLD, &done, MPI_STATUS_IGNORE);
    } else if (is("polling")) {
        MPI_Irecv(in, 8, MPI_DOUBLE, left, 0, WORLD, &request);
        MPI_Send(out, 8, MPI_DOUBLE, right, 0, WORLD);
        while (!done)
            MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    } else {
        out[0] = hurried;
        MPI_Allreduce(out, in, is("large") ? LARGE : 1, MPI_DOUBLE, MPI_SUM, is("halves") ? half : WORLD);
        return in[0] > 0;
    }
    return 0;
}

int main(int argc, char **argv) {
    planted = argv[1];
    int steps = atoi(argv[2]);
    double *times = memset(malloc(16 * steps), 1, 16 * steps);
    size_t bytes = 8 * (strstr(planted, "large") ? LARGE : 2 * HALO);
    out = memset(malloc(bytes), 0x3f, bytes), in = memset(malloc(bytes), 0x3f, bytes);
    double init_s = -now_s();
    MPI_Init(&argc, &argv);
    init_s += now_s();
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    if (is("halves"))
        MPI_Comm_split(WORLD, rank % 2, -rank, &half);
    /* On a busy machine, where spinning ranks share a core, these two would take minutes. */
    double deadline_s = now_s() + (is("rapid") || is("large") ? 4 : 1e9);
    for (int step = 0; step < steps; step++) {
        work(step);
        times[2 * step] = now_s();
        if (exchange(times[2 * step] > deadline_s))
            steps = step + 1;
        times[2 * step + 1] = now_s();
    }
    char name[32], draft[32];
    sprintf(name, "times.%d", rank), sprintf(draft, "draft.%d", rank);
    FILE *record = fopen(draft, "w");
    fwrite(&init_s, 8, 1, record);
    fwrite(times, 16, steps, record);
    fclose(record);
    rename(draft, name);
    while (access("finish", F_OK))
        usleep(10000);
    return MPI_Finalize();
}
