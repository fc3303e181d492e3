"""Lets a story tell a run's log, where it expects a session."""

from nvtop_py.reports.summary.log import RunLog


class Logged:
    def __init__(self):
        self.log = RunLog()

    def ingest(self, arrivals, now_s=None):
        self.log.ingest(arrivals)

    def __getattr__(self, name):
        return getattr(self.log.session, name)
