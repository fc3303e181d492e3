"""Nonlinear diffusion with FEniCS: steps, Newton's method in each, and a Krylov solver in that."""

import dolfin

dolfin.set_log_level(dolfin.LogLevel.WARNING)
space = dolfin.FunctionSpace(dolfin.UnitSquareMesh(100, 100), "P", 1)
now, before, test = dolfin.Function(space), dolfin.Function(space), dolfin.TestFunction(space)
source = dolfin.Constant(0)
flux = (1 + now**2) * dolfin.grad(now)
form = ((100 * (now - before) - source) * test + dolfin.dot(flux, dolfin.grad(test))) * dolfin.dx
edge = dolfin.DirichletBC(space, 0, "on_boundary")
problem = dolfin.NonlinearVariationalProblem(form, now, edge, dolfin.derivative(form, now))
solver = dolfin.NonlinearVariationalSolver(problem)
solver.parameters["newton_solver"].update({"linear_solver": "gmres", "preconditioner": "sor"})
for step in range(10**8):
    source.assign(10 * (step % 14 - 6))
    solver.solve()
    before.assign(now)
    if dolfin.MPI.rank(dolfin.MPI.comm_world) == 0:
        print("step", step, flush=True)
