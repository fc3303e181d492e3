"""What the NCCL probe costs PyTorch, and how near its waiting is to the planted. Needs a GPU and PyTorch.

All ranks share the one GPU, and talk over sockets. They run under MPS: otherwise they take turns on the GPU
in slices of 2 ms, which hide every small cost. Jobs with and without the probe alternate, so that drift hits
both alike.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from typing import Any

from nvtop_py.collectors.probes import FOLDER_VARIABLE, NCCL_VARIABLE, probe_file
from nvtop_py.model.ranks import SERIES_TOTAL, size_class
from tests.support.gpu_jobs import PROGRAMS
from tests.support.nccl_jobs import collected, rows
from tests.support.processes import free_port

MPS = "nvidia-cuda-mps-control"
WAITING_TARGET_PCT = 1.0
# Each case of nccl_cases.py, the ranks that it runs on, and its message size in KiB.
PLANTED = (("fixed", 2, 4), ("rotating", 4, 8), ("groups", 4, 16), ("graph", 4, 64))
# The graph comes last: NCCL gives no times for replays that follow an ordinary call.
COSTS = (
    ("DDP training step", "time_training", 0.5),
    ("loop of 1 KiB AllReduces", "time_loop", 2.0),
    ("graph of ten 1 KiB AllReduces", "time_graph", 2.0),
)


class Job:
    def __init__(self, size: int, folder: str | None) -> None:
        """Without a folder for its files, the job runs without the probe."""
        self.folder = folder
        shared = os.environ | {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "WORLD_SIZE": str(size),
        }
        if folder:
            shared |= {NCCL_VARIABLE: str(probe_file("nccl")), FOLDER_VARIABLE: folder}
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


def waiting_is_off(job: Job, case: str, kib: int) -> bool:
    planted_s = sum(job.play(case)["wait_s"])
    os.environ[FOLDER_VARIABLE] = str(job.folder)
    layout, sample = collected()
    measured_s = sum(
        row["wait_us"] / 1e6
        for row in rows(sample.series, SERIES_TOTAL)
        if layout.series[row["series"]].size_class == size_class(1024 * kib)
    )
    off_pct = 100 * (measured_s / planted_s - 1)
    print(
        f"{case}, {len(job.ranks)} ranks: {measured_s:.3f} s of waiting for {planted_s:.3f} s planted,"
        f" {off_pct:+.2f} % (target {WAITING_TARGET_PCT} %)",
        flush=True,
    )
    return bool(abs(off_pct) > WAITING_TARGET_PCT)


def costs_too_much(
    pairs: list[tuple[Job, Job]], rounds: int, name: str, case: str, target_pct: float
) -> bool:
    steps_s = [[job.play(case)["step_s"] for job in pair] for _ in range(rounds) for pair in pairs]
    added_pct = sorted(100 * (probed_s / bare_s - 1) for bare_s, probed_s in steps_s)
    # The median lies between these with a chance of about 95 %.
    margin = max(len(added_pct) // 2 - round(len(added_pct) ** 0.5), 0)
    low, cost, high = added_pct[margin], statistics.median(added_pct), added_pct[-1 - margin]
    print(
        f"{name}: {statistics.median(bare_s for bare_s, _ in steps_s) * 1e6:,.1f} µs bare, {cost:+.2f} % with"
        f" the probe ({low:+.2f} to {high:+.2f}; target {target_pct} %)",
        flush=True,
    )
    return bool(cost > target_pct)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=32)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:

        def folder() -> str:
            return stack.enter_context(tempfile.TemporaryDirectory(dir="/dev/shm"))

        def job(size: int, probed: bool) -> Job:
            return stack.enter_context(contextlib.closing(Job(size, folder() if probed else None)))

        stack.enter_context(own_mps(folder()))
        # Two pairs of jobs, since the cores that a job happens to get matter as much as the probe.
        pairs = [(job(2, probed=False), job(2, probed=True)) for _ in range(2)]
        by_size = {2: pairs[0][1], 4: job(4, probed=True)}
        for each in (*pairs[0], *pairs[1], by_size[4]):
            each.play("time_training")
        missed = [waiting_is_off(by_size[size], case, kib) for case, size, kib in PLANTED]
        missed += [costs_too_much(pairs, rounds, *cost) for cost in COSTS]
    return int(any(missed))


if __name__ == "__main__":
    sys.exit(main())
