! The same calls through each of Fortran's three bindings: -DF08, -DMODULE, or neither for mpif.h.
program bindings
#if defined(F08)
  use mpi_f08
  implicit none
  type(MPI_Request) :: request
#elif defined(MODULE)
  use mpi
  implicit none
  integer :: request
#else
  implicit none
  include 'mpif.h'
  integer :: request
#endif
  integer :: rank, error, step
  double precision :: total(5), received(5)

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  total = rank + 1
  do step = 1, 3
    call MPI_Allreduce(MPI_IN_PLACE, total, 5, MPI_DOUBLE_PRECISION, MPI_SUM, MPI_COMM_WORLD, error)
  end do
  call MPI_Irecv(received, 2, MPI_DOUBLE_PRECISION, 1 - rank, 0, MPI_COMM_WORLD, request, error)
  call MPI_Send(total, 2, MPI_DOUBLE_PRECISION, 1 - rank, 0, MPI_COMM_WORLD, error)
  call MPI_Wait(request, MPI_STATUS_IGNORE, error)
  call MPI_Barrier(MPI_COMM_WORLD, error)
  if (rank == 0) print '(I0)', nint(received(1))
  call MPI_Finalize(error)
end program
