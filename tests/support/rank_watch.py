"""Ranks under the MPI probe, as collectors on one or several pretended nodes see them."""

import pytest

from nvtop_py.collectors.collector import Collector, local_hello
from nvtop_py.collectors.ranks.probed_ranks import ProbedRanks
from tests.support.collector_watch import CollectorWatch


class RankWatch(CollectorWatch):
    """Each of `folders` stands for a node; without any, the test's own probe folder is watched."""

    def __init__(self, *folders):
        collectors = {}
        for number, folder in enumerate(folders or [None]):
            with pytest.MonkeyPatch.context() as patch:
                if folder:
                    patch.setenv("NVTOP_PY_PROBE_DIR", str(folder))
                collectors[f"node{number}"] = Collector(local_hello(1.0), {"ranks": ProbedRanks()})
        super().__init__(collectors)

    def until(self, condition):
        """The one job, once `condition` holds of it."""
        super().until(lambda: self.session.snapshot.ranks.jobs and condition(self.job))
        return self.job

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
    with RankWatch() as watch:
        watch.tick()
        return watch.session.snapshot.ranks.jobs


def counts(job):
    return {row.name: (row.calls, row.bytes) for row in job.tables.functions()}
