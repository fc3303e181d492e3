"""Whatever runs bare runs the same under the probe: each program here runs both ways, and must agree."""

import os
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import pytest

from nvtop_py.collectors.probes import probe_path
from nvtop_py.collectors.ranks.probed_rank import SECOND_MPI
from nvtop_py.launch.environment import probe_environment
from tests.support.commands import NVTOP_PY
from tests.support.mpi_installs import INTEL_MPI, MPI_5_ABI, MPICH_4, MPICH_5, OPEN_MPI_4, OPEN_MPI_5
from tests.support.paths import PROGRAMS
from tests.support.rank_watch import counts, finished_jobs

SHARED = ("-shared", "-fPIC")
NO_MPI = replace(MPICH_5, name="no-mpi", c_compiler=("cc",), libraries=())
WITH_MUMPS = replace(NO_MPI, name="mumps", libraries=("-ldmumps_seq",))
# The MPIs leak, and ThreadSanitizer cannot see their own synchronisation.
QUIET = {"ASAN_OPTIONS": "detect_leaks=0", "LSAN_OPTIONS": "detect_leaks=0", "TSAN_OPTIONS": "report_bugs=0"}
# ThreadSanitizer crashes if they hook mmap.
NO_HOOKS = {"UCX_MEM_EVENTS": "no", "OMPI_MCA_memory": "^patcher"}


class Case(NamedTuple):
    words: str  # a command, in which {name} stands for a file of `Files`
    prints: str = ""  # a pattern for its output, so that two runs cannot agree by both going wrong
    allreduces: int | None = 1  # as counted by the probe; None if it must report no job
    succeeds: bool = True
    preload: str = ""


class Files:
    """Each is built when a case first names it."""

    def __init__(self, mpi):
        self.mpi = mpi

    def __getitem__(self, name):
        mpi, other = self.mpi, OPEN_MPI_5 if self.mpi is MPICH_5 else MPICH_5
        if name == "python":
            return f"{mpi.python} {PROGRAMS / 'beside_mpi4py.py'}"
        if name == "libasan":
            return subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
        if name == "mumps" and not Path("/usr/include/dmumps_c.h").exists():
            pytest.skip("needs MUMPS: apt-get install libmumps-seq-dev")
        builder, *recipe = {
            "awkward": (mpi, "mpi_awkward.c"),
            "asan": (mpi, "mpi_awkward.c", "-fsanitize=address,undefined", "-fno-sanitize=object-size"),
            "asan_own_defaults": (mpi, "mpi_awkward.c", "-fsanitize=address", "-DOWN_ASAN_DEFAULTS"),
            "lsan": (mpi, "mpi_awkward.c", "-fsanitize=leak"),
            "tsan": (mpi, "mpi_awkward.c", "-fsanitize=thread"),
            "gprof": (mpi, "mpi_awkward.c", "-pg"),
            "tool": (mpi, "mpi_stranger.c", "-DTOOL", *SHARED),
            "plugin": (mpi, "mpi_plugin.c", *SHARED),
            "other_plugin": (other, "mpi_plugin.c", *SHARED),
            "load": (NO_MPI, "load_libraries.c"),
            "stubs": (NO_MPI, "serial_stubs.c", "-O2", *SHARED),
            "hardened_stubs": (NO_MPI, "serial_stubs.c", "-fno-plt", "-Wl,-z,now,--hash-style=sysv", *SHARED),
            "mumps": (WITH_MUMPS, "mumps_solver.c", *SHARED),
        }[name]
        return builder.compile(*recipe)


CASES = {
    "signal handlers, errno and dlerror": Case("{awkward} state", "errno .*dlerror clear.*signal 31"),
    "death by a signal": Case("{awkward} signal", allreduces=0, succeeds=False),
    "invalid datatypes that return": Case("{awkward} invalid_types", "12 refused"),
    "invalid communicators with a handler": Case(
        "{awkward} invalid_comms", r"^(class \d+ on [\w ]+\n){2,3}sum"
    ),
    "invalid datatypes with a handler": Case("{awkward} invalid_types handler", "(class 3 on another.){12}"),
    "a fatal mistake": Case("{awkward} fatal_mistake", allreduces=0, succeeds=False),
    "an error handler that aborts": Case("{awkward} abort_in_handler", allreduces=0, succeeds=False),
    "AddressSanitizer": Case("{asan} plain", "sum 1"),
    "AddressSanitizer finds a bug": Case("{asan_own_defaults} overflow", allreduces=0, succeeds=False),
    "AddressSanitizer, preloaded": Case("{load} now {plugin}", "plugin 7", 2, preload="{libasan}"),
    "LeakSanitizer": Case("{lsan} plain", "sum 1"),
    "ThreadSanitizer": Case("{tsan} plain", "sum 1"),
    "gprof": Case("{gprof} plain", "sum 1"),
    "a preloaded PMPI tool": Case("{awkward} plain", "the tool saw Allreduce", preload="{tool}"),
    "preloaded stubs": Case("{load} now {stubs}", "MPI_Init present.*stubs 5", None, preload="{stubs}"),
    "stubs alone": Case("{load} now {stubs}", "MPI_Init absent.*stubs 5", None),
    "stubs, then mpi4py": Case("{python} {stubs} mpi4py", "(stubs 5.mpi4py 7.){2}", 2),
    "mpi4py, then stubs": Case("{python} mpi4py {stubs}", "(mpi4py 7.stubs 5.){2}", 2),
    "MUMPS, then mpi4py": Case("{python} {mumps} mpi4py", "(mumps 5.mpi4py 7.){2}", 2),
    "mpi4py, then MUMPS": Case("{python} mpi4py {mumps}", "(mpi4py 7.mumps 5.){2}", 2),
    "lazy binding": Case("{load} lazy {stubs} lazy {plugin} lazy {mumps}", "stubs 5.plugin 7.*mumps 5", 2),
    "a read-only table": Case("{load} now {plugin} now {hardened_stubs}", "plugin 7.*stubs 5", 2),
    "global stubs after the MPI": Case("{load} now {plugin} global {stubs}", "stubs 5.plugin 7", 2),
    "deep stubs after a global MPI": Case("{load} global {plugin} lazy,deep {stubs}", "stubs 5.plugin 7", 2),
    "stubs that are unloaded": Case("{load} unload {stubs} now {plugin} now {stubs}", "stubs 5.plugin 7", 2),
    "two MPIs": Case("{load} now {plugin} lazy {other_plugin}", "(plugin 7, Send_c [a-z]+.){4}", 2),
}


def outcome(words, environment, folder):
    done = subprocess.run(words, env=environment, cwd=folder, capture_output=True, text=True, timeout=100)
    # Errors name pids, addresses and the frames of the stack, so only their first lines can be compared.
    first_error = re.sub(r"0x[0-9a-f]+|\d+", "N", done.stderr.lstrip("=\n").partition("\n")[0])
    return done.returncode, done.stdout, first_error


@pytest.mark.parametrize("mpi", [MPICH_5, OPEN_MPI_5], ids=str)
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_program_does_the_same_bare_and_probed(case, mpi, tmp_path):
    files = Files(mpi)
    words = case.words.format_map(files).split()
    environment = mpi.environment(LD_PRELOAD=case.preload.format_map(files), **QUIET, **NO_HOOKS)
    bare = status, output, _ = outcome(words, environment, tmp_path)
    assert (status == 0) == case.succeeds and re.search(case.prints, output, re.DOTALL), bare
    assert outcome(words, probe_environment(environment, cuda=False), tmp_path) == bare
    jobs = finished_jobs()
    assert [counts(job).get("Allreduce", (0, 0))[0] for job in jobs] == (
        [] if case.allreduces is None else [case.allreduces]
    )
    for job in jobs:
        assert job.members.infos[0].note == (SECOND_MPI if "other_plugin" in case.words else None)


@pytest.mark.parametrize("mpi", [MPICH_4, OPEN_MPI_4, INTEL_MPI, MPI_5_ABI], ids=str)
@pytest.mark.parametrize("case", ["invalid_types", "invalid_types handler", "invalid_comms"])
def test_the_other_mpis_report_invalid_handles_as_they_do_bare(case, mpi):
    program = (1, mpi.compile("mpi_awkward.c"), *case.split())
    assert mpi.run(*program) == mpi.run(*program, probed=False)


def test_an_mpi_behind_one_that_is_never_started_runs_unmeasured(tmp_path):
    files = Files(MPICH_5)
    words = "{load} unused {other_plugin} now {plugin}".format_map(files).split()
    bare = outcome(words, MPICH_5.environment(), tmp_path)
    assert "plugin 7" in bare[1]
    assert outcome(words, MPICH_5.environment(probed=True), tmp_path) == bare
    assert finished_jobs() == []


@pytest.mark.parametrize("verb", [["run", "--no-ui"], ["wrap"]], ids=str)
def test_a_sanitized_job_starts_and_keeps_the_users_options(verb):
    command = [*NVTOP_PY, *verb, "--", *MPICH_5.command(1, Files(MPICH_5)["asan_own_defaults"], "overflow")]
    done = subprocess.run(command, env=os.environ | {"ASAN_OPTIONS": "exitcode=44"}, capture_output=True)
    assert b"heap-buffer-overflow" in done.stderr
    assert done.returncode == 44
    assert "Init_thread" in counts(finished_jobs()[0])


def test_a_sanitized_job_starts_though_its_script_sets_the_options_anew():
    assert MPICH_5.run(1, Files(MPICH_5)["asan"], "plain", ASAN_OPTIONS="detect_leaks=0") == "sum 1\n"


def test_mpi4py_works_with_open_mpi_even_if_something_else_has_taken_the_loaders_hook(tmp_path):
    """It then sees our large-count functions, which Open MPI lacks."""
    source = b"void __gmon_start__(void) {}"
    subprocess.run(["cc", *SHARED, "-xc", "-", "-o", tmp_path / "hook.so"], input=source, check=True)
    program = (2, OPEN_MPI_5.python, PROGRAMS / "mpi_from_python.py")
    answers = OPEN_MPI_5.run(*program, LD_PRELOAD=f"{tmp_path / 'hook.so'}:{probe_path('mpi')}")
    assert answers == OPEN_MPI_5.run(*program, probed=False)
    assert counts(finished_jobs()[0])["Ialltoallv"] == (6, 72)
