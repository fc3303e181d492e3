! Rank 1 is late, and spends that time in the C library's vector maths.
! It ends after 16 s, or once a file named "enough" exists.
module physics
contains
  subroutine radiation(field)
    real(8) :: field(:)
    integer :: pass
    do pass = 1, 60
      field = exp(-1d-6 * field)
    end do
  end subroutine
end module

program vector_maths
  use mpi_f08
  use physics
  real(8) :: field(50000) = 1, began
  integer :: rank, done = 0
  logical :: enough
  call MPI_Init()
  call MPI_Comm_rank(MPI_COMM_WORLD, rank)
  began = MPI_Wtime()
  do while (done == 0)
    if (rank == 1) call radiation(field)
    inquire (file='enough', exist=enough)
    if (enough .or. MPI_Wtime() - began > 16) done = 1
    call MPI_Allreduce(MPI_IN_PLACE, done, 1, MPI_INTEGER, MPI_MAX, MPI_COMM_WORLD)
  end do
  if (sum(field) < 0) print *, field(1)
  call MPI_Finalize()
end program
