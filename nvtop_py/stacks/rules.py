"""Stalls and stragglers of jobs that run without a probe, from their stacks."""

from collections.abc import Iterator
from functools import partial

from msgspec import structs

from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import duration, percent, plural
from nvtop_py.ranks.names import rank_located, ranks_named, sentence
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.explanations import with_stacks, with_straggler_cause
from nvtop_py.stacks.rows import group_text, merge
from nvtop_py.stacks.stalls import StackStall


def stalls(snapshot: Snapshot, certain: bool) -> Iterator[Finding]:
    for job in job_rows(snapshot):
        if (stall := job_stacks.unprobed_stall(job, snapshot.stall_s)) and stall.certain == certain:
            sampled = job_stacks.latest_stacks(job)
            indices = {job_stacks.ref_of(job, index): index for index in sampled}
            waiting = merge({ref: sampled[indices[ref]] for ref in stall.waiting})
            finding, lead = _stall(job, stall, "; ".join(group_text(group) for group in waiting[:2]))
            finding = structs.replace(finding, since_s=snapshot.unix_time(snapshot.now_s - stall.seconds))
            yield with_stacks(finding, lead, job, sampled, [indices[ref] for ref in stall.odd])


def _stall(job: JobRow, stall: StackStall, places: str) -> tuple[Finding, str]:
    """Gives the finding, and its summary as a clause that a cause can follow."""
    odd = tuple(sorted(ref.rank for ref in stall.odd if ref.rank is not None))
    stood = f"{job.program} has stood still for {duration(stall.seconds)}"
    if odd:
        summary = f"{stood}, waiting for {ranks_named(odd)}"
        advice = "Run `nvtop-py doctor` on its node to see why its stack cannot be read."
    elif stall.mismatched:
        summary = f"{stood}, in calls that cannot match ({places})"
        advice = (
            "It will not resolve: end the job. Pair sends with receives, and call collectives in one order."
        )
    else:
        summary = f"{stood} ({places})"
        advice = "One very long transfer looks the same. Under `nvtop-py run`, the probe tells them apart."
    hosts = {ref.host for ref in stall.odd}
    lead = summary if stall.certain else f"Suspected stall: {summary}"
    return Finding(
        "rank-stalled",
        "warning" if stall.certain else "info",
        f"{lead}.",
        f"The job ({job.id}, {plural(job.size, 'rank')}) runs without a probe, so this is from its stacks.",
        advice,
        hosts.pop() if len(hosts) == 1 else None,
        job.id,
        ranks=odd,
    ), lead


def straggler(snapshot: Snapshot) -> Iterator[Finding]:
    """For ranks that nothing times. Two samplings in a row must name the same rank."""
    for job in job_rows(snapshot):
        sampled = [] if job.timing.measures else job_stacks.profiles(job, job_stacks.FRESH_S)[:2]
        named = list(map(job_stacks.least_waiting, sampled))
        if len(named) < 2 or named[0] is None or named[0] != named[1]:
            continue
        late, rank = named[0], int(job.ranks[named[0]])
        theirs = percent(100 * job_stacks.others_waiting(sampled[0], late))
        own = percent(100 * job_stacks.waiting_share(sampled[0][late]))
        evidence = [
            f"{rank_located(job, late)} waited for others {own} of the time, and they waited {theirs}.",
            sentence(f"that is from the stacks of {ranks_named(job.ranks[list(sampled[0])])}, sampled twice"),
        ]
        finding = Finding(
            "rank-imbalance",
            "warning",
            f"Rank {rank} is the straggler: the others in {job.program} wait about {theirs} of the time.",
            "\n".join(evidence),
            "See whether it has more to do, or a slower core. A rank with a role of its own looks the same.",
            job.hosts[late],
            job.id,
            ranks=(rank,),
        )
        yield with_straggler_cause(finding, job, late)


def unjudged_text(snapshot: Snapshot) -> str:
    """Having no finding says nothing about a job whose waiting is not measured. Empty if there is none."""
    if not (jobs := job_stacks.unjudged_jobs(job_rows(snapshot))):
        return ""
    cure = "" if all(job.run for job in jobs) else "; start it with `nvtop-py run`"
    programs = ", ".join(dict.fromkeys(job.program for job in jobs))
    return f"Not judged: the waiting of {programs} is not measured{cure}."


stalled, suspected = partial(stalls, certain=True), partial(stalls, certain=False)
