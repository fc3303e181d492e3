"""Loads the probes and CUPTI, each in a process of its own, so that a crash can be reported."""

import os
import sys
from pathlib import Path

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
_CUPTI_VERSION = """import ctypes, sys
cupti, version = ctypes.CDLL(sys.argv[1]), ctypes.c_uint32()
error = cupti.cuptiGetVersion(ctypes.byref(version))
path = next(line.split(None, 5)[5].strip() for line in open("/proc/self/maps") if "libcupti" in line)
print(f"{path} loads, but answers with error {error}" if error else f"{path}, API version {version.value}")"""


def _python(script: str, *arguments: str, **variables: str) -> Output:
    command = [sys.executable, "-E", "-S", "-c", script, *arguments]
    return output_of(command, variables, scratch_variables=(FOLDER_VARIABLE,))


def _unbuilt(name: str) -> Check:
    return Check(name, "missing", "it was not built: the install found no C compiler", _REBUILD)


def mpi_probe_checks() -> list[Check]:
    path = probe_path("mpi")
    if path is None:
        return [_unbuilt("MPI probe")]
    # Preloaded as `run` does it. The loader only warns if that fails, so look for the symbol.
    loaded = _python(
        _FIND_SYMBOL, "", "MPI_Init", **probe_environment({**os.environ, PRELOAD: ""}, cuda=False)
    )
    if loaded.succeeded:
        return [Check("MPI probe", "ok", f"{path} loads")]
    alone = _python(_FIND_SYMBOL, str(path), "MPI_Init")
    if alone.succeeded:
        detail = f"{path} loads, but {PRELOAD} cannot name it"
        return [Check("MPI probe", "missing", detail, "Install nvtop-py under a path without a colon.")]
    return [Check("MPI probe", "missing", f"it does not load: {alone.last_line}", _REBUILD)]


def cuda_probe_checks() -> list[Check]:
    return [_plugin_check("CUDA probe", probe_path("cuda"), "InitializeInjection", INJECTION, "the driver")]


def nccl_probe_checks() -> list[Check]:
    return [_plugin_check("NCCL probe", probe_path("nccl"), "ncclProfiler_v5", NCCL_VARIABLE, "NCCL")]


def _plugin_check(name: str, path: Path | None, symbol: str, variable: str, loader: str) -> Check:
    """For a probe that `loader` finds through a variable, which has room for one library."""
    if path is None:
        return _unbuilt(name)
    loaded = _python(_FIND_SYMBOL, str(path), symbol)
    if not loaded.succeeded:
        return Check(name, "missing", f"it does not load: {loaded.last_line}", _REBUILD)
    if os.path.basename(other := os.environ.get(variable, "")) not in ("", path.name):
        detail = f"it loads, but stays off: {loader} takes one tool, and {variable} names {other}"
        return Check(name, "missing", detail, f"unset {variable}")
    return Check(name, "ok", f"{path} loads")


def cupti_checks(driver_cuda: str | None) -> list[Check]:
    """The probe's own search, for a job that brings no CUPTI. One newer than the driver refuses to start."""
    newest = int(driver_cuda.split(".")[0]) if driver_cuda else NEWEST_CUDA
    extra = extra_cupti() or ""
    toolkits = [toolkit for toolkit in (os.environ.get("CUDA_HOME"), "/usr/local/cuda") if toolkit]
    folders = [f"{toolkit}/{folder}" for toolkit in toolkits for folder in ("lib64", "extras/CUPTI/lib64")]
    candidates = []
    for name in (f"libcupti.so.{major}" for major in range(newest, 11, -1)):
        candidates += [*[extra] * (name in extra), name, *(f"{folder}/{name}" for folder in folders)]
    failure = ""
    for candidate in (*candidates, "libcupti.so"):
        if "/" in candidate and not os.path.exists(candidate):
            continue
        loaded = _python(_CUPTI_VERSION, candidate)
        if loaded.succeeded and "answers with error" in loaded.last_line:
            return [_failing_cupti(loaded.last_line, driver_cuda)]
        # From CUDA 13 on, the version is 130000 and up.
        if loaded.succeeded and int(loaded.last_line.split()[-1]) // 10_000 <= newest:
            return [Check("CUPTI", "ok", loaded.last_line)]
        if loaded.succeeded or "/" in candidate:
            failure = failure or f" ({loaded.last_line})"
    detail = f"none for CUDA {newest} or earlier loads{failure}; a job must bring its own, as PyTorch does"
    return [Check("CUPTI", "limited", detail, f"pip install {_wheel(newest)}")]


def _failing_cupti(detail: str, driver_cuda: str | None) -> Check:
    if driver_cuda is None:
        return Check("CUPTI", "note", f"{detail}; there is no driver to try it with")
    wheel = _wheel(int(driver_cuda.split(".")[0]))
    return Check("CUPTI", "limited", detail, f"pip install '{wheel}=={driver_cuda}.*'")


def _wheel(cuda_major: int) -> str:
    return "nvidia-cuda-cupti" if cuda_major >= 13 else f"nvidia-cuda-cupti-cu{cuda_major}"
