"""A day of ticks, as fast as they go: memory must stay flat, and no descriptor or probe file may be left.

One process holds the viewer and two collectors on a made-up clock. One node is simulated. The other reads
the stand-in driver and this machine, where a real MPI job runs under the probe every made-up ten minutes.
The peer is the same process at the end of its second hour, when every history is full.
"""

import argparse
import gc
import os
import subprocess
import sys
import tempfile
import time

import psutil

from nvtop_py.collectors.options import Options
from nvtop_py.collectors.probes import FOLDER_VARIABLE
from nvtop_py.collectors.sources import build_collector
from nvtop_py.model.encoding import decode, encode
from nvtop_py.session.playback.live_player import LivePlayer
from nvtop_py.transport.stream import Arrival
from nvtop_py.tui.controls import Controls
from nvtop_py.tui.viewer import Viewer
from tests.support.mpi_installs import MPICH_5
from tests.support.standin_driver import StandIn

JOB_EVERY_S = 600
DRAW_EVERY_S = 30
JOB = "from mpi4py import MPI; import time; time.sleep(0.2); MPI.COMM_WORLD.Barrier()"


class HurriedNodes:
    def __init__(self) -> None:
        self._collectors = [build_collector(Options(simulate="underfilled")), build_collector(Options())]
        self.expected = [collector.hello.host for collector in self._collectors]
        self._now_s = time.monotonic()

    def now_s(self) -> float:
        return self._now_s

    def poll(self, timeout_s: float) -> list[Arrival]:
        self._now_s += 1
        return [
            Arrival(collector.hello.host, decode(encode(message)), self._now_s)
            for collector in self._collectors
            for message in collector.tick(self._now_s, self._now_s)
        ]


def watch(hours: int) -> None:
    viewer, own, job = Viewer(LivePlayer(HurriedNodes()), Controls()), psutil.Process(), None
    memory_mib = []
    for second in range(1, hours * 3600 + 1):
        viewer.player.poll()
        if second % DRAW_EVERY_S == 0:
            viewer.update()
            viewer.press("tab")
            viewer.lines(160, 50)
        if second % JOB_EVERY_S == 1:
            job = MPICH_5.start(2, sys.executable, "-c", JOB)
        elif job and second % JOB_EVERY_S == JOB_EVERY_S - 30:
            job.communicate()
        if second % 3600 == 0:
            gc.collect()
            memory_mib.append(own.memory_info().rss / 2**20)
            files = len(os.listdir(os.environ[FOLDER_VARIABLE]))
            print(
                f"hour {second // 3600:2}: {memory_mib[-1]:6.1f} MiB, {own.num_fds()} descriptors,"
                f" {own.num_threads()} threads, {files} probe files (kept for a real minute)",
                flush=True,
            )
    print(f"memory at the end / after two hours: {memory_mib[-1] / memory_mib[1]:.3f}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hours", type=int, default=24, choices=range(2, 241), metavar="N")
    hours = parser.parse_args().hours
    if "NVML_STANDIN" in os.environ:
        watch(hours)
        return 0
    # The loader reads its search path once, so the stand-in needs a new process.
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as probes:
        environment = StandIn(scratch, "h100-pcie-bridged").environment | {FOLDER_VARIABLE: probes}
        return subprocess.call([sys.executable, "-m", "benchmarks.day", *sys.argv[1:]], env=environment)


if __name__ == "__main__":
    sys.exit(main())
