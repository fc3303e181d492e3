"""`bench mpi` under a real launcher."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import NVTOP_PY
from tests.support.mpi_installs import OPEN_MPI_4

MPIEXEC = Path(sys.executable).with_name("mpiexec")
QUICK = ("--time", "0.001", "--max-size", "32")

pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs MPICH in the virtual environment")

# The real command on the real MPI, with one fault put between them.
FAULTY = """
import sys, time
from mpi4py import MPI
from nvtop_py.cli.main import main

class World(MPI.Intracomm):
    def Allreduce(self, out, back):
        super().Allreduce(out, back)
        if back[0].nbytes == 16 and self.rank == 1:
            back[0][-1] += 1

    def Bcast(self, message, root):
        time.sleep(0.15 * (message[0].nbytes == 8))
        super().Bcast(message, root)

MPI.COMM_WORLD = World(MPI.COMM_WORLD)
sys.exit(main(sys.argv[1:]))
"""


def bench(ranks, *words, program=NVTOP_PY, **variables):
    command = [MPIEXEC, "-n", str(ranks), *program, "bench", "mpi", *QUICK, *words]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)


def test_all_four_are_swept_and_checked_on_an_odd_number_of_ranks():
    done = bench(3, "--json")
    report = json.loads(done.stdout)
    assert {
        sweep["benchmark"]: [row["size_bytes"] for row in sweep["timings"]] for sweep in report["sweeps"]
    } == {
        "PingPong": [1, 2, 4, 8, 16, 32],
        "Bcast": [1, 2, 4, 8, 16, 32],
        "Allreduce": [4, 8, 16, 32],
        "Reduce_scatter": [16, 32],
    }
    rows = [row for sweep in report["sweeps"] for row in sweep["timings"]]
    assert all(0 < row["min_us"] <= row["mean_us"] <= row["max_us"] for row in rows)
    assert (done.returncode, report["wrong"]) == (0, [])
    assert "Allreduce, 4 steps .... done" in done.stderr


def test_the_text_says_where_the_pair_was_and_draws_the_curve():
    text = " ".join(bench(2, "pingpong").stdout.split())
    assert "PingPong (same node)" in text and "the network was not measured" in text
    assert "└┬" in text and "Python's own cost" in text and "placement-unknown" not in text
    assert "max µs mean rate" in text and "PingPong (same node): the fastest batch" in text


def test_both_kinds_of_pair_are_measured_when_there_are_both():
    # MPICH then deals the ranks out to two nodes, in turn, and sends between them through its network layer.
    report = json.loads(bench(3, "PingPong", "--json", MPIR_CVAR_NUM_CLIQUES="2", UCX_TLS="sm,self").stdout)
    assert [(pair["ranks"], pair["placement"]) for pair in report["pairs"]] == [
        ([0, 2], "same node"),
        ([0, 1], "different nodes"),
    ]
    assert [len(sweep["timings"]) for sweep in report["sweeps"]] == [6, 6]
    assert "crossed no cable" in report["notes"][0]


def test_one_wrong_number_on_one_rank_fails_the_run():
    done = bench(2, "Allreduce", program=[sys.executable, "-c", FAULTY])
    assert done.returncode == 1 and "in Allreduce at 16 bytes (1 in all)" in done.stderr
    assert "is correct" not in done.stdout
    assert "critical data-corrupt: Allreduce on 2 ranks received wrong data at 16 bytes." in done.stdout


def test_a_planted_delay_is_timed_and_found():
    report = json.loads(bench(2, "Bcast", "--json", program=[sys.executable, "-c", FAULTY]).stdout)
    assert 150_000 < report["sweeps"][0]["timings"][3]["mean_us"] < 250_000
    found = [finding["id"] for finding in report["findings"] if "at 8 bytes" in finding["evidence"]]
    assert found == ["latency-cliff", "latency-inversion"]


def test_without_a_launcher_it_says_how_to_start():
    done = subprocess.run([*NVTOP_PY, "bench", "mpi"], capture_output=True, text=True)
    assert done.returncode == 1 and "mpiexec -n 4 nvtop-py bench mpi" in done.stderr


def test_ranks_that_the_launcher_did_not_join_up_are_named_as_the_cause():
    environment = os.environ | {"SLURM_STEP_NUM_TASKS": "4"}
    done = subprocess.run([*NVTOP_PY, "bench", "mpi"], env=environment, capture_output=True, text=True)
    assert "each is alone in its job: mpi4py uses MPICH" in done.stderr


def test_it_runs_on_open_mpi_too():
    OPEN_MPI_4.require()
    environment = OPEN_MPI_4.environment(False) | {"MPI4PY_LIBMPI": "libmpi.so.40"}
    command = OPEN_MPI_4.command(2, *NVTOP_PY, "bench", "mpi", *QUICK, "--json")
    report = json.loads(subprocess.check_output(command, env=environment))
    assert (report["library"][:8], len(report["sweeps"]), report["wrong"]) == ("Open MPI", 4, [])
