"""Runs programs/mpi_planted.c under the probe, and works out the truth from the job's own timers."""

import time
from typing import NamedTuple

import numpy as np

from tests.support.rank_watch import RankWatch

# The steps that make each case last a second or two.
STEPS = {
    "allreduce": 50,
    "late_root": 50,
    "rotating": 50,
    "ring": 50,
    "halo": 50,
    "polling": 50,
    "large": 150,
    "rapid": 200_000,
}
# Ranks write to the folder of their "node".
ON_OWN_NODE = ("sh", "-c", 'NVTOP_PY_PROBE_DIR=node${PMI_RANK:-$OMPI_COMM_WORLD_RANK} exec "$@"', "sh")


class Outcome(NamedTuple):
    watch: RankWatch
    wait_s: np.ndarray  # as measured
    arrived_s: np.ndarray  # ranks by steps
    left_s: np.ndarray
    init_s: np.ndarray  # each rank's time in MPI_Init
    live: list  # for each tick: its time, and the ranks' MPI shares since the tick before

    @property
    def window_s(self):
        return self.left_s.max() - self.arrived_s.min()

    def until_last_arrival_s(self, ranks=slice(None)):
        """Waiting in the strict sense: until the last of these ranks came."""
        arrived_s = self.arrived_s[ranks]
        return (np.minimum(arrived_s.max(0), self.left_s[ranks]) - arrived_s).sum(1)

    def beyond_quickest_s(self, ranks=slice(None)):
        """This also holds the time for which a rank was kept off its core, or finished after the others."""
        spent_s = self.left_s[ranks] - self.arrived_s[ranks]
        return (spent_s - spent_s.min(0)).sum(1)


def run_planted(mpi, case, folder, ranks=2, steps=None, apart=False, interval_s=0.25):
    program = (mpi.compile("mpi_planted.c"), case, steps or STEPS[case])
    nodes = [folder / f"node{rank}" for rank in range(ranks)] if apart else []
    records = [folder / f"times.{rank}" for rank in range(ranks)]
    live = []
    with RankWatch(*nodes) as watch, mpi.start(ranks, *ON_OWN_NODE * apart, *program, cwd=folder) as launcher:
        try:
            while launcher.poll() is None and not all(record.exists() for record in records):
                ticked_s = time.monotonic()
                watch.tick(interval_s)
                live += [(ticked_s, job.shares(1e-3).mpi) for job in watch.session.snapshot.ranks.running()]
            watch.tick()
            watch.tick()
        finally:
            (folder / "finish").touch()
        assert launcher.wait() == 0, launcher.stderr.read()
    times_s = np.array([np.fromfile(record, offset=8).reshape(-1, 2) for record in records])
    init_s = np.array([np.fromfile(record, count=1)[0] for record in records])
    return Outcome(watch, watch.job.totals().wait_s, times_s[..., 0], times_s[..., 1], init_s, live)
