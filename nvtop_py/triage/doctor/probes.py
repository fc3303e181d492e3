"""Loads the probes and CUPTI, each in a process of its own, so that a crash can be reported."""

import os
import sys

from nvtop_py.collectors.probes import FOLDER_VARIABLE, NCCL_VARIABLE, probe_path
from nvtop_py.collectors.probes.cupti_extra import extra_cupti
from nvtop_py.launch.environment import INJECTION, PRELOAD, probe_environment, without_probes
from nvtop_py.triage.doctor.check import Check
from nvtop_py.triage.doctor.programs import Output, output_of

NEWEST_CUDA = 13
_REBUILD = (
    "Install a C compiler (gcc), then install nvtop-py again on this machine with "
    "pip's --force-reinstall --no-cache-dir; in a checkout, run: make probes"
)
_SYMBOLS = {"mpi": "MPI_Init", "cuda": "InitializeInjection", "nccl": "ncclProfiler_v5"}
_FIND_SYMBOL = "import ctypes, sys; getattr(ctypes.CDLL(sys.argv[1] or None), sys.argv[2])"
_CUPTI_VERSION = """import ctypes, os, sys
find = ctypes.CDLL(sys.argv[1]).nvtop_py_open_cupti
find.restype = ctypes.c_void_p
handle = find(os.fsencode(sys.argv[2]), int(sys.argv[3])) or sys.exit("none was found")
cupti, version = ctypes.CDLL(None, handle=handle), ctypes.c_uint32()
error = cupti.cuptiGetVersion(ctypes.byref(version))
path = os.path.realpath(ctypes.cast(handle, ctypes.POINTER(ctypes.c_char_p))[1].decode())  # link_map.l_name
print(f"{path} loads, but answers with error {error}" if error else f"{path}, API version {version.value}")"""


def _python(script: str, *arguments: str, **variables: str) -> Output:
    command = [sys.executable, "-E", "-S", "-c", script, *arguments]
    return output_of(command, variables, scratch_variables=(FOLDER_VARIABLE,))


def probe_checks(kind: str) -> list[Check]:
    """Loads the "mpi", "cuda" or "nccl" probe, and looks for another tool that would keep it off."""
    check = _load(kind)
    variable = {"cuda": INJECTION, "nccl": NCCL_VARIABLE}.get(kind, "")
    if check.state != "ok" or not (other := without_probes(os.environ).get(variable)):
        return [check]
    if kind == "nccl":
        detail = f"it loads, but stays off: NCCL takes one tool, and {variable} names {other}"
        return [Check(check.name, "missing", detail, f"unset {variable}")]
    detail = f"--trace-kernels stays off: the driver takes one tool, and {variable} names {other}"
    return [Check("tracing", "limited", detail, f"unset {variable}"), check]


def _load(kind: str) -> Check:
    name, path, symbol = f"{kind.upper()} probe", probe_path(kind), _SYMBOLS[kind]
    if path is None:
        return Check(name, "missing", "it was not built: the install found no C compiler", _REBUILD)
    # Preloaded as `run` does it. The loader only warns if that fails, so look for the symbol.
    variables = probe_environment({**os.environ, PRELOAD: ""}, mpi=kind == "mpi", cuda=kind == "cuda")
    if _python(_FIND_SYMBOL, str(path) if kind == "nccl" else "", symbol, **variables).succeeded:
        return Check(name, "ok", f"{path} loads")
    if (alone := _python(_FIND_SYMBOL, str(path), symbol)).succeeded:
        detail = f"{path} loads, but {PRELOAD} cannot name it"
        return Check(name, "missing", detail, "Install nvtop-py under a path without a colon.")
    return Check(name, "missing", f"it does not load: {alone.last_line}", _REBUILD)


def cupti_check(driver_cuda: str | None) -> Check:
    """Runs the probe's own search, as for a job that brings no CUPTI."""
    newest, probe = int(driver_cuda.split(".")[0]) if driver_cuda else NEWEST_CUDA, probe_path("cuda")
    if probe is None:
        return Check("CUPTI", "note", "only the CUDA probe uses it, and that was not built")
    wheel = "nvidia-cuda-cupti" if newest >= 13 else f"nvidia-cuda-cupti-cu{newest}"
    loaded = _python(_CUPTI_VERSION, str(probe), extra_cupti() or "", str(newest))
    if loaded.succeeded and "answers with error" in loaded.last_line:
        if driver_cuda is None:
            return Check("CUPTI", "note", f"{loaded.last_line}; there is no driver to try it with")
        return Check("CUPTI", "limited", loaded.last_line, f"pip install '{wheel}=={driver_cuda}.*'")
    # From CUDA 13 on, the version is 130000 and up.
    if loaded.succeeded and int(loaded.last_line.split()[-1]) // 10_000 <= newest:
        return Check("CUPTI", "ok", loaded.last_line)
    detail = (
        f"none for CUDA {newest} or earlier loads ({loaded.last_line}); for --trace-kernels and attach, "
        "a job must bring its own, as PyTorch does"
    )
    return Check("CUPTI", "limited", detail, f"pip install {wheel}")
