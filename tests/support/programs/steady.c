/* steady FILE WORK_MS...: each rank computes for its time, then joins an Allreduce, for ever.
   FILE holds three doubles for each rank: its pid, its CPU seconds in finished MPI calls, and its CPU clock
   when the present call began, or 0. */
#include <fcntl.h>
#include <mpi.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

static double clock_s(clockid_t clock)
{
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

int main(int argc, char **argv)
{
    int rank, size, value = 1, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    double(*timers)[3] = mmap(NULL, size * sizeof *timers, PROT_WRITE, MAP_SHARED, open(argv[1], O_RDWR), 0);
    timers[rank][0] = getpid();
    for (;;) {
        double until_s = clock_s(CLOCK_MONOTONIC) + atof(argv[2 + rank]) / 1e3;
        while (clock_s(CLOCK_MONOTONIC) < until_s)
            ;
        timers[rank][2] = clock_s(CLOCK_THREAD_CPUTIME_ID);
        MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        timers[rank][1] += clock_s(CLOCK_THREAD_CPUTIME_ID) - timers[rank][2];
        timers[rank][2] = 0;
    }
}
