"""An mpi4py job whose last rank is slow, and which times itself: timed_job.py STEPS FOLDER [crash]."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import mpi4py

mpi4py.rc.initialize = False
from mpi4py import MPI  # noqa: E402

steps, folder = int(sys.argv[1]), Path(sys.argv[2])
mpi_s = 0.0
# The kernel knows when this process began, which is well before Python got here.
began_s = int(Path("/proc/self/stat").read_text().rpartition(")")[2].split()[19]) / os.sysconf("SC_CLK_TCK")


def timed(call, *arguments):
    global mpi_s
    entered_s = time.monotonic()
    call(*arguments)
    mpi_s += time.monotonic() - entered_s
    return entered_s, time.monotonic() - entered_s


timed(MPI.Init)
rank = MPI.COMM_WORLD.rank
ballast = b"x" * (rank + 1) * 100 * 2**20
(folder / f"data-{rank}").write_bytes(ballast[:5_000_000])
sent, received = memoryview(bytearray(800)).cast("d"), memoryview(bytearray(800)).cast("d")
allreduces = []  # when each was entered, and how long it took
for _ in range(steps):
    time.sleep(0.01 + 0.03 * rank)
    allreduces.append(timed(MPI.COMM_WORLD.Allreduce, sent, received))
if sys.argv[3:] == ["crash"] and rank == 1:
    time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGKILL)
timed(MPI.COMM_WORLD.Barrier)
timed(MPI.Finalize)
timers = {
    "elapsed_s": time.clock_gettime(time.CLOCK_BOOTTIME) - began_s,
    "mpi_s": mpi_s,
    "allreduces": allreduces,
}
(folder / f"timers-{rank}").write_text(json.dumps(timers))
