"""Appends NCCL jobs to the layout and the sample of a node's ranks."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from heapq import nlargest
from typing import Any

from msgspec import structs

from nvtop_py.collectors.nccl.file import ALL_TO_ALL, FUNCTIONS, SEND_RECV, Mode, text_of
from nvtop_py.collectors.nccl.job import NcclJob, group_id
from nvtop_py.collectors.nccl.rank import NcclRank
from nvtop_py.collectors.ranks.probed_ranks import PEERS_PER_RANK, clamped
from nvtop_py.model import UNKNOWN
from nvtop_py.model.ranks import (
    NCCL_TABLES,
    NO_CALL,
    NO_GROUP,
    NO_PEER,
    TABLES,
    USAGE,
    RankLayout,
    RankSample,
    Series,
)

Rows = defaultdict[str, list[int]]


class NcclMessages:
    """`before` is the layout of the ranks that come first. Samples refer to `layout` by index."""

    def __init__(self, before: RankLayout, jobs: Sequence[NcclJob]) -> None:
        self._jobs = jobs
        self._first_function = len(before.functions)
        self._indexes: dict[NcclRank, int] = {}
        self._groups: dict[tuple[NcclJob, int], int] = {}
        self._series: dict[tuple[NcclJob, int], int] = {}
        infos, groups = list(before.ranks), list(before.teams)
        series: list[Series] = []
        for job in jobs:
            for rank in job.ranks.values():
                self._indexes[rank] = len(infos)
                infos.append(structs.replace(rank.info, estimated=rank.counts.facts.mode == Mode.TIMING_SOME))
            for group in (*job.groups.values(), *job.spanning_series()):
                self._groups[job, group.id] = len(groups)
                groups.append(group)
            for series_id, (communicator, counts) in job.series.items():
                self._series[job, series_id] = len(series)
                series.append(
                    Series(
                        group=self._groups[job, communicator],
                        function=self._first_function + counts.function,
                        size_class=counts.size_class,
                        algorithm=text_of(counts.algorithm),
                        compared_as=self._groups.get((job, series_id), NO_GROUP),
                    )
                )
        self.layout = structs.replace(
            before,
            ranks=tuple(infos),
            functions=before.functions + FUNCTIONS,
            teams=tuple(groups),
            series=tuple(series),
        )

    def sample(self, before: RankSample, tables: bool) -> RankSample:
        rows: Rows = defaultdict(list, {name: [] for name in (*TABLES, *NCCL_TABLES) if tables})
        for job in self._jobs:
            if job.timing:
                self._add_comparisons(job, rows)
            if tables:
                self._add_job_tables(job, rows)
            for rank in job.ranks.values():
                self._add_rank(job, rank, rows)
                if tables:
                    self._add_series(job, rank, rows)
                    self._add_launches(job, rank, rows)
                    self._add_traffic(job, rank, rows)
        arrays: dict[str, Any] = {name: (getattr(before, name) or ()) + clamped(rows[name]) for name in rows}
        states = "".join(rank.state for rank in self._indexes)
        return structs.replace(before, states=before.states + states, **arrays)

    def _add_comparisons(self, job: NcclJob, rows: Rows) -> None:
        for series_id, after, through, shortest_us, time_per_weight in job.shortest_times:
            if (group := self._groups.get((job, series_id))) is None:
                continue
            rows["covered"] += group, after, through
            for sequence, weight_us in shortest_us.items():
                rows["instances"] += group, sequence, weight_us, round(weight_us * time_per_weight)
        first = next(iter(job.ranks.values()))
        if len(job.ranks) < (first.info.size or 0):
            for _, size_class, per_call_ns, calls in job.transfer_times:
                function = self._first_function + SEND_RECV
                rows["paces"] += self._indexes[first], function, size_class, per_call_ns, calls

    def _add_rank(self, job: NcclJob, rank: NcclRank, rows: Rows) -> None:
        rows["times"] += (
            rank.elapsed_us,
            *((rank.nccl_us, rank.wait_us) if job.timing else (UNKNOWN, UNKNOWN)),
        )
        calls_made = sum(counts.calls + counts.replayed_calls for counts in rank.counts.series.values())
        if not (call := rank.current_call()):
            rows["calls"] += NO_CALL, 0, NO_PEER, NO_GROUP, 0, calls_made
            return
        group = self._groups[job, group_id(call)]
        rows["calls"] += self._first_function + call.function, rank.age_us(call.since_ns), NO_PEER
        rows["calls"] += (
            (group, call.sequence) if call.sequence and call.function < ALL_TO_ALL else (NO_GROUP, 0)
        )
        rows["calls"].append(calls_made)
        rows["kernels"] += self._indexes[rank], group, max(call.peer, NO_PEER), call.bytes

    def _add_job_tables(self, job: NcclJob, rows: Rows) -> None:
        sizes: Counter[tuple[int, int]] = Counter()
        for rank in job.ranks.values():
            for counts in rank.counts.series.values() if rank.counting else ():
                key = self._first_function + counts.function, min(counts.size_class, 64)
                sizes[key] += counts.calls + counts.replayed_calls
        for key, calls in sizes.items():
            rows["sizes"] += self._indexes[next(iter(job.ranks.values()))], *key, calls
        for group, (sequence, by_rank) in job.mismatches.items():
            for number in by_rank.keys() & job.ranks.keys():
                function, size_bytes = by_rank[number]
                rows["mismatched"] += self._indexes[job.ranks[number]], self._groups[job, group], sequence
                rows["mismatched"] += self._first_function + function, size_bytes, 0

    def _add_series(self, job: NcclJob, rank: NcclRank, rows: Rows) -> None:
        index = self._indexes[rank]
        by_function: dict[int, tuple[int, int, int]] = {}
        for counts in rank.counts.series.values() if rank.counting else ():
            calls, moved = counts.calls + counts.replayed_calls, counts.bytes + counts.replayed_bytes
            time_us = wait_us = UNKNOWN
            if job.timing and ((running_us := rank.running_us(counts)) or counts.ended):
                time_us = counts.time_ns // 1000 + running_us
                wait_us = max(int(rank.series_times[counts.id].wait_ns / 1e3), 0) + running_us
            rows["series"] += index, self._series[job, counts.id], calls, moved, time_us, wait_us
            before = by_function.get(counts.function, (0, 0, 0))
            by_function[counts.function] = before[0] + calls, before[1] + max(time_us, 0), before[2] + moved
        for function, totals in by_function.items():
            rows["functions"] += index, self._first_function + function, *totals

    def _add_launches(self, job: NcclJob, rank: NcclRank, rows: Rows) -> None:
        """A rank has entered a collective only once its GPU has."""
        for communicator in rank.counts.communicators.values() if rank.counting else ():
            key, last = (self._indexes[rank], self._groups[job, group_id(communicator)]), communicator.entered
            rows["entered"] += *key, communicator.sequence
            # After an abort, nobody waits for the calls that a member never made.
            if communicator.destroyed:
                continue
            if call := communicator.recent_calls().get(last) if last else (0, 0):
                age_us = rank.age_us(communicator.entered_ns)
                rows["launched"] += *key, last, self._first_function + call[0], call[1], age_us

    def _add_traffic(self, job: NcclJob, rank: NcclRank, rows: Rows) -> None:
        communicators = rank.counts.communicators
        sent = {(group_id(communicators[p.communicator]), p.rank): p.sent_bytes for p in rank.counts.peers}
        for group, member in nlargest(PEERS_PER_RANK, sent, key=sent.__getitem__):
            rows["sent"] += self._indexes[rank], self._groups[job, group], member, sent[group, member]
        on_node = sum(sent_bytes for peer, sent_bytes in sent.items() if job.is_on_node(*peer))
        usage = {"sent_bytes": sum(sent.values()), "sent_on_node_bytes": on_node}
        rows["usage"] += (usage.get(name, UNKNOWN) for name in USAGE)
