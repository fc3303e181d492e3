/* A library that carries its own serial MPI, as solvers built without MPI do. */
#include <stdio.h>
#include <string.h>

int MPI_Init(int *argc, char ***argv) { return 0; }
int MPI_Finalize(void) { return 0; }

int MPI_Allreduce(void *from, void *to, int count, int datatype, int op, int comm) {
    memcpy(to, from, 4 * count);
    return 0;
}

static int five = 5, sum;

/* Optimised, this jumps to MPI_Allreduce, so the return address says nothing about who called. */
int reduce(void) { return MPI_Allreduce(&five, &sum, 1, 1, 1, 0); }

int (*const finalize[])(void) = {MPI_Finalize};

void work(void) {
    MPI_Init(0, 0);
    reduce();
    finalize[0]();
    printf("stubs %d\n", sum);
}
