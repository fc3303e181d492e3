"""Each job's ranks as they are shown and judged, whatever measures them.

A row holds arrays over the ranks in rank order, and works out the rest when it is asked.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from msgspec import Struct, to_builtins

from nvtop_py.core.arrays import Array, Flags, Floats, Ints, ints, memoized
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.wording import known, percent, volume
from nvtop_py.jobs.members import running_jobs
from nvtop_py.kernels.history import SAMPLED_WINDOW_S
from nvtop_py.model.ranks import (
    DIED,
    EXITED,
    FINALIZED,
    NCCL_SIDE,
    NO_CALL,
    NO_PEER,
    RUNNING,
    RankInfo,
    RankOrigin,
)
from nvtop_py.nccl.calls import nccl_calls
from nvtop_py.nccl.collectives import CollectiveRow, collective_rows
from nvtop_py.nccl.groups import compared_ranks, waiting_chain
from nvtop_py.nccl.kernel_waiting import (
    NcclRanks,
    as_shares,
    compute_shares,
    nccl_past,
    nccl_ranks,
    nccl_totals,
    nccl_traces,
)
from nvtop_py.nccl.transports import TransportRow, transport_rows
from nvtop_py.processes.scheduling import ThreadShares
from nvtop_py.ranks.balance import Blame, Uncertainty, blame, load_balance, mean_pct
from nvtop_py.ranks.history.job import Calls, JobView
from nvtop_py.ranks.history.members import JobRanks, RankSlots
from nvtop_py.ranks.history.roles import Role
from nvtop_py.ranks.history.tables import FunctionRow
from nvtop_py.ranks.history.times import Shares, Totals
from nvtop_py.ranks.time_split import TimeSplit, gpu_busy_share, sleeps_in_mpi, split_time, thread_shares

# A job whose middle rank spends less than this in MPI may have used it only to start NCCL.
IDLE_MPI_SHARE = 0.01
NCCL_OVER_MPI = 4
SAMPLES_PER_S = 99
LONG_CALL_S = 1.0
GUESSED_RANKS = "no launcher numbered these processes, so ranks follow the order of their pids"
_STATES = {RUNNING: "running", FINALIZED: "finalized", EXITED: "exited", DIED: "died"}


class RankRow(Struct, frozen=True):
    rank: int
    host: str
    pid: int | None
    state: str  # running, finalized, exited, died, or stale while its node is silent
    mpi_pct: float | None  # for an NCCL job, the time in NCCL's kernels
    wait_pct: float | None
    call: str | None
    call_s: float | None
    # Its time outside MPI, in three parts.
    work_pct: float | None = None
    queued_pct: float | None = None
    blocked_pct: float | None = None


class GroupRow(Struct, frozen=True):
    ranks: Sequence[int]
    mark: str | None


class JobStatus(Struct, frozen=True):
    """A job in `status --json` and the Python API. A field takes its value from `JobRow`'s of that name."""

    id: str
    program: str
    size: int
    source: RankOrigin
    estimated: bool
    simulated: bool
    notes: Sequence[str]
    mpi_pct: float | None
    imbalance_pct: float | None
    load_balance: float | None
    straggler: int | None
    slow_node: str | None
    overlapped_pct: float | None
    collectives: Sequence[CollectiveRow]
    transports: Sequence[TransportRow]
    groups: Sequence[GroupRow]
    ranks: Sequence[RankRow]


class Current(NamedTuple):
    """What each rank is in now."""

    names: Array  # of str, or None
    age_s: Floats  # 0 outside a call
    peers: Ints
    seen: Flags  # the ranks of which this is known
    calls: Calls | None = None  # with their groups and sequence numbers, if a probe tells them
    sizes: Ints | None = None  # their bytes, if the NCCL probe tells them


class JobRow:
    """One job over the last `seconds`, or over its whole run if that is None."""

    def __init__(
        self, snapshot: Snapshot, members: JobRanks, history: JobView | None, seconds: float | None
    ) -> None:
        # The snapshot keeps this row. Keeping the snapshot would make a cycle, and free its arrays late.
        self._cluster, self._kernels = snapshot.ordered, snapshot.kernels
        self.members, self.history, self.seconds = members, history, seconds
        self.id, self.program, self.size, self.run = members.id, members.program, members.size, members.run
        self.ranks = members.ranks
        self.states = history.states if history else RUNNING * len(self.ranks)
        # An NCCL job's ranks are compared by their communicators instead.
        self.roles: list[Role] = history.roles if history and members.source != "nccl" else []
        self.nccl_probe = history if history and history.nccl.counts_calls else None
        self._nccl_remarks = snapshot.nccl
        self.nodes = [snapshot.nodes[name] for name in members.node_names]
        self.node_indices: Ints = np.array([node.index for node in self.nodes])[members.nodes]  # of each rank
        self.watched_s = history.watched_s if history else min(node.watched_s for node in self.nodes)
        self.stale: Flags = ~snapshot.live[self.node_indices]
        self.live: Flags = ~self.stale & (np.frombuffer(self.states.encode(), "S1") == RUNNING.encode())
        self.nccl: NcclRanks | None = None
        self.source: RankOrigin = members.source
        self.timed_by_nccl_probe = False
        self.shares = self._choose_timing(has_nccl_side=snapshot.ranks.job(self.id + NCCL_SIDE) is not None)

    def _choose_timing(self, has_nccl_side: bool) -> Shares:
        """A probe's times, or those of sampling. Failing those, NCCL's kernels as the CUDA probe saw them."""
        unknown = np.full(len(self.ranks), np.nan)
        if self.history and self.source == "nccl":
            self.timed_by_nccl_probe = not np.isnan(self.history.totals().mpi_s).all()
        if self.timed_by_nccl_probe and self.members.estimated and self.seconds is not None:
            self.seconds = max(self.seconds, SAMPLED_WINDOW_S)
        may_use_kernels = not (self.timed_by_nccl_probe or has_nccl_side)
        if self.seconds is None:
            self.totals = self.history.totals() if self.history else Totals(unknown, unknown, unknown)
            elapsed_s, nccl_s = nccl_totals(self._cluster, self.node_indices, self.members.pid_array)
            # Starting MPI can take seconds, so over a whole run NCCL counts if it took several times as long.
            if may_use_kernels and np.nansum(nccl_s) > NCCL_OVER_MPI * np.nansum(self.totals.mpi_s):
                self.source, self.totals = "nccl", Totals(elapsed_s, *as_shares(nccl_s))
            return self.totals.shares()
        shares = self.history.shares(self.seconds) if self.history else Shares(unknown, unknown)
        if may_use_kernels and _hardly_any(shares.mpi[self.live]):
            self.nccl = self._nccl_kernels(self.seconds)
        if not self.nccl:
            return Shares(*(np.where(self.live, share, np.nan) for share in shares))
        self.source, self.seconds = "nccl", self.nccl.seconds
        if not self.history:  # its nodes may have been watched for long before it began
            self.watched_s = min(self.watched_s, self.nccl.traced_s)
        return as_shares(np.where(self.live, self.nccl.share, np.nan))

    @property
    def hosts(self) -> list[str]:
        return self.members.hosts

    def _nccl_kernels(self, seconds: float) -> NcclRanks | None:
        return nccl_ranks(self._kernels, self._cluster, self.node_indices, self.members.pid_array, seconds)

    def node_of(self, index: int) -> Node:
        return self._cluster[int(self.node_indices[index])]

    @property
    def library(self) -> str:
        return "NCCL" if self.source == "nccl" else "MPI"

    @property
    def simulated(self) -> bool:
        return any("ranks" in node.simulated for node in self.nodes)

    @cached_property
    def mpi_pct(self) -> float | None:
        return mean_pct(self.shares.mpi)

    @cached_property
    def imbalance_pct(self) -> float | None:
        return mean_pct(self.shares.wait)

    @cached_property
    def overlapped_pct(self) -> float | None:
        """At least this much of `imbalance_pct` lost no time, since other kernels ran meanwhile."""
        if not self.timed_by_nccl_probe:
            return None
        pids = self.members.pid_array
        computing = compute_shares(self._kernels, self._cluster, self.node_indices, pids, self.seconds)
        return mean_pct(np.maximum(self.shares.wait - (1 - computing), 0))

    @cached_property
    def lost_pct(self) -> float:
        """The share of the time that even work could save."""
        if self.imbalance_pct is None:
            # Samples do not tell waiting from transfer, but what a rank spends beyond the least is waiting.
            return mean_pct(self.shares.mpi - np.fmin.reduce(self.shares.mpi)) or 0.0
        return self.imbalance_pct - (self.overlapped_pct or 0)

    @property
    def estimated_waiting_pct(self) -> float | None:
        """Where no probe measures waiting, but one rank or node stands out."""
        return self.lost_pct if self.imbalance_pct is None and self.blamed.typical is not None else None

    @property
    def waiting_text(self) -> str:
        estimate_pct = self.estimated_waiting_pct
        return percent(self.imbalance_pct) if estimate_pct is None else f"~{percent(estimate_pct)}"

    @cached_property
    def load_balance(self) -> float | None:
        return load_balance(self.shares.work)

    def mpi_pct_of(self, role: Role) -> float | None:
        return mean_pct(self.shares.mpi[role.indices])

    @cached_property
    def unseen_share(self) -> float:
        """A killed rank's time ends where it was last seen, so its last tick may have gone either way."""
        if self.seconds is not None or DIED not in self.states:
            return 0.0
        tick_s = max(node.interval_s for node in self.nodes)
        return tick_s / float(np.fmax.reduce(self.totals.elapsed_s, initial=tick_s))

    @cached_property
    def blamed(self) -> Blame:
        if self.mpi_pct is None:
            return Blame()
        groups = [role.indices for role in self.roles] or [np.arange(len(self.ranks))]
        span_s = min(self.seconds or np.inf, self.watched_s)
        samples = SAMPLES_PER_S * span_s if self.source == "sampled" else None
        uncertainty = Uncertainty(samples, self.unseen_share)
        blamed = blame(self.shares, groups, self.members.nodes, uncertainty)
        if self.nccl_probe and self.timed_by_nccl_probe:
            groups = compared_ranks(self.nccl_probe, self.shares.mpi, self.seconds is not None) or groups
            return blamed._replace(
                straggler=blame(self.shares, groups, self.members.nodes, uncertainty).straggler
            )
        return blamed

    @property
    def waiting_chain(self) -> list[int]:
        """Ranks that each wait for the next, up to the straggler."""
        if not self.nccl_probe or self.blamed.straggler is None:
            return []
        chain = waiting_chain(self.nccl_probe, self.blamed.straggler, self.seconds is not None)
        return [int(self.ranks[index]) for index in chain]

    @cached_property
    def collectives(self) -> list[CollectiveRow]:
        return self.collectives_over(recent=self.seconds is not None)

    def collectives_over(self, recent: bool) -> list[CollectiveRow]:
        return collective_rows(self.nccl_probe, self.nodes, recent) if self.nccl_probe else []

    @cached_property
    def transports(self) -> list[TransportRow]:
        return transport_rows(log for _, log in self._nccl_remarks.logs(self.id))

    @property
    def straggler(self) -> int | None:
        return None if self.blamed.straggler is None else int(self.ranks[self.blamed.straggler])

    @property
    def slow_node(self) -> str | None:
        return None if self.blamed.slow_node is None else self.hosts[self.blamed.slow_node]

    @property
    def estimated(self) -> bool:
        if self.timed_by_nccl_probe:
            return self.members.estimated
        return self.nccl.sampled if self.nccl else self.source == "sampled"

    @cached_property
    def notes(self) -> list[str]:
        """What is missing from these figures, and why."""
        unseen = self.size - len(self.ranks)
        notes = [] if self.source == "nccl" and self.history else list(self.members.notes)
        # Outside `run`, the advice to use it says enough of a job that nothing measures.
        lacks_nccl_probe = not self.timed_by_nccl_probe and (
            self.source == "nccl" or (self.run and not self.source)
        )
        if lacks_nccl_probe and (why := self._nccl_remarks.note(self.id)):
            notes.append(why if self.mpi_pct is None else f"{why}, so waiting is estimated from kernel time")
        if unseen > 0:
            notes.append(
                f"{unseen:,} of {self.size:,} ranks are not watched: add their nodes with -H or --job"
            )
        return notes

    @cached_property
    def current(self) -> Current:
        """Between its windows the NCCL probe sees only some hangs, and the CUDA probe may see more."""
        kernels = self.nccl
        if self.nccl_probe:
            sees_kernels = self.timed_by_nccl_probe and not self.estimated
            calls, sizes = nccl_calls(self.nccl_probe, sees_kernels)
            if sees_kernels:
                return self._told(self.nccl_probe, calls, sizes)
            kernels = kernels or self._nccl_kernels(self.seconds or WINDOW_S)
            if not kernels or calls.age_s.max() >= LONG_CALL_S:
                return self._told(self.nccl_probe, calls, sizes)
        peers = np.full(len(self.ranks), NO_PEER)
        if kernels:
            seen = ~np.isnan(kernels.share) & self.live
            return Current(kernels.calls, np.where(seen, kernels.age_s, 0), peers, seen)
        if self.history and self.source == "probe":
            return self._told(self.history, self.history.calls)
        return Current(
            np.empty(len(self.ranks), object), np.zeros(len(self.ranks)), peers, np.False_ & self.live
        )

    def _told(self, history: JobView, calls: Calls, sizes: Ints | None = None) -> Current:
        names = np.array([*history.function_names, None], object)[calls.function]
        seen = self.members.probed & self.live
        age_s = np.where(seen & (calls.function != NO_CALL), calls.age_s, 0)
        return Current(names, age_s, calls.peer, seen, calls, sizes)

    def call_in_full(self, index: int) -> str | None:
        """Such as "AllReduce 1,407 of 64.0 MB", as far as that is known."""
        name: str | None = self.current.names[index]
        calls, sizes = self.current.calls, self.current.sizes
        if calls is None or sizes is None or not name:
            return name
        number = f" {calls.sequence[index]:,}" if calls.sequence[index] else ""
        return f"{name}{number} of {volume(sizes[index])}"

    def cpu_pct(self, index: int) -> float | None:
        usage = self.node_of(index).processes.usage(self.members.pids[index])
        return usage.cpu_pct if usage else None

    def thread(self, index: int) -> ThreadShares | None:
        """What the scheduler says of the rank's main thread."""
        if self.seconds is not None and not self.live[index]:
            return None
        return thread_shares(self.node_of(index), self.members.pids[index], whole_run=self.seconds is None)

    @property
    def threads(self) -> Iterator[ThreadShares]:
        return filter(None, map(self.thread, range(len(self.ranks))))

    @cached_property
    def _mpi_sleeps(self) -> bool:
        index = int(np.nanargmax(self.shares.mpi))
        thread = self.thread(index)
        return thread is not None and sleeps_in_mpi(thread, self.shares.mpi[index])

    def split(self, index: int) -> TimeSplit | None:
        thread, mpi = self.thread(index), known(self.shares.mpi[index])
        if thread is None or mpi is None:
            return None
        gpu_busy = gpu_busy_share(self.node_of(index), self.members.pids[index], self.seconds is None)
        return split_time(thread, mpi, gpu_busy, self._mpi_sleeps)

    def functions(self) -> list[FunctionRow]:
        """The MPI functions, longest first."""
        return self.history.tables.functions(self.seconds is not None) if self.history else []

    def past_work(self, ticks: int) -> Floats:
        """The share of time outside MPI or NCCL: up to so many ticks by the ranks, oldest first."""
        if self.history and not self.nccl:
            return 1 - self.history.last_mpi(ticks)
        assert self.nccl, "a job without a history is known only by its NCCL kernels"
        return 1 - nccl_past(self._kernels, self.node_indices, self.nccl, ticks)

    def rank_row(self, index: int) -> RankRow:
        call = self.current.names[index] if self.current.seen[index] else None
        return RankRow(
            int(self.ranks[index]),
            self.hosts[index],
            self.members.pids[index] or None,
            "stale"
            if self.stale[index] and self.states[index] == RUNNING
            else _STATES.get(self.states[index], "?"),
            known(100 * self.shares.mpi[index]),
            known(100 * self.shares.wait[index]),
            call,
            float(self.current.age_s[index]) if call else None,
            *(100 * share for share in self.split(index) or ()),
        )

    def rank_rows(self) -> list[RankRow]:
        return [self.rank_row(index) for index in range(len(self.ranks))]

    def status(self) -> JobStatus:
        fields = [name for name in JobStatus.__struct_fields__ if name not in ("groups", "ranks")]
        return JobStatus(
            **{name: getattr(self, name) for name in fields},
            groups=[GroupRow(self.ranks[role.indices].tolist(), role.mark) for role in self.roles],
            ranks=self.rank_rows(),
        )

    def json(self) -> dict[str, Any]:
        return dict(to_builtins(self.status()))


def _hardly_any(mpi: Floats) -> bool:
    return 2 * int(np.count_nonzero(mpi >= IDLE_MPI_SHARE)) < max(len(mpi), 1)


def job_rows(snapshot: Snapshot, seconds: float = WINDOW_S) -> list[JobRow]:
    """The running jobs that have ranks: measured ones first, then the largest."""
    return _job_rows(snapshot, seconds)


@memoized
def _job_rows(snapshot: Snapshot, seconds: float) -> list[JobRow]:
    running = snapshot.ranks.running()
    rows = [
        JobRow(snapshot, job.members, job, seconds)
        for job in running
        if any(snapshot.nodes[name].state != "ended" for name in job.members.node_names)
    ]
    numbered = {job.members.id for job in running}
    rows += [JobRow(snapshot, members, None, seconds) for members in _unnumbered(snapshot, numbered)]
    return sorted(rows, key=lambda row: (row.source is None, -row.size, _only_starts_nccl(row, numbered)))


def _only_starts_nccl(row: JobRow, job_ids: set[str]) -> bool:
    return row.id + NCCL_SIDE in job_ids and _hardly_any(row.shares.mpi[row.live])


def _unnumbered(snapshot: Snapshot, numbered: set[str]) -> Iterator[JobRanks]:
    """Processes that one program spawned itself carry no rank, but their NCCL kernels show them up."""
    unnamed = [job.members for job in snapshot.ranks.running() if job.members.id.startswith("nccl:")]
    timed = {process for members in unnamed for process in zip(members.hosts, members.pids, strict=True)}
    for job in running_jobs(snapshot):
        first = job.first
        if job.id in numbered or job.size < 2 or first.process.rank is not None:
            continue
        if snapshot.nodes[
            first.host
        ].simulated:  # beside the demo's real job, these must not pass for another
            continue
        processes = sorted((member.host, member.process.pid) for member in job.members)
        nodes = np.array([snapshot.nodes[host].index for host, _ in processes])
        if not timed.isdisjoint(processes):  # the NCCL probe has them, as a job of another id
            continue
        traced = nccl_traces(snapshot.kernels, nodes, ints([pid for _, pid in processes])) >= 0
        processes = list(compress(processes, traced))
        infos = [
            RankInfo(
                job.id,
                rank,
                len(processes),
                pid,
                snapshot.nodes[host].processes.by_pid[pid].start_ticks,
                program=job.program,
                run=first.process.run,
                note=GUESSED_RANKS,
            )
            for rank, (host, pid) in enumerate(processes)
        ]
        if len(infos) > 1:
            slots = RankSlots()
            for info, (host, _) in zip(infos, processes, strict=True):
                slots.add(host, [info])
            yield JobRanks(slots)


def run_row(snapshot: Snapshot, job: JobView) -> JobRow:
    """A job over its whole run, also after it has ended. Only such a row has `totals`."""
    return JobRow(snapshot, job.members, job, None)
