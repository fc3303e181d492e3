"""The source of GPU readings. It starts NVML on a thread, and says why if there are no GPUs to show."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from nvtop_py.collectors.gpu.presence import PresentGpu, hidden_note, kernel_driver_version, present_gpus
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.source import Moment, Reading, Worker
from nvtop_py.core.wording import plural
from nvtop_py.model.gpus import GpuLayout

if TYPE_CHECKING:
    from nvtop_py.collectors.gpu.node import NodeReader

START_TIMEOUT_S = 3.0
# Without persistence mode a healthy node can take seconds for each GPU, and must not be drained for it.
BROKEN_AFTER_S = 60.0
RETRY_EVERY_S = 60.0
_NO_PERMISSION, _NOT_LOADED, _NO_LIBRARY, _BLOCKED, _MISMATCH = 4, 9, 12, 17, 18


class DriverInfo(NamedTuple):
    status: int = 0  # NVML's, from its start
    error: str = ""
    version: str | None = None
    cuda: str | None = None
    gpus: int = 0


def start_driver() -> DriverInfo:
    """Start NVML. This can take seconds, or never return."""
    import pynvml

    try:
        pynvml.nvmlInit()
        version, gpus = pynvml.nvmlSystemGetDriverVersion(), pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        return DriverInfo(error.value, str(error))
    try:
        cuda = pynvml.nvmlSystemGetCudaDriverVersion_v2()
    except pynvml.NVMLError:
        return DriverInfo(version=version, gpus=gpus)
    return DriverInfo(version=version, cuda=f"{cuda // 1000}.{cuda % 1000 // 10}", gpus=gpus)


def layout_without_gpus(driver: DriverInfo, present: Sequence[PresentGpu]) -> GpuLayout:
    """Returns the layout of a node on which NVML does not start, or lists nothing."""
    hidden = sum(gpu.access == "hidden" for gpu in present)

    def layout(note: str, broken: bool) -> GpuLayout:
        return GpuLayout(driver=driver.version, cuda=driver.cuda, note=note, broken=broken, hidden=hidden)

    if driver.status == _MISMATCH:
        loaded = kernel_driver_version()
        return layout(
            f"Driver/library version mismatch: the NVIDIA kernel module{f' ({loaded})' if loaded else ''} is "
            "not the version of libnvidia-ml, as happens after an update. Reboot, or reload the module.",
            True,
        )
    if unbound := [gpu for gpu in present if gpu.access == "driverless"]:
        held = f"is held by {unbound[0].driver}" if unbound[0].driver else "has no driver"
        return layout(
            f"The PCI bus has {plural(len(unbound), 'NVIDIA GPU')} with no working driver: {unbound[0].pci} "
            f"{held}. Install or load NVIDIA's driver (modprobe nvidia), and see dmesg.",
            True,
        )
    if driver.status not in (0, _NO_PERMISSION, _NOT_LOADED, _NO_LIBRARY, _BLOCKED):
        return layout(f"The NVIDIA driver does not start: {driver.error}. See dmesg and nvidia-smi.", True)
    if any(gpu.access == "ours" for gpu in present):
        if driver.status == _NO_LIBRARY:
            return layout(
                "The NVIDIA kernel module is loaded, but libnvidia-ml.so.1 is not found. Install the "
                "driver's libraries, or give the container the driver capability 'utility'.",
                True,
            )
        problem = f"does not start ({driver.error})" if driver.status else "lists none of them"
        return layout(f"This node has NVIDIA GPUs, but the driver {problem}. See dmesg and nvidia-smi.", True)
    if hidden or driver.status in (_NO_PERMISSION, _BLOCKED):
        return layout(hidden_note(hidden), False)
    if driver.status == _NO_LIBRARY:
        return layout("No NVIDIA driver or GPU here. To watch a GPU node, add -H NODE or --job ID.", False)
    # Clusters give login nodes the image of their GPU nodes, library included.
    state = "is not loaded" if driver.status else "lists no GPU"
    return layout(
        f"The NVIDIA driver {state}, and the PCI bus has none. To watch a GPU node, add -H NODE.", False
    )


class GpuSource:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._starter: Worker[None, DriverInfo] = Worker("nvml", lambda _: start_driver())
        self._started_s = float("-inf")
        self._present: list[PresentGpu] = []
        self._layout = GpuLayout()
        self._node: NodeReader | None = None

    def read(self, tick: Moment) -> Reading:
        if self._node is None:
            self._start(tick.mono_s)
        return self._node.read(tick) if self._node else Reading(self._layout)

    def _start(self, now_s: float) -> None:
        timeout_s = 0.0
        if not self._starter.busy:
            if now_s - self._started_s < RETRY_EVERY_S:
                return
            timeout_s = 0.5 if self._layout.note else START_TIMEOUT_S
            self._started_s = now_s
            self._starter.ask(None)
            self._present = present_gpus()
        driver = self._starter.answer(timeout_s)
        if driver is None:
            if now_s - self._started_s >= BROKEN_AFTER_S:
                self._layout = GpuLayout(
                    note=f"The NVIDIA driver has not answered for over {BROKEN_AFTER_S:g} s. See dmesg; "
                    "if it is only slow to start, turn on persistence mode (nvidia-smi -pm 1).",
                    broken=True,
                )
            elif not self._layout.note:
                self._layout = GpuLayout(
                    note="The NVIDIA driver has not answered yet. Persistence mode (nvidia-smi -pm 1) makes"
                    " it start at once; if that is on, see dmesg.",
                    starting=True,
                )
        elif driver.gpus:
            from nvtop_py.collectors.gpu.node import NodeReader

            self._node = NodeReader(driver.gpus, driver.version, driver.cuda, self._present, self._options)
        else:
            self._layout = layout_without_gpus(driver, self._present)

    def close(self) -> None:
        # NVML is not shut down: that call can block too, and the process is about to end.
        self._starter.close()
        if self._node:
            self._node.close()
