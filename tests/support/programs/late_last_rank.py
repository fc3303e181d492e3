"""The last rank is 160 ms late for every Allreduce. Takes the seconds to run; rank 0 prints the rounds."""

import sys
import time

import numpy as np
from mpi4py import MPI

world = MPI.COMM_WORLD
rounds = int(float(sys.argv[1]) / 0.2)
for _ in range(rounds):
    time.sleep(0.2 if world.rank == world.size - 1 else 0.04)
    world.Allreduce(MPI.IN_PLACE, np.zeros(1))
if world.rank == 0:
    print("rounds", rounds)
