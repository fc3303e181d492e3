"""The job's clock, and which of its nodes have reported in this round or are still worth waiting for."""

from nvtop_py.core.node import SampleTime

# How long, beyond a tick, a node may be late before the others go on without it.
LATE_TIMEOUT_S = 5.0


class NodeProgress:
    """Nodes tick out of step, and their samples arrive in any order, or many at once."""

    def __init__(self) -> None:
        self.reports = 0  # how many have come, which is also the number of the newest
        self.latest: dict[int, int] = {}  # by node, the number of its last report
        self.watched_s = 0.0  # by the node that has got furthest
        # Gains a tick at most with each report, so a viewer that was suspended finds nobody late.
        self.now_s = 0.0
        self.interval_s = 0.0  # the longest of any node
        self.reported: dict[int, float] = {}  # by node, its own time at its first report in this round
        self._expected: set[int] = set()
        self._first_viewer_s = self._viewer_s = 0.0
        self._origins_s: dict[int, float] = {}  # when watching began, on each node's clock
        self._due_s: dict[int, float] = {}

    def add_report(self, node: int, time: SampleTime) -> None:
        if not self.reports:
            self._first_viewer_s = self._viewer_s = time.viewer_s
        if node not in self.latest:
            # Either clock can be ahead: the viewer's after a suspension, the job's in a burst of samples.
            joined_s = min(self.watched_s, max(time.viewer_s - self._first_viewer_s, 0))
            self._origins_s[node] = time.watched_s - joined_s
        self.watched_s = max(self.watched_s, time.watched_s - self._origins_s[node])
        self.now_s += min(max(time.viewer_s - self._viewer_s, 0), time.span_s, time.interval_s)
        self._viewer_s = time.viewer_s
        self._due_s[node] = self.now_s + time.interval_s + LATE_TIMEOUT_S
        self.interval_s = max(self.interval_s, time.interval_s)
        self.latest[node] = self.reports = self.reports + 1
        self.reported.setdefault(node, time.watched_s)

    @property
    def complete(self) -> bool:
        return len(self.reported) >= len(self._expected) and self.reported.keys() >= self._expected

    @property
    def recent_from_s(self) -> float:
        """Whatever one node first reported after this time, the others may still report."""
        return self.now_s - self.interval_s - LATE_TIMEOUT_S

    def reporting(self) -> set[int]:
        return {node for node, due_s in self._due_s.items() if due_s >= self.now_s}

    def begin_round(self) -> None:
        self.reported, self._expected = {}, self.reporting()
