/* Steps of 20 ms for 2 minutes, all through one wrapper of MPI. usage: nested_loops chores|neighbours|twins|solver|traces */
#include <dlfcn.h>
#include <errno.h>
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#define FUNCTION __attribute__((noinline)) static void

static double began_s;

FUNCTION sum(int count) {
    double values[64] = {0};
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

/* It works until its own time, however late a busy machine has made it. */
static void work_until(double steps) {
    double left_s = began_s + 0.02 * steps - MPI_Wtime();
    if (left_s > 0)
        nanosleep(&(struct timespec){0, (long)(1e9 * left_s)}, NULL);
}

FUNCTION solve(int step) {
    volatile char workspace[2000];
    int iterations = 6 + rand() % 6;
    sum(3);
    for (int i = 1; i <= iterations; i++) {
        work_until(step + (double)i / iterations);
        sum(1);
        workspace[i] = 0;
    }
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    if (!strcmp(argv[1], "traces")) {
        errno = 77;
        sum(1);
        int error = errno;
        printf("%d %d\n", dlopen("libgcc_s.so.1", RTLD_LAZY | RTLD_NOLOAD) != NULL, error);
        return MPI_Finalize();
    }
    began_s = MPI_Wtime();
    for (int step = 0; step < 6000; step++) {
        if (!strcmp(argv[1], "solver")) {
            sum(2);
            solve(step);
        } else if (!strcmp(argv[1], "neighbours")) {
            work_until(step + 1);
            for (volatile int side = 0; side < 6; side++)
                sum(2);
        } else if (!strcmp(argv[1], "twins")) { /* only the return addresses tell these two calls apart */
            work_until(step + 0.5);
            sum(2);
            work_until(step + 1);
            sum(2);
        } else {
            if (rand() % 10)
                sum(2);
            else
                sum(4), sum(8), sum(16), sum(32);
            work_until(step + 1);
            MPI_Barrier(MPI_COMM_WORLD);
            MPI_Barrier(MPI_COMM_WORLD);
        }
    }
    return MPI_Finalize();
}
