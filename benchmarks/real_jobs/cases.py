"""The cases: real programs, each healthy or with one everyday problem. The answers are model-labelled.

Where loops nest, the step is the innermost that the program counts as its own: an iteration of the SCF and
not the step of dynamics around it, but a time step and not the iterations of its linear solver.
"""

import re
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks.real_jobs import other_simulations as others
from benchmarks.real_jobs import simulations
from benchmarks.real_jobs.simulations import Program, cp2k, espresso, gpaw, gromacs, lammps, nwchem, openfoam

PROGRAMS = Path(__file__).parent / "programs"


class Answer(NamedTuple):
    """What should be told of a job. A healthy one has no finding, and must get no warning."""

    loss: str | None = None  # the largest part of the budget beside `work`, if that is the problem
    finding: str | None = None  # None where the cause alone counts
    cause: str | None = None
    function: str | None = None  # a part of its name
    rank: int | None = None


class Case(NamedTuple):
    name: str
    program: Callable[[Path, float], Program]
    seconds: float
    answer: Answer = Answer()
    gpu: bool = False
    neighbour_from_s: float | None = None  # when another program starts to compute on the last core
    phases: bool = False  # it has no one step


def _printed_work_pct(output):
    found = re.search(r"^work_pct (\S+)", output, re.MULTILINE)
    return found and float(found[1])


def python(script, *words, launcher=(sys.executable,), **settings):
    def program(folder, seconds):
        command = (*launcher, str(PROGRAMS / script), *words, f"{time.time() + seconds - 3:.0f}")
        return Program(command, r"^step\b", settings, _printed_work_pct)

    return program


TORCHRUN = (sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2")
MPICH = (str(Path(sys.executable).with_name("mpiexec")), "-n", "2", "-bind-to", "core")
OVER_TCP = (*simulations.OPEN_MPI, "--mca", "btl", "self,tcp", "--mca", "btl_tcp_if_include", "lo")
DEBIAN_PYTHON = (*simulations.OPEN_MPI, "/usr/bin/python3")
PETSC4PY = "/usr/lib/petscdir/petsc3.18/x86_64-linux-gnu-real/lib/python3/dist-packages"
heat = partial(
    python, "heat.py", launcher=(*simulations.OPEN_MPI, "-x", f"PYTHONPATH={PETSC4PY}", "/usr/bin/python3")
)

UNEVEN = Answer("waiting", "rank-imbalance", "more-work", rank=0)
CROWDED = Answer("queued", None, "cpu-contention")
TOO_MANY_THREADS = Answer("queued", "cores-oversubscribed")
NEIGHBOUR_CAME = Answer(None, "job-slowed", "cpu-contention")
LEAKS = Answer(None, "memory-growing")

TUNING = (
    Case("lammps", lammps, 25),
    Case("lammps-new-solver", partial(lammps, then=simulations.LAMMPS_CHARGES), 45, phases=True),
    Case("lammps-part-empty", partial(lammps, filled=0.65), 25, UNEVEN._replace(function="PairLJCut")),
    Case(
        "lammps-tiny",
        partial(lammps, cells=3, launcher=OVER_TCP),
        20,
        Answer("communication", "mpi-bound"),
    ),
    Case("lammps-crowded", lammps, 25, CROWDED, neighbour_from_s=0),
    Case(
        "lammps-adds-analysis",
        partial(lammps, then=simulations.LAMMPS_ANALYSIS),
        49,
        Answer(None, "job-slowed", function="ComputeCentroAtom"),
    ),
    Case("lammps-other-launcher", partial(lammps, launcher=MPICH), 14, Answer(None, "launcher-mismatch")),
    Case("gromacs", gromacs, 25),
    Case("gromacs-threads", partial(gromacs, threads=4), 25, TOO_MANY_THREADS),
    Case("gromacs-neighbour-comes", gromacs, 48, NEIGHBOUR_CAME, neighbour_from_s=22),
    Case("cp2k", cp2k, 35),
    Case("cp2k-threads", partial(cp2k, threads=4), 25, TOO_MANY_THREADS),
    Case("espresso", espresso, 35),
    Case("espresso-odd-pools", partial(espresso, points=3, pools=2), 28, UNEVEN),
    Case("nwchem", nwchem, 35),
    Case("gpaw", gpaw, 35),
    Case("gpaw-crowded", gpaw, 25, CROWDED, neighbour_from_s=0),
    Case("openfoam", openfoam, 30),
    Case("openfoam-uneven", partial(openfoam, first_share=0.8), 25, UNEVEN),
    Case("openfoam-neighbour-comes", openfoam, 48, NEIGHBOUR_CAME, neighbour_from_s=22),
    Case("ddp-phases", python("train.py", "phases", launcher=TORCHRUN), 50, phases=True),
    Case(
        "ddp-rank-slows",
        python("train.py", "slows", launcher=TORCHRUN),
        58,
        Answer(None, "job-slowed", function="augment", rank=1),
    ),
    Case("lightning-leaks", python("fit.py", launcher=TORCHRUN), 50, LEAKS),
    Case(
        "jax-slows",
        python("with_jax.py", "slows", launcher=(*MPICH, sys.executable)),
        52,
        Answer(None, "job-slowed", function="find_best"),
    ),
    Case(
        "gpu-llama-slows",
        python("train.py", "slows"),
        60,
        Answer(None, "job-slowed", function="augment"),
        True,
    ),
    Case("gpu-llama-fp32", python("train.py", "fp32"), 42, Answer(None, "tensor-cores-unused"), True),
    Case(
        "gpu-llama-host-copies",
        python("train.py", "host-copies"),
        42,
        Answer("host", "gpu-starved", "synchronizing", "log_gradients"),
        True,
    ),
    Case(
        "gpu-generate",
        python("train.py", "generate"),
        42,
        Answer("host", "gpu-starved", "launch-bound"),
        True,
    ),
    Case(
        "gpu-resnet-loader",
        python("train.py", "loader"),
        42,
        Answer("input", "gpu-starved", "data-loader"),
        True,
    ),
    Case("gpu-llama-leaks", python("train.py", "leaks"), 42, LEAKS, True),
    Case(
        "gpu-fsdp-sockets",
        python("train.py", "fsdp", launcher=TORCHRUN, NCCL_SOCKET_IFNAME="lo"),
        42,
        Answer("communication", "communication-bound"),
        True,
    ),
    Case("gpu-llama-phases", python("train.py", "phases"), 28, gpu=True, phases=True),
    Case("gpu-jax-demand-falls", python("with_jax.py", "serves"), 26, gpu=True, phases=True),
    Case("abinit", simulations.abinit, 35),
    Case("elk", simulations.elk, 30),
    Case("hpcc", simulations.hpcc, 30, phases=True),
    Case("lammps-copper", simulations.lammps_copper, 25),
    Case("gromacs-coupled", partial(gromacs, run=simulations.GROMACS_COUPLED), 25),
    Case("meep", python("waveguide.py", "steady", launcher=DEBIAN_PYTHON), 25),
    Case(
        "meep-slows",
        python("waveguide.py", "slows", launcher=DEBIAN_PYTHON),
        58,
        Answer(None, "job-slowed", function="trace_line"),
    ),
    Case("meep-leaks", python("waveguide.py", "leaks", launcher=DEBIAN_PYTHON), 35, LEAKS),
    Case("petsc", heat("steady"), 25),
    Case("petsc-leaks", heat("leaks"), 35, LEAKS),
    Case("petsc-neighbour-comes", heat("steady"), 55, NEIGHBOUR_CAME, neighbour_from_s=22),
    Case(
        "pictures-rank-slows",
        python("pictures.py", "slows", launcher=TORCHRUN),
        60,
        Answer(None, "job-slowed", function="check_batch", rank=0),
    ),
)
# No rule is tuned on these, so that their score says how the rules do on jobs that they have not met.
SET_ASIDE = (
    Case("liggghts", others.liggghts, 25),
    Case("lammps-minimum", others.lammps_minimum, 25),
    Case("mrbayes", others.mrbayes, 25),
    Case("freefem", others.freefem, 25),
    Case("gerris", others.gerris, 25),
    Case("fenics", python("diffusion.py", launcher=DEBIAN_PYTHON), 30),
    Case("car-parrinello", others.car_parrinello, 25),
    Case("cp2k-classical", others.cp2k_classical, 25),
    Case("openfoam-multigrid", others.openfoam_multigrid, 25),
    Case("gpaw-dynamics", others.gpaw_dynamics, 35),
    Case("gerris-crowded", others.gerris, 25, CROWDED, neighbour_from_s=0),
    Case("freefem-neighbour-comes", others.freefem, 50, NEIGHBOUR_CAME, neighbour_from_s=22),
)
CASES = TUNING + SET_ASIDE
BY_NAME = {case.name: case for case in CASES}
