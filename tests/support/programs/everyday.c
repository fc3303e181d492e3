// An MPI job with one everyday problem. usage: everyday none|turns|threads|worker SECONDS
// It ends sooner once a file named "enough" exists.
// Rank 0 prints the mean share of the time that the ranks ran outside MPI, by their own timers.
#include <mpi.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static volatile double sink;

#define COMPUTE(ms)                                                           \
    double value = 1;                                                         \
    for (long i = 0; i < (ms) * 330000L; i++) value = value * 1.0000001 + 1e-9; \
    sink = value

__attribute__((noinline, noipa)) void stencil(int ms) { COMPUTE(ms); }
__attribute__((noinline, noipa)) void chemistry(int ms) { COMPUTE(ms); }

static double on_core(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    int rank, size, provided, stop = 0;
    MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    const char *problem = argv[1];
    double began = MPI_Wtime(), outside = 0;
    for (int step = 0; !stop; step++) {
        double step_began = on_core();
        if (!strcmp(problem, "threads")) {
#pragma omp parallel num_threads(4)
            stencil(5);
        } else if (!strcmp(problem, "worker")) {
#pragma omp parallel num_threads(2)
            if (omp_get_thread_num() == 1 && rank == 1) chemistry(40);
            stencil(5);
        } else {
            stencil(20);
        }
        if (!strcmp(problem, "turns") && rank == step / 5 % size) chemistry(40);
        outside += on_core() - step_began;
        stop = MPI_Wtime() - began > atof(argv[2]) || !access("enough", F_OK);
        MPI_Allreduce(MPI_IN_PLACE, &stop, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    }
    outside /= (MPI_Wtime() - began) * size;
    MPI_Allreduce(MPI_IN_PLACE, &outside, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("%f\n", 100 * outside);
    MPI_Finalize();
}
