"""Adds to a finding about ranks that take turns being late what they do then."""

from msgspec.structs import replace

from nvtop_py.core.finding import Finding
from nvtop_py.ranks.rows import JobRow
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.causes import Reason, why_in_turns
from nvtop_py.stacks.explanations import ADVICE, where_of
from nvtop_py.stacks.rows import frame_text


def with_cause_of_turns(finding: Finding, job: JobRow) -> Finding:
    """If the stacks tell what ranks do that take turns being late, the finding says so instead."""
    sampled = next(
        (found for found in job_stacks.profiles(job, job_stacks.EXPLAINS_FOR_S) if len(found) > 1), {}
    )
    why = why_in_turns(list(sampled.values()), job.lost_pct / 100) if sampled else Reason()
    if why.cause is None:
        return finding
    doing = f"in {frame_text(why.where)}" if why.where else "collecting garbage"
    return replace(
        finding,
        summary=f"The ranks of {job.program} take turns being late, {doing}.",
        severity="warning",
        advice="Have all ranks do that in the same step, or spread it evenly."
        if why.where
        else ADVICE[why.cause],
        cause=why.cause,
        where=where_of(why.where),
    )
