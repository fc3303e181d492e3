"""The tools and the permission that stacks need."""

from nvtop_py.collectors.stacks import libdw, python_sampler
from nvtop_py.collectors.stacks.refusals import yama_refusal
from nvtop_py.triage.doctor.check import Check


def stack_checks() -> list[Check]:
    refusal = yama_refusal()
    return [
        _check(
            "py-spy", python_sampler.find_py_spy(), "Python frames, with no pause", python_sampler.MISSING
        ),
        _check("libdw", libdw.load(), "C, C++ and Fortran functions and lines, with no pause", libdw.MISSING),
        _check("ptrace_scope", not refusal, "your own processes may be read", refusal or ""),
    ]


def _check(name: str, found: object, gives: str, refusal: str) -> Check:
    """A refusal is a reason, a colon and a cure."""
    reason, _, cure = refusal.partition(": ")
    return Check(name, "ok", gives) if found else Check(name, "limited", reason, cure)
