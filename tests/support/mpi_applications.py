"""Real MPI programs from Debian and Intel, with small inputs. Each run gives its results and its own time."""

import re
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.mpi_installs import INTEL_MPI, INTEL_VENV, OPEN_MPI_4
from tests.support.requirements import require_programs

# Debian's hpcc, LAMMPS and GROMACS are built against its Open MPI.
DEBIAN = OPEN_MPI_4

LENNARD_JONES = """
units lj
lattice fcc 0.8442
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
create_atoms 1 box
mass 1 1.0
velocity all create 1.44 4711 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix 1 all nve
thermo 50
run {steps}
write_dump all atom final.dump modify sort id
"""

WATER_TOPOLOGY = """
#include "oplsaa.ff/forcefield.itp"
#include "oplsaa.ff/spce.itp"
[ system ]
water
[ molecules ]
"""
WATER_RUN = """
nsteps = {steps}
dt = 0.002
coulombtype = PME
rcoulomb = 0.9
rvdw = 0.9
gen-vel = yes
gen-seed = 7
ld-seed = 7
"""

# hpcc reads a value from the start of each line, by position. In order, after two lines of titles: output,
# then each a count and its values: sizes, block sizes, (mapping), grids, (threshold), and HPL's algorithms.
HPCC_INPUT = "-,-,HPL.out,8,1,{order},1,64,0,1,1,2,16.0,1,2,1,4,1,2,1,1,1,1,1,1,2,64,0,0,1,8,-,0,1,0,40"


class Run(NamedTuple):
    results: object
    seconds: float | None = None


def lammps(folder: Path, cells=8, steps=100, **how):
    require_programs("lmp")
    (folder / "in.lj").write_text(LENNARD_JONES.format(cells=cells, steps=steps))
    output = DEBIAN.run(2, "lmp", "-in", "in.lj", cwd=folder, OMP_NUM_THREADS=1, **how)
    return Run((folder / "final.dump").read_text(), float(re.search(r"Loop time of (\S+)", output)[1]))


def gromacs(folder: Path, box_nm=2.5, steps=50, **how):
    require_programs("gmx", "gmx_mpi")
    if not (folder / "topol.tpr").exists():
        (folder / "topol.top").write_text(WATER_TOPOLOGY)
        (folder / "grompp.mdp").write_text(WATER_RUN.format(steps=steps))
        for step in (f"solvate -cs spc216.gro -box {box_nm} -o conf.gro -p topol.top", "grompp"):
            subprocess.run(["gmx", *step.split()], cwd=folder, check=True, capture_output=True)
    options = ("-ntomp", "1", "-reprod", "-dlb", "no", "-notunepme", "-nobackup")
    DEBIAN.run(2, "gmx_mpi", "mdrun", *options, cwd=folder, **how)
    return Run(((folder / "confout.gro").read_bytes(), (folder / "ener.edr").read_bytes()))


def hpcc(folder: Path, order=200, **how):
    require_programs("hpcc")
    (folder / "hpccinf.txt").write_text(HPCC_INPUT.format(order=order).replace(",", "\n") + "\n")
    (folder / "hpccoutf.txt").unlink(missing_ok=True)
    DEBIAN.run(2, "hpcc", cwd=folder, OMP_NUM_THREADS=1, **how)
    figures = dict(re.findall(r"^(\w+)=(\S+)$", (folder / "hpccoutf.txt").read_text(), re.MULTILINE))
    checked = ("Success", "HPL_RnormI", "HPL_Xnorm1", "PTRANS_residual", "MPIRandomAccess_Errors")
    return Run({name: figures[name] for name in checked})


def intel_benchmarks(folder: Path, **how):
    """Their results are timings, so all that can be the same is which rows come out."""
    options = ("-msglog", "9:11", "-iter", "10", "-iter_policy", "off")
    program = INTEL_VENV / "bin/IMB-MPI1"
    output = INTEL_MPI.run(2, program, *options, cwd=folder, LD_LIBRARY_PATH=INTEL_VENV / "lib", **how)
    return Run(re.findall(r"^# Benchmarking \w+|^ +\d+ +\d+ ", output, re.MULTILINE))
