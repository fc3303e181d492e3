/* steady FILE WORK_MS...: each rank computes for its time, then joins an Allreduce, for ever.
   FILE holds each rank's seconds in MPI so far, by its own timer. */
#include <fcntl.h>
#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>

static double now_s(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    int rank, size, value = 1, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double *mpi_s = mmap(NULL, size * sizeof(double), PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    for (;;) {
        double until_s = now_s() + atof(argv[2 + rank]) / 1e3;
        while (now_s() < until_s)
            ;
        double began_s = now_s();
        MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        mpi_s[rank] += now_s() - began_s;
    }
}
