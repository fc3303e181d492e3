"""Stalls and stragglers of jobs that run without a probe, from their stacks."""

from collections.abc import Iterator

from msgspec import structs

from nvtop_py.core.finding import Finding
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import capitalised, duration, percent, plural
from nvtop_py.model.stacks import ProcessStacks
from nvtop_py.ranks.names import members_named, rank_located, sentence
from nvtop_py.ranks.rows import JobRow, job_rows
from nvtop_py.stacks import job_stacks
from nvtop_py.stacks.explanations import with_stacks, with_straggler_cause
from nvtop_py.stacks.job_stalls import have_frames, unprobed_stall
from nvtop_py.stacks.rows import group_text, members_text, merge
from nvtop_py.stacks.stalls import StackStall


def stalls(snapshot: Snapshot, certain: bool) -> Iterator[Finding]:
    for job in job_rows(snapshot):
        if (stall := unprobed_stall(job, snapshot.stall_s)) and stall.certain == certain:
            sampled = job_stacks.latest_stacks(job)
            waiting = merge({job_stacks.ref_of(job, i): sampled[i] for i in stall.waiting if i in sampled})
            finding, lead = _stall(job, stall, "; ".join(group_text(group) for group in waiting[:2]))
            if not have_frames(sampled):
                finding, lead = _unread(finding, lead, next(iter(sampled.values())))
            finding = structs.replace(finding, since_s=snapshot.unix_time(snapshot.now_s - stall.seconds))
            yield with_stacks(finding, lead, job, sampled, [index for index in stall.odd if index in sampled])


def _unread(finding: Finding, lead: str, process: ProcessStacks) -> tuple[Finding, str]:
    lead = f"Suspected stall: {lead}" if finding.severity == "warning" else lead
    advice = " ".join(map(sentence, process.notes)) or finding.advice
    return structs.replace(finding, summary=f"{lead}.", advice=f"Its stacks would tell. {advice}"), lead


def _stall(job: JobRow, stall: StackStall, places: str) -> tuple[Finding, str]:
    """Gives the finding, and its summary as a clause that a cause can follow."""
    odd = tuple(sorted(job.ranks[stall.odd].tolist())) if job.numbered else ()
    stood = f"{job.program} has stood still for {duration(stall.seconds)}"
    if not stall.waiting:
        odd, summary, advice = (), f"{stood}, and no rank waits for another", "See what they all wait for."
    elif stall.odd:
        summary = f"{stood}, waiting for {members_text([job_stacks.ref_of(job, i) for i in stall.odd])}"
        advice = "Run `nvtop-py doctor` on its node to see why its stack cannot be read."
    elif stall.mismatched:
        summary = f"{stood}, in calls that cannot match ({places})"
        advice = (
            "It will not resolve: end the job. Pair sends with receives, and call collectives in one order."
        )
    else:
        summary = f"{stood} ({places})"
        advice = "One very long transfer looks the same. Under `nvtop-py run`, the probe tells them apart."
    hosts = {job.hosts[index] for index in stall.odd}
    lead = summary if stall.certain else f"Suspected stall: {summary}"
    return Finding(
        "rank-stalled",
        "warning" if stall.certain else "info",
        f"{lead}.",
        f"No probe sees what the job ({job.id}, {plural(job.size, 'rank')}) waits in: this is from outside.",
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
        late = named[0]
        their_share = job_stacks.others_waiting(sampled[0], late)
        own_share = job_stacks.waiting_share(sampled[0][late])
        theirs, own = percent(100 * their_share), percent(100 * own_share)
        evidence = [
            f"{rank_located(job, late)} waited for others {own} of the time, and they waited {theirs}.",
            sentence(f"that is from the stacks of {members_named(job, sampled[0])}, sampled twice"),
        ]
        finding = Finding(
            "rank-imbalance",
            "warning",
            f"{capitalised(members_named(job, [late]))} is the straggler: the others in {job.program} wait"
            f" about {theirs} of the time.",
            "\n".join(evidence),
            "See whether it has more to do, or a slower core. A rank with a role of its own looks the same.",
            job.hosts[late],
            job.id,
            ranks=(int(job.ranks[late]),) if job.numbered else (),
            lost_pct=100 * (their_share - own_share) * (job.size - 1) / job.size,
        )
        yield with_straggler_cause(finding, job, late)
