"""Why starting CUPTI could hang a process: it holds up every launch until the running kernels have ended."""

import re
import time
from typing import NamedTuple

import psutil
import pynvml

from nvtop_py.collectors.attach import Refusal
from nvtop_py.collectors.attach.target import read_threads
from nvtop_py.collectors.gpu.device import Device, GpuLost
from nvtop_py.collectors.gpu.users import Users
from nvtop_py.collectors.processes.proc_files import read_mapped_paths

WATCH_GPU_S = 2.0  # twice the longest period over which the driver averages its utilization

# PyTorch maps both libraries whether or not they are used, but NVSHMEM loads these only when it starts.
_NVSHMEM_PLUGIN = re.compile(r"/nvshmem_(?:bootstrap|transport)_")


class GpuLoad(NamedTuple):
    gpus: int  # on how many the driver lists the process
    always_busy: bool = False  # a kernel ran at every moment that we watched
    memory_idle: bool = False  # and memory was hardly touched


def find_hazards(pid: int) -> list[str]:
    """Returns clauses that continue "it …". Raises `Refusal` if the process looks stalled."""
    paths = "\n".join(read_mapped_paths(pid))
    load = _watch_gpus(pid)
    hazards = []
    if _has_nccl_communicator(pid, paths):
        hazards.append("seems to have an NCCL communicator")
    if _NVSHMEM_PLUGIN.search(paths):
        hazards.append("uses NVSHMEM")
    if hazards and load.memory_idle:
        raise Refusal(
            "looks stalled in a collective: its GPU is busy and moves no data. "
            "Attaching would freeze it; find the rank that it waits for"
        )
    if load.gpus > 1:
        hazards.append(f"uses {load.gpus} GPUs")
    if load.always_busy:
        hazards.append(f"may be inside one long kernel (its GPU was not idle once in {WATCH_GPU_S:g} s)")
    if not load.gpus:
        hazards.append("may be inside one long kernel (the driver does not say how busy its GPU is)")
    return hazards


def _has_nccl_communicator(pid: int, paths: str) -> bool:
    """A communicator listens on sockets. Its shared memory and PyTorch's threads are named after NCCL."""
    if "/nccl-" in paths or any("nccl" in status["Name"].lower() for status in read_threads(pid).values()):
        return True
    sockets = psutil.Process(pid).net_connections("all")
    return any(
        "nccl" in str(it.laddr) or ("/libnccl" in paths and it.status == psutil.CONN_LISTEN) for it in sockets
    )


def _watch_gpus(pid: int) -> GpuLoad:
    try:
        pynvml.nvmlInit()
        try:
            return _load_of(_gpus_of(pid))
        finally:
            pynvml.nvmlShutdown()
    except (pynvml.NVMLError, GpuLost):
        return GpuLoad(gpus=0)


def _gpus_of(pid: int) -> list[Device]:
    driver = pynvml.nvmlSystemGetDriverVersion()
    handles = (Device().call("DeviceGetHandleByIndex", index) for index in range(pynvml.nvmlDeviceGetCount()))
    devices = [Device(handle) for handle in handles if handle]
    return [
        it
        for it in devices
        if any(user.pid == pid for user in Users(it, driver).read(False, None, None).users)
    ]


def _load_of(devices: list[Device]) -> GpuLoad:
    """One moment without a kernel shows that none runs for good, so a GPU is watched only until then."""
    busy, moved_data = devices, False
    deadline_s = time.monotonic() + WATCH_GPU_S
    while busy and time.monotonic() < deadline_s:
        rates = [(device, pynvml.nvmlDeviceGetUtilizationRates(device.handle)) for device in busy]
        busy = [device for device, rate in rates if rate.gpu >= 100]
        moved_data = moved_data or any(rate.memory for _, rate in rates)
        time.sleep(0.05)
    return GpuLoad(len(devices), always_busy=bool(busy), memory_idle=bool(busy) and not moved_data)
