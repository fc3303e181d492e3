"""Alerts tell the truth up to a job's last moment, and about nothing that our own standstill made."""

import json
import shlex
import signal
import subprocess
import sys
import time

import pytest

from tests.support.commands import NVTOP_PY, nvtop_py, report
from tests.support.mpi_installs import MPICH_5
from tests.support.processes import eventually
from tests.support.standin_driver import StandIn


def told(path):
    eventually(lambda: path.exists() and path.read_text().endswith("\n"))
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_gpu_that_is_lost_just_before_the_job_fails_is_told_and_reported(tmp_path):
    driver, file = StandIn(tmp_path, "a100x4"), tmp_path / "run.zst"
    job = [sys.executable, "-c", "print(flush=True); input(); exit(1)"]
    hook = f"cat >> {shlex.quote(str(tmp_path / 'told'))}"
    # With this interval, only the last sample can show it.
    words = [*NVTOP_PY, "run", "--interval", "30", "--record", file, "--on-finding", hook, "--", *job]
    with subprocess.Popen(words, stdin=-1, stdout=-1, stderr=-1, text=True, env=driver.environment) as run:
        run.stdout.readline()
        time.sleep(0.5)  # past the early second sample
        with driver.changing() as machine:
            machine.gpus[2].status = 15  # NVML_ERROR_GPU_IS_LOST
        errors = run.communicate("\n", timeout=100)[1]
    assert "critical gpu-lost started" in errors and "gpu-lost ended" not in errors
    assert [(each["event"], each["id"], each["gpus"]) for each in told(tmp_path / "told")] == [
        ("start", "gpu-lost", [2])
    ]
    assert [finding["id"] for finding in report(file)["findings"]] == ["gpu-lost"]


@pytest.mark.parametrize("how", ["kill", "exit", "abort"])
def test_the_death_of_a_rank_is_told_though_the_job_is_gone_at_once(tmp_path, how):
    job = MPICH_5.command(2, MPICH_5.compile("mpi_death.c"), how)
    script = f"(sleep 3; touch go) & exec {shlex.join(map(str, job))}"
    words = [*NVTOP_PY, "run", "--on-finding", "cat >> told", "--", "sh", "-c", script]
    done = subprocess.run(words, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert done.stderr.count(" rank-died ") == 1, done.stderr
    (death,) = (each for each in told(tmp_path / "told") if each["id"] == "rank-died")
    assert (death["event"], death["severity"], death["ranks"]) == ("start", "critical", [1])


def test_a_job_that_ends_well_has_no_death():
    job = MPICH_5.command(2, sys.executable, "-c", "import time; from mpi4py import MPI; time.sleep(2)")
    assert "rank-died" not in nvtop_py("run", "--", *job).stderr


def test_record_blames_no_node_for_having_been_stopped_itself(tmp_path):
    """The limits of silence are a tenth of the real ones, so this is a stop of 40 s."""
    program = (
        "import sys, nvtop_py.core.store as store, nvtop_py.transport.live as live\n"
        "store.UNREACHABLE_AFTER_S, live.GIVE_UP_AFTER_S = 1.5, 3\n"
        "import nvtop_py.session.watch, nvtop_py.cli.main as cli; sys.exit(cli.main(sys.argv[1:]))"
    )
    file = tmp_path / "file"
    with subprocess.Popen([sys.executable, "-c", program, "record", file], stderr=-1, text=True) as record:
        eventually(lambda: file.exists() and file.stat().st_size > 0)
        time.sleep(1.5)
        record.send_signal(signal.SIGSTOP)
        time.sleep(4.5)
        record.send_signal(signal.SIGCONT)
        time.sleep(1.5)
        record.terminate()
        errors = record.communicate(timeout=60)[1]
    assert errors.startswith("nvtop-py: recorded") and errors.count("\n") == 1, errors
