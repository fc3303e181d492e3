"""One real job, as a collector of this machine's processes and ranks sees it."""

import os
import time
import uuid
from contextlib import contextmanager

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.host import HostSource
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.ranks.source import RankSource
from nvtop_py.metrics.ranks import job_rows
from nvtop_py.model.encoding import decode, encode
from nvtop_py.model.messages import Event
from nvtop_py.session import Session
from nvtop_py.transport.stream import Arrival
from tests.support.watching import end_family


class JobWatch:
    """Other jobs on the machine are told apart by the mark in `variables`."""

    def __init__(self, options):
        self.session = Session()
        self.variables = {"NVTOP_PY_RUN": uuid.uuid4().hex[:12]}
        sources = {"processes": ProcessSource(), "ranks": RankSource(options), "host": HostSource()}
        self.collector = Collector(local_hello(1.0), sources)
        self.processes = []

    def start(self, mpi, ranks, *program, **how):
        self.processes.append(mpi.start(ranks, *program, **how, **self.variables))

    @property
    def environment(self):
        return os.environ | self.variables

    def tick(self):
        for message in self.collector.tick(time.monotonic(), time.time(), last=True):
            assert not isinstance(message, Event), message
            self.session.ingest([Arrival("node", decode(encode(message)), time.monotonic())])
        assert self.session.snapshot.nodes["node"].problem is None

    def jobs(self, seconds=5.0):
        return [
            job
            for job in job_rows(self.session.snapshot, seconds)
            if job.run == self.variables["NVTOP_PY_RUN"]
        ]

    def findings(self):
        own = {job.id for job in self.jobs()}
        return {finding.id: finding for finding in self.session.findings if finding.job in own}

    def until(self, seen, timeout_s=90):
        """What `seen` gives, once that is something."""
        deadline_s = time.monotonic() + timeout_s
        while True:
            time.sleep(0.25)
            self.tick()
            if found := seen():
                return found
            assert time.monotonic() < deadline_s, ([job.json() for job in self.jobs()], self.findings())


@contextmanager
def watching(**options):
    watch = JobWatch(Options(**options))
    try:
        yield watch
    finally:
        for process in watch.processes:
            end_family(process)
        watch.collector.close()
