"""Jobs on a stand-in CUDA driver and CUPTI, under the real probe, and a watcher with the real source."""

import json
import os
import subprocess
import sys

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.kernels.source import KernelSource
from nvtop_py.kernels.rows import kernel_rows
from nvtop_py.launch.environment import probe_environment
from tests.support.collector_watch import CollectorWatch
from tests.support.paths import SUPPORT

SOURCES = SUPPORT / "standin_cuda"
JOB = [sys.executable, str(SOURCES / "job.py")]


def build_libraries(folder, cupti="13.0", driver_flags=()):
    """`cupti` is "13.0", "13.5" or None."""
    flags = ["-O2", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    driver = folder / "libcuda.so.1"
    linking = ["-Wl,-soname,libcuda.so.1,-Bsymbolic-functions", "-ldl"]
    subprocess.run(["cc", *flags, *driver_flags, SOURCES / "driver.c", *linking, "-o", driver], check=True)
    if cupti:
        command = ["cc", *flags, "-Wl,-soname,libcupti.so.13", SOURCES / "cupti.c", driver]
        if cupti == "13.5":
            command.append("-DNEW")
        subprocess.run([*command, "-o", folder / "libcupti.so.13"], check=True)
    return folder


def gpu_uuid(index):
    return f"GPU-{index + 1:08x}-5a5a-5a5a-5a5a-5a5a5a5a5a5a"


class Job:
    """Runs what it is told to, in the words of standin_cuda/job.py."""

    def __init__(self, libraries, before="", command=JOB, probed=True, traced=False, **variables):
        # Events take as long as the real ones, whose time the probe takes off.
        environment = {
            "LD_LIBRARY_PATH": str(libraries),
            "STANDIN_EVENT_NS": "0" if traced else "2900",
            **variables,
        }
        if command is JOB and probed:
            environment = probe_environment(environment, mpi=False, nccl=False, trace_kernels=traced)
        self.process = subprocess.Popen(
            command, env=os.environ | environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self.pid = self.do(f"{before}\nassert driver.cuInit(0) == 0\nimport os\n_ = os.getpid()")

    def start(self, code):
        print(json.dumps(code), file=self.process.stdin, flush=True)

    def answer(self):
        return json.loads(self.process.stdout.readline())

    def do(self, code):
        self.start(code)
        return self.answer()

    def end(self):
        self.process.communicate(timeout=60)
        return self.process.returncode


class KernelWatch(CollectorWatch):
    PAUSE_S = 0.2

    def __init__(self, lease_s=10, **sources):
        super().__init__({"here": Collector(local_hello(0.2), {**sources, "kernels": KernelSource(lease_s)})})
        self.tick()

    @property
    def node(self):
        return self.session.snapshot.nodes["here"]

    @property
    def history(self):
        return self.node.kernels

    def tick(self, pause_s=0.0, tables=False, requests=()):
        super().tick(pause_s, tables, requests)

    def describe(self):
        return self.history.states, self.history.layout.note, self.run()

    def reply(self, request):
        return next(it for it in self.history.layout.attaches if it.id == request.id)

    def now(self, seconds=5):
        return {row.name: row for row in kernel_rows(self.history, seconds=seconds)}

    def run(self):
        return {row.name: row for row in kernel_rows(self.history, seconds=None)}

    def after(self, job):
        """The whole run's rows by name, once the job has ended."""
        assert job.end() == 0
        self.tick()
        return self.run()
