"""What a job loses most to, and its budget, in words and as a bar."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

from nvtop_py.budget.hot import HotPlace
from nvtop_py.budget.parts import MIN_LOSS_PCT, Budget, Part
from nvtop_py.core.columns import Bar, BarPart, Column, Role, bar_of, figure
from nvtop_py.core.finding import Cause, Finding
from nvtop_py.core.wording import percent
from nvtop_py.model.ranks import base_job
from nvtop_py.model.stacks import Frame
from nvtop_py.ranks.names import ranks_named
from nvtop_py.stacks.rows import frame_text

AnyFinding = TypeVar("AnyFinding", bound=Finding)


class Look(NamedTuple):
    role: Role
    glyph: str
    loss: str  # what a job "loses most to"
    help: str


LOOKS: dict[Part, Look] = {
    "work": Look("work", "█", "", "its GPUs compute, or else its ranks"),
    "communication": Look("transfer", "▒", "communication", "transfers, with no computation beside them"),
    "waiting": Look("wait", "░", "waiting for other ranks", "it waits for other ranks"),
    "input": Look("simulated", "▅", "waiting for input", "it waits for a data loader or for files"),
    "host": Look("dim", "▁", "idle time", "its GPUs idle while the CPU works; a rank without a GPU sleeps"),
    "queued": Look("critical", "▓", "waiting for a core", "it waits for a core, or for a rank that does"),
    "unknown": Look("border", "·", "", "nothing that is measured tells"),
}
_BY_CAUSE: dict[Cause | None, tuple[Part, str]] = {
    "data-loader": ("input", "its data loader"),
    "file-io": ("input", "file I/O"),
    "cpu-contention": ("queued", "waiting for a core"),
    "launch-bound": ("host", "launching kernels"),
    "synchronizing": ("host", "copies and synchronising"),
    "more-work": ("host", "work on the CPU"),
    "garbage-collection": ("host", "garbage collection"),
}
# These losses look like work, so they are no part of the budget.
WITHIN_WORK = {
    "job-slowed": "a slowdown",
    "launcher-mismatch": "running as separate copies",
    "tensor-cores-unused": "matrices in FP32",
    "gpu-underfilled": "small kernels",
    "ranks-share-gpu": "sharing a GPU",
}


class Loss(NamedTuple):
    text: str
    pct: float


def largest_loss(
    job_id: str,
    budget: Budget,
    findings: Sequence[AnyFinding],
    held_share: Callable[[AnyFinding], float] = lambda finding: 1.0,
) -> Loss | None:
    """Findings give the budget's parts better names. `held_share` is of the time that it covers."""
    losses: dict[str, Loss] = {
        part: Loss(look.loss, budget.price_pct(part)) for part, look in LOOKS.items() if look.loss
    }
    for finding in reversed(findings):
        if base_job(finding.job or "") != base_job(job_id) or finding.lost_pct is None:
            continue
        if finding.id in WITHIN_WORK:
            losses[finding.id] = Loss(WITHIN_WORK[finding.id], finding.lost_pct * held_share(finding))
        elif finding.id == "rank-imbalance":
            whom = f"node {finding.host}" if finding.ranks[1:] else ranks_named(finding.ranks)
            pct = finding.lost_pct if held_share(finding) == 1 else losses["waiting"].pct
            losses["waiting"] = Loss(f"waiting for {whom if finding.ranks else 'other ranks'}", pct)
        elif finding.id == "gpu-starved" and finding.cause in _BY_CAUSE:
            part, text = _BY_CAUSE[finding.cause]
            losses[part] = losses[part]._replace(text=text)
    largest = max(losses.values(), key=lambda loss: loss.pct)
    return largest if largest.pct >= MIN_LOSS_PCT else None


def budget_bar(budget: Budget) -> Bar:
    return Bar([BarPart(pct / 100, *LOOKS[part][:2]) for part, pct in budget.by_part.items()])


def shown_parts(budget: Budget) -> list[tuple[Look, str]]:
    """Gives a text such as 'work 62%' for each part that is large enough to see."""
    return [(LOOKS[part], f"{part} {percent(pct)}") for part, pct in budget.shown.items()]


def place_text(place: HotPlace) -> str:
    return frame_text(Frame(place.function, place.file or "", place.line))


HOT_COLUMNS: tuple[Column[HotPlace], ...] = (
    Column(
        "function",
        "the innermost of the user's own",
        24,
        lambda place, _: place_text(place),
        left=True,
        grow=50,
    ),
    figure(
        "share", "its share of the time of the threads that work", 6, lambda place: place.time_pct, percent
    ),
    bar_of(lambda place: place.time_pct, 10, "work", grow=20, optional=1),
)
