"""What the CUDA probe costs a job. Needs a GPU that nothing else is using, nvcc and PyTorch.

Each program runs with the probe and without, and the two take turns so that drift hits both alike. The CUDA C
programs also run beside a CUPTI that traces nothing, which is the least that any tool built on it can cost.
"""

import argparse
import os
import statistics
import subprocess
import sys

import psutil

from nvtop_py.collectors.probes import probe_path
from tests.support.gpu_jobs import PROGRAMS, kernels_program


def turn(process: subprocess.Popen[str]) -> float:
    assert process.stdout
    print(file=process.stdin, flush=True)
    return float(process.stdout.readline())


def warmed_up(command: list[str], **variables: str) -> subprocess.Popen[str]:
    process = subprocess.Popen(
        command, env=os.environ | variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )
    turn(process)
    return process


def cupti_of(pid: int) -> str:
    return next(mapping.path for mapping in psutil.Process(pid).memory_maps() if "/libcupti" in mapping.path)


def rounds_s(command: list[str], rounds: int) -> list[dict[str, float]]:
    """For each round, the time `bare`, `probed`, and for CUDA C with an `idle` CUPTI."""
    processes = {
        "bare": warmed_up(command),
        "probed": warmed_up(command, CUDA_INJECTION64_PATH=str(probe_path("cuda"))),
    }
    if command[0] == kernels_program():
        processes["idle"] = warmed_up(command, IDLE_CUPTI=cupti_of(processes["probed"].pid))
    times_s = [{kind: turn(process) for kind, process in processes.items()} for _ in range(rounds)]
    for process in processes.values():
        process.communicate()
    return times_s


def added(times_s: list[dict[str, float]], kind: str, unit: str) -> list[float]:
    return [(it[kind] - it["bare"]) * (1e6 if unit == "µs" else 100 / it["bare"]) for it in times_s]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    if not os.path.exists("/dev/nvidiactl"):
        print("skipped: needs an NVIDIA GPU")
        return 0
    cases = (
        ("launch of an empty kernel", [kernels_program(), "time-launch"], "µs", 1.0),
        # Even while paused, CUPTI spends CPU time on each node of a graph. Queued launches hide that.
        ("empty kernel in a graph, ten launches queued", [kernels_program(), "time-graph", "10"], "µs", 0.3),
        ("empty kernel in a graph, each launch awaited", [kernels_program(), "time-graph", "1"], "µs", 0.3),
        ("PyTorch training step", [sys.executable, str(PROGRAMS / "train.py"), "time"], "%", 0.5),
    )
    missed = False
    for name, command, unit, target in cases:
        times_s = rounds_s(command, rounds)
        costs = added(times_s, "probed", unit)
        cost, bare_us = statistics.median(costs), statistics.median(it["bare"] for it in times_s) * 1e6
        missed |= cost > target
        line = (
            f"{name}: {bare_us:,.2f} µs bare, {cost:+.2f} {unit} with the probe"
            f" (rounds {min(costs):+.2f} to {max(costs):+.2f}; target {target} {unit})"
        )
        if "idle" in times_s[0]:
            line += f", {statistics.median(added(times_s, 'idle', unit)):+.2f} with an idle CUPTI"
        print(line, flush=True)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
