"""A job with ranks over one window, as rules and panes see it, and the row of each rank."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal

import numpy as np
from msgspec import Struct

from nvtop_py.core.arrays import Flags, Floats, Ints, memoized
from nvtop_py.core.snapshot import Node, Snapshot
from nvtop_py.core.table import WINDOW_S
from nvtop_py.core.window import Since
from nvtop_py.core.wording import known, ranges, volume
from nvtop_py.model.ranks import ANY_PEER, DIED, EXITED, FINALIZED, NCCL_SIDE, RUNNING
from nvtop_py.nccl.collectives import CollectiveRow, collective_rows
from nvtop_py.nccl.groups import waiting_chain
from nvtop_py.nccl.transports import TransportRow, transport_rows
from nvtop_py.processes.history import ProcessUsage
from nvtop_py.processes.jobs import gpus_by_pid
from nvtop_py.processes.scheduling import ThreadShares
from nvtop_py.ranks.balance import Blame, Uncertainty, blame, load_balance, mean_pct
from nvtop_py.ranks.history.job import JobView
from nvtop_py.ranks.history.members import JobRanks
from nvtop_py.ranks.history.roles import Role
from nvtop_py.ranks.history.tables import FunctionRow
from nvtop_py.ranks.time_split import (
    TimeSplit,
    blocked_text,
    gpu_busy_share,
    sleeps_in_mpi,
    split_text,
    split_time,
    thread_shares,
)
from nvtop_py.ranks.timing import Current, TimingInputs, choose_timing, hardly_any
from nvtop_py.ranks.unnumbered import NO_NUMBERS, unnumbered_jobs
from nvtop_py.ranks.usage import MEASURES, Usage, usage_of

CHANCE_PCT = 8.0
_STATES = {RUNNING: "running", FINALIZED: "finalized", EXITED: "exited", DIED: "died"}
_PRESENT_USE = ("cpu_pct", "resident_bytes", "read_bytes_per_s", "written_bytes_per_s")


class RankRow(Struct, frozen=True, kw_only=True):
    """One rank over a window. For an NCCL job, MPI's figures are those of NCCL's kernels."""

    rank: int | None  # None if nothing numbers the job's processes
    host: str
    pid: int | None
    state: str  # running, finalized, exited, died, or stale while its node is silent
    died: bool
    group: int | None  # into the job's `groups`
    straggler: bool
    on_slow_node: bool
    elapsed_s: float | None
    mpi_s: float | None
    mpi_pct: float | None
    wait_s: float | None
    wait_pct: float | None
    # Its time outside MPI, in three parts.
    work_pct: float | None
    queued_pct: float | None
    blocked_pct: float | None
    blocked_on: str | None  # such as "on /data/x"
    held_up: str | None  # the three parts in words, if it queues or blocks
    call_known: bool  # then no `call` means that it works
    call: str | None  # what it is in, or was in when last seen
    call_s: float | None
    waits_for: int | Literal["any"] | None
    gpus: Sequence[int]
    cores: str | None  # those that it may run on, such as "0-3"
    threads: int | None  # now, or the most that it had
    # These four are of the last seconds, and known only while it runs.
    cpu_pct: float | None
    resident_bytes: int | None
    read_bytes_per_s: float | None
    written_bytes_per_s: float | None
    # These three count from its start.
    peak_resident_bytes: int | None
    read_bytes: int | None
    written_bytes: int | None


class JobRow:
    """A job with ranks over one window. It holds arrays in rank order, and works out the rest when asked."""

    def __init__(
        self,
        snapshot: Snapshot,
        members: JobRanks,
        history: JobView | None,
        since: Since,
        seconds: float = WINDOW_S,
    ) -> None:
        # The snapshot keeps this row. Keeping the snapshot would make a cycle, and free its arrays late.
        self._cluster, self._nccl_remarks = snapshot.ordered, snapshot.nccl
        self.members, self.history = members, history
        self.id, self.program, self.size, self.run = members.id, members.program, members.size, members.run
        self.ranks = members.ranks
        self.numbered = NO_NUMBERS not in members.notes  # otherwise `ranks` only counts its processes
        self.states = history.states if history else RUNNING * len(self.ranks)
        # What only the NCCL probe knows: communicators, launches and collectives. It may time none of them.
        self.nccl_probe = history if history and history.nccl.counts_calls else None
        self.roles: list[Role] = history.roles if history else []
        self.nodes = [snapshot.nodes[name] for name in members.node_names]
        self.node_indices: Ints = np.array([node.index for node in self.nodes])[members.nodes]  # of each rank
        self.stale: Flags = ~snapshot.live[self.node_indices]
        self.live: Flags = ~self.stale & (np.frombuffer(self.states.encode(), "S1") == RUNNING.encode())
        if since == "watching" and history and not history.began_unwatched:
            since = "start"
        self.since = since
        inputs = TimingInputs(
            members, history, self._cluster, snapshot.kernels, self.node_indices, self.live, since, seconds
        )
        timing = self.timing = choose_timing(inputs, snapshot.ranks.job(self.id + NCCL_SIDE) is not None)
        self.seconds, self.totals, self.shares = timing.seconds, timing.totals, timing.shares
        self.source, self.library, self.estimated = timing.source, timing.library, timing.estimated
        self.watched_s = timing.watched_s
        if not history:
            self.watched_s = min(self.watched_s, *(node.watched_s for node in self.nodes))

    @property
    def hosts(self) -> list[str]:
        return self.members.hosts

    @property
    def current(self) -> Current:
        return self.timing.current

    def node_of(self, index: int) -> Node:
        return self._cluster[int(self.node_indices[index])]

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
        computing = self.timing.computing() if self.timing.overlap_can_be_told else None
        return None if computing is None else mean_pct(np.maximum(self.shares.wait - (1 - computing), 0))

    @cached_property
    def lost_pct(self) -> float:
        """Returns the share of the time that even work could save."""
        if self.imbalance_pct is None:
            # Samples do not tell waiting from transfer, but what a rank spends beyond the least is waiting.
            return mean_pct(self.shares.mpi - np.fmin.reduce(self.shares.mpi)) or 0.0
        return self.imbalance_pct - (self.overlapped_pct or 0)

    @property
    def estimated_waiting_pct(self) -> float | None:
        """Where no probe measures waiting, but one rank or node stands out."""
        return self.lost_pct if self.imbalance_pct is None and self.blamed.typical is not None else None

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
        # Ranks that take turns being late differ a little by chance, and that makes no straggler.
        uneven_pct = 100 * (1 - (self.load_balance or 0))
        if uneven_pct < min(self.lost_pct / 2, CHANCE_PCT) and not (
            self.roles or self.library.runs_beside_work
        ):
            return Blame()
        groups = [role.indices for role in self.roles] or [np.arange(len(self.ranks))]
        span_s = min(self.seconds or np.inf, self.watched_s)
        uncertainty = Uncertainty((self.timing.samples_per_s or 0) * span_s, self.unseen_share)
        blamed = blame(self.shares, groups, self.members.nodes, uncertainty)
        if compared := self.timing.compared_for_straggler():
            return blamed._replace(
                straggler=blame(self.shares, compared, self.members.nodes, uncertainty).straggler
            )
        return blamed

    @property
    def waiting_chain(self) -> list[int]:
        """Ranks that each wait for the next, up to the straggler."""
        if not self.nccl_probe or self.blamed.straggler is None:
            return []
        chain = waiting_chain(self.nccl_probe, self.blamed.straggler, self.since)
        return [int(self.ranks[index]) for index in chain]

    @cached_property
    def collectives(self) -> list[CollectiveRow]:
        return collective_rows(self.nccl_probe, self.nodes, self.since) if self.nccl_probe else []

    @cached_property
    def transports(self) -> list[TransportRow]:
        return transport_rows(log for _, log in self._nccl_remarks.logs(self.id))

    @property
    def straggler(self) -> int | None:
        return None if self.blamed.straggler is None else int(self.ranks[self.blamed.straggler])

    @property
    def slow_node(self) -> str | None:
        return None if self.blamed.slow_node is None else self.hosts[self.blamed.slow_node]

    @cached_property
    def notes(self) -> list[str]:
        """Returns what is missing from these figures, and why."""
        notes = self.timing.notes(self._nccl_remarks.note(self.id))
        if (unseen := self.size - len(self.ranks)) > 0:
            notes.append(
                f"{unseen:,} of {self.size:,} ranks are not watched: add their nodes with -H or --job"
            )
        return notes

    def call_in_full(self, index: int) -> str | None:
        """Names a call in the form "AllReduce 1,407 of 64.0 MB", as far as that is known."""
        name: str | None = self.current.names[index]
        calls, sizes = self.current.calls, self.current.sizes
        if calls is None or sizes is None or not name:
            return name
        number = f" {calls.sequence[index]:,}" if calls.sequence[index] else ""
        return f"{name}{number} of {volume(sizes[index])}"

    @memoized
    def process(self, index: int) -> ProcessUsage | None:
        """Returns what /proc last showed of the rank. A later process may have got its pid."""
        processes, info = self.node_of(index).processes, self.members.info(index)
        return processes.ended.get((info.pid, info.start_ticks)) or processes.usage(info.pid)

    def cpu_pct(self, index: int) -> float | None:
        process = self.process(index)
        return process.cpu_pct if process else None

    @cached_property
    def _noted_usage(self) -> dict[str, Floats]:
        return {measure: self.history.usage(measure) for measure in MEASURES} if self.history else {}

    @memoized
    def usage(self, index: int) -> Usage:
        noted = {measure: known(values[index]) for measure, values in self._noted_usage.items()}
        usage = usage_of(self.node_of(index).name, f"rank {self.ranks[index]}", self.process(index), noted)
        return usage.of_part() if self.since == "watching" else usage

    @memoized
    def thread(self, index: int) -> ThreadShares | None:
        """Returns what the scheduler says of the rank's main thread."""
        if self.seconds is not None and not self.live[index]:
            return None
        return thread_shares(
            self.node_of(index), self.members.info(index).pid, self.seconds is None, self.seconds or 0
        )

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
        gpu_busy = gpu_busy_share(self.node_of(index), self.members.info(index).pid, self.seconds is None)
        return split_time(thread, mpi, gpu_busy, self._mpi_sleeps)

    @cached_property
    def functions(self) -> list[FunctionRow]:
        """The longest comes first."""
        tables = self.history.tables if self.history and self.timing.counts_functions else None
        return tables.function_rows(self.since, self.totals) if tables else []

    @cached_property
    def _group_of(self) -> dict[int, int]:
        return {index: group for group, role in enumerate(self.roles) for index in role.indices.tolist()}

    @memoized
    def rank_row(self, index: int) -> RankRow:
        node, pid, current = self.node_of(index), self.members.info(index).pid, self.current
        state = _STATES.get(self.states[index], "?")
        call = current.names[index] if current.seen[index] or self.seconds is None else None
        peer = int(current.peers[index])
        elapsed_s, mpi_s, wait_s = (known(times_s[index]) for times_s in self.totals)
        thread, split, process = self.thread(index), self.split(index), self.process(index)
        present = process if self.live[index] and self.seconds is not None else None
        usage = self.usage(index)
        return RankRow(
            rank=int(self.ranks[index]) if self.numbered else None,
            host=node.name,
            pid=pid or None,
            state="stale" if self.stale[index] and state == "running" else state,
            died=state == "died",
            group=self._group_of.get(index),
            straggler=index == self.blamed.straggler,
            on_slow_node=node.name == self.slow_node,
            elapsed_s=elapsed_s,
            mpi_s=mpi_s,
            mpi_pct=known(100 * self.shares.mpi[index]),
            wait_s=wait_s,
            wait_pct=known(100 * self.shares.wait[index]),
            work_pct=100 * split.work if split else None,
            queued_pct=100 * split.queued if split else None,
            blocked_pct=100 * split.blocked if split else None,
            blocked_on=blocked_text(thread) or None if thread and split and split.is_held_up else None,
            held_up=split_text(thread, split) if split and split.is_held_up else None,
            call_known=bool(current.seen[index]),
            call=call,
            call_s=float(current.age_s[index]) if call and current.seen[index] else None,
            waits_for=None if not call else peer if peer >= 0 else "any" if peer == ANY_PEER else None,
            gpus=_gpus_held(node, pid, process),
            cores=ranges(process.process.cores) if process and process.process.cores else None,
            threads=present.threads if present else usage.threads,
            **{name: getattr(present, name) if present else None for name in _PRESENT_USE},
            peak_resident_bytes=usage.peak_resident_bytes,
            read_bytes=usage.read_bytes,
            written_bytes=usage.written_bytes,
        )

    def rank_rows(self) -> list[RankRow]:
        return [self.rank_row(index) for index in range(len(self.ranks))]


def _gpus_held(node: Node, pid: int, process: ProcessUsage | None) -> list[int]:
    """Lists the GPUs that a process holds, or held before it ended, as nvidia-smi numbers them."""
    held = process.process.gpus_held if process and not process.running else ()
    now = gpus_by_pid(node).get(pid, ())
    return [
        gpu.index for column, gpu in enumerate(node.gpus.layout.gpus) if column in now or gpu.uuid in held
    ]


def job_rows(snapshot: Snapshot, seconds: float = WINDOW_S) -> list[JobRow]:
    """Returns the running jobs that have ranks: measured ones first, then the largest."""
    return _job_rows(snapshot, seconds)


@memoized
def _job_rows(snapshot: Snapshot, seconds: float) -> list[JobRow]:
    running = snapshot.ranks.running()
    rows = [
        JobRow(snapshot, job.members, job, "recently", seconds)
        for job in running
        if any(snapshot.nodes[name].state != "ended" for name in job.members.node_names)
    ]
    numbered = {job.members.id for job in running}
    rows += [
        JobRow(snapshot, members, None, "recently", seconds)
        for members in unnumbered_jobs(snapshot, numbered)
    ]
    return sorted(
        rows, key=lambda row: (not row.timing.measures, -row.size, _only_starts_nccl(row, numbered))
    )


def _only_starts_nccl(row: JobRow, job_ids: set[str]) -> bool:
    return row.id + NCCL_SIDE in job_ids and hardly_any(row.shares.mpi[row.live])


def run_row(snapshot: Snapshot, job: JobView, since: Since = "start") -> JobRow:
    """Returns a job over its whole run, or over all that was watched of it, also after it has ended."""
    return JobRow(snapshot, job.members, job, since)
