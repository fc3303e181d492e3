/* A library that uses a real MPI, and says whether that has a function which Open MPI lacks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

#if MPI_VERSION < 4
int MPI_Send_c();
#endif
#pragma weak MPI_Send_c

static void finalize(void) { MPI_Finalize(); }

void work(void) {
    int started, seven = 7, sum;
    MPI_Initialized(&started);
    if (!started) {
        MPI_Init(NULL, NULL);
        atexit(finalize);
    }
    MPI_Allreduce(&seven, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    printf("plugin %d, Send_c %s\n", sum, MPI_Send_c ? "present" : "absent");
}
