"""The ranks on this node that run under the NCCL probe."""

import time
from collections.abc import Iterator
from itertools import chain, count

from msgspec import structs

from nvtop_py.collectors.nccl import file as nccl_file
from nvtop_py.collectors.nccl.file import Communicator, Counts, Facts, Mode, NcclFile
from nvtop_py.collectors.nccl.job import NcclJob
from nvtop_py.collectors.nccl.messages import NcclMessages
from nvtop_py.collectors.nccl.notes import note_of_file, note_of_process, note_of_rank
from nvtop_py.collectors.nccl.rank import NcclRank
from nvtop_py.collectors.probe_files import ProbeFile, ProbeFiles
from nvtop_py.collectors.ranks.mpi_file import BadFile
from nvtop_py.collectors.ranks.probed_ranks import LINGER_S
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.model.ranks import NCCL_SIDE, RankInfo, RankLayout, RankSample


class _Process:
    """One process that has a file. It becomes a rank with its first communicator."""

    def __init__(self, file: ProbeFile) -> None:
        self.reader = NcclFile(file)
        self.facts = Facts(Mode.UNKNOWN_INTERFACE)
        self.rank: NcclRank | None = None


class NcclRanks:
    def __init__(self) -> None:
        self._files = ProbeFiles("nccl", nccl_file.VERSION)
        self._processes: dict[ProbeFile, _Process] = {}
        self._jobs: dict[str, NcclJob] = {}
        self._ended_s: dict[str, float] = {}  # by job

    def add_to(self, mpi: Reading, tick: Moment) -> Reading:
        """Returns the reading of the ranks with the MPI probe, with NCCL's ranks appended."""
        layout, sample = mpi.layout, mpi.sample or RankSample()
        assert isinstance(layout, RankLayout) and isinstance(sample, RankSample)
        self._forget_ended_jobs(tick.mono_s)
        just_ended = [self._read(file, layout) for file in self._files.scan(tick)]
        jobs = list(self._jobs.values())
        # A sample's tables are those of all its ranks, so ours can only come along with MPI's.
        tables = sample.functions is not None if layout.ranks else tick.tables or any(just_ended)
        for job in jobs:
            job.update()
            if tables:
                job.look_for_mismatches()
        if jobs:
            messages = NcclMessages(layout, jobs)
            layout, sample = messages.layout, messages.sample(sample, tables)
        if notes := tuple(dict(self._notes(tick)).items()):
            layout = structs.replace(layout, nccl_notes=notes)
        return Reading(layout, sample, mpi.events)

    def close(self) -> None:
        self._files.close()

    def _read(self, file: ProbeFile, mpi: RankLayout) -> bool:
        """Return whether a rank has just ended."""
        process = self._processes.get(file) or self._processes.setdefault(file, _Process(file))
        if process.rank and process.rank.ended:
            return False
        now_ns = time.monotonic_ns()
        try:
            counts = process.reader.read()
        except BadFile:
            self._release(file)
            return False
        process.facts = counts.facts
        if not process.rank and counts.communicators and counts.facts.counting:
            process.rank = self._add_rank(_info(file, counts, mpi), counts)
        if process.rank:
            process.rank.ingest(counts, now_ns, file.alive)
            return process.rank.ended
        if not file.alive:
            self._release(file)
        return False

    def _add_rank(self, info: RankInfo, counts: Counts) -> NcclRank:
        # A launcher may tell only some ranks of their job, as Lightning's does. They share a communicator.
        world = _widest(counts).id
        sharing = [job.id for job in self._jobs.values() if job.has_communicator(world)]
        # One Slurm step, or one port, can serve several jobs.
        numbered = (f"{info.job}#{number}" if number > 1 else info.job for number in count(1))
        for job_id in chain(sharing, numbered):
            job = self._jobs.get(job_id) or self._jobs.setdefault(job_id, NcclJob(job_id))
            if info.rank not in job.ranks:
                break
        rank = NcclRank(structs.replace(info, job=job_id), counts)
        job.ranks = dict(sorted((job.ranks | {info.rank: rank}).items()))
        return rank

    def _release(self, file: ProbeFile) -> None:
        rank = self._processes.pop(file).rank
        self._files.release(file)
        if rank:
            job = self._jobs[rank.info.job]
            del job.ranks[rank.info.rank]
            if not job.ranks:
                del self._jobs[job.id]

    def _forget_ended_jobs(self, now_s: float) -> None:
        ended = [job.id for job in self._jobs.values() if all(rank.ended for rank in job.ranks.values())]
        self._ended_s = {job_id: self._ended_s.get(job_id, now_s) for job_id in ended}
        for file, process in list(self._processes.items()):
            if process.rank and now_s - self._ended_s.get(process.rank.info.job, now_s) > LINGER_S:
                self._release(file)

    def _notes(self, tick: Moment) -> Iterator[tuple[str, str]]:
        """Yields a job with why one of its processes is not timed. A later note replaces an earlier one."""
        by_pid = {file.pid: process for file, process in self._processes.items()}
        for listed in tick.layout.processes.processes if tick.layout.processes else ():
            process = by_pid.get(listed.pid)
            if listed.job and process and not process.rank:
                yield listed.job, note_of_file(process.facts)
            elif listed.job and not process and "nccl" in (listed.libraries or ()):
                yield listed.job, self._files.note or note_of_process(listed)
        for process in self._processes.values():
            if process.rank and not process.rank.timing:
                yield process.rank.info.job, note_of_rank(process.rank)


def _widest(counts: Counts) -> Communicator:
    return max(counts.communicators.values(), key=lambda communicator: communicator.size)


def _info(file: ProbeFile, counts: Counts, mpi: RankLayout) -> RankInfo:
    """NCCL knows no job and no world. Without a launcher's word, the largest communicator stands for both."""
    widest = _widest(counts)
    job, rank, size = file.evidence[:3] if file.evidence else (f"nccl:{widest.id:016x}", None, None)
    for info in mpi.ranks:
        if (info.pid, info.start_ticks) == (file.pid, file.start_ticks) and (info.size or 0) > 1:
            job, rank, size = info.job + NCCL_SIDE, info.rank, info.size
    if rank is None or size is None or not rank < size or size < widest.size:
        rank, size = widest.rank, widest.size
    return RankInfo(
        job, rank, size, file.pid, file.start_ticks, file.program, "nccl", run=file.run, user=file.user
    )
