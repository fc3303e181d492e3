/* 25 barriers. Then, if a file is named, rank 1 keeps the others waiting until that file exists. */
#include <fcntl.h>
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

#include "give_way.h"

__attribute__((noinline)) static void fetch_input(const char *path) {
    while (access(path, F_OK) != 0)
        usleep(300000);
    close(open(path, O_RDONLY)); /* a FIFO holds it here */
}

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int step = 0; step < 25; step++)
        MPI_Barrier(MPI_COMM_WORLD);
    if (count > 1) {
        if (rank == 1) {
            puts("waiting");
            fflush(stdout);
            fetch_input(words[1]);
        } else {
            give_way();
        }
        MPI_Bcast(&count, 1, MPI_INT, 1, MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
