"""A finding's lifetime, which its date, the alerts, the timeline and reports all go by."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct, structs

from nvtop_py.core.finding import Finding, severity_order

# A finding is over once it has been gone for this long. One that returns sooner never really went away.
JOINING_GAP_S = 12.0
MAX_INTERVALS = 1000
EVERY_TICK_FOR_S = 600.0  # after this much of a recording, the rules run less often


class FindingInterval(Struct):
    """One lifetime of a finding. Times are on the viewer's clock."""

    finding: Finding  # its last wording at its worst severity
    start_s: float  # when its rule first fired
    end_s: float  # when its rule last fired
    began_s: float  # its real start, which may be earlier, and even before watching began


class Position(Struct, frozen=True):
    """Where a player stands among the findings. Times are on the player's clock."""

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
    """Returns what stays the same while a finding's wording follows the numbers."""
    return finding.id, finding.host, finding.job, finding.gpus


class PastFinding(Struct, frozen=True):
    finding: Finding
    began_wall_s: float
    ended_wall_s: float


def past_findings(position: Position, wall_s: float, current: Iterable[Finding]) -> list[PastFinding]:
    """Lists the findings that were gone at the player's position, latest first. `wall_s` is its Unix time."""
    holding, offset_s = set(map(subject, current)), wall_s - position.at_s
    over = [
        PastFinding(interval.finding, interval.began_s + offset_s, interval.end_s + offset_s)
        for interval in position.intervals
        if interval.end_s <= position.at_s
        and (position.at_s - interval.end_s > JOINING_GAP_S or subject(interval.finding) not in holding)
    ]
    return sorted(over, key=lambda past: -past.ended_wall_s)


def evaluation_gap_s(elapsed_s: float) -> float:
    """Says how often the rules run over a recording. They look at 5 s or more, so nothing is missed."""
    return 0.9 if elapsed_s < EVERY_TICK_FOR_S else 4.5


class FindingLog:
    """The lifetimes of a session's findings."""

    def __init__(self) -> None:
        self.intervals: list[FindingInterval] = []
        self.open: dict[tuple[object, ...], FindingInterval] = {}  # those that are not over, by subject
        self.at_s = float("-inf")  # when the rules last ran

    def add(
        self,
        at_s: float,
        findings: Iterable[Finding],
        wall_s: float | None = None,
        guess_start: Callable[[Finding], float | None] = lambda finding: None,
    ) -> list[Finding]:
        """Takes all that hold at `at_s`, whose Unix time is `wall_s`, and returns them with their dates."""
        offset_s, dated = (wall_s or 0) - at_s, []
        for finding in findings:
            interval = self.open.get(subject(finding))
            if interval and self._goes_on(interval, finding, at_s, offset_s):
                finding = structs.replace(finding, since_s=interval.finding.since_s)
                interval.end_s = at_s
                if severity_order(finding) <= severity_order(interval.finding):
                    interval.finding = finding
            else:
                finding = structs.replace(finding, since_s=finding.since_s or guess_start(finding))
                began_s = min(finding.since_s - offset_s, at_s) if wall_s and finding.since_s else at_s
                self.open[subject(finding)] = interval = FindingInterval(finding, at_s, at_s, began_s)
                self.intervals.append(interval)
            dated.append(finding)
        self.at_s = at_s
        self.open = {key: each for key, each in self.open.items() if at_s - each.end_s <= JOINING_GAP_S}
        if len(self.intervals) > MAX_INTERVALS:
            self._make_room()
        return dated

    def _goes_on(self, interval: FindingInterval, finding: Finding, at_s: float, offset_s: float) -> bool:
        """After a short absence, a rule that knows the real start can tell that this is a new one."""
        if interval.end_s >= self.at_s:
            return True
        began_anew = finding.since_s is not None and finding.since_s > interval.end_s + offset_s
        return at_s - interval.end_s <= JOINING_GAP_S and not began_anew

    def _make_room(self) -> None:
        """Joins the past lifetimes of each finding into one, and if that is not enough drops the mildest."""
        past: dict[tuple[object, ...], FindingInterval] = {}
        for interval in self.intervals:
            if self.open.get(key := subject(interval.finding)) is not interval:
                joined = past.setdefault(key, interval)
                joined.end_s = interval.end_s
                joined.finding = min(interval.finding, joined.finding, key=severity_order)
        worst = sorted(past.values(), key=lambda each: (severity_order(each.finding), -each.end_s))
        kept = [*worst[: max(MAX_INTERVALS - len(self.open), 0)], *self.open.values()]
        self.intervals = sorted(kept, key=lambda interval: interval.start_s)
