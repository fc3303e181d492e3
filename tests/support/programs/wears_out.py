"""An MPI job with a step of 50 ms. usage: wears_out.py leaks|is-killed|marks STEPS"""

import os
import signal
import sys
import time

from mpi4py import MPI

import nvtop_py

story, world, kept = sys.argv[1], MPI.COMM_WORLD, []
began_s = time.monotonic()
for step in range(int(sys.argv[2])):
    # Each step ends at its own time, however late a busy machine has made the one before.
    time.sleep(max(began_s + 0.05 * step - time.monotonic(), 0))
    if story == "leaks" and world.rank == 1:
        kept.append(b"x" * 2**22)
    if story == "is-killed" and world.rank == 1 and step == 30:
        os.kill(os.getpid(), signal.SIGKILL)
    if story == "marks" and step % 2:
        time.sleep(0.01 * (world.rank != (step > 50)))  # rank 0 is the first to mark, and later rank 1
        nvtop_py.mark("update")
    world.Barrier()
