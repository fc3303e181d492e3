"""The inputs of the cases that are set aside. Each function writes one and returns its `Program`."""

import itertools
import random

from benchmarks.real_jobs import simulations
from benchmarks.real_jobs.simulations import OPEN_MPI, Program, waters

THERMO_LINE = r"^\s*(\d+)\s+[\d.e+-]+\s*$"

LIGGGHTS_GRAINS = """
atom_style granular
atom_modify map array
boundary p p f
newton off
communicate single vel yes
units si
processors 2 1 1
region box block 0 0.1 0 0.1 0 0.1 units box
create_box 1 box
lattice sc 0.0045
region pile block 0.002 0.098 0.002 0.098 0.003 0.06 units box
create_atoms 1 region pile
set group all diameter 0.004 density 2500
displace_atoms all random 0.0002 0.0002 0.0002 15485863 units box
neighbor 0.001 bin
neigh_modify delay 0
fix m1 all property/global youngsModulus peratomtype 5e6
fix m2 all property/global poissonsRatio peratomtype 0.45
fix m3 all property/global coefficientRestitution peratomtypepair 1 0.9
fix m4 all property/global coefficientFriction peratomtypepair 1 0.3
pair_style gran model hertz tangential history
pair_coeff * *
timestep 1e-5
fix down all gravity 9.81 vector 0 0 -1
fix floor all wall/gran model hertz tangential history primitive type 1 zplane 0
fix lid all wall/gran model hertz tangential history primitive type 1 zplane 0.1
fix move all nve/sphere
thermo_style custom step ke
thermo 50
thermo_modify flush yes
run 100000000
"""


def liggghts(folder, seconds):
    (folder / "in.grains").write_text(LIGGGHTS_GRAINS)
    return Program((*OPEN_MPI, "liggghts", "-in", "in.grains", "-log", "none"), THERMO_LINE)


LAMMPS_GLASS = """
units lj
region box block 0 36 0 36 0 36
create_box 1 box
create_atoms 1 random 40000 4711 box
mass 1 1.0
pair_style soft 1.6
pair_coeff 1 1 10
thermo_style custom step pe
thermo_modify flush yes
thermo 5
minimize 0 0 100000000 100000000
"""


def lammps_minimum(folder, seconds):
    """It relaxes a glass by conjugate gradients, with a search along a line in each step."""
    (folder / "in.glass").write_text(LAMMPS_GLASS)
    return Program((*OPEN_MPI, "lmp", "-in", "in.glass", "-log", "none"), THERMO_LINE)


def mrbayes(folder, seconds):
    """Four Markov chains search for the tree of some related sequences. Debian 12 builds it without MPI."""
    chance = random.Random(0)
    sequences = [chance.choices("ACGT", k=2000)]
    while len(sequences) < 24:
        parent = chance.choice(sequences)
        sequences.append([chance.choice("ACGT") if chance.random() < 0.1 else base for base in parent])
    rows = "\n".join(f"species{number} {''.join(bases)}" for number, bases in enumerate(sequences))
    (folder / "tree.nex").write_text(
        f"#NEXUS\nbegin data;\ndimensions ntax=24 nchar=2000;\nformat datatype=dna;\nmatrix\n{rows}\n;\n"
        "end;\nbegin mrbayes;\nset autoclose=yes;\nlset nst=6 rates=gamma;\n"
        "mcmc ngen=100000000 nruns=1 nchains=4 printfreq=100;\nend;\n"
    )
    return Program((*OPEN_MPI, "/usr/lib/mrbayes-mpi/mb-mpi", "tree.nex"), r"^\s+(\d+) -- ")


FREEFEM_HEAT = """
mesh Whole = square(120, 120);
int[int] labels = [1, 2, 3, 4];
fespace Space(Whole, P1);
Space u = 0, before, v;
mesh Own = trunc(Whole, int(x * mpisize) == mpirank);
varf stiffness(u, v) = int2d(Whole)(1e3 * u * v + dx(u) * dx(v) + dy(u) * dy(v)) + on(labels, u = 0);
varf sources(u, v) = int2d(Own)((1e3 * before + sin(9 * x)) * v);
matrix A = stiffness(Space, Space, solver = CG);
real[int] own(Space.ndof), all(Space.ndof);
for (int step = 0; step < 100000000; step++) {
    before = u;
    own = sources(0, Space);
    mpiAllReduce(own, all, mpiCommWorld, mpiSUM);
    u[] = A^-1 * all;
    real heat = int2d(Own)(u), total;
    mpiAllReduce(heat, total, mpiCommWorld, mpiSUM);
    if (mpirank == 0) cout << "step " << step << " holds " << total << endl;
}
"""


def freefem(folder, seconds):
    (folder / "heat.edp").write_text(FREEFEM_HEAT)
    return Program((*OPEN_MPI, "FreeFem++-mpi", "-nw", "-v", "0", "heat.edp"), r"^step (\d+)")


GERRIS_VORTICES = """
2 4 GfsSimulation GfsBox GfsGEdge {} {
  Time { end = 1e6 }
  Refine 6
  Init {} {
    U = -cos(2*M_PI*x)*sin(2*M_PI*y) + 0.1*sin(4*M_PI*y)
    V = sin(2*M_PI*x)*cos(2*M_PI*y)
  }
  OutputTime { istep = 1 } stderr
  OutputScalarNorm { istep = 10 } stderr { v = U }
}
GfsBox { pid = 0 }
GfsBox { pid = 1 }
1 2 right
2 1 right
1 1 top
2 2 top
"""


def gerris(folder, seconds):
    (folder / "vortices.gfs").write_text(GERRIS_VORTICES)
    return Program((*OPEN_MPI, "gerris2D", "vortices.gfs"), r"^step:\s+(\d+)")


CAR_PARRINELLO = """
&control
calculation = 'cp', restart_mode = 'from_scratch', nstep = 1000000, iprint = 100, isave = 1000000, dt = 5
pseudo_dir = '/usr/share/espresso/pseudo'
/
&system
ibrav = 1, celldm(1) = 10.2, nat = 8, ntyp = 1, ecutwfc = 60
/
&electrons
electron_dynamics = 'damp', electron_damping = 0.2, emass = 400, ortho_max = 100
/
&ions
ion_dynamics = 'none'
/
ATOMIC_SPECIES
Si 28.086 Si.pz-vbc.UPF
ATOMIC_POSITIONS crystal
{atoms}
"""


def car_parrinello(folder, seconds):
    corners = ((0, 0, 0), (0, 0.5, 0.5), (0.5, 0, 0.5), (0.5, 0.5, 0))
    atoms = (f"Si {x + shift} {y + shift} {z + shift}" for x, y, z in corners for shift in (0, 0.26))
    (folder / "si.in").write_text(CAR_PARRINELLO.format(atoms="\n".join(atoms)))
    return Program((*OPEN_MPI, "cp.x", "-in", "si.in"), r"^\s+(\d+)\s+\d+\.\d{12}")


CP2K_ARGON = """
&GLOBAL
RUN_TYPE MD
PRINT_LEVEL LOW
&END
&MOTION
&MD
ENSEMBLE NVE
STEPS 10000000
TIMESTEP 5
TEMPERATURE 85
&END
&END
&FORCE_EVAL
METHOD FIST
&MM
&FORCEFIELD
&CHARGE
ATOM Ar
CHARGE 0
&END
&NONBONDED
&LENNARD-JONES
ATOMS Ar Ar
EPSILON 119.8
SIGMA 3.405
RCUT 9
&END
&END
&END
&POISSON
&EWALD
EWALD_TYPE NONE
&END
&END
&END
&SUBSYS
&CELL
ABC 43.2 43.2 43.2
&END
&COORD
{atoms}
&END
&TOPOLOGY
CONN_FILE_FORMAT OFF
&END
&END
&END
"""


def cp2k_classical(folder, seconds):
    places = itertools.product(range(12), repeat=3)
    atoms = "\n".join("Ar " + " ".join(f"{3.6 * each:.1f}" for each in place) for place in places)
    (folder / "argon.inp").write_text(CP2K_ARGON.format(atoms=atoms))
    return Program((*OPEN_MPI, "cp2k.psmp", "argon.inp"), r"Step number\s+(\d+)")


FOAM_STEADY = {
    "system/controlDict": """
        startFrom startTime; startTime 0; stopAt endTime; endTime 1000000; deltaT 1;
        writeControl timeStep; writeInterval 500;
    """,
    "system/fvSchemes": """
        ddtSchemes {default steadyState;} gradSchemes {default Gauss linear;}
        divSchemes {default Gauss linear; div(phi,U) bounded Gauss upwind;}
        laplacianSchemes {default Gauss linear orthogonal;} interpolationSchemes {default linear;}
        snGradSchemes {default orthogonal;}
    """,
    "system/fvSolution": """
        solvers {p {solver GAMG; smoother GaussSeidel; tolerance 0; relTol 0.05; maxIter 20;}
                 U {solver PBiCGStab; preconditioner DILU; tolerance 0; relTol 0.1; maxIter 5;}}
        SIMPLE {nNonOrthogonalCorrectors 0; pRefCell 0; pRefValue 0;}
        relaxationFactors {fields {p 0.3;} equations {U 0.5;}}
    """,
    "constant/transportProperties": "transportModel Newtonian; nu 0.0001;",
    "constant/turbulenceProperties": "simulationType laminar;",
}


def openfoam_multigrid(folder, seconds):
    return simulations.openfoam(folder, seconds, solver="simpleFoam", changes=FOAM_STEADY)


GPAW_WATER = """
import io

from ase.io import read
from ase.md.verlet import VelocityVerlet
from ase.units import fs
from gpaw import GPAW

atoms = read(io.StringIO('''6\\n\\n{atoms}'''), format="xyz", parallel=False)
atoms.center(vacuum=2.5)
atoms.calc = GPAW(mode="lcao", h=0.25, symmetry="off")
VelocityVerlet(atoms, 0.5 * fs).run(1000000)
"""


def gpaw_dynamics(folder, seconds):
    """ASE moves the atoms, and GPAW divides space among the ranks and uses atomic orbitals."""
    (folder / "water.py").write_text(GPAW_WATER.format(atoms=waters((2, 1, 1))))
    return Program((*OPEN_MPI, "gpaw", "python", "water.py"), r"^iter:", outer_line="^Converged after")
