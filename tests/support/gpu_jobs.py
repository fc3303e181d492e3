"""Real programs on a real GPU, started with `nvtop-py run` and looked at with `status --json`."""

import collections
import contextlib
import hashlib
import json
import os
import subprocess
import time

from nvtop_py.collectors.kernels.file import BODY_VERSION, read_body, read_shape
from nvtop_py.collectors.probe_files import ProbeFiles
from nvtop_py.collectors.source import Moment
from nvtop_py.launch.environment import probe_environment
from nvtop_py.model.kernels import GRAPH_KIND
from nvtop_py.model.messages import Layout
from tests.support.commands import NVTOP_PY, status_json
from tests.support.paths import BUILD, SUPPORT
from tests.support.processes import terminate_tree

PROGRAMS = SUPPORT / "gpu_programs"


def kernels_program(*flags):
    """Built once for each state of the source."""
    source = PROGRAMS / "kernels.cu"
    program = (
        BUILD
        / "gpu_programs"
        / hashlib.sha256(source.read_bytes() + repr(flags).encode()).hexdigest()[:12]
        / "kernels"
    )
    if not program.exists():
        program.parent.mkdir(parents=True, exist_ok=True)
        partial = program.with_name(f"partial-{os.getpid()}")
        subprocess.run(["nvcc", "-O2", "-arch=native", *flags, source, "-lcuda", "-o", partial], check=True)
        partial.replace(program)
    return str(program)


class Status:
    def __init__(self, window_s):
        self.json = status_json("--window", str(window_s))
        self.node = self.json["nodes"][0]
        # The job's GPU is the one with kernels.
        self.gpu = max(self.node["gpus"], key=lambda gpu: len(gpu["kernels"]))
        self.kernels = self.gpu["kernels"]
        self.named = {kernel["name"]: kernel for kernel in reversed(self.kernels)}
        self.findings = {finding["id"]: finding for finding in self.json["findings"]}

    def job_of(self, source):
        return next((job for job in self.json["jobs"] if job["source"] == source), None)


class GpuJob:
    def __init__(self, process):
        self.process = process

    def status(self, window_s=1, when=lambda status: status.kernels, timeout_s=45):
        """The first status for which `when` holds."""
        deadline_s = time.monotonic() + timeout_s
        while not when(status := Status(window_s)):
            assert self.process.poll() is None, "the job ended"
            assert time.monotonic() < deadline_s, status.json
        return status


@contextlib.contextmanager
def running(*command, flags=()):
    process = subprocess.Popen(
        [*NVTOP_PY, "run", "--no-ui", *flags, "--", *map(str, command)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )
    try:
        yield GpuJob(process)
    finally:
        terminate_tree(process)


class Conversation:
    """A program that prints "ready", and then answers each line of input with one of JSON."""

    def __init__(self, *command, probed=True, traced=False):
        environment = probe_environment(os.environ, probed, probed, probed, trace_kernels=traced)
        self.process = subprocess.Popen(
            [*map(str, command)], env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
        self._is_ready = False

    def ask(self, line):
        if not self._is_ready:
            self._is_ready = any(said == "ready\n" for said in self.process.stdout)
        print(line, file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())

    def counted(self):
        """The calls and seconds that its probe has for each kernel's name. Whole graphs are left out."""
        time.sleep(0.3)  # the probe writes its file ten times a second
        files = ProbeFiles("cuda", BODY_VERSION)
        file = next(it for it in files.scan(Moment(0, 0, True, Layout())) if it.pid == self.process.pid)
        body, calls, times_s = read_body(file), collections.Counter(), collections.Counter()
        for slot, serial in enumerate(body.serials):
            if serial and (shape := read_shape(file, slot, serial)[1]).kind != GRAPH_KIND:
                calls[shape.name] += body.calls[slot]
                times_s[shape.name] += body.times_ns[slot] / 1e9
        files.close()
        return calls, times_s

    def end(self):
        self.process.kill()
        self.process.wait()
