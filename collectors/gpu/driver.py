"""Starts NVML, and says why there are no GPUs to show when there are none."""

from collections.abc import Sequence
from typing import NamedTuple

from nvtop_py.collectors.gpu.presence import PresentGpu, kernel_driver_version
from nvtop_py.model.gpus import GpuLayout
from nvtop_py.wording import plural

_NO_PERMISSION, _NOT_LOADED, _NO_LIBRARY, _BLOCKED, _MISMATCH = 4, 9, 12, 17, 18


class Driver(NamedTuple):
    status: int = 0  # NVML's, from its start
    error: str = ""
    version: str | None = None
    cuda: str | None = None
    gpus: int = 0


def start_driver() -> Driver:
    """It can take seconds, or never return."""
    import pynvml

    try:
        pynvml.nvmlInit()
        version, gpus = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return Driver(error.value, str(error))
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
    except pynvml.NVMLError:
        return Driver(version=version, gpus=gpus)
    return Driver(version=version, cuda=f"{cuda // 1000}.{cuda % 1000 // 10}", gpus=gpus)


def without_gpus(driver: Driver, present: Sequence[PresentGpu]) -> GpuLayout:
    """The layout of a node on which NVML does not start, or lists nothing."""
    standings = [gpu.standing for gpu in present]
    hidden = standings.count("hidden")

    def layout(note: str, broken: bool) -> GpuLayout:
        return GpuLayout(driver=driver.version, cuda=driver.cuda, note=note, broken=broken, hidden=hidden)

    if driver.status == _MISMATCH:
        loaded = kernel_driver_version()
        return layout(
            f"Driver/library version mismatch: the NVIDIA kernel module{f' ({loaded})' if loaded else ''} is "
            "not the version of libnvidia-ml, as happens after an update. Reboot, or reload the module.",
            True,
        )
    if unbound := [gpu for gpu in present if gpu.standing == "driverless"]:
        held = f"is held by {unbound[0].driver}" if unbound[0].driver else "has no driver"
        return layout(
            f"The PCI bus has {plural(len(unbound), 'NVIDIA GPU')} with no working driver: {unbound[0].pci} "
            f"{held}. Install or load NVIDIA's driver (modprobe nvidia), and see dmesg.",
            True,
        )
    if driver.status not in (0, _NO_PERMISSION, _NOT_LOADED, _NO_LIBRARY, _BLOCKED):
        return layout(f"The NVIDIA driver does not start: {driver.error}. See dmesg and nvidia-smi.", True)
    if "ours" in standings:
        if driver.status == _NO_LIBRARY:
            return layout(
                "The NVIDIA kernel module is loaded, but libnvidia-ml.so.1 is not found. Install the "
                "driver's libraries, or give the container the driver capability 'utility'.",
                True,
            )
        said = f"does not start ({driver.error})" if driver.status else "lists none of them"
        return layout(f"This node has NVIDIA GPUs, but the driver {said}. See dmesg and nvidia-smi.", True)
    if hidden or driver.status in (_NO_PERMISSION, _BLOCKED):
        return layout(
            f"This node has {plural(hidden, 'GPU') if hidden else 'GPUs'}, but none is visible from here: a "
            "cgroup, container, virtual machine or the mode of /dev/nvidia* keeps them. Run inside the job "
            "(--job ID) or on the host.",
            False,
        )
    if driver.status == _NO_LIBRARY:
        return layout("No NVIDIA driver or GPU here. To watch a GPU node, add -H NODE or --job ID.", False)
    # Clusters give login nodes the image of their GPU nodes, library included.
    state = "is not loaded" if driver.status else "lists no GPU"
    return layout(
        f"The NVIDIA driver {state}, and the PCI bus has none. To watch a GPU node, add -H NODE.", False
    )
