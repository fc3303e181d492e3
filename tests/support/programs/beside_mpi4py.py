"""Calls `work` in each library that is named, and uses mpi4py where that is named."""

import ctypes
import sys
from array import array

for name in sys.argv[1:] * 2:
    if name == "mpi4py":
        from mpi4py import MPI

        values = array("i", [7])
        MPI.COMM_WORLD.Allreduce(MPI.IN_PLACE, values)
        print("mpi4py", values[0], flush=True)
    else:
        ctypes.CDLL(name).work()
        ctypes.CDLL(None).fflush(None)
