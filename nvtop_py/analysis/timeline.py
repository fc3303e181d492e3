"""When each finding held, and where a player stands among them."""

from collections.abc import Iterable, Sequence

from msgspec import Struct

from nvtop_py.findings.rule import Finding, mildness

# A finding that returns within this time never really went away.
JOINING_GAP_S = 12.0
MOST_EPISODES = 1000


class Episode(Struct):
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
    episodes: Sequence[Episode]
    surveyed_s: float  # findings are known up to here
    problem: str | None


def subject(finding: Finding) -> tuple[object, ...]:
    """What stays the same while a finding's wording follows the numbers."""
    return finding.id, finding.host, finding.job, finding.gpus


def judging_gap_s(elapsed_s: float) -> float:
    """How often a pass over a whole run judges. Rules look at 5 s or more, so a long run misses nothing."""
    return 0.9 if elapsed_s < 600 else 4.5


class FindingLog:
    def __init__(self) -> None:
        self.episodes: list[Episode] = []
        self._latest: dict[tuple[object, ...], Episode] = {}
        self._noted_s = 0.0

    def note(self, at_s: float, findings: Iterable[Finding]) -> None:
        for finding in findings:
            episode = self._latest.get(subject(finding))
            full = len(self.episodes) >= MOST_EPISODES
            if episode and (full or episode.end_s == self._noted_s or at_s - episode.end_s <= JOINING_GAP_S):
                episode.end_s = at_s
                if mildness(finding) <= mildness(episode.finding):
                    episode.finding = finding
                continue
            if full:
                self._drop_mildest()
            self._latest[subject(finding)] = Episode(finding, at_s, at_s)
            self.episodes.append(self._latest[subject(finding)])
        self._noted_s = at_s

    def _drop_mildest(self) -> None:
        mildest = max(self.episodes, key=lambda episode: mildness(episode.finding))
        self.episodes.remove(mildest)
        if self._latest.get(subject(mildest.finding)) is mildest:
            del self._latest[subject(mildest.finding)]
