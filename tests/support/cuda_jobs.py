"""Jobs on a stand-in CUDA driver and CUPTI, under the real probe, and a watcher with the real source."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.kernels.source import KernelSource
from nvtop_py.collectors.probes import probe_path
from nvtop_py.metrics.kernels import kernel_rows
from nvtop_py.model.encoding import decode, encode
from nvtop_py.session import Session
from nvtop_py.transport.stream import Arrival

SOURCES = Path(__file__).parent / "standin_cuda"
JOB = [sys.executable, str(SOURCES / "job.py")]


def build_libraries(folder, cupti=True):
    flags = ["-O2", "-shared", "-fPIC", "-pthread", "-Wall", "-Werror"]
    driver = folder / "libcuda.so.1"
    subprocess.run(
        ["cc", *flags, "-Wl,-soname,libcuda.so.1", SOURCES / "driver.c", "-ldl", "-o", driver], check=True
    )
    if cupti:
        command = ["cc", *flags, "-Wl,-soname,libcupti.so.13", SOURCES / "cupti.c", driver]
        subprocess.run([*command, "-o", folder / "libcupti.so.13"], check=True)
    return folder


def gpu_uuid(index):
    return f"GPU-{index + 1:08x}-5a5a-5a5a-5a5a-5a5a5a5a5a5a"


class Job:
    """Runs what it is told to, in the words of standin_cuda/job.py."""

    def __init__(self, libraries, before="", command=JOB, **variables):
        environment = {"LD_LIBRARY_PATH": str(libraries), **variables}
        if command is JOB:
            environment["CUDA_INJECTION64_PATH"] = str(probe_path("cuda"))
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


class Watcher:
    def __init__(self, **sources):
        self.collector = Collector(local_hello(0.2), {**sources, "kernels": KernelSource()})
        self.session = Session(["here"])
        self.messages = []
        self.tick()

    @property
    def node(self):
        return self.session.snapshot.nodes["here"]

    @property
    def history(self):
        return self.node.kernels

    def tick(self, tables=False):
        for message in self.collector.tick(time.monotonic(), time.time(), last=tables):
            self.messages.append(decode(encode(message)))
            self.session.ingest([Arrival("here", self.messages[-1], time.monotonic())])
        assert (self.node.problem, [*self.node.events]) == (None, [])

    def until(self, condition, tables=True, timeout_s=60):
        deadline_s = time.monotonic() + timeout_s
        while True:
            time.sleep(0.2)
            self.tick(tables)
            if result := condition():
                return result
            assert time.monotonic() < deadline_s, (self.history.states, self.history.layout.note, self.run())

    def now(self, seconds=5):
        return {row.name: row for row in kernel_rows(self.history, seconds=seconds)}

    def run(self):
        return {row.name: row for row in kernel_rows(self.history, seconds=None)}

    def after(self, job):
        """The whole run's rows by name, once the job has ended."""
        assert job.end() == 0
        self.tick()
        return self.run()
