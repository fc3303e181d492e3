"""What a probed process says of itself, for a collector that may not read its /proc.

That is the case for a user whose container runs as root. The probe's file belongs to that user alone.
"""

import re
from typing import NamedTuple

from nvtop_py.collectors.probe_files import ProbeFile, ProbeFiles
from nvtop_py.collectors.processes.proc_files import libraries_among, text_of
from nvtop_py.collectors.source import Moment

# As in probes/shared/self_report.c.
MAX_BYTES = 65536
_TRAILER = re.compile(rb"([0-9a-f]{8})selfrepo\Z")


class SelfReport(NamedTuple):
    start_ticks: int
    environment: dict[str, str]  # only what names its job, and what may be a tuning variable
    libraries: tuple[str, ...]
    host_name: str | None
    pid_namespace: str | None
    ipc_namespace: str | None
    shm_device: str | None


class SelfReports:
    def __init__(self) -> None:
        self._files = ProbeFiles("(?:mpi|cuda|nccl)", body_version=None)

    def read_new(self, tick: Moment) -> dict[int, SelfReport]:
        """Gives the reports of living processes that have come since the last call, by pid."""
        reports = {}
        for file in self._files.scan(tick):
            if file.alive and file.pid and (report := _report_in(file)):
                reports[file.pid] = report
            self._files.release(file)
        return reports


def _report_in(file: ProbeFile) -> SelfReport | None:
    end = file.read_end(MAX_BYTES + 16)
    if not (trailer := _TRAILER.search(end[-16:])):
        return None
    entries: dict[str, list[str]] = {}
    for entry in text_of(end[-16 - int(trailer[1], 16) : -16]).split("\0"):
        kind, _, text = entry.partition(":")
        entries.setdefault(kind, []).append(text)

    def last(kind: str, pattern: str) -> str | None:
        found = filter(None, (re.match(pattern, text) for text in reversed(entries.get(kind, ()))))
        return next((match[1] for match in found), None)

    return SelfReport(
        file.start_ticks,
        dict(text.partition("=")[::2] for text in entries.get("variable", ())) | file.job_variables,
        libraries_among(entries.get("library", ())),
        last("host", r"(.{1,64})"),
        last("namespace", r"pid:\[(\d{1,20})"),
        last("namespace", r"ipc:\[(\d{1,20})"),
        last("mount", r"\d+ \d+ (\d{1,9}:\d{1,9}) "),
    )
