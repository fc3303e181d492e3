"""Real launchers: recognising their ranks, and having them carry the probes to other nodes."""

import os
import shlex
import subprocess
import sys

import pytest

from nvtop_py.collectors.probes import probe_path
from nvtop_py.launch.environment import probe_environment
from nvtop_py.launch.launchers import export_to_ranks
from tests.support.commands import NVTOP_PY, nvtop_py, report
from tests.support.mpi_installs import EVERY_MPI, MPI_5_ABI, MPICH_5, OPEN_MPI_4, OPEN_MPI_5, WITH_MPI4PY
from tests.support.namespace_lab import SHARED, Lab
from tests.support.paths import VENV
from tests.support.process_watch import ProcessWatch

SHOW = ["sh", "-c", "echo $(hostname) $LD_PRELOAD ${NVTOP_PY_RUN:+marked} $MINE"]
# Another node is told of no collector here: only what reaches its ranks is under test.
RUN = [*NVTOP_PY, "run", "-H", "localhost", "--"]


@pytest.mark.parametrize("mpi", [mpi for mpi in EVERY_MPI if mpi is not MPI_5_ABI], ids=str)
def test_two_launches_without_a_probe_are_two_jobs_and_their_shells_are_no_ranks(mpi):
    with ProcessWatch() as watch:
        for seconds in (300, 301):
            watch.start(mpi.command(2, "sh", "-c", f"sleep {seconds}; true"), mpi.settings)
        ranks = watch.until(lambda seen: [process.command[0] for process in seen] == ["sleep"] * 4)
    assert sorted((p.command[1], p.rank, p.size, p.job_certain) for p in ranks) == [
        (seconds, rank, 2, True) for seconds in ("300", "301") for rank in (0, 1)
    ]
    assert len({p.job for p in ranks}) == len({(p.job, p.command) for p in ranks}) == 2


@pytest.mark.parametrize("mpi", WITH_MPI4PY, ids=str)
def test_the_rank_is_the_process_with_mpi_not_the_script_above_it_or_the_child_below(mpi):
    rank = "import mpi4py; mpi4py.rc(initialize=False); from mpi4py import MPI"
    rank += "; import os; os.system('echo; sleep 300')"
    script = "import subprocess, sys; subprocess.run([sys.executable, '-c', *sys.argv[1:]])"
    with ProcessWatch() as watch:
        command = mpi.command(1, mpi.python, "-c", script, rank)
        watch.start(command, mpi.settings, stdout=subprocess.PIPE).stdout.readline()
        assert [(p.command[2], p.rank, "mpi" in p.libraries) for p in watch.look()] == [(rank, 0, True)]


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    with Lab(tmp_path_factory.mktemp("lab")) as lab:
        yield lab


def seen_on_node2(lab, *command, variables=()):
    done = lab.run("login", "env", "MINE=mine", *variables, *RUN, *map(str, command))
    assert done.returncode == 0, done.stderr
    return {line.removeprefix("node2 ") for line in done.stdout.splitlines()}


def expected(preloaded="", mine="mine"):
    return {f"{preloaded}{probe_path('mpi')}:{probe_path('cuda')} marked {mine}".strip()}


@pytest.mark.parametrize("mpi", [OPEN_MPI_4, OPEN_MPI_5], ids=str)
@pytest.mark.parametrize(
    ("flags", "variables", "preloaded"),
    [
        (["-x", "MINE", "-x", "LD_PRELOAD=libm.so.6"], [], "libm.so.6:"),
        ([], ["OMPI_MCA_mca_base_env_list=MINE"], ""),
        (["-x", "MINE", "-n", "1", *SHOW, ":", "-x", "MINE", "--host", "node2:2"], [], ""),
    ],
    ids=["x", "list", "two-programs"],
)
def test_open_mpi_carries_the_probes_to_another_node(lab, mpi, flags, variables, preloaded):
    mpi.require()
    variables = [*variables, *(f"{name}={value}" for name, value in mpi.settings.items())]
    command = [*mpi.launcher, "--host", "node2:2", *flags, "-n", "1", *SHOW]
    assert seen_on_node2(lab, *command, variables=variables) == expected(preloaded)


@pytest.mark.parametrize(
    ("flags", "seen"),
    [("", {}), ("-genvnone", {"mine": ""}), ("-genv LD_PRELOAD libm.so.6", {"preloaded": "libm.so.6:"})],
)
def test_hydra_carries_the_probes_to_another_node(lab, flags, seen):
    hosts = ["-launcher-exec", f"{SHARED}/inside/ssh", "-hosts", "node2", *flags.split()]
    assert seen_on_node2(lab, *MPICH_5.launcher, *hosts, "-n", "1", "/bin/sh", *SHOW[1:]) == expected(**seen)


def test_slurm_carries_the_probes_to_another_node_whatever_is_exported(lab):
    lab.start_slurm()
    for flags, variables, mine in (
        ([], [], "mine"),
        (["--export=NONE"], [], ""),
        (["--export", "MINE"], [], "mine"),
        ([], ["SLURM_EXPORT_ENV=NONE"], ""),
    ):
        command = ["srun", "-w", "node2", "--mem=10", *flags, "/bin/sh", *SHOW[1:]]
        assert seen_on_node2(lab, *command, variables=variables) == expected(mine=mine)


@pytest.mark.parametrize(
    "line",
    [
        "echo mpirun -n 2",
        "python mpirun.py",
        "srun -n 2 ./app --export=csv",
        "srun --export=ALL,A=1 app",
        "srun --overlap ./app --export=csv",
        "srun -lu app --export=csv",
    ],
)
def test_a_command_that_needs_nothing_stays_as_it_is(line, tmp_path):
    (tmp_path / "srun").symlink_to("/bin/true")
    environment = probe_environment({"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    assert export_to_ranks(shlex.split(line), environment, ["LD_PRELOAD"], probe_environment) == (
        line.split(),
        environment,
    )


def test_a_job_whose_host_file_has_this_machines_address_is_measured_without_ssh(tmp_path):
    (tmp_path / "hosts").write_text("127.0.0.1:2\n")
    job = [VENV / "bin/mpiexec", "-f", "hosts", "-n", 2, sys.executable, "-c", "from mpi4py import MPI"]
    nvtop_py("run", "--record", "r", "--", *job, cwd=tmp_path)
    assert [(job["source"], len(job["ranks"])) for job in report(tmp_path / "r")["jobs"]] == [("probe", 2)]


def test_an_unclear_line_in_the_launchers_host_file_is_named_and_the_job_still_runs(tmp_path):
    (tmp_path / "hosts").write_text("n1 ib bigmem\n")
    (tmp_path / "mpirun").symlink_to("/bin/echo")
    result = nvtop_py("run", "--", "./mpirun", "--hostfile", "hosts", cwd=tmp_path)
    assert result.stdout == "--hostfile hosts\n"
    assert "watching this node only: hosts, line 1: cannot tell" in result.stderr


@pytest.mark.parametrize("flags", ["-p test", "--partition test -l", "--task-prolog /bin/true"])
def test_an_option_whose_value_is_also_a_program_does_not_end_sruns_options(flags, tmp_path):
    (tmp_path / "srun").symlink_to("/bin/true")
    environment = probe_environment({"PATH": f"{tmp_path}:{os.environ['PATH']}"})
    command = ["srun", *flags.split(), "--export=NONE", "./app"]
    words, _ = export_to_ranks(command, environment, ["LD_PRELOAD"], probe_environment)
    assert "LD_PRELOAD" in words[-2]
