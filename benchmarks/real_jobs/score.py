"""Plays recorded cases through the real rules, and holds what is told against each case's answer.

The truth for the step is when the program printed its steps; for the budget, its timers or torch.profiler.
"""

import argparse
import json
from pathlib import Path

import msgspec
import numpy as np
from msgspec import structs

from benchmarks.real_jobs.cases import BY_NAME, Answer
from nvtop_py.model.messages import Sample
from nvtop_py.model.ranks import base_job
from nvtop_py.pace.tracks import pace_of
from nvtop_py.recording.recording import Recording
from nvtop_py.reports.summary.log import RunLog
from nvtop_py.reports.summary.summary import summarise

# Each target, and the share of the cases that must meet it.
TARGETS = {
    "step within 1 %": 1.0,
    "pace without probes within 3 points": 1.0,
    "work within 5 points": 1.0,
    "slowdown named within 30 s": 1.0,
    "slowdown's change named": 0.8,
    "right loss and cause": 0.9,
    "no warning when healthy": 1.0,
}
SETTLING_S = 3.0


def play(path, probes=True):
    """Returns the report, and each tick's time, findings and pace."""
    log, ticks = RunLog(), []
    arrivals = (
        arrival._replace(message=structs.replace(arrival.message, ranks=None, kernels=None))
        if isinstance(arrival.message, Sample) and not probes
        else arrival
        for arrival in Recording(str(path)).read()
    )
    for _ in log.play(arrivals):
        ticks.append((log.session.snapshot.wall_s, log.session.findings, log.session.snapshot.paces))
    summary = summarise(log)
    job = base_job(summary.jobs[0].id)
    ticks = [(at_s, found, paces[job].recently) for at_s, found, paces in ticks if at_s and job in paces]
    return summary, ticks, pace_of(log.session.snapshot, job).whole_run


def true_step_s(steps, from_s=0, to_s=np.inf):
    inside = steps[(steps[:, 0] >= max(from_s, steps[0, 0] + SETTLING_S)) & (steps[:, 0] <= to_s)]
    return np.polyfit(inside[:, 1], inside[:, 0], 1)[0]


def true_mean_s(times_s, numbers, path, loop, told_s):
    """A step varies, so the truth is taken over the stretch in which the probe counted that loop."""
    samples = (each.message for each in Recording(str(path)).read() if isinstance(each.message, Sample))
    counts = ((each, getattr(each.ranks, loop)) for each in samples if each.ranks)
    # The first sample with the count that the report used is the one whose `age_us` is most exact.
    told = [(each, row) for each, row in counts if row and row[2] > 0 and row[3] / row[2] / 1e6 == told_s]
    sample, (*_, span_us, age_us) = told[0]
    ends_s = np.clip(sample.wall_s - np.array([age_us + span_us, age_us]) / 1e6, times_s[0], times_s[-1])
    return np.ptp(ends_s) / (np.ptp(np.interp(ends_s, times_s, numbers)) or np.nan)


def score_step(figures, steps, outer, path):
    """Tells whether the labelled loop is told within 1 %, or gives None if nothing false is told instead.

    If the program prints a loop around that one, the step may be the outer and its iteration the inner.
    """
    if not figures.step_s:
        return None, "no step"
    counted = figures.pace_source == "calls"
    ratio = figures.step_s / (
        true_mean_s(*steps.T, path, "steps", figures.step_s) if counted else true_step_s(steps)
    )
    if abs(ratio - 1) <= 0.01 or not (counted and outer):
        return abs(ratio - 1) <= 0.01, f"step {ratio:.3f} of the truth"
    around = figures.step_s / true_mean_s(np.array(outer), range(len(outer)), path, "steps", figures.step_s)
    told = f"step {ratio:.3f} of the truth and {around:.3f} of the loop around that"
    if not figures.iteration_s:
        return None if abs(around - 1) <= 0.01 else False, f"{told}; no iteration"
    inner = figures.iteration_s / true_mean_s(*steps.T, path, "iterations", figures.iteration_s)
    return abs(around - 1) <= 0.01 >= abs(inner - 1), f"{told}; iteration {inner:.3f} of the truth"


def true_slowdown(steps, onset_s):
    """Returns its onset and the pace after it. An unknown onset is where two straight lines fit best."""

    def misfit(at):
        return sum(
            np.polyfit(part[:, 1], part[:, 0], 1, full=True)[1].sum() for part in np.split(steps, [at])
        )

    onset_s = onset_s or steps[min(range(len(steps) // 5, 9 * len(steps) // 10), key=misfit), 0]
    return onset_s, 100 * true_step_s(steps, to_s=onset_s) / true_step_s(steps, onset_s)


def fits(answer, finding):
    function = finding.where.function if finding.where else ""
    return (
        answer.finding in (None, finding.id)
        and answer.cause in (None, finding.cause)
        and (answer.function or "") in function
        and (answer.rank is None or finding.ranks == (answer.rank,))
    )


def score(path):
    """Gives each target that applies to the case, whether it is met, and what was told."""
    case = BY_NAME[path.name.partition(".")[0]]
    truth = json.loads(path.with_name(f"{case.name}.json").read_text())
    steps, answer = np.array(truth["steps"], float), case.answer
    summary, ticks, whole_run = play(path)
    told = [(at_s, finding) for at_s, findings, _ in ticks for finding in findings]
    budget = dict(msgspec.to_builtins(summary.jobs[0]).get("budget") or {})
    if answer.finding == "job-slowed":
        onset_s, pace_pct = true_slowdown(steps, truth.get("onset_s"))
        slowed = [(at_s - onset_s, finding) for at_s, finding in told if finding.id == "job-slowed"]
        delay_s = next((delay_s for delay_s, _ in slowed if delay_s <= 30), np.nan)
        yield (
            "slowdown named within 30 s",
            delay_s > 0,
            f"after {delay_s:.0f} s, at a true pace of {pace_pct:.0f}",
        )
        timely = [finding for delay_s, finding in slowed if delay_s <= 30]
        yield (
            "slowdown's change named",
            any(fits(answer, each) for each in timely),
            timely and timely[-1].summary,
        )
        if case.gpu:
            late = [
                pace.pace_pct for at_s, _, pace in play(path, False)[1] if onset_s + 10 < at_s < steps[-1, 0]
            ]
            found_pct = np.median([each or np.nan for each in late])
            yield "pace without probes within 3 points", abs(found_pct - pace_pct) <= 3, f"{found_pct:.1f}"
    elif (
        not case.phases
        and len(steps) > 10
        and any("probe" in (j.source or "") or case.gpu for j in summary.jobs)
    ):
        yield "step within 1 %", *score_step(whole_run, steps, truth.get("outer"), path)
    if truth["work_pct"] is not None:
        work_pct = budget.get("work_pct", np.nan)
        yield (
            "work within 5 points",
            abs(work_pct - truth["work_pct"]) <= 5,
            f"{work_pct} for {truth['work_pct']:.1f}",
        )
    if answer == Answer():
        warnings = {finding.id: finding.summary for _, finding in told if finding.severity != "info"}
        yield "no warning when healthy", not warnings, "; ".join(warnings.values())
        yield "right loss and cause", not warnings, "healthy"
    else:
        losses = {part.removesuffix("_pct"): pct or 0 for part, pct in budget.items() if part != "work_pct"}
        largest = max(losses, key=losses.get, default=None)
        first = summary.findings[0] if summary.findings else None
        right = answer.loss in (None, largest) and first is not None and fits(answer, first)
        yield "right loss and cause", right, f"{largest}; {first and (first.id, first.cause, first.summary)}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="with recordings from benchmarks.real_jobs.record")
    parser.add_argument("names", nargs="*", metavar="CASE")
    args = parser.parse_args()
    met = {target: [] for target in TARGETS}
    for path in sorted(args.folder.glob("*.jsonl.zst")):
        name = path.name.partition(".")[0]
        for target, right, told in score(path) if name in (args.names or BY_NAME) else ():
            met[target].append("unknown" if right is None else "right" if right else "WRONG")
            print(f"{met[target][-1]:8}{name:26}{target:37}{told}", flush=True)
    if not any(met.values()):
        parser.error(f"{args.folder} has no such recordings")
    for target, share in TARGETS.items():
        right, unknown, wrong = map(met[target].count, ("right", "unknown", "WRONG"))
        print(f"{target}: {right} right, {unknown} unknown, {wrong} wrong. Target: {share:.0%}.")
    return int(any(met[each].count("right") < share * len(met[each]) for each, share in TARGETS.items()))


if __name__ == "__main__":
    raise SystemExit(main())
