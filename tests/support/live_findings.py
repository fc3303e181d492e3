"""The findings about real processes, from the real loop over a real collector."""

from contextlib import closing, contextmanager

from nvtop_py.collectors.options import Options
from nvtop_py.ranks.rows import job_rows
from nvtop_py.session.watch import Watch, WatchSettings
from nvtop_py.transport.live import LiveStream
from nvtop_py.transport.local import local_route


class LiveFindings:
    def __init__(self, watch):
        self.watch, self.session = watch, watch.session

    def until(self, condition):
        """Gives the first true result of `condition`."""
        results = []
        assert self.watch.until(lambda: results.append(condition()) or results[-1], 120), (
            self.session.findings
        )
        return results[-1]

    def job_of(self, pid):
        return next((job for job in job_rows(self.session.snapshot) if pid in job.members.pids), None)

    def stall(self, program, condition=lambda finding: finding.where):
        """Gives the program's `rank-stalled` once it meets the condition."""

        def found():
            own = {job.id for job in job_rows(self.session.snapshot) if job.program == program}
            stalls = (f for f in self.session.findings if f.id == "rank-stalled" and f.job in own)
            return next(filter(condition, stalls), None)

        return self.until(found)


@contextmanager
def live_findings(stall_s=3, **options):
    with closing(LiveStream([local_route()], Options(**options))) as stream:
        yield LiveFindings(Watch(stream, WatchSettings(stall_s)))
