"""The collector's CPU with 8 GPUs of 18 links (the stand-in), 64 ranks and 2,000 other processes.

Beside it runs the plain way to read the same things: pynvml and psutil, everything every second.
A real driver's calls cost more than the stand-in's; `benchmarks.monitor` measures those.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.monitor import cpu_s
from nvtop_py.launch.environment import probe_environment
from nvtop_py.model.encoding import decode
from nvtop_py.model.messages import Layout
from tests.support.standin_driver import StandIn
from tests.support.standin_machines import machine, with_traffic

TARGET_PCT = 1.3
SETTLE_S = 7

# The ranks stay in step without a collective that all 64 would spin in.
RANK = """
import os, sys, time
from mpi4py import MPI
MPI.COMM_WORLD.allreduce(1)
os.write(1, b"%d\\n" % os.getpid())
while os.path.exists(sys.argv[1]):
    MPI.COMM_SELF.Barrier()
    MPI.COMM_SELF.sendrecv(1, 0)
    time.sleep(0.5)
"""
PLAIN = """
import time, psutil, pynvml as nvml
nvml.nvmlInit()
gpus = [nvml.nvmlDeviceGetHandleByIndex(index) for index in range(nvml.nvmlDeviceGetCount())]
while True:
    names = [process.info for process in psutil.process_iter(["name"])]
    for gpu in gpus:
        fields = [(field, link) for field in (138, 139, 165) for link in range(18)]
        counts = [field.value.ullVal for field in nvml.nvmlDeviceGetFieldValues(gpu, fields)]
        nvml.nvmlDeviceGetUtilizationRates(gpu), nvml.nvmlDeviceGetMemoryInfo(gpu)
        nvml.nvmlDeviceGetPowerUsage(gpu)
        for user in nvml.nvmlDeviceGetComputeRunningProcesses(gpu):
            psutil.Process(user.pid).as_dict(["cpu_times", "memory_info", "io_counters"])
    time.sleep(1)
"""


@contextlib.contextmanager
def running(command, **options):
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def bystanders(count):
    """Processes that wait on a pipe, and so end with us however we end."""
    reading, writing = os.pipe()
    processes = [subprocess.Popen(["cat"], stdin=reading) for _ in range(count)]
    try:
        yield
    finally:
        os.close(writing)
        for process in processes:
            process.wait()


@contextlib.contextmanager
def ranks(count, environment, folder):
    """The pids of an MPI job that runs while its folder holds a file."""
    (flag := folder / "running").touch()
    command = [Path(sys.executable).with_name("mpiexec"), "-n", str(count), sys.executable, "-c", RANK, flag]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE) as job:
        try:
            yield [int(job.stdout.readline()) for _ in range(count)]
        finally:
            flag.unlink()


def measure(driver, folder, seconds):
    """Per cent of a core for the collector and for the plain loop, and the layout that the collector saw."""
    collect = [sys.executable, "-m", "nvtop_py", "collect"]
    with (
        open(folder / "stream", "wb") as stream,
        running(collect, env=driver.environment, stdout=stream) as ours,
        running([sys.executable, "-c", PLAIN], env=driver.environment) as plain,
    ):
        both = [psutil.Process(process.pid) for process in (ours, plain)]
        time.sleep(SETTLE_S)
        before_s = list(map(cpu_s, both))
        time.sleep(seconds)
        shares_pct = [
            100 * (cpu_s(one) - then_s) / seconds for one, then_s in zip(both, before_s, strict=True)
        ]
    layout = Layout()
    for message in map(decode, (folder / "stream").read_bytes().splitlines()):
        layout = layout.updated(message) if isinstance(message, Layout) else layout
    return *shares_pct, layout


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30)
    parser.add_argument("--ranks", type=int, default=64)
    parser.add_argument("--processes", type=int, default=2000)
    parser.add_argument("--unprobed", action="store_true", help="start the job without the MPI probe")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, tempfile.TemporaryDirectory(dir="/dev/shm") as probes:
        folder, os.environ["NVTOP_PY_PROBE_DIR"] = Path(name), probes
        driver = StandIn(folder, machine("dgx-h100"))
        environment = os.environ if args.unprobed else probe_environment(os.environ, cuda=False)
        with ranks(args.ranks, environment, folder) as pids, bystanders(args.processes):
            with driver.changing() as described:
                for index, gpu in enumerate(described.gpus[: len(pids)]):
                    gpu.work(*pids[index :: len(described.gpus)])
                with_traffic(described)
            ours_pct, plain_pct, layout = measure(driver, folder, args.seconds)
    links = sum(len(gpu.links) for gpu in layout.gpus.gpus)
    seen = sum(rank.pid in pids for rank in layout.ranks.ranks)
    print(f"The collector saw {len(layout.gpus.gpus)} GPUs, {links} links and {seen} of {args.ranks} ranks.")
    print(f"collector   {ours_pct:5.2f} % of a core (target: at most {TARGET_PCT})")
    print(
        f"plain loop  {plain_pct:5.2f} % of a core; the collector takes {ours_pct / plain_pct:.2f} times that"
    )


if __name__ == "__main__":
    main()
