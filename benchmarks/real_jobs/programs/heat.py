"""The heat equation in implicit steps, each solved by PETSc. usage: heat.py STORY UNIX_TIME_TO_END

`leaks`: each step's solution is kept.
"""

import sys
import time

from petsc4py import PETSc

STORY, END_S = sys.argv[1], float(sys.argv[2])
SIDE = 300
matrix = PETSc.Mat().createAIJ(SIDE**2, nnz=(5, 2))
for row in range(*matrix.getOwnershipRange()):
    beside = [each for each in (row - SIDE, row - 1, row + 1, row + SIDE) if 0 <= each < SIDE**2]
    matrix.setValues(row, [row, *beside], [21.0] + [-5.0] * len(beside))
matrix.assemble()
solver = PETSc.KSP().create()
solver.setOperators(matrix)
solver.setType("cg")
solver.getPC().setType("jacobi")
solver.setTolerances(1e-9)
(before, after), kept = matrix.createVecs(), []
world, noise = PETSc.COMM_WORLD.tompi4py(), PETSc.Random().create()
while world.bcast(time.time() < END_S):
    before.setRandom(noise)
    before.axpy(1, after)
    solver.solve(before, after)
    if STORY == "leaks":
        kept.append(after.copy())
    PETSc.Sys.Print(f"step with a norm of {after.norm():.3g}")
