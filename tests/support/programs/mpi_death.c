/* mpi_death HOW [fork]: once the file "go" exists, rank 1 ends as it is told, while the others wait for it.
 * With "fork", it has a child that holds its descriptors. */
#include <mpi.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank != 1)
        sleep(100);
    if (argc > 2 && !fork())
        _exit(sleep(1));
    while (access("go", F_OK))
        usleep(10000);
    if (!strcmp(argv[1], "abort"))
        MPI_Abort(MPI_COMM_WORLD, 7);
    if (!strcmp(argv[1], "exit"))
        exit(3);
    raise(strcmp(argv[1], "kill") ? SIGSEGV : SIGKILL);
}
