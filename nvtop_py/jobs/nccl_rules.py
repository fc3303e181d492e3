"""`collective-mismatch`, and what the other rules say of NCCL's groups and transports."""

from collections.abc import Iterator, Sequence

from nvtop_py.core.finding import Finding, Rule
from nvtop_py.core.snapshot import Snapshot
from nvtop_py.core.wording import percent, plural, volume
from nvtop_py.nccl.calls import Mismatch, first_mismatch, has_launched
from nvtop_py.nccl.collectives import most_waited_in
from nvtop_py.ranks.hangs import Hang
from nvtop_py.ranks.names import ranks_named, sentence
from nvtop_py.ranks.rows import JobRow, job_rows


def _mismatches(snapshot: Snapshot) -> Iterator[Finding]:
    for job in job_rows(snapshot):
        if job.nccl_probe and (mismatch := first_mismatch(job.nccl_probe)):
            yield _finding(job, mismatch, job.nccl_probe.groups[mismatch.group].size)


def _finding(job: JobRow, mismatch: Mismatch, size: int) -> Finding:
    calls = [(function, size_bytes, ranks) for (function, size_bytes), ranks in mismatch.ranks.items()]
    # Sizes that differ a little would read alike when rounded.
    exact = len({(function, volume(size_bytes)) for function, size_bytes, _ in calls}) < len(calls)
    briefly = [
        f"{ranks_named(ranks)} {function} of {plural(size_bytes, 'byte') if exact else volume(size_bytes)}"
        for function, size_bytes, ranks in calls[:2]
    ]
    evidence = [
        *(
            sentence(f"{ranks_named(ranks)}: {function} of {plural(n, 'byte')}")
            for function, n, ranks in calls
        ),
        f"It is collective {mismatch.sequence:,} of a communicator of {plural(size, 'rank')}.",
        f"The job is {job.program} ({job.id}).",
    ]
    return Finding(
        id="collective-mismatch",
        severity="critical",
        summary=f"Ranks call different collectives in turn {mismatch.sequence:,}: {', '.join(briefly)}.",
        evidence="\n".join(evidence),
        advice="NCCL hangs or gives wrong results: end the job. Every rank of a communicator must call the"
        " same collectives with the same sizes in the same order. Look for branches and tensor shapes that"
        " depend on the rank or its data.",
        ranks=tuple(rank for _, _, ranks in calls[1:] for rank in ranks),
        job=job.id,
    )


def held_up_on_gpu(job: JobRow, hang: Hang) -> Iterator[str]:
    """Evidence of absent ranks that have launched the collective. Their stacks will not show the cause."""
    calls, first = job.current.calls, hang.waits[0].indices[0]
    if job.nccl_probe and calls and calls.sequence[first]:
        collective = int(calls.group[first]), int(calls.sequence[first])
        if ranks := [
            r for r in job.ranks[hang.absent].tolist() if has_launched(job.nccl_probe, r, *collective)
        ]:
            yield f"On {ranks_named(ranks)} it has been launched, but earlier work on the GPU holds it up."


def waiting_evidence(job: JobRow) -> Iterator[str]:
    """Yields what the NCCL probe adds to `rank-imbalance`."""
    if len(chain := job.waiting_chain) > 2:
        yield _chain_sentence(chain)
    if job.nccl_probe and (row := most_waited_in(job.nccl_probe, job.since)):
        yield f"The most waiting is in {row.name} of {volume(row.bytes)}, among {ranks_named(row.ranks)}."
    if job.timing.overlap_can_be_told and job.overlapped_pct is None:
        yield "All waiting counts as lost, since no kernels were traced that could show it to overlap."
    elif (job.overlapped_pct or 0) >= 0.5:
        yield f"Another {percent(job.overlapped_pct)} was waiting beside other kernels, which loses no time."


def _chain_sentence(ranks: Sequence[int]) -> str:
    first, *awaited = ranks
    if len(awaited) > 3:
        return f"Rank {first} waits, through {len(awaited) - 1} other ranks, for rank {awaited[-1]}."
    return f"Rank {first} waits for {', which waits for '.join(f'rank {rank}' for rank in awaited)}."


MISMATCH = Rule(
    "collective-mismatch",
    about="job",
    needs_s=0,
    check=_mismatches,
    title="ranks called different collectives",
    help="Ranks of an NCCL communicator call different collectives or sizes",
)
