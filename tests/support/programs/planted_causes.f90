! planted_causes more-work|blocked: as planted_causes.c, in Fortran.
module amr
    implicit none
    real(8), volatile :: total = 0
contains
    subroutine smooth()
        integer :: turn
        do turn = 1, 8000000; total = total * 0.5d0 + 1; end do
    end subroutine

    subroutine refine_mesh()
        integer :: turn
        do turn = 1, 6000000; total = total * 0.25d0 + 1; end do
    end subroutine

    subroutine wait_for_licence()
        interface
            subroutine usleep(microseconds) bind(c)
                integer, value :: microseconds
            end subroutine
        end interface
        call usleep(30000)
        total = total + 1
    end subroutine
end module

program planted_causes
    use mpi
    use amr
    implicit none
    character(32) :: planted
    integer :: rank, size, word, error
    call get_command_argument(1, planted)
    call MPI_Init(error)
    call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
    call MPI_Comm_size(MPI_COMM_WORLD, size, error)
    call MPI_Barrier(MPI_COMM_WORLD, error)
    print '(a)', 'ready'
    flush (6)
    do
        call smooth()
        if (rank == size - 1 .and. planted == "more-work") call refine_mesh()
        if (rank == size - 1 .and. planted == "blocked") call wait_for_licence()
        call MPI_Allreduce(rank, word, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
    end do
end program
