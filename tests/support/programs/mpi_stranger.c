/* -DLIBRARY: an MPI whose handles are small numbers. -DTOOL: another profiler. Neither: a program for the MPI. */
#include <stdio.h>
#include <stdlib.h>

#if defined(LIBRARY)
static int checked(int comm) {
    if (comm != 91)
        abort();
    return 0;
}

int MPI_Init(int *argc, char ***argv) { return 0; }
int MPI_Finalize(void) { return 0; }
int MPI_Barrier(int comm) { return checked(comm) + 42; }
int MPI_Comm_rank(int comm, int *rank) { return *rank = checked(comm); }
int PMPI_Comm_rank(int comm, int *rank) { return *rank = checked(comm); }

#elif defined(TOOL)
#include <mpi.h>

int MPI_Allreduce(const void *from, void *to, int count, MPI_Datatype type, MPI_Op op, MPI_Comm comm) {
    puts("the tool saw Allreduce");
    return PMPI_Allreduce(from, to, count, type, op, comm);
}

#else
int MPI_Init(int *, char ***), MPI_Finalize(void), MPI_Barrier(int);

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    printf("%d\n", MPI_Barrier(91));
    return MPI_Finalize();
}
#endif
