"""Two NCCL ranks on one real GPU, without the NCCL probe. Rank 1 comes 40 ms late to each all-reduce."""

import sys

import pytest
from pytest import approx

from tests.support.gpu_jobs import PROGRAMS, running
from tests.support.processes import free_port

pytestmark = pytest.mark.gpu


def waiting(status):
    """Returns each rank's per cent of time in NCCL, and the straggler."""
    job = status.job_of("nccl")
    shares = [rank["mpi_pct"] for rank in sorted(job["ranks"], key=lambda rank: rank["rank"])]
    print(
        shares, job["straggler"], [(k["name"], k["rank"], k["time_pct"], k["calls"]) for k in status.kernels]
    )
    return shares, job["straggler"]


def is_stuck(status, seconds):
    return any(kernel["nccl"] and (kernel["running_s"] or 0) > seconds for kernel in status.kernels)


def test_nccl_kernels_name_the_late_rank_among_few_kernels_among_many_and_in_a_wait_of_30_s(tmp_path):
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
        (early_pct, late_pct), straggler = waiting(job.status(2))
        assert (early_pct > 80, late_pct < 20, straggler) == (True, True, 1)

        order(600, 0)
        (early_pct, late_pct), straggler = waiting(job.status(3))
        assert (early_pct > 45, late_pct < 20, straggler) == (True, True, 1)

        order(600, 36)
        status = job.status(when=lambda status: is_stuck(status, 30.5))
        assert waiting(status)[0] == approx([100, 0], abs=1)
        print(status.findings)
        assert "rank 1" in status.findings["rank-stalled"]["summary"]

        status = job.status(when=lambda status: not is_stuck(status, 0))
        assert max(kernel["longest_s"] or 0 for kernel in status.kernels) == approx(36, abs=0.2)
