"""What the CUDA probe costs a job. Needs a GPU that nothing else is using, nvcc and PyTorch.

Each program runs with the probe and without, and the two take turns so that drift hits both alike. Each also
runs beside a CUPTI that traces nothing, which is the least that any tool built on it can cost.
"""

import argparse
import os
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil

from nvtop_py.collectors.probes import probe_path
from tests.support.gpu_jobs import PROGRAMS, kernels_program


def turn(process: subprocess.Popen[str]) -> float:
    assert process.stdout
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def started(command: list[str], **variables: str) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    assert process.stdout and process.stdout.readline() == "ready\n"
    return process


def cupti_of(pid: int) -> str:
    return next(mapping.path for mapping in psutil.Process(pid).memory_maps() if "/libcupti" in mapping.path)


def rounds_s(command: list[str], rounds: int) -> list[dict[str, float]]:
    """For each round, the time `bare`, `probed`, and with an `idle` CUPTI."""
    with ThreadPoolExecutor() as pool:
        bare = pool.submit(started, command)
        probed = started(command, CUDA_INJECTION64_PATH=str(probe_path("cuda")))
        idle = started(command, IDLE_CUPTI=cupti_of(probed.pid))
    processes = {"bare": bare.result(), "probed": probed, "idle": idle}
    times_s = [{kind: turn(process) for kind, process in processes.items()} for _ in range(rounds)]
    for process in processes.values():
        process.communicate()
    return times_s


def added(times_s: list[dict[str, float]], kind: str, unit: str) -> list[float]:
    return [(it[kind] - it["bare"]) * (1e6 if unit == "µs" else 100 / it["bare"]) for it in times_s]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with this in their name")
    args = parser.parse_args()
    if not os.path.exists("/dev/nvidiactl"):
        print("skipped: needs an NVIDIA GPU")
        return 0
    train = [sys.executable, str(PROGRAMS / "train.py"), "time"]
    cases = (
        ("launch of an empty kernel", [kernels_program(), "time-launch"], "µs", 1.0),
        # Even while paused, CUPTI spends CPU time on each node of a graph. Queued launches hide that.
        ("empty kernel in a graph, ten launches queued", [kernels_program(), "time-graph", "10"], "µs", 0.3),
        ("empty kernel in a graph, each launch awaited", [kernels_program(), "time-graph", "1"], "µs", 0.3),
        ("PyTorch training step, bound by the GPU", [*train, "large"], "%", 0.5),
        ("short PyTorch step, eager", [*train, "small"], "%", 0.5),
        ("short PyTorch step, replayed from a graph", [*train, "graph"], "%", 0.5),
    )
    missed = False
    for name, command, unit, target in cases:
        if args.only not in name:
            continue
        times_s = rounds_s(command, args.rounds)
        costs = added(times_s, "probed", unit)
        cost, bare_us = statistics.median(costs), statistics.median(it["bare"] for it in times_s) * 1e6
        missed |= cost > target
        print(
            f"{name}: {bare_us:,.2f} µs bare, {cost:+.2f} {unit} with the probe"
            f" (rounds {min(costs):+.2f} to {max(costs):+.2f}; target {target} {unit}),"
            f" {statistics.median(added(times_s, 'idle', unit)):+.2f} with an idle CUPTI",
            flush=True,
        )
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
