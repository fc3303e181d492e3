"""Explains the timeouts of PyTorch's NCCL watchdog: which collective hung, and which ranks were not in it."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from nvtop_py.core.finding import Finding
from nvtop_py.core.wording import capitalised, duration, numbered, plural
from nvtop_py.model.nccl_log import LogLine
from nvtop_py.triage.explain.pasted import Paste

# Older versions have no sizes, and a terminal may have cut the line.
_TIMEOUT = re.compile(
    r"\[Rank (?P<rank>\d{1,6})\] Watchdog caught collective operation timeout(?:: WorkNCCL\()?"
    r"(?:SeqNum=(?P<sequence>\d{1,18}), ?)?(?:OpType=(?P<name>\w{1,40}),)?(?: NumelIn=(?P<size>\d{1,18}),)?"
    r"(?:.{0,80}?Timeout\(ms\)=(?P<ms>\d{1,12}))?"
)
_PROGRESS = re.compile(
    r"\[PG (?:ID )?(?P<id>\d{1,9})(?: PG GUID (?P<guid>\S{1,80}))? Rank (?P<rank>\d{1,6})\].{0,400}?"
    r"[Ll]ast enqueued NCCL work: (?P<enqueued>-?\d{1,18}),"
)
_SIZE_OF_JOB = re.compile(r"\bn[rR]anks (\d{1,6})\b")
_POINT_TO_POINT = ("SEND", "RECV", "COALESCED")
_SAME_SIZE_EVERYWHERE = ("ALLREDUCE", "BROADCAST")
_DEFAULT_GROUP = "0"
_NEXT_TIME = "Under `nvtop-py run`, a stall is told while it lasts, with each rank's stack."


class _Call(NamedTuple):
    sequence: int | None
    name: str | None
    elements: int | None  # None where the ranks may rightly differ in it

    def __str__(self) -> str:
        size = "" if self.elements is None else f" of {plural(self.elements, 'element')}"
        sequence = "" if self.sequence is None else f" (collective {self.sequence})"
        return f"{self.name or 'a call'}{size}{sequence}"

    def could_be(self, other: "_Call") -> bool:
        """Tells whether the two agree in all that this one's line tells."""
        return all(own in (None, theirs) for own, theirs in zip(self, other, strict=True))


class WatchdogLine(NamedTuple):
    """Either the call that timed out on a rank, or how far the rank had got in a process group."""

    rank: int  # in the job where the line's prefix tells, and else in the group
    group_rank: int
    call: _Call | None = None
    timeout_s: float | None = None
    group: str | None = None
    last_enqueued: int | None = None


def watchdog_lines(paste: Paste) -> Iterator[WatchdogLine]:
    for line in (" ".join(line.split()) for line in paste.lines if "Rank" in line):
        if not (match := _TIMEOUT.search(line) or _PROGRESS.search(line)):
            continue
        ranks = int(match["rank"]) if paste.rank is None else paste.rank, int(match["rank"])
        if match.re is _TIMEOUT:
            name = match["name"] and match["name"].strip("_")
            size = int(match["size"]) if match["size"] and name in _SAME_SIZE_EVERYWHERE else None
            call = _Call(int(match["sequence"]) if match["sequence"] else None, name, size)
            yield WatchdogLine(*ranks, call, int(match["ms"]) / 1e3 if match["ms"] else None)
        else:
            group = (match["guid"] or match["id"]).partition("(")[0]
            yield WatchdogLine(*ranks, group=group, last_enqueued=int(match["enqueued"]))


def watchdog_findings(lines: Sequence[WatchdogLine], log: Sequence[LogLine]) -> Iterator[Finding | str]:
    """Yields a finding for each process group that timed out. NCCL's log may give the job's size."""
    timeouts: dict[str, dict[int, WatchdogLine]] = defaultdict(dict)
    enqueued: dict[str, dict[int, int]] = defaultdict(dict)
    groups: dict[tuple[int, int], str] = {}
    for line in lines:
        if line.group is not None and line.last_enqueued is not None:
            enqueued[line.group].setdefault(line.rank, line.last_enqueued)
            # A timeout does not name its group, but the same rank's next line does.
            groups.setdefault((line.rank, line.group_rank), line.group)
    usual = next(iter(enqueued)) if len(enqueued) == 1 else _DEFAULT_GROUP
    for line in lines:
        if line.call:
            timeouts[groups.get((line.rank, line.group_rank), usual)].setdefault(line.rank, line)
    sizes = [int(found[1]) for line in log if (found := _SIZE_OF_JOB.search(line.text))]
    for group, own in timeouts.items():
        size = max(sizes) if sizes and group == _DEFAULT_GROUP else None
        yield _finding(group, own, enqueued[group], size)
    if lines and not timeouts:
        yield "The watchdog's lines name no call that timed out; give the output of all ranks."


def _finding(
    group: str, timeouts: dict[int, WatchdogLine], enqueued: dict[int, int], size: int | None
) -> Finding:
    calls = {rank: line.call for rank, line in timeouts.items() if line.call}
    by_call: dict[_Call, list[int]] = {}
    for rank in sorted(calls, key=lambda rank: calls[rank].count(None)):  # whole lines first
        by_call.setdefault(next(filter(calls[rank].could_be, by_call), calls[rank]), []).append(rank)
    (call, waiting), *others = sorted(by_call.items(), key=lambda item: -len(item[1]))
    behind = [rank for rank, last in enqueued.items() if rank not in timeouts and last < (call.sequence or 0)]
    # A subgroup's members are unknown, unless its ranks are numbered like the job's.
    numbered_alike = all(line.rank == line.group_rank for line in timeouts.values())
    members = range(max(size or 0, max(*timeouts, *enqueued, 0) + 1)) if numbered_alike else ()
    silent = [rank for rank in members if rank not in timeouts and rank not in enqueued]
    evidence = [
        f"{capitalised(numbered('rank', ranks))} timed out in {own}." for own, ranks in by_call.items()
    ]
    evidence += [f"Rank {rank} had enqueued only up to collective {enqueued[rank]}." for rank in behind[:8]]
    if silent:
        evidence.append(f"The text has no line of the watchdog of {numbered('rank', silent)}.")
    if not size:
        evidence.append("The text does not give the group's size, so other ranks may be missing too.")
    if group != _DEFAULT_GROUP:
        evidence.append(f"It is process group {group}, not the default one.")
    # The launcher ends all ranks at the first failure, so silence singles a rank out only among many voices.
    absent = behind or (silent if len(silent) <= len(timeouts) / 2 or len(members) == 2 else [])
    elsewhere = [rank for _, ranks in others for rank in ranks]
    found_id, blamed = "rank-stalled", absent or elsewhere
    if absent:
        why = f"{numbered('rank', absent)} {'had not arrived' if behind else 'logged no timeout'}"
        advice = f"Look at what {numbered('rank', absent)} did last: an exception, a checkpoint, slow data."
    elif others:
        other, ranks = others[0]
        why = f"{numbered('rank', ranks)} in {other}"
        same_turn = call.sequence is not None and call.sequence == other.sequence
        if same_turn and not {call.name, other.name} & set(_POINT_TO_POINT):
            found_id = "collective-mismatch"
        advice = (
            "All ranks must call the same collectives in turn. Look for branches on the rank or its data."
        )
    else:
        why = "the text does not show which rank was missing"
        advice = (
            "Give the output of all ranks, best with NCCL_DEBUG=INFO. If all of them timed out in this call,"
            " suspect the network or a GPU: see 'nvtop-py status --check' and dmesg on each node."
        )
    timeout_s = timeouts[waiting[0]].timeout_s
    waited = f" for {duration(timeout_s)}" if timeout_s else ""
    summary = f"{capitalised(numbered('rank', waiting))} waited{waited} in {call}; {why}."
    advice = f"{advice} {_NEXT_TIME}"
    return Finding(found_id, "critical", summary, "\n".join(evidence), advice, ranks=tuple(sorted(blamed)))
