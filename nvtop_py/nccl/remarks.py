"""What nodes say of each job's NCCL: its logs, and why the probe does not time it. It outlasts the job."""

from collections.abc import Mapping

from msgspec import Struct

from nvtop_py.core.node import Batch, NodeStatus
from nvtop_py.model.ranks import NcclLog, RankLayout, RankSample, base_job

MAX_JOBS = 200


class _Remarks(Struct, frozen=True):
    logs: tuple[NcclLog, ...]
    note: str | None


class NcclRemarks(Struct, frozen=True):
    by_job: Mapping[str, Mapping[str, _Remarks]]  # then by node

    def logs(self, job_id: str) -> list[tuple[str, NcclLog]]:
        """Pairs each of the job's logs with its node."""
        by_node = self.by_job.get(base_job(job_id), {})
        return [(host, log) for host, remarks in by_node.items() for log in remarks.logs]

    def note(self, job_id: str) -> str | None:
        return next(
            filter(None, (each.note for each in self.by_job.get(base_job(job_id), {}).values())), None
        )


class NcclRemarksHistory:
    def __init__(self) -> None:
        self._by_job: dict[str, dict[str, _Remarks]] = {}
        self._view: NcclRemarks | None = None

    def set_layout(self, node: NodeStatus, layout: RankLayout) -> None:
        notes = {base_job(job): note for job, note in layout.nccl_notes}
        timed = {base_job(info.job) for info in layout.ranks if info.source == "nccl"}
        for job in {*notes, *timed, *(log.job for log in layout.nccl_logs)}:
            by_node = self._by_job[job] = self._by_job.pop(job, {})
            before = by_node.get(node.name, _Remarks((), None))
            logs = {log.pid: log for log in (*before.logs, *layout.nccl_logs) if log.job == job}
            by_node[node.name] = _Remarks(
                tuple(logs.values()), notes.get(job, None if job in timed else before.note)
            )
            self._view = None
        for job in list(self._by_job)[:-MAX_JOBS]:
            del self._by_job[job]

    def ingest(self, batch: Batch[RankSample]) -> None:
        """Only layouts have remarks."""

    def freeze(self, nodes: int) -> NcclRemarks:
        if self._view is None:
            self._view = NcclRemarks({job: dict(by_node) for job, by_node in self._by_job.items()})
        return self._view
