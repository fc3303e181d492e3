"""The real MPI job of `nvtop-py demo`: `mpiexec -n 4 python -m nvtop_py.demo.job [PID]`.

It ends when its launcher or the process PID does.
"""

import os
import sys
import time
from array import array

from nvtop_py.collectors.processes.proc_files import read_stat

# The work is sleep, and the slow rank is not much slower, because a rank that waits in MPI spins on a core.
WORK_S = 0.075
CHECKPOINT_S = 0.030
SLOW_RANK = 3
HALO_DOUBLES = 8192


def compute() -> None:
    time.sleep(WORK_S)


def save_checkpoint() -> None:
    time.sleep(CHECKPOINT_S)


def main(watched: list[int]) -> None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD
    after, before = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    edge, halo = (array("d", [0.0]) * HALO_DOUBLES for _ in range(2))
    step = array("i", [0])
    wanted = array("i", [1])
    while wanted[0]:
        compute()
        if world.rank == SLOW_RANK:
            save_checkpoint()
        wanted[0] = all(map(read_stat, watched))
        world.Allreduce(MPI.IN_PLACE, wanted, MPI.MIN)
        world.Sendrecv(edge, after, recvbuf=halo, source=before)
        step[0] += 1
        world.Bcast(step)


if __name__ == "__main__":
    main([os.getppid(), *map(int, sys.argv[1:])])
