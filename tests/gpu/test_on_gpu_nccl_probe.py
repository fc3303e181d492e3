"""Real PyTorch jobs under the NCCL probe, whose ranks share one GPU. Their waiting is planted."""

import json
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from pytest import approx

from tests.support.commands import nvtop_py, report
from tests.support.gpu_jobs import PROGRAMS
from tests.support.processes import free_port

pytestmark = pytest.mark.gpu

JOBS = {
    "four": (4, ["rotating", "groups", "pipeline", "ddp"]),
    "two": (2, ["fixed", "all_to_all", "missing", "mismatch"]),
    "connecting": (2, ["missing_sender", "batch_of_sends", "uneven_gather"]),
    "graphs": (2, ["graph_and_calls"]),
    "traced": (2, ["graph_and_calls"]),
    "nonblocking": (2, ["rotating", "missing_with_full_queue"]),
}
# Ranks take turns on the GPU in slices of 2 ms, so a call starts up to 6 ms late, of 100 that are planted.
SLICES = 0.06


class Run:
    def __init__(self, folder, size, cases):
        folder.mkdir()
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
        command = [*torchrun, f"--nproc-per-node={size}", PROGRAMS / "nccl_cases.py", *cases]
        variables = {
            "NVTOP_PY_PROBE_DIR": folder,
            "XDG_CACHE_HOME": folder,
            "NCCL_CASES_LOCK": folder.parent / "lock",
            "TORCH_NCCL_USE_COMM_NONBLOCKING": str(int(folder.name == "nonblocking")),
        }
        # Stacks would rightly take the wait for a turn on the GPU for a stall.
        flags = ["--no-ui", "--no-stacks", "--nccl-log", "--stall", 2, "--record", folder / "run.zst"]
        flags += ["--trace-kernels"] if folder.name == "traced" else []
        done = nvtop_py("run", *flags, "--", *command, env=os.environ | variables)
        print(done.stderr[-2500:])
        results = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        self.planted_s = {result["case"]: sum(result.get("wait_s", ())) for result in results}
        self.report = report(folder / "run.zst")
        (self.job,) = (job for job in self.report["jobs"] if job["source"] == "nccl")

    def rows(self, name, low_kib, high_kib):
        return [
            row
            for row in self.job["collectives"]
            if row["name"] == name and low_kib <= row["bytes"] / 1024 <= high_kib
        ]

    def wait_s(self, *which):
        return (
            sum(row["wait_pct"] / 100 * len(row["ranks"]) for row in self.rows(*which))
            * self.job["elapsed_s"]
        )

    def summaries(self, finding_id):
        return [finding["summary"] for finding in self.report["findings"] if finding["id"] == finding_id]


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """The jobs start side by side, and take turns on the GPU."""
    pytest.importorskip("torch")
    folder = tmp_path_factory.mktemp("nccl")
    (folder / "lock").touch()
    with ThreadPoolExecutor(len(JOBS)) as pool:
        return dict(zip(JOBS, pool.map(lambda name: Run(folder / name, *JOBS[name]), JOBS), strict=True))


@pytest.mark.parametrize(
    ("job", "case", "function", "kib"),
    [
        ("two", "fixed", "AllReduce", 4),
        ("two", "all_to_all", "AlltoAll", 256),
        ("nonblocking", "rotating", "AllReduce", 8),
        ("four", "rotating", "AllReduce", 8),
        ("four", "groups", "AllReduce", 16),
        ("connecting", "batch_of_sends", "SendRecv", 512),
    ],
)
def test_waiting_is_as_planted(runs, job, case, function, kib):
    found_s, planted_s = runs[job].wait_s(function, kib, kib), runs[job].planted_s[case]
    print(job, case, found_s, planted_s)
    calls_in_a_step = 2 if case == "groups" else 1
    assert found_s == approx(planted_s, rel=SLICES * calls_in_a_step)


def test_ddps_buckets_hold_its_late_ranks_waiting(runs):
    """The backward passes of all four share the GPU, so some more waiting is real."""
    assert 0.9 < runs["four"].wait_s("AllReduce", 1024, 4095) / runs["four"].planted_s["ddp"] < 1.5


def test_each_sub_group_waits_for_its_own_members(runs):
    waits = {tuple(row["ranks"]): row["wait_pct"] for row in runs["four"].rows("AllReduce", 16, 16)}
    assert waits.pop((0, 1)) < min(waits.values()) / 10
    assert set(waits) == {(2, 3), (0, 2), (1, 3)}


def test_three_ranks_wait_in_recv_for_the_one_that_holds_the_message_up(runs):
    assert runs["four"].wait_s("Recv", 32, 32) == approx(3 * 20 * 0.1, rel=0.4)
    assert [row["ranks"] for row in runs["four"].rows("Send", 32, 32)] == [[0, 1, 2, 3]]


@pytest.mark.parametrize(
    ("job", "call"),
    [
        ("two", r"AllReduce \d+ of 2.1 MB"),
        ("nonblocking", r"AllReduce \d+ of 4.2 MB"),
        ("connecting", "Recv of 1.0 kB"),
    ],
    ids=["while a kernel loads", "behind a full queue", "while NCCL connects"],
)
def test_a_missing_rank_is_named(runs, job, call):
    pattern = rf"Rank 0 in {call} for .* s; rank 1 has not entered it"
    assert any(re.match(pattern, summary) for summary in runs[job].summaries("rank-stalled"))


def test_only_the_job_with_different_sizes_has_a_mismatch(runs):
    found = {
        name: summaries for name, run in runs.items() if (summaries := run.summaries("collective-mismatch"))
    }
    assert list(found) == ["two"]
    assert found["two"][0].endswith("rank 0 AllReduce of 8.2 kB, rank 1 AllReduce of 65.5 kB.")


def test_a_call_that_never_ends_counts_as_waiting(runs):
    """The job sleeps for 3 s in it, and was last seen up to a second before its end."""
    assert 1.8 < runs["two"].wait_s("AllReduce", 64, 64) < 3.3


def test_a_graphs_collectives_are_counted_and_its_waiting_is_unknown(runs):
    run = runs["graphs"]
    (row,) = run.rows("AllReduce", 128, 128)
    (once,) = run.rows("AllGather", 0, 1)  # DDP's check of its parameters
    assert row["calls_per_s"] / once["calls_per_s"] == approx(2 * 20, rel=0.01)
    assert (row["wait_pct"], run.job["imbalance_pct"]) == (None, None)
    assert any("--trace-kernels" in warning for warning in run.report["warnings"])


def test_tracing_kernels_gives_the_waiting_in_a_graph(runs):
    early, late = runs["traced"].job["ranks"]
    print(early, late, runs["traced"].planted_s)
    assert early["wait_s"] == approx(runs["traced"].planted_s["graph_and_calls"], rel=0.2)


def test_the_log_names_the_sockets_between_the_ranks(runs):
    assert runs["two"].job["transports"] == [
        {"rank": 0, "peer": 1, "via": "net"},
        {"rank": 1, "peer": 0, "via": "net"},
    ]


def test_a_job_that_aborts_a_communicator_and_simulates_a_call_is_measured_rightly(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "lock").touch()
    run = Run(tmp_path / "aborting", 2, ["aborted", "simulated", "fixed"])
    print(run.wait_s("AllReduce", 8192, 8192), run.wait_s("AllReduce", 4, 4), run.planted_s)
    assert run.wait_s("AllReduce", 8192, 8192) < 2.5
    assert not run.summaries("collective-mismatch")
    assert run.wait_s("AllReduce", 4, 4) == approx(run.planted_s["fixed"], rel=SLICES)
