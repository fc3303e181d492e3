/* A library that solves diag(1, 2) x = (1, 10) with sequential MUMPS, which has serial stubs for MPI. */
#include <dmumps_c.h>
#include <mumps_seq/mpi.h>
#include <stdio.h>

void work(void) {
    MUMPS_INT diagonal[] = {1, 2};
    double values[] = {1, 2}, x[] = {1, 10};
    DMUMPS_STRUC_C solver = {.job = -1, .par = 1, .comm_fortran = -987654};
    MPI_Init(NULL, NULL);
    dmumps_c(&solver);
    solver.icntl[0] = solver.icntl[1] = solver.icntl[2] = -1; /* silent */
    solver.n = solver.nnz = 2;
    solver.irn = solver.jcn = diagonal;
    solver.a = values;
    solver.rhs = x;
    solver.job = 6; /* analyse, factorise and solve */
    dmumps_c(&solver);
    MPI_Finalize();
    printf("mumps %g\n", x[1]);
}
