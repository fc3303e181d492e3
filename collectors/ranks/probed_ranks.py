"""The ranks on this node that run under the MPI probe."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Iterable
from heapq import nlargest
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from msgspec import structs

from nvtop_py.collectors.probe_files import ProbeFile, ProbeFiles
from nvtop_py.collectors.probes import probe_path
from nvtop_py.collectors.ranks import mpi_file
from nvtop_py.collectors.ranks.exit_watcher import ExitWatcher
from nvtop_py.collectors.ranks.mpi_file import MIXED_SIZES, POLLED, BadFile
from nvtop_py.collectors.ranks.probed_rank import ProbedRank
from nvtop_py.collectors.ranks.waiting_by_size import WaitingBySize
from nvtop_py.collectors.ranks.waiting_in_collectives import WaitingInCollectives
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.ranks import (
    ALL_SIZES,
    ANY_PEER,
    NO_CALL,
    NO_GROUP,
    NO_PEER,
    TABLES,
    RankGroup,
    RankInfo,
    RankLayout,
    RankSample,
)

PEERS_PER_RANK = 32
# A finished job stays in the stream for this long, so that a viewer which missed a tick still gets its end.
LINGER_S = 6.0
NOT_BUILT = "the MPI probe was not built: install a C compiler, then install nvtop-py again"
_MAX_VALUE = 2**53

_Rows = defaultdict[str, list[int]]  # by the fields of a `RankSample`


class _Job:
    """One job's ranks on this node."""

    def __init__(self, job_id: str) -> None:
        self.id = self.shown_id = job_id
        self.ranks: dict[int, ProbedRank] = {}
        self.seen_ranks: set[int] = set()  # also the ranks whose files went bad
        self.collectives = WaitingInCollectives()
        self.by_size = WaitingBySize()
        self.ended_s: float | None = None
        self.wall_offset_s = time.time() - time.monotonic()  # taken once, so that the ranks keep their order


class _Indexes(NamedTuple):
    """Where each function and rank group is in the layout; samples refer to them by index."""

    functions: dict[str, int]
    groups: dict[tuple[_Job, int], int]


def clamped(values: list[int]) -> tuple[int, ...]:
    """A garbage file must not make the whole node's sample unreadable."""
    if values and not -_MAX_VALUE <= min(values) <= max(values) <= _MAX_VALUE:
        return tuple(min(max(value, -_MAX_VALUE), _MAX_VALUE) for value in values)
    return tuple(values)


class ProbedRanks:
    def __init__(self) -> None:
        self.alone: deque[tuple[int, int]] = deque(maxlen=1024)  # the pids and starts of dropped worlds
        self._exits = ExitWatcher("mpi-")
        self._files = ProbeFiles("mpi", mpi_file.VERSION, on_folder=self._exits.watch_folder)
        self._note = None if probe_path("mpi") else NOT_BUILT
        self._jobs: dict[str, _Job] = {}
        self._known_files: set[ProbeFile] = set()
        self._layout = RankLayout()
        self._indexes = _Indexes({}, {})
        self._layout_key: object = None

    def read(self, tick: Moment) -> Reading:
        for file in self._files.scan(tick):
            if file not in self._known_files:
                self._add_rank(file)
        self._drop_lone_worlds(tick)
        changed = [self._read_job(job, tick.mono_s) for job in list(self._jobs.values())]
        jobs = list(self._jobs.values())
        if tick.tables:
            self._exits.keep_only({file.name for file in self._known_files})
        ranks = [rank for job in jobs for rank in job.ranks.values()]
        key = [rank.info for rank in ranks], [len(job.collectives.groups) for job in jobs], self._files.note
        if self._layout_key != (key, tick.layout.processes):
            self._layout_key = (key, tick.layout.processes)
            self._update_layout(jobs, tick)
        tables = bool(jobs) and (tick.tables or any(changed))
        rows: _Rows = defaultdict(list, {name: [] for name in TABLES if tables})
        first_index = 0
        for job in jobs:
            _add_per_tick_rows(rows, job, first_index, self._indexes)
            if tables:
                _add_tables(rows, job, first_index, self._indexes)
            first_index += len(job.ranks)
        sample: dict[str, Any] = {name: clamped(values) for name, values in rows.items()}
        return Reading(self._layout, RankSample("".join(rank.state for rank in ranks), **sample))

    def close(self) -> None:
        self._files.close()
        self._exits.close()

    def _add_rank(self, file: ProbeFile) -> None:
        try:
            rank = ProbedRank(file)
        except BadFile:
            self._files.release(file)
            return
        if file.alive:
            self._exits.follow(file.name, file.pid)
        facts = rank.file.facts
        name = file.job
        if not file.evidence and facts.size > 1:  # a launcher that we do not know
            name = f"mpi:{file.program}:{facts.size}"
        name += "+spawned" if facts.spawned else ""
        # One Slurm step, or one port, can serve several jobs.
        for job_id in (f"{name}#{number}" if number > 1 else name for number in count(1)):
            job = self._jobs.setdefault(job_id, _Job(job_id))
            if facts.rank not in job.seen_ranks:
                break
        job.seen_ranks.add(facts.rank)
        job.ranks = dict(sorted([*job.ranks.items(), (facts.rank, rank)], key=itemgetter(0)))
        self._known_files.add(file)

    def _drop_lone_worlds(self, tick: Moment) -> None:
        """Importing mpi4py, as Lightning does, makes each of PyTorch's ranks an MPI world of its own."""
        for job in self._jobs.values():
            lone = job.ranks.get(0)
            if lone and lone.file.size == 1 and tick.layout.processes:
                file = lone.file.file
                listed = (p for p in tick.layout.processes.processes if p.pid == file.pid)
                if file.job.startswith("torch:") or any(
                    p.job_certain and p.size != 1 for p in listed if p.size
                ):
                    self.alone.append((file.pid, file.start_ticks))
                    self._release(job, [0])

    def _read_job(self, job: _Job, now_s: float) -> bool:
        """Read the job's ranks, and return whether one of them has just ended."""
        just_ended, bad = False, []
        for number, rank in job.ranks.items():
            try:
                if not rank.ended:
                    rank.read()
                    job.collectives.read(rank.file)
                    job.by_size.read(rank.file)
                    just_ended |= rank.ended
                if rank.ended:
                    rank.read_ending(self._exits, job.wall_offset_s)
            except BadFile:
                bad.append(number)
        self._release(job, bad)
        if not all(rank.ended for rank in job.ranks.values()):
            job.ended_s = None
        elif job.ended_s is None:
            job.ended_s = now_s
        elif now_s - job.ended_s > LINGER_S:
            self._release(job, list(job.ranks))
        if not job.ranks:
            del self._jobs[job.id]
        return just_ended

    def _release(self, job: _Job, numbers: Iterable[int]) -> None:
        for number in numbers:
            file = job.ranks.pop(number).file.file
            self._known_files.remove(file)
            self._files.release(file)

    def _update_layout(self, jobs: list[_Job], tick: Moment) -> None:
        processes = tick.layout.processes.processes if tick.layout.processes else ()
        seen_from_outside = {(p.pid, p.start_ticks): p.job for p in processes if p.rank is not None}
        infos: list[RankInfo] = []
        groups: list[RankGroup] = []
        self._indexes = _Indexes({}, {})
        for job in jobs:
            files = [rank.file.file for rank in job.ranks.values()]
            if job.id == files[0].job:
                # From inside a container, the probe may not see the launcher that names the job.
                known = (seen_from_outside.get((file.pid, file.start_ticks)) for file in files)
                job.shown_id = next(filter(None, known), job.shown_id)
            for rank in job.ranks.values():
                infos.append(structs.replace(rank.info, job=job.shown_id))
                for name in rank.file.names:
                    self._indexes.functions.setdefault(name, len(self._indexes.functions))
            for group in job.collectives.groups.values():
                self._indexes.groups[job, group.id] = len(groups)
                groups.append(structs.replace(group, job=job.shown_id, id=group.id % _MAX_VALUE))
        note = self._files.note or (None if infos else self._note)
        layout = RankLayout(tuple(infos), tuple(self._indexes.functions), tuple(groups), note)
        self._layout = self._layout if layout == self._layout else layout


def _add_per_tick_rows(rows: _Rows, job: _Job, first_index: int, indexes: _Indexes) -> None:
    if first := job.ranks.get(0):
        rows["counts"] += _counts(first, first_index, indexes)
        rows["steps"] += (first_index, *first.steps) if first.steps else ()
        rows["iterations"] += (first_index, *first.iterations) if first.iterations else ()
    for group_id, after, through, shortest_us, time_per_weight in job.collectives.update():
        group = indexes.groups[job, group_id]
        rows["covered"] += group, after, through
        for sequence, weight_us in shortest_us.items():
            rows["instances"] += group, sequence, weight_us, round(weight_us * time_per_weight)
    spans_nodes = len(job.ranks) < next(iter(job.ranks.values())).file.size
    for function, *pace in job.by_size.update():
        if spans_nodes and function in indexes.functions:
            rows["paces"] += first_index, indexes.functions[function], *pace
    for number, rank in job.ranks.items():
        wait_us = int(job.collectives.wait_us(number) + job.by_size.wait_us(number)) + rank.unfinished_us
        rows["times"] += rank.elapsed_us, rank.mpi_us, max(wait_us, 0)
        rows["calls"] += *_call(job, rank, indexes), sum(rank.file.calls)


def _counts(rank: ProbedRank, index: int, indexes: _Indexes) -> list[int]:
    """Returns the rank's calls by function, summed over its threads and sizes."""
    file = rank.file
    counts: Counter[int] = Counter()
    for kind, calls in zip(file.kinds, file.calls, strict=True):
        if kind.method != POLLED:
            counts[indexes.functions[file.names[kind.function]]] += calls
    return [value for number, calls in counts.items() for value in (index, number, ALL_SIZES, calls)]


def _call(job: _Job, rank: ProbedRank, indexes: _Indexes) -> tuple[int, int, int, int, int]:
    call, file = rank.call, rank.file
    if call is None:
        return NO_CALL, 0, NO_PEER, NO_GROUP, 0
    peer = call.peer if call.peer == ANY_PEER or 0 <= call.peer < file.size else NO_PEER
    in_group = 0 <= call.group < len(file.groups)
    group = indexes.groups[job, file.groups[call.group].id] if in_group else NO_GROUP
    return indexes.functions[file.names[call.function]], rank.call_age_us, peer, group, call.sequence


def _add_tables(rows: _Rows, job: _Job, first_index: int, indexes: _Indexes) -> None:
    sizes: Counter[tuple[int, int]] = Counter()
    for index, rank in enumerate(job.ranks.values(), first_index):
        file = rank.file
        for name, totals in rank.function_totals().items():
            rows["functions"] += index, indexes.functions[name], *totals
        for kind, calls, moved in zip(file.kinds, file.calls, file.moved_bytes(), strict=True):
            # A completion is classed by the bytes that it waits for, but moves none of its own.
            if moved > 0 and kind.size_class != MIXED_SIZES:
                sizes[indexes.functions[file.names[kind.function]], kind.size_class] += calls
        for group in file.groups:
            if group.entered and not group.mixed:
                rows["entered"] += index, indexes.groups[job, group.id], group.entered
        sent = file.sent_bytes()
        for peer in nlargest(PEERS_PER_RANK, sent, key=sent.__getitem__):
            rows["peers"] += index, peer, sent[peer]
        on_node = sum(sent[peer] for peer in sent.keys() & job.ranks.keys())
        rows["usage"] += rank.io_us(), sum(sent.values()), on_node, *rank.at_exit()
    for key, calls in sizes.items():
        rows["sizes"] += first_index, *key, calls
