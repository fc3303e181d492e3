"""When each finding held, and where a player stands among them."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from nvtop_py.core.finding import Finding, severity_order

# A finding that returns within this time never really went away.
JOINING_GAP_S = 12.0
MAX_INTERVALS = 1000


class FindingInterval(Struct):
    finding: Finding  # its last wording at its worst severity
    start_s: float  # when its rule first fired
    end_s: float
    began_s: float  # its real start, which may be earlier, and even before watching began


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


class PastFinding(Struct, frozen=True):
    finding: Finding
    began_wall_s: float
    ended_wall_s: float


def past_findings(position: Position, wall_s: float, current: Iterable[Finding]) -> list[PastFinding]:
    """Those that were over at the player's position, whose Unix time is `wall_s`. The latest comes first."""
    holding, offset_s = set(map(subject, current)), wall_s - position.at_s
    over = [
        PastFinding(interval.finding, interval.began_s + offset_s, interval.end_s + offset_s)
        for interval in position.intervals
        if interval.end_s <= position.at_s
        and (position.at_s - interval.end_s > JOINING_GAP_S or subject(interval.finding) not in holding)
    ]
    return sorted(over, key=lambda past: -past.ended_wall_s)


def evaluation_gap_s(elapsed_s: float) -> float:
    """How often the rules run over a recording. They look at 5 s or more, so nothing is missed."""
    return 0.9 if elapsed_s < 600 else 4.5


class FindingLog:
    def __init__(self) -> None:
        self.intervals: list[FindingInterval] = []
        self._latest: dict[tuple[object, ...], FindingInterval] = {}
        self._noted_s = 0.0

    def add(self, at_s: float, findings: Iterable[Finding], wall_s: float | None = None) -> None:
        """`wall_s` is the Unix time of `at_s`."""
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
            held_s = max(wall_s - finding.since_s, 0) if wall_s and finding.since_s else 0
            self._latest[subject(finding)] = FindingInterval(finding, at_s, at_s, at_s - held_s)
            self.intervals.append(self._latest[subject(finding)])
        self._noted_s = at_s

    def _drop_mildest(self) -> None:
        mildest = max(self.intervals, key=lambda interval: severity_order(interval.finding))
        self.intervals.remove(mildest)
        if self._latest.get(subject(mildest.finding)) is mildest:
            del self._latest[subject(mildest.finding)]
