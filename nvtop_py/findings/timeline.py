"""When each finding held, and where a player stands among them."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from nvtop_py.findings.rule import Finding, severity_order

# A finding that returns within this time never really went away.
JOINING_GAP_S = 12.0
MAX_INTERVALS = 1000


class FindingInterval(Struct):
    finding: Finding  # its last wording at its worst severity
    start_s: float
    end_s: float


class Position(Struct, frozen=True):
    """Times are on the player's clock."""

    start_s: float
    at_s: float
    end_s: float
    wall_s: float  # the Unix time of `at_s`
    live: bool  # the end is now, and moves
    following: bool  # live, and showing now
    paused: bool
    speed: float
    intervals: Sequence[FindingInterval]
    surveyed_s: float  # findings are known up to here
    problem: str | None


def subject(finding: Finding) -> tuple[object, ...]:
    """What stays the same while a finding's wording follows the numbers."""
    return finding.id, finding.host, finding.job, finding.gpus


def evaluation_gap_s(elapsed_s: float) -> float:
    """How often the rules run over a recording. They look at 5 s or more, so nothing is missed."""
    return 0.9 if elapsed_s < 600 else 4.5


class FindingLog:
    def __init__(self) -> None:
        self.intervals: list[FindingInterval] = []
        self._latest: dict[tuple[object, ...], FindingInterval] = {}
        self._noted_s = 0.0

    def add(self, at_s: float, findings: Iterable[Finding]) -> None:
        for finding in findings:
            interval = self._latest.get(subject(finding))
            full = len(self.intervals) >= MAX_INTERVALS
            if interval and (
                full or interval.end_s == self._noted_s or at_s - interval.end_s <= JOINING_GAP_S
            ):
                interval.end_s = at_s
                if severity_order(finding) <= severity_order(interval.finding):
                    interval.finding = finding
                continue
            if full:
                self._drop_mildest()
            self._latest[subject(finding)] = FindingInterval(finding, at_s, at_s)
            self.intervals.append(self._latest[subject(finding)])
        self._noted_s = at_s

    def _drop_mildest(self) -> None:
        mildest = max(self.intervals, key=lambda interval: severity_order(interval.finding))
        self.intervals.remove(mildest)
        if self._latest.get(subject(mildest.finding)) is mildest:
            del self._latest[subject(mildest.finding)]
