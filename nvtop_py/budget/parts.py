"""The formula that splits a job's time into parts. All that goes in is a share of the time, from 0 to 1."""

from collections.abc import Iterable
from typing import Literal, NamedTuple

from msgspec import Struct, structs

Part = Literal["work", "communication", "waiting", "input", "host", "queued", "unknown"]
PARTS: tuple[Part, ...] = ("work", "communication", "waiting", "input", "host", "queued", "unknown")
# A smaller loss is within the error of what measures it.
MIN_LOSS_PCT = 5.0
# The monitor, a launcher and the kernel's threads all take a core now and then.
MIN_QUEUED_PCT = 2 * MIN_LOSS_PCT


class Budget(Struct, frozen=True):
    """How the time of a job's GPUs divides, or else that of its ranks. The parts add up to 100."""

    work_pct: float = 0.0
    communication_pct: float = 0.0  # with no computation beside it
    waiting_pct: float = 0.0  # for other ranks
    input_pct: float = 0.0  # for a data loader or for files
    host_pct: float = 0.0  # the GPU idles while the CPU works; a rank without a GPU sleeps
    queued_pct: float = 0.0  # for a core, or behind a rank that is
    unknown_pct: float = 100.0

    @property
    def by_part(self) -> dict[Part, float]:
        return dict(zip(PARTS, structs.astuple(self), strict=True))

    @property
    def shown(self) -> dict[Part, int]:
        """Gives the parts in whole per cent, without those that are too small to see."""
        return {
            part: pct
            for part, pct in zip(PARTS, _apportioned(structs.astuple(self), 100), strict=True)
            if pct
        }

    def price_pct(self, part: Part) -> float:
        """Says how much sooner the job would end without that part. Queueing stretches all others alike."""
        running = 1 if part == "queued" else max(1 - self.queued_pct / 100, 0.01)
        return min(self.by_part[part] / running, 100.0)


def _apportioned(shares: Iterable[float], total: int) -> list[int]:
    """Rounds down, and gives what is then missing from the total to the largest remainders."""
    weights = [*map(float, shares)]
    whole = sum(weights)
    exact = [total * weight / whole for weight in weights]
    raised = sorted(range(len(exact)), key=lambda at: -(exact[at] % 1))[: total - sum(map(int, exact))]
    return [int(value) + (at in raised) for at, value in enumerate(exact)]


def budget_from(shares: Iterable[float]) -> Budget:
    """Takes an amount for each of `PARTS`, in any unit, and keeps three decimals."""
    return Budget(*(thousandths / 1000 for thousandths in _apportioned(shares, 100_000)))


class Claim(NamedTuple):
    """A measurement's claim on some of the time."""

    part: Part
    share: float


def budget_of(claims: Iterable[Claim]) -> Budget:
    """Measurements overlap, so each claim in turn gets only what the earlier ones have left."""
    shares, left = dict.fromkeys(PARTS, 0.0), 1.0
    for part, share in claims:
        granted = min(share, left) if share > 0 else 0.0  # NaN claims nothing
        shares[part], left = shares[part] + granted, left - granted
    shares["unknown"] += left
    return budget_from(shares.values())
