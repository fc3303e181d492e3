"""The real process source, watching processes that a test starts."""

import contextlib
import os
import signal
import subprocess
import time

from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.source import Moment
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.gpus import GpuInfo, GpuLayout, GpuUser
from nvtop_py.model.messages import Layout
from tests.support.processes import eventually


def gpus_held_by(*pids):
    """One GPU to each pid."""
    return GpuLayout(
        tuple(GpuInfo(n, f"GPU-{n}", "A100", users=(GpuUser(pid),)) for n, pid in enumerate(pids))
    )


class ProcessWatch:
    """Use it in a `with`. It sees only what was started through it or is named as on a GPU."""

    def __init__(self):
        self.source = ProcessSource()
        self.gpus = GpuLayout()
        self.children = []

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for child in self.children:
            for number in (signal.SIGTERM, signal.SIGKILL):
                with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                    os.killpg(child.pid, number)
                    child.wait(5)
        self.source.close()

    def start(self, command, variables=None, **popen):
        environment = {**os.environ, **(variables or {}), "UCX_TEST_OF": str(id(self))}
        popen = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, **popen}
        self.children.append(subprocess.Popen(command, env=environment, start_new_session=True, **popen))
        return self.children[-1]

    def look(self, tables=True, later_s=0):
        tick = Moment(time.monotonic() + later_s, time.time(), tables, Layout(gpus=self.gpus))
        self.reading = self.source.read(tick)
        layout = decode(encode(Layout(processes=self.reading.layout))).processes
        self.seen = [
            p for p in layout.processes if p.gpus_held or (p.tuning or {}).get("UCX_TEST_OF") == str(id(self))
        ]
        return self.seen

    def until(self, condition, timeout_s=60):
        """The processes, once `condition` holds of them."""
        eventually(lambda: condition(self.look()), timeout_s, explain=lambda: self.seen)
        return self.seen

    def on_gpus(self, *children):
        self.gpus = gpus_held_by(*(child.pid for child in children))
        return sorted(self.look(), key=lambda process: process.gpus_held)
