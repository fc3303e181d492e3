"""Two NCCL ranks on one real GPU, without the NCCL probe. Rank 1 comes 40 ms late to each all-reduce."""

import sys

import pytest
from pytest import approx

from tests.support.gpu_jobs import PROGRAMS, running
from tests.support.processes import free_port

pytestmark = pytest.mark.gpu


def waiting(status):
    """Each rank's per cent of time in NCCL, and whether that is an estimate."""
    job = status.job_of("nccl")
    shares = [rank["mpi_pct"] for rank in sorted(job["ranks"], key=lambda rank: rank["rank"])]
    print(
        shares, job["straggler"], [(k["name"], k["rank"], k["time_pct"], k["calls"]) for k in status.kernels]
    )
    return shares, job["straggler"], any(kernel["sampled"] for kernel in status.kernels)


def long_waiters(status):
    ranks = status.job_of("nccl")["ranks"]
    print(ranks)
    return [rank["rank"] for rank in ranks if (rank["call_s"] or 0) > 2]


def is_stuck(status, seconds):
    return any(kernel["nccl"] and (kernel["running_s"] or 0) > seconds for kernel in status.kernels)


def takes_steps_unsampled(status):
    """During an absence nothing is sampled either, but the ranks have not yet read their new orders."""
    takes_steps = any(kernel["nccl"] and kernel["calls"] > 2 for kernel in status.kernels)
    return takes_steps and not any(kernel["sampled"] for kernel in status.kernels)


def test_nccl_kernels_name_the_late_rank_traced_sampled_and_in_a_wait_of_30_s(tmp_path):
    pytest.importorskip("torch")
    orders = tmp_path / "orders"

    def order(launches, absence_s):
        (tmp_path / "new").write_text(f"{launches} {absence_s}")
        (tmp_path / "new").replace(orders)

    order(5, 0)
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        f"--master-port={free_port()}",
    ]
    with running(*torchrun, PROGRAMS / "nccl_ranks.py", orders, flags=["--no-nccl-probe"]) as job:
        job.status(
            when=lambda status: sum(kernel["nccl"] and kernel["calls"] > 10 for kernel in status.kernels) == 2
        )
        (early_pct, late_pct), straggler, sampled = waiting(job.status(2))
        assert (early_pct > 80, late_pct < 20, straggler, sampled) == (True, True, 1, False)

        order(600, 0)
        job.status(when=lambda status: any(kernel["sampled"] for kernel in status.kernels))
        (early_pct, late_pct), straggler, sampled = waiting(job.status(5))
        assert (early_pct > 45, late_pct < 20, straggler, sampled) == (True, True, 1, True)

        order(600, 10)  # most likely launched between two windows, and then presumed from the busy GPU
        job.status(when=lambda status: long_waiters(status) == [0], timeout_s=9)

        order(5, 0)
        job.status(when=takes_steps_unsampled)
        order(5, 36)
        status = job.status(when=lambda status: is_stuck(status, 30.5))
        assert waiting(status)[0] == approx([100, 0], abs=1)
        print(status.findings)
        assert "rank 1" in status.findings["rank-stalled"]["summary"]

        status = job.status(when=lambda status: not is_stuck(status, 0))
        assert max(kernel["longest_s"] or 0 for kernel in status.kernels) == approx(36, abs=0.2)
