"""What the NCCL probe costs PyTorch, and how near its waiting is to the planted. Needs a GPU and PyTorch.

All ranks share the one GPU, and talk over sockets. They run under MPS: otherwise they take turns on the GPU
in slices of 2 ms, which hide every small cost. For costs, one job switches the probe off and on, since two
bare jobs differ by more than the probe costs.
"""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nvtop_py.collectors.probes import FOLDER_VARIABLE, NCCL_VARIABLE, probe_file
from nvtop_py.model.ranks import SERIES_TOTAL, size_class
from tests.support.gpu_jobs import PROGRAMS
from tests.support.nccl_jobs import collected, rows
from tests.support.processes import free_port

MPS = "nvidia-cuda-mps-control"
WAITING_TARGET_POINTS = 2.0
DDP_TARGET_PCT = 0.3
# Each case of nccl_cases.py, the ranks that it runs on, and its message size in KiB.
PLANTED = (("fixed", 2, 4), ("rotating", 4, 8), ("groups", 4, 16), ("all_to_all", 4, 256))
SAMPLED = ("tight", 2, 2)  # it has no target
STEPS = {
    "time_training": "DDP training step",
    "time_loop": "loop of 1 KiB AllReduces",
    "time_graph": "graph of ten 1 KiB AllReduces",
}


class Job:
    def __init__(self, size: int, plugin: str, folder: str) -> None:
        self.folder = folder
        shared = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(size),
            NCCL_VARIABLE: plugin,
            FOLDER_VARIABLE: folder,
        }
        self.ranks = [
            subprocess.Popen(
                [sys.executable, PROGRAMS / "nccl_cases.py"],
                env=shared | {"RANK": str(rank), "OMP_NUM_THREADS": "1"},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                text=True,
            )
            for rank in range(size)
        ]

    def play(self, case: str) -> Any:
        assert self.ranks[0].stdout
        print(case, file=self.ranks[0].stdin, flush=True)
        return json.loads(next(line for line in self.ranks[0].stdout if line.startswith("{")))

    def close(self) -> None:
        for rank in self.ranks:
            rank.communicate()


@contextlib.contextmanager
def own_mps(folder: str) -> Iterator[None]:
    os.environ |= {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
    subprocess.run([MPS, "-d"], check=True)
    try:
        yield
    finally:
        subprocess.run([MPS], input=b"quit\n", check=True)


def series_totals(job: Job) -> list[tuple[int, dict[str, int]]]:
    """Each rank's totals in each series, with its size class."""
    time.sleep(0.05)  # the probe looks at the GPU every 10 ms
    os.environ[FOLDER_VARIABLE] = job.folder
    layout, sample = collected()
    return [(layout.series[row["series"]].size_class, row) for row in rows(sample.series, SERIES_TOTAL)]


def waiting_error_points(job: Job, case: str, kib: int) -> float:
    truth = job.play(case)
    found_s = sum(row["wait_us"] / 1e6 for size, row in series_totals(job) if size == size_class(1024 * kib))
    found, planted = (100 * s / truth["elapsed_s"] / len(job.ranks) for s in (found_s, sum(truth["wait_s"])))
    print(f"{case}, {len(job.ranks)} ranks: {found:.2f} % waiting for {planted:.2f} % in truth", flush=True)
    return float(abs(found - planted))


def cost_of_a_call_us(folder: str) -> float:
    """What a timed call adds to the launching thread, the probe's thread and the stream, all together."""
    program, source = f"{folder}/cost", Path(__file__).with_name("nccl_call_cost.cu")
    subprocess.run(["nvcc", "-O2", "-arch=native", source, "-ldl", "-o", program], check=True)
    environment = os.environ | {FOLDER_VARIABLE: folder}
    lines = subprocess.check_output([program, str(probe_file("nccl"))], env=environment, text=True)
    costs_us = {kind: list(map(float, us)) for kind, *us in map(str.split, lines.splitlines())}
    process_kib, gpu_kib = costs_us.pop("memory")
    print(f"a million calls add {process_kib:.0f} KiB to the process and {gpu_kib:.0f} KiB to the GPU")
    for kind, (launching, own, stream) in costs_us.items():
        print(f"a {kind} call adds {launching} µs to its launch, {own} on our thread, {stream} on the GPU")
    return sum(costs_us["timed"])


def added(ratios: list[float]) -> str:
    """The median in per cent, and the range that holds it with a chance of about 95 %."""
    pcts = sorted(100 * (ratio - 1) for ratio in ratios)
    margin = max(len(pcts) // 2 - round(len(pcts) ** 0.5), 0)
    return f"{statistics.median(pcts):+.2f} % ({pcts[margin]:+.2f} to {pcts[-1 - margin]:+.2f})"


def compared_step_s(job: Job, case: str) -> float:
    """Prints what the probe adds to the whole job, beside what a bare twin adds. Returns the bare step."""
    rounds = job.play(case)["rounds"]
    probed, twin = (added([each[name] / each["bare"] for each in rounds]) for name in ("probed", "twin"))
    step_s = float(statistics.median(each["bare"] for each in rounds))
    print(f"{STEPS[case]}: {step_s * 1e6:,.1f} µs bare; probed {probed}; a bare twin {twin}", flush=True)
    return step_s


def switched_probe(folder: str) -> str:
    plugin, source = f"{folder}/switch.so", Path(__file__).with_name("nccl_switch.c")
    probe = f"-DPROBE={json.dumps(probe_file('nccl'))}"
    subprocess.run(["cc", "-shared", "-fPIC", probe, source, "-ldl", "-o", plugin], check=True)
    return plugin


def calls_in_a_training_step(job: Job) -> int:
    before = sum(row["calls"] for _, row in series_totals(job))
    job.play("train")
    return (sum(row["calls"] for _, row in series_totals(job)) - before) // len(job.ranks)


def main() -> int:
    with contextlib.ExitStack() as stack:

        def folder(parent: str | None = "/dev/shm") -> str:
            return stack.enter_context(tempfile.TemporaryDirectory(dir=parent))

        call_us, plugin = cost_of_a_call_us(folder(None)), switched_probe(folder(None))
        stack.enter_context(own_mps(folder()))
        # torch.profiler slows a process for good, so the job that uses it is not the one that is timed.
        timed, *jobs = (stack.enter_context(contextlib.closing(Job(n, plugin, folder()))) for n in (2, 2, 4))
        for each in (timed, *jobs):
            each.play("train")
        calls = calls_in_a_training_step(timed)
        steps_s = {case: compared_step_s(timed, case) for case in STEPS}
        by_size = {len(job.ranks): job for job in jobs}
        *errors, _ = [waiting_error_points(by_size[n], case, kib) for case, n, kib in (*PLANTED, SAMPLED)]
    print(f"planted waiting: off by at most {max(errors):.2f} points (target {WAITING_TARGET_POINTS})")
    # Whole jobs wander by more than the target, so it is judged by the cost of a call.
    added_pct = 100 * calls * call_us / 1e6 / steps_s["time_training"]
    print(f"DDP: {calls} calls of {call_us:.1f} µs add {added_pct:.2f} % (target {DDP_TARGET_PCT} %)")
    return int(max(errors) > WAITING_TARGET_POINTS or added_pct > DDP_TARGET_PCT)


if __name__ == "__main__":
    sys.exit(main())
