"""The real GPU and host sources on the stand-in, in a process of their own, ticked by the test."""

import os
import subprocess
import sys
import time

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Sample
from nvtop_py.transport.stream import Arrival
from tests.support.paths import ROOT
from tests.support.processes import eventually


class StandInWatch:
    """A context manager. `environment` is `StandIn.environment`, or any other."""

    def __init__(self, environment, *flags):
        from nvtop_py.session.session import Session

        self.session = Session(["node"])
        self.sample = None
        self._process = subprocess.Popen(
            [sys.executable, "-m", "tests.support.standin_watch", *flags],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=environment,
            cwd=ROOT,
        )

    @property
    def node(self):
        return self.session.snapshot.nodes["node"]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.communicate(timeout=30)
        self.returncode = self._process.returncode

    @property
    def gpus(self):
        return self.node.gpus.layout.gpus

    def tick(self, after_s=0.15, tables=True, skip_s=0):
        """The first two ticks have tables regardless. `skip_s` puts the collector's clock forward."""
        time.sleep(after_s if self.sample else 0)
        os.write(self._process.stdin.fileno(), f"{int(tables)} {skip_s}\n".encode())
        while True:
            message = decode(self._process.stdout.readline())
            self.session.ingest([Arrival("node", message, time.monotonic())])
            if isinstance(message, Sample):
                break
        self.sample = message
        assert self.node.problem is None
        assert [event.text for event in self.node.events if event.kind == "fault"] == []
        return self

    def until(self, condition, timeout_s=30):
        eventually(lambda: self.tick() and condition(), timeout_s, pause_s=0)
        return self


def _serve():
    import argparse

    from nvtop_py.cli.options import add_collector_arguments, collector_options
    from nvtop_py.collectors.gpu.source import GpuSource
    from nvtop_py.collectors.host import HostSource

    parser = argparse.ArgumentParser()
    add_collector_arguments(parser)
    options = collector_options(parser.parse_args())
    collector = Collector(local_hello(options.interval_s), {"gpus": GpuSource(options), "host": HostSource()})
    skipped_s = 0
    for line in sys.stdin:
        tables, skip_s = map(int, line.split())
        skipped_s += skip_s
        messages = collector.tick(time.monotonic() + skipped_s, time.time(), last=bool(tables))
        sys.stdout.buffer.write(b"".join(map(encode, messages)))
        sys.stdout.flush()
    collector.close()


if __name__ == "__main__":
    _serve()
