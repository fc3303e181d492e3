"""Small inputs for Debian's simulation codes. Each function writes one and returns its `Program`."""

import itertools
import re
import subprocess
from collections.abc import Callable, Mapping
from pathlib import Path
from types import MappingProxyType
from typing import NamedTuple

from tests.support.mpi_applications import HPCC_INPUT, WATER_RUN, WATER_TOPOLOGY

OPEN_MPI = ("mpirun.openmpi", "-n", "2", "--bind-to", "core")
UNBOUND = ("mpirun.openmpi", "-n", "2", "--bind-to", "none")


class Program(NamedTuple):
    command: tuple[str, ...]
    # Matches the line that it prints at a step. A group holds the step's number, unless it prints at each.
    step_line: str
    settings: Mapping[str, str] = MappingProxyType({})
    work_pct: Callable[[str], float | None] = lambda output: None  # from its own timers
    outer_line: str | None = None  # matches the line of a loop around the steps


def _prepare(folder, *commands, **settings):
    for command in commands:
        subprocess.run(["env", *map("=".join, settings.items()), *command.split()],
                       cwd=folder, check=True, capture_output=True)  # fmt: skip


LAMMPS_LIQUID = """
units lj
atom_style charge
processors * 1 1
lattice fcc 0.8442
region box block 0 {cells} 0 {cells} 0 {cells}
create_box 1 box
region filled block 0 $({cells}*{filled}) INF INF INF INF
create_atoms 1 region filled
mass 1 1.0
velocity all create 0.7 4711 loop geom
pair_style lj/cut 2.5
pair_coeff 1 1 1.0 1.0
fix 1 all nve
thermo_style custom step temp
thermo_modify flush yes
thermo {thermo}
"""
# What the second half of a run does differently.
LAMMPS_ANALYSIS = """
compute order all centro/atom fcc
fix 2 all ave/atom 4 1 4 c_order
"""
LAMMPS_CHARGES = """
set group all charge 0.05
pair_style lj/cut/coul/long 2.5
pair_coeff 1 1 1.0 1.0
kspace_style pppm 1e-3
"""


def _lammps_work_pct(output):
    shares = dict(re.findall(r"^(Pair|Neigh|Modify) .*\|\s*([\d.]+)$", output, re.MULTILINE))
    return sum(map(float, shares.values())) or None


def lammps(folder, seconds, cells=20, filled=1.0, then="", launcher=OPEN_MPI):
    """With `then`, those commands come halfway."""
    run = f"timer timeout {int(seconds - 3) // (2 if then else 1)}\nrun 100000000\n"
    start = LAMMPS_LIQUID.format(cells=cells, filled=filled, thermo=20 if cells > 8 else 2000)
    (folder / "in.lj").write_text(start + run + (then and then + run))
    command = (*launcher, "lmp", "-in", "in.lj", "-log", "none")
    program = Program(command, r"^\s*(\d+)\s+[\d.]+\s*$")
    return program if then else program._replace(work_pct=_lammps_work_pct)


LAMMPS_COPPER = """
units metal
lattice fcc 3.615
region box block 0 14 0 14 0 14
create_box 1 box
create_atoms 1 box
pair_style eam
pair_coeff 1 1 /usr/share/lammps/potentials/Cu_u3.eam
velocity all create 1600 376847 loop geom
neighbor 1.0 bin
neigh_modify every 1 delay 5 check yes
fix 1 all npt temp 1200 1200 0.1 iso 0 0 1
timestep 0.005
thermo_style custom step temp
thermo_modify flush yes
thermo 10
timer timeout {seconds}
run 100000000
"""


def lammps_copper(folder, seconds):
    (folder / "in.eam").write_text(LAMMPS_COPPER.format(seconds=int(seconds - 3)))
    command = (*OPEN_MPI, "lmp", "-in", "in.eam", "-log", "none")
    return Program(command, r"^\s*(\d+)\s+[\d.]+\s*$", work_pct=_lammps_work_pct)


GROMACS_COUPLED = """
nsteps = 10000000
dt = 0.002
coulombtype = reaction-field
tcoupl = v-rescale
tc-grps = system
tau-t = 0.1
ref-t = 300
pcoupl = c-rescale
tau-p = 2
ref-p = 1
compressibility = 4.5e-5
gen-vel = yes
"""


def gromacs(folder, seconds, threads=1, options=(), run=WATER_RUN):
    (folder / "topol.top").write_text(WATER_TOPOLOGY)
    (folder / "grompp.mdp").write_text(run.format(steps=10**7))
    # Whole copies of the water box, since a cut one has overlaps that blow up.
    _prepare(folder, "gmx solvate -cs spc216.gro -box 3.72412 -o conf.gro -p topol.top", "gmx grompp")
    command = ("gmx_mpi", "mdrun", "-v", "-notunepme", "-pin", "off", "-maxh", f"{(seconds - 4) / 3600:.5f}")
    launcher = OPEN_MPI if threads == 1 else UNBOUND
    return Program(
        (*launcher, *command, *options), r"^(?:imb.*|vol.*)?step (\d+)", {"OMP_NUM_THREADS": str(threads)}
    )


def waters(per_side):
    """Returns lines of an element and its place, in Ångström, for molecules on a grid."""
    atoms = (("O", 0, 0), ("H", 0.76, 0.59), ("H", -0.76, 0.59))
    return "\n".join(
        f"{name} {3.1 * x + dx + 1:.2f} {3.1 * y + dy + 1:.2f} {3.1 * z + 0.2 * x + 1:.2f}"
        for x, y, z in itertools.product(*map(range, per_side))
        for name, dx, dy in atoms
    )


CP2K_WATER = """
&GLOBAL
RUN_TYPE MD
&END
&MOTION
&MD
STEPS 10000
TIMESTEP 0.5
&END
&END
&FORCE_EVAL
&DFT
BASIS_SET_FILE_NAME GTH_BASIS_SETS
POTENTIAL_FILE_NAME GTH_POTENTIALS
&MGRID
CUTOFF 200
&END
&SCF
&OT
&END
&END
&XC
&XC_FUNCTIONAL PADE
&END
&END
&END
&SUBSYS
&CELL
ABC 6.2 6.2 6.2
&END
&COORD
{atoms}
&END
&KIND H
BASIS_SET DZVP-GTH
POTENTIAL GTH-PADE-q1
&END
&KIND O
BASIS_SET DZVP-GTH
POTENTIAL GTH-PADE-q6
&END
&END
&END
"""


def cp2k(folder, seconds, threads=1):
    (folder / "water.inp").write_text(CP2K_WATER.format(atoms=waters((2, 2, 2))))
    command = (*(OPEN_MPI if threads == 1 else UNBOUND), "cp2k.psmp", "water.inp")
    return Program(command, r"^\s+\d+ OT ", {"OMP_NUM_THREADS": str(threads)}, outer_line="Step number")


ESPRESSO_SILICON = """
&control
calculation = 'md', nstep = 10000, dt = 20, disk_io = 'none', pseudo_dir = '/usr/share/espresso/pseudo'
/
&system
ibrav = 1, celldm(1) = 10.2, nat = 8, ntyp = 1, ecutwfc = 30, nosym = .true.
/
&electrons
/
&ions
ion_temperature = 'initial', tempw = 600
/
ATOMIC_SPECIES
Si 28.086 Si.pz-vbc.UPF
ATOMIC_POSITIONS crystal
{atoms}
K_POINTS tpiba
{count}
{points}
"""


def espresso(folder, seconds, points=4, pools=1):
    corners = ((0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0))
    atoms = (f"Si {x + shift} {y + shift} {z + shift}" for x, y, z in corners for shift in (0, 0.26))
    lines = (f"{0.1 + 0.1 * point:.1f} 0.25 0.25 1" for point in range(points))
    text = ESPRESSO_SILICON.format(atoms="\n".join(atoms), count=points, points="\n".join(lines))
    (folder / "si.in").write_text(text)
    return Program(
        (*OPEN_MPI, "pw.x", "-nk", str(pools), "-in", "si.in"), r"iteration #", outer_line="Entering Dynamics"
    )


NWCHEM_WATER = """
geometry noautosym noautoz
{atoms}
end
basis
* library 6-31g*
end
dft
xc b3lyp
direct
end
driver
maxiter 500
end
task dft optimize
"""


def nwchem(folder, seconds):
    (folder / "water.nw").write_text(NWCHEM_WATER.format(atoms=waters((2, 1, 1))))
    return Program((*OPEN_MPI, "nwchem.openmpi", "water.nw"), r"d= ?0,ls=", outer_line=r"^@ +\d")


GPAW_SILICON = """
from ase.build import bulk
from gpaw import GPAW

atoms = bulk("Si", cubic=True)
atoms.calc = GPAW(h=0.26, kpts=(2, 2, 1), symmetry="off")
for seed in range(10000):
    atoms.rattle(0.02, seed=seed)
    atoms.get_forces()
"""


def gpaw(folder, seconds):
    (folder / "silicon.py").write_text(GPAW_SILICON)
    return Program((*OPEN_MPI, "gpaw", "python", "silicon.py"), r"^iter:", outer_line="^Converged after")


ABINIT_SILICON = """
acell 3*10.2 natom 8 ntypat 1 znucl 14 typat 8*1
xred 0 0 0  0 .5 .5  .5 0 .5  .5 .5 0  .26 .25 .25  .25 .75 .75  .75 .25 .75  .75 .75 .25
ecut 10 ngkpt 2 2 1 nshiftk 1 shiftk .5 .5 .5 nsym 1 chkprim 0 kptopt 3
ionmov 6 dtion 50 ntime 1000 nstep 30 toldfe 1e-8 prtwf 0 prtden 0 prteig 0
pseudos "/usr/share/abinit/psp/14si.pspnc"
"""


def abinit(folder, seconds):
    (folder / "si.abi").write_text(ABINIT_SILICON)
    return Program((*OPEN_MPI, "abinit", "si.abi"), r"^ ETOT ", outer_line="^--- Iteration")


ELK_ALUMINIUM = """
tasks
0

sppath
'/usr/share/elk-lapw/species/'

avec
3.83 3.83 0
3.83 0 3.83
0 3.83 3.83

atoms
1
'Al.in'
1
0 0 0

ngridk
12 12 12

epspot
1e-30

maxscl
2000
"""


def elk(folder, seconds):
    """It writes its iterations only to a file, which `tail` passes on."""
    (folder / "elk.in").write_text(ELK_ALUMINIUM)
    follow = 'tail -F --pid=$$ INFO.OUT 2>/dev/null & exec "$@"'
    return Program(("sh", "-c", follow, "-", *OPEN_MPI, "elk-lapw"), r"Loop number")


def hpcc(folder, seconds):
    """It runs one benchmark after another, and prints no steps."""
    (folder / "hpccinf.txt").write_text(HPCC_INPUT.format(order=4000).replace(",", "\n") + "\n")
    return Program((*OPEN_MPI, "hpcc"), r"^step")


FOAM_CAVITY = {
    "system/blockMeshDict": """
        vertices ((0 0 0) (.1 0 0) (.1 .1 0) (0 .1 0) (0 0 .01) (.1 0 .01) (.1 .1 .01) (0 .1 .01));
        blocks (hex (0 1 2 3 4 5 6 7) (100 100 1) simpleGrading (1 1 1));
        boundary (lid {type wall; faces ((3 7 6 2));}
                  walls {type wall; faces ((0 4 7 3) (2 6 5 1) (1 5 4 0));});
    """,
    "system/controlDict": """
        startFrom startTime; startTime 0; stopAt endTime; endTime 1000; deltaT 0.0005;
        writeControl timeStep; writeInterval 100;
    """,
    "system/fvSchemes": """
        ddtSchemes {default Euler;} gradSchemes {default Gauss linear;} divSchemes {default Gauss linear;}
        laplacianSchemes {default Gauss linear orthogonal;} interpolationSchemes {default linear;}
        snGradSchemes {default orthogonal;}
    """,
    "system/fvSolution": """
        solvers {"p.*" {solver PCG; preconditioner DIC; tolerance 1e-6; relTol 0;}
                 U {solver smoothSolver; smoother symGaussSeidel; tolerance 1e-5; relTol 0;}}
        PISO {nCorrectors 2; nNonOrthogonalCorrectors 0; pRefCell 0; pRefValue 0;}
    """,
    "system/decomposeParDict": 'numberOfSubdomains 2; method manual; manualCoeffs {dataFile "owners";}',
    "constant/transportProperties": "nu 0.01;",
    "0/U": """
        dimensions [0 1 -1 0 0 0 0]; internalField uniform (0 0 0);
        boundaryField {lid {type fixedValue; value uniform (1 0 0);}
                       walls {type noSlip;} defaultFaces {type empty;}}
    """,
    "0/p": """
        dimensions [0 2 -2 0 0 0 0]; internalField uniform 0;
        boundaryField {"lid|walls" {type zeroGradient;} defaultFaces {type empty;}}
    """,
}
_FOAM_CLASSES = {"0/U": "volVectorField", "0/p": "volScalarField", "constant/owners": "labelList"}


def openfoam(folder, seconds, first_share=0.5, solver="icoFoam", changes=()):
    """Rank 0 gets `first_share` of the cells. `changes` has files that replace those of the cavity."""
    owners = " ".join(str(int(cell >= first_share * 100**2)) for cell in range(100**2))
    for name, text in (FOAM_CAVITY | dict(changes) | {"constant/owners": f"{100**2} ({owners})"}).items():
        kind = _FOAM_CLASSES.get(name, "dictionary")
        (folder / name).parent.mkdir(exist_ok=True)
        header = f"FoamFile {{version 2.0; format ascii; class {kind}; object {Path(name).name};}}\n"
        (folder / name).write_text(header + text)
    settings = {"WM_PROJECT_DIR": "/usr/share/openfoam"}
    _prepare(folder, "blockMesh", "decomposePar", **settings)
    return Program((*OPEN_MPI, solver, "-parallel"), r"^Time = ", settings)
