"""Real programs on a real GPU, started with `nvtop-py run` and looked at with `status --json`."""

import contextlib
import hashlib
import os
import subprocess
import time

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
