"""Real collectors of probed ranks, whose messages reach a real history through the real encoding."""

import contextlib
import shutil
import subprocess
import time

import pytest

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.ranks.probed_ranks import ProbedRanks
from nvtop_py.collectors.source import Tick
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Event, Layout
from nvtop_py.session import Session
from nvtop_py.transport.stream import Arrival


class Watch:
    """Each of `folders` stands for a node; without any, the test's own probe folder is watched."""

    def __init__(self, *folders):
        self.session = Session()
        self.longest_line = 0
        self.collectors = {}
        for number, folder in enumerate(folders or [None]):
            with pytest.MonkeyPatch.context() as patch:
                if folder:
                    patch.setenv("NVTOP_PY_PROBE_DIR", str(folder))
                self.collectors[f"node{number}"] = Collector(local_hello(1.0), {"ranks": ProbedRanks()})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for collector in self.collectors.values():
            collector.close()

    def tick(self, pause_s=0.0):
        """With a pause, the nodes tick evenly out of step."""
        for node, collector in self.collectors.items():
            for message in collector.tick(time.monotonic(), time.time(), last=True):
                assert not isinstance(message, Event), message
                line = encode(message)
                self.longest_line = max(self.longest_line, len(line))
                self.session.ingest([Arrival(node, decode(line), time.monotonic())])
            assert self.session.troubles == []
            time.sleep(pause_s / len(self.collectors))

    def until(self, condition, timeout_s=90):
        deadline_s = time.monotonic() + timeout_s
        while True:
            self.tick(0.05)
            if self.session.snapshot.ranks.jobs and condition(self.job):
                return self.job
            assert time.monotonic() < deadline_s, "it never happened"

    def through(self, process, interval_s=0.25):
        """Watch a launcher to its end, and give its output."""
        with process:
            try:
                while process.poll() is None:
                    self.tick(interval_s)
            finally:
                process.terminate()
            output, errors = process.communicate()
        assert process.returncode == 0, output + errors
        self.tick()
        return output

    @property
    def job(self):
        (job,) = self.session.snapshot.ranks.jobs
        return job


def finished_jobs():
    """What a collector that starts only now makes of the files."""
    with Watch() as watch:
        watch.tick()
        return watch.session.snapshot.ranks.jobs


def counts(job):
    return {row.name: (row.calls, row.bytes) for row in job.tables.functions()}


def reported_bytes(function):
    """The bytes that the collector sends for a finished rank's function."""
    with contextlib.closing(ProbedRanks()) as source:
        layout, sample, _ = source.read(Tick(time.monotonic(), time.time(), True, Layout()))
    functions, moved = sample.functions[1::5], sample.functions[4::5]
    return moved[functions.index(layout.functions.index(function))]


def in_namespaces(script, *arguments):
    """The command that runs a shell script in mount and PID namespaces of its own."""
    for as_root in ([], ["--map-root-user"]):
        unshare = ["unshare", *as_root, "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]
        if (
            shutil.which("unshare")
            and subprocess.run([*unshare, "true"], capture_output=True).returncode == 0
        ):
            return [*unshare, "sh", "-c", script, "sh", *map(str, arguments)]
    pytest.skip("needs unshare, and the right to make namespaces")
