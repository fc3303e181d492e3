"""Each rank relaxes a grid on the GPU and joins an Allreduce. The last rank has more to do on the CPU."""

import time

import cupy
from mpi4py import MPI

world = MPI.COMM_WORLD
relax = cupy.ElementwiseKernel(
    "float32 x", "float32 y", "y = x; for (int k = 0; k < 400; k++) y = cosf(y)", "relax"
)
grid = cupy.zeros(2**24, cupy.float32)
end_s = time.monotonic() + 600
while not world.allreduce(time.monotonic() > end_s):
    grid = relax(grid)
    float(grid.sum())
    if world.rank == world.size - 1:
        time.sleep(0.04)
