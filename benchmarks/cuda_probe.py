"""What the CUDA probe costs a job, and how right it is. Needs an idle GPU, nvcc, PyTorch and transformers.

A job that is bound by launches wanders by 20 % from second to second. So it is judged by the cost of a
launch at its own pace, with the probe's thread, times its rate of launches. Each job also takes turns on the
same cores with a bare copy, a bare twin that shows the noise, and a copy under --trace-kernels.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys

import psutil

from tests.support.gpu_jobs import PROGRAMS, Conversation, kernels_program

TARGETS_PCT = {"generate": 1.0, "small": 1.0, "graph": 0.3, "ddp": 0.3}
BOUND_BY_LAUNCHES = ("generate", "small")
LAUNCH_TARGET_US = 0.1
SHARE_TARGET_POINTS = 3
SHARES_AFTER_S = 20
GROWTH_TARGET_MIB = 1
GROWTH_OVER_S = 16
TURN_S = 0.2
CORES = sorted(os.sched_getaffinity(0))[-4:]


def with_interval(values: list[float], digits: int) -> str:
    """The mean, and about its 95 % confidence interval."""
    error = 2.2 * statistics.stdev(values) / math.sqrt(len(values))
    return f"{statistics.mean(values):+.{digits}f} ± {error:.{digits}f}"


def verdict(text: str, value: float, target: float) -> bool:
    print(f"{text}; target {target}{'' if value <= target else ', MISSED'}", flush=True)
    return value <= target


def launch_costs_us(job: Conversation, rounds: int) -> list[float]:
    job.ask(1)
    turns = [job.ask(TURN_S) for _ in range(rounds)]
    return [(hooked_s - plain_s + threads_s) * 1e6 for plain_s, hooked_s, threads_s, _ in turns]


def memory_mib(job: Conversation) -> tuple[float, float]:
    query = ["nvidia-smi", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    on_gpus = sum(map(float, subprocess.check_output(query).split()))
    return psutil.Process(job.process.pid).memory_info().rss / 2**20, on_gpus


def tight_loop(rounds: int) -> bool:
    job = Conversation(kernels_program(), "time-launch", 0)
    costs_us = launch_costs_us(job, rounds)
    before = memory_mib(job)
    plain_s, _, _, launches = job.ask(GROWTH_OVER_S)
    growth_mib = [after - it for it, after in zip(before, memory_mib(job), strict=True)]
    job.end()
    cost = f"a launch of {plain_s * 1e6:.2f} µs: {with_interval(costs_us, 3)} µs"
    growth = f"over {launches:,} launches, MiB gained on the CPU and the GPU: {growth_mib}"
    is_cheap = verdict(cost, statistics.mean(costs_us), LAUNCH_TARGET_US)
    return verdict(growth, max(growth_mib), GROWTH_TARGET_MIB) and is_cheap


def accuracy(work: str, job: Conversation) -> tuple[bool, float]:
    """Gives whether the targets are met, and the launches in a step."""
    _, earlier_s = job.counted()
    job.ask({"generate": SHARES_AFTER_S, "graph": TURN_S}.get(work, 5))  # longer kernels settle sooner
    before, times_s = job.counted()
    job.ask("steps")
    ours, times_s = job.counted()[0] - before, times_s - earlier_s
    profile = job.ask("profile")
    theirs = sum(calls for calls, _ in profile.values())
    met = verdict(
        f"{work}: {ours.total()} launches, and {theirs} in torch.profiler", abs(ours.total() - theirs), 0
    )
    if work != "graph":
        all_us = sum(time_us for _, time_us in profile.values())
        busiest = sorted(profile, key=lambda name: -profile[name][1])[:10]
        worst = max(100 * abs(times_s[it] / times_s.total() - profile[it][1] / all_us) for it in busiest)
        met &= verdict(
            f"{work}: the ten busiest shares are within {worst:.1f} points", worst, SHARE_TARGET_POINTS
        )
    return met, theirs / 3


def whole_job(work: str, jobs: list[Conversation], rounds: int) -> bool:
    for job in jobs:
        job.ask("steps")
        for thread in psutil.Process(job.process.pid).threads():
            os.sched_setaffinity(thread.id, CORES)
    turns_s = []
    for number in range(rounds):
        order = [(number + place) % len(jobs) for place in range(len(jobs))]
        turns_s.append({place: jobs[place].ask(TURN_S) for place in order})
    twin_pct, probed_pct, traced_pct = ([100 * (it[n] / it[0] - 1) for it in turns_s] for n in (1, 2, 3))
    step_s = statistics.median(it[0] for it in turns_s)
    met, launches = accuracy(work, jobs[2])
    for job in jobs:
        job.end()
    text = f"{work}: a step of {step_s * 1e3:.1f} ms, {with_interval(probed_pct, 2)} %"
    text += f" (the bare twin {with_interval(twin_pct, 2)} %, traced {with_interval(traced_pct, 2)} %)"
    if work not in BOUND_BY_LAUNCHES:
        return verdict(text, statistics.mean(probed_pct), TARGETS_PCT[work]) and met
    # Only every second launch of this program passes the probe, and each takes about 5 µs.
    paced = Conversation(kernels_program(), "time-launch", max(round(step_s / launches * 1e6 / 2) - 5, 0))
    costs_us = launch_costs_us(paced, rounds)
    paced.end()
    costs_pct = [cost_us * launches / step_s / 1e4 for cost_us in costs_us]
    text += f"; {launches / step_s:,.0f} launches a second at {with_interval(costs_us, 3)} µs"
    return (
        verdict(f"{text} make {with_interval(costs_pct, 2)} %", statistics.mean(costs_pct), TARGETS_PCT[work])
        and met
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12)
    parser.add_argument(
        "--only", nargs="+", choices=["launch", *TARGETS_PCT], default=["launch", *TARGETS_PCT]
    )
    args = parser.parse_args()
    if not os.path.exists("/dev/nvidiactl"):
        print("skipped: needs an NVIDIA GPU")
        return 0
    train = sys.executable, PROGRAMS / "train.py"
    jobs = {
        work: [Conversation(*train, work, probed=n >= 2, traced=n == 3) for n in range(4)]
        for work in args.only
        if work != "launch"
    }
    kernels_program()
    for job in (job for copies in jobs.values() for job in copies):
        job.ask("steps")
    met = [tight_loop(args.rounds)] if "launch" in args.only else []
    met += [whole_job(work, copies, args.rounds) for work, copies in jobs.items()]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
