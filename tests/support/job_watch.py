"""One real job, as a collector of this machine's processes and ranks sees it."""

import os
import uuid

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.host import HostSource
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.processes.source import ProcessSource
from nvtop_py.collectors.ranks.source import RankSource
from nvtop_py.collectors.stacks.source import StackSource
from nvtop_py.ranks.rows import job_rows
from tests.support.collector_watch import CollectorWatch
from tests.support.job_json import job_json
from tests.support.processes import terminate_tree


class JobWatch(CollectorWatch):
    """Takes the collector's options. Other jobs on the machine are told apart by the mark in `variables`."""

    PAUSE_S = 0.25

    def __init__(self, **options):
        sources = {
            "processes": ProcessSource(),
            "ranks": RankSource(Options(**options)),
            "host": HostSource(),
            "stacks": StackSource(Options(stacks=False)),
        }
        super().__init__({"node": Collector(local_hello(1.0), sources)})
        self.variables = {"NVTOP_PY_RUN": uuid.uuid4().hex[:12]}
        self.processes = []

    def close(self):
        for process in self.processes:
            terminate_tree(process)
        super().close()

    def start(self, mpi, ranks, *program, **how):
        self.processes.append(mpi.start(ranks, *program, **how, **self.variables))

    @property
    def environment(self):
        return os.environ | self.variables

    def jobs(self, seconds=5.0):
        return [
            job
            for job in job_rows(self.session.snapshot, seconds)
            if job.run == self.variables["NVTOP_PY_RUN"]
        ]

    def findings(self):
        own = {job.id for job in self.jobs()}
        return {finding.id: finding for finding in self.session.findings if finding.job in own}

    def describe(self):
        return [job_json(job) for job in self.jobs()], self.findings()
