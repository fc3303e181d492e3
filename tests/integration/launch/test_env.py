"""`nvtop-py env` in real shells, and in batch scripts under a real Slurm."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nvtop_py.collectors.probes import probe_file
from tests.support.commands import NVTOP_PY, nvtop_py, status_json
from tests.support.namespace_lab import LATE_LAST_RANK, NODES, SHARED, Lab
from tests.support.processes import eventually

OURS = shlex.join(NVTOP_PY)
ON, OFF = f'eval "$({OURS} env)"', f'eval "$({OURS} env --unset)"'
PRINT = shlex.join([sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"])
OTHER_TOOLS = {
    "LD_PRELOAD": "libm.so.6",
    "ASAN_OPTIONS": "log_path='/tmp/a b' $(exit 1)",
    "CUDA_INJECTION64_PATH": "/opt/nsys.so",
    "NCCL_PROFILER_PLUGIN": "inspector",
}


def environments(*lines, shell="sh", **variables):
    """The environment that a program gets after each line."""
    script = "".join(f"{line}\n{PRINT}\n" for line in lines)
    done = subprocess.run(
        [shell, "-ec", f"{script}exit"], env=os.environ | variables, capture_output=True, check=True
    )
    return [json.loads(line) for line in done.stdout.splitlines()]


@pytest.mark.parametrize("shell", ["sh", "bash"])
@pytest.mark.parametrize("variables", [{}, OTHER_TOOLS], ids=["alone", "beside other tools"])
def test_it_sets_what_wrap_sets_and_unset_leaves_all_as_it_was(shell, variables):
    before, once, twice, after = environments(":", ON, ON, OFF, shell=shell, **variables)
    wrapped = json.loads(nvtop_py("wrap", "--", *shlex.split(PRINT), env=before).stdout)
    assert probe_file("mpi") in once["LD_PRELOAD"].split(":")
    assert once == twice == wrapped
    assert after == before


def test_a_second_use_can_leave_a_probe_out():
    _, without = environments(ON, f'eval "$({OURS} env --no-nccl-probe --no-cuda-probe)"')
    assert (without["LD_PRELOAD"], without.get("NCCL_PROFILER_PLUGIN")) == (probe_file("mpi"), None)


def test_its_output_is_complete_even_where_the_probes_are_on_so_that_a_module_can_keep_it():
    (probed,) = environments(ON)
    assert nvtop_py("env", env=probed).stdout == nvtop_py("env").stdout


def test_leaving_out_every_probe_is_refused():
    done = nvtop_py("env", "--no-mpi-probe", "--no-cuda-probe", "--no-nccl-probe", status=1)
    assert (done.stdout, "no probe" in done.stderr) == ("", True)


def test_programs_without_mpi_leave_no_file_and_each_job_removes_the_files_of_old_ones():
    folder = Path(os.environ["NVTOP_PY_PROBE_DIR"])
    environments(ON, "ls >/dev/null; sh -c true")
    assert not list(folder.glob("*"))
    job = shlex.join([sys.executable, "-c", "from mpi4py import MPI"])
    for _ in range(3):
        environments(f"{ON}; {job}")
        (path,) = folder.glob("*")
        os.utime(path, (0, 0))  # its minute has passed


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("slurm")) as lab:
        lab.start_slurm()
        yield lab


@pytest.mark.parametrize("export", ["ALL", "NONE"])
def test_a_batch_job_can_be_looked_into_later_on_all_of_its_nodes(lab, monkeypatch, export):
    lab.reach_from_this_process(monkeypatch)
    unprobed = f"{OFF}; srun /bin/sh -c 'echo \"[$LD_PRELOAD]\"'"
    script = f"{ON}; {unprobed}; {ON}; srun --mpi=pmi2 {shlex.join(LATE_LAST_RANK)} 300"
    flags = ["--nodes=2", "--ntasks=2", "--mem=1000", f"--output={SHARED}/%j.out", f"--export={export}"]
    job_id = lab.run("login", "sbatch", "--parsable", *flags, "--wrap", script, check=True).stdout.strip()
    output = lab.folder / f"{job_id}.out"

    def measured_job():
        jobs = status_json("--job", job_id)["jobs"]
        return next((job for job in jobs if job["source"] == "probe" and job["straggler"] is not None), None)

    try:
        eventually(lambda: output.exists() and output.read_text().count("]") == 2)
        job = eventually(measured_job)
    finally:
        lab.run("login", "scancel", job_id)
        eventually(lambda: not lab.run("login", "squeue", "--noheader").stdout)
    assert ([rank["host"] for rank in job["ranks"]], job["straggler"]) == (list(NODES), 1)
    assert output.read_text().startswith("[]\n[]\n")
