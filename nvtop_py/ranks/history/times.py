"""The cumulative times of a job's ranks, now and at the end of each round. Arrays are [slot, TIMES]."""

from typing import NamedTuple

import numpy as np

from nvtop_py.core.arrays import Floats, Ints, reset
from nvtop_py.core.table import NEARLY_ALL
from nvtop_py.core.window import Since
from nvtop_py.model.ranks import TIMES
from nvtop_py.ranks.history.waiting import Corrections

_ELAPSED, _MPI, _WAIT = range(len(TIMES))


class Shares(NamedTuple):
    """These are shares of each rank's time, from 0 to 1, with NaN for unknown."""

    mpi: Floats
    wait: Floats  # a part of `mpi`; known only with the probe

    @property
    def work(self) -> Floats:
        return 1 - self.mpi


class Totals(NamedTuple):
    """Each rank's times over a window. A sampled rank's begin no sooner than the sampling did."""

    elapsed_s: Floats
    mpi_s: Floats
    wait_s: Floats

    @classmethod
    def unknown(cls, ranks: int) -> "Totals":
        return cls(*np.full((len(TIMES), ranks), np.nan))

    def shares(self) -> Shares:
        """A rank whose clock did not move, such as one on a silent node, is unknown."""
        elapsed_s = np.where(self.elapsed_s > 0, self.elapsed_s, np.nan)
        mpi = np.clip(self.mpi_s / elapsed_s, 0, 1)
        return Shares(mpi, np.clip(self.wait_s / elapsed_s, 0, mpi))


class _Round(NamedTuple):
    ended_s: float
    reports: int  # how many had come by then
    times_us: Floats  # never changed, since snapshots share it


class RankTimes(NamedTuple):
    """A frozen `RankTimeSeries`."""

    ended_s: float  # the job's clock at the end of the last round
    first_us: Floats
    now_us: Floats
    past: tuple[_Round, ...]

    def gained_us(self, since: Since, seconds: float) -> Floats:
        """Recently means over the last `seconds`, or as many of them as are held."""
        if since == "start":
            return self.now_us
        then_us = self.first_us
        for past in reversed(self.past) if since == "recently" else ():
            then_us = past.times_us
            if self.ended_s - past.ended_s >= seconds * NEARLY_ALL:
                break
        then_us = self._widened(then_us)
        if (unknown := np.isnan(then_us[:, _MPI, None])).any():
            then_us = np.where(unknown, self.first_us, then_us)
        return self.now_us - then_us

    def last_mpi(self, rounds: int) -> Floats:
        """Returns the MPI shares of up to so many rounds, oldest first."""
        ends = [self._widened(past.times_us) for past in self.past[-rounds - 1 :]] or [self.first_us]
        elapsed, mpi = (np.diff([end[:, column] for end in ends], axis=0) for column in (_ELAPSED, _MPI))
        shares: Floats = np.clip(mpi / np.where(elapsed > 0, elapsed, np.nan), 0, 1, dtype=np.float32)
        return shares

    def _widened(self, times_us: Floats) -> Floats:
        newer = len(self.now_us) - len(times_us)
        return np.pad(times_us, ((0, newer), (0, 0)), constant_values=np.nan) if newer else times_us


class RankTimeSeries:
    def __init__(self) -> None:
        self.ended_s = 0.0
        self.past: list[_Round] = []
        self._slots = 0
        self._reported_us: Floats = np.zeros((0, len(TIMES)))
        self._first_us: Floats = np.zeros((0, len(TIMES)))
        self._first_reports: list[int] = []  # those that `_first_us` came from
        self._corrected_us: Floats = np.zeros(0)  # waiting that no node could see alone

    def freeze(self) -> RankTimes:
        return RankTimes(self.ended_s, self._first_us[: self._slots].copy(), self._now_us(), tuple(self.past))

    def _now_us(self) -> Floats:
        times_us: Floats = self._reported_us[: self._slots].copy()
        times_us[:, _WAIT] += self._corrected_us[: self._slots]
        return times_us

    def unreported_share(self, slots: Ints, times_us: Floats) -> float:
        """Returns the part of these ranks' lives that no report has covered so far."""
        reported_us = np.nansum(self._reported_us[slots, _ELAPSED])
        elapsed_us = np.nansum(times_us[:, _ELAPSED])
        return float(1 - reported_us / elapsed_us) if elapsed_us > reported_us else 0.0

    def start(self, slots: Ints) -> None:
        """These slots are new, or have a new process."""
        for index, past in enumerate(self.past):
            if len(restarted := slots[slots < len(past.times_us)]):
                self.past[index] = past._replace(times_us=reset(past.times_us.copy(), restarted, np.nan))
        self._slots = max(self._slots, int(slots.max()) + 1)
        self._reported_us = reset(self._reported_us, slots, np.nan)
        self._first_us = reset(self._first_us, slots, np.nan)
        self._corrected_us = reset(self._corrected_us, slots, 0)

    def add(self, reports: Ints, slots: Ints, times_us: Floats) -> None:
        """Each row has a slot, and the number of the report that it came in."""
        self._reported_us[slots] = times_us
        if (new := np.isnan(self._first_us[slots, _MPI])).any():
            self._first_us[slots[new]] = times_us[new]
            measured = reports[~np.isnan(times_us[:, _MPI])]
            self._first_reports += np.setdiff1d(measured, reports[~new]).tolist()

    def correct(self, corrections: Corrections) -> None:
        """Waiting goes to the time of its report, however late it is found, so that no window swells."""
        reports, by_rank_us = corrections
        self._corrected_us[: self._slots] += by_rank_us(np.ones(len(reports), np.bool_))
        if (first := np.isin(reports, self._first_reports)).any():
            self._first_us[: self._slots, _WAIT] += by_rank_us(first)
        for index, past in reversed(list(enumerate(self.past))):
            if not (earlier := reports <= past.reports).any():
                break
            times_us = past.times_us.copy()
            times_us[:, _WAIT] += by_rank_us(earlier)[: len(times_us)]
            self.past[index] = past._replace(times_us=times_us)

    def end_round(self, at_s: float, reports: int, max_rounds: int) -> None:
        self.ended_s = at_s
        self.past = [*self.past[-max_rounds:], _Round(at_s, reports, self._now_us())]
