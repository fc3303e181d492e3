"""Loads the probes and CUPTI, each in a process of its own, so that a crash can be reported."""

import os
import sys

from nvtop_py.collectors.probes import FOLDER_VARIABLE, NCCL_VARIABLE, probe_path
from nvtop_py.collectors.probes.cupti_extra import extra_cupti
from nvtop_py.launch.environment import INJECTION, PRELOAD, probe_environment
from nvtop_py.triage.doctor.check import Check
from nvtop_py.triage.doctor.programs import Output, output_of

NEWEST_CUDA = 13
_REBUILD = (
    "Install a C compiler (gcc), then install nvtop-py again on this machine with "
    "pip's --force-reinstall --no-cache-dir; in a checkout, run: make probes"
)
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


def _unbuilt(name: str) -> Check:
    return Check(name, "missing", "it was not built: the install found no C compiler", _REBUILD)


def mpi_probe_checks() -> list[Check]:
    return [_preload_check("MPI probe", "mpi", "MPI_Init")]


def cuda_probe_checks() -> list[Check]:
    check = _preload_check("CUDA probe", "cuda", "InitializeInjection")
    if check.state == "ok" and (other := _other_tool(INJECTION, "cuda")):
        detail = f"--trace-kernels stays off: the driver takes one tool, and {INJECTION} names {other}"
        return [Check("tracing", "limited", detail, f"unset {INJECTION}"), check]
    return [check]


def nccl_probe_checks() -> list[Check]:
    name, path = "NCCL probe", probe_path("nccl")
    if path is None:
        return [_unbuilt(name)]
    loaded = _python(_FIND_SYMBOL, str(path), "ncclProfiler_v5")
    if not loaded.succeeded:
        return [Check(name, "missing", f"it does not load: {loaded.last_line}", _REBUILD)]
    if other := _other_tool(NCCL_VARIABLE, "nccl"):
        detail = f"it loads, but stays off: NCCL takes one tool, and {NCCL_VARIABLE} names {other}"
        return [Check(name, "missing", detail, f"unset {NCCL_VARIABLE}")]
    return [Check(name, "ok", f"{path} loads")]


def _preload_check(name: str, kind: str, symbol: str) -> Check:
    path = probe_path(kind)
    if path is None:
        return _unbuilt(name)
    # Preloaded as `run` does it. The loader only warns if that fails, so look for the symbol.
    variables = probe_environment({**os.environ, PRELOAD: ""}, mpi=kind == "mpi", cuda=kind == "cuda")
    if _python(_FIND_SYMBOL, "", symbol, **variables).succeeded:
        return Check(name, "ok", f"{path} loads")
    alone = _python(_FIND_SYMBOL, str(path), symbol)
    if alone.succeeded:
        detail = f"{path} loads, but {PRELOAD} cannot name it"
        return Check(name, "missing", detail, "Install nvtop-py under a path without a colon.")
    return Check(name, "missing", f"it does not load: {alone.last_line}", _REBUILD)


def _other_tool(variable: str, kind: str) -> str | None:
    """Returns what a variable with room for one library names, unless that is our probe."""
    named = os.environ.get(variable)
    return None if not named or os.path.basename(named) == f"libnvtop_py_{kind}.so" else named


def cupti_checks(driver_cuda: str | None) -> list[Check]:
    """Runs the probe's own search, as for a job that brings no CUPTI."""
    newest, probe = int(driver_cuda.split(".")[0]) if driver_cuda else NEWEST_CUDA, probe_path("cuda")
    if probe is None:
        return [Check("CUPTI", "note", "only the CUDA probe uses it, and that was not built")]
    loaded = _python(_CUPTI_VERSION, str(probe), extra_cupti() or "", str(newest))
    if loaded.succeeded and "answers with error" in loaded.last_line:
        return [_failing_cupti(loaded.last_line, driver_cuda)]
    # From CUDA 13 on, the version is 130000 and up.
    if loaded.succeeded and int(loaded.last_line.split()[-1]) // 10_000 <= newest:
        return [Check("CUPTI", "ok", loaded.last_line)]
    detail = (
        f"none for CUDA {newest} or earlier loads ({loaded.last_line}); for --trace-kernels and attach, "
        "a job must bring its own, as PyTorch does"
    )
    return [Check("CUPTI", "limited", detail, f"pip install {_wheel(newest)}")]


def _failing_cupti(detail: str, driver_cuda: str | None) -> Check:
    if driver_cuda is None:
        return Check("CUPTI", "note", f"{detail}; there is no driver to try it with")
    wheel = _wheel(int(driver_cuda.split(".")[0]))
    return Check("CUPTI", "limited", detail, f"pip install '{wheel}=={driver_cuda}.*'")


def _wheel(cuda_major: int) -> str:
    return "nvidia-cuda-cupti" if cuda_major >= 13 else f"nvidia-cuda-cupti-cu{cuda_major}"
