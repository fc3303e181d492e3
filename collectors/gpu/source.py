"""The source of GPU readings: it starts the driver without waiting on it for good, then reads every GPU."""

from typing import TYPE_CHECKING

from nvtop_py.collectors.gpu.driver import Driver, start_driver, without_gpus
from nvtop_py.collectors.gpu.presence import PresentGpu, present_gpus
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.source import Reading, Tick, Worker
from nvtop_py.model.gpus import GpuLayout

if TYPE_CHECKING:
    from nvtop_py.collectors.gpu.node import NodeReader

START_PATIENCE_S = 3.0
# Without persistence mode a healthy node can take seconds for each GPU, and must not be drained for it.
BROKEN_AFTER_S = 60.0
RETRY_EVERY_S = 60.0


class GpuSource:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._starter: Worker[None, Driver] = Worker("nvml", lambda _: start_driver())
        self._started_s = float("-inf")
        self._present: list[PresentGpu] = []
        self._layout = GpuLayout()
        self._node: NodeReader | None = None

    def read(self, tick: Tick) -> Reading:
        if self._node is None:
            self._start(tick.mono_s)
        return self._node.read(tick) if self._node else Reading(self._layout)

    def _start(self, now_s: float) -> None:
        patience_s = 0.0
        if not self._starter.busy:
            if now_s - self._started_s < RETRY_EVERY_S:
                return
            patience_s = 0.5 if self._layout.note else START_PATIENCE_S
            self._started_s = now_s
            self._starter.ask(None)
            self._present = present_gpus()
        driver = self._starter.answer(patience_s)
        if driver is None:
            stuck = now_s - self._started_s >= BROKEN_AFTER_S
            if stuck:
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

            self._node = NodeReader(driver, self._present, self._options)
        else:
            self._layout = without_gpus(driver, self._present)

    def close(self) -> None:
        # NVML is not shut down: that call can block too, and the process is about to end.
        self._starter.close()
        if self._node:
            self._node.close()
