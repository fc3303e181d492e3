"""The variables that load the probes into a job. `wrap` runs this in every rank, so it imports little."""

import os
from collections.abc import Callable, Mapping

from nvtop_py.collectors.probes import NCCL_VARIABLE, probe_file
from nvtop_py.collectors.probes.cupti_extra import CUPTI_VARIABLE, cupti_extra_path

PRELOAD = "LD_PRELOAD"
INJECTION = "CUDA_INJECTION64_PATH"
# The variables that name a probe. A job may have its own value for each.
PROBE_VARIABLES = (PRELOAD, INJECTION, NCCL_VARIABLE)
_LIBRARY_PATH = "LD_LIBRARY_PATH"
ASAN_OPTIONS = "ASAN_OPTIONS"
# AddressSanitizer refuses to start behind a preloaded library. The probe has this as its default too, but a
# program may bring its own defaults.
_ASAN_ALLOWS_PRELOAD = "verify_asan_link_order=0"

# `probe_environment` with the user's choice of probes.
Probed = Callable[[Mapping[str, str]], dict[str, str]]


def probe_environment(
    environment: Mapping[str, str],
    mpi: bool = True,
    cuda: bool = True,
    nccl: bool = True,
    trace_kernels: bool = False,
) -> dict[str, str]:
    """Returns a copy of `environment` that loads the chosen probes, where built, and no other of ours.

    Other tools keep their place. The driver takes only one injection library, which is how CUPTI comes in
    for `trace_kernels`, and NCCL takes only one profiler plugin.
    """
    changed = without_probes(environment)
    for kind, chosen in (("mpi", mpi), ("cuda", cuda)):
        if chosen and (path := probe_file(kind)):
            _preload(changed, path)
    if cuda and trace_kernels and (path := probe_file("cuda")) and not changed.get(INJECTION):
        changed[INJECTION] = path
        _put(changed, CUPTI_VARIABLE, changed.get(CUPTI_VARIABLE, cupti_extra_path() or ""))
    if nccl and (path := probe_file("nccl")) and not changed.get(NCCL_VARIABLE):
        changed[NCCL_VARIABLE] = path
    return changed


def without_probes(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns a copy of `environment` that loads no probe of ours, whichever installation's it may be."""
    changed = dict(environment)
    given = environment.get(PRELOAD, "").replace(":", " ").split()
    if (others := [entry for entry in given if not _is_ours(entry)]) != given:
        _put(changed, PRELOAD, ":".join(others))
        _take_out(changed, ASAN_OPTIONS, _ASAN_ALLOWS_PRELOAD)
        _take_out(changed, _LIBRARY_PATH, os.path.dirname(probe_file("mpi") or ""))
    if _is_ours(changed.get(INJECTION, "")):
        del changed[INJECTION]
        _take_out(changed, CUPTI_VARIABLE, cupti_extra_path() or "")
    if _is_ours(changed.get(NCCL_VARIABLE, "")):
        del changed[NCCL_VARIABLE]
    return changed


def _is_ours(library: str) -> bool:
    return os.path.basename(library).startswith("libnvtop_py_")


def _preload(environment: dict[str, str], path: str) -> None:
    """Ours come last: a sanitizer insists on coming first, and another MPI tool reaches ours by `PMPI_`."""
    folder, name = os.path.split(path)
    if ":" in folder:
        return
    if " " in folder:
        # Nothing escapes a space in LD_PRELOAD, but the library path takes one.
        _append(environment, _LIBRARY_PATH, folder)
    _append(environment, PRELOAD, name if " " in folder else path)
    _append(environment, ASAN_OPTIONS, _ASAN_ALLOWS_PRELOAD)


def _append(environment: dict[str, str], name: str, entry: str) -> None:
    if entry not in (before := environment.get(name, "")).split(":"):
        environment[name] = f"{before}:{entry}" if before else entry


def _take_out(environment: dict[str, str], name: str, entry: str) -> None:
    if entry and entry in (entries := environment.get(name, "").split(":")):
        _put(environment, name, ":".join(each for each in entries if each != entry))


def callers_environment() -> dict[str, str]:
    """Returns our environment without the LC_CTYPE that Python sets in the C locale for itself."""
    environment = dict(os.environ)
    try:
        with open("/proc/self/environ", "rb") as file:
            entries = file.read().split(b"\0")
    except OSError:
        return environment
    given = (os.fsdecode(entry[9:]) for entry in entries if entry.startswith(b"LC_CTYPE="))
    _put(environment, "LC_CTYPE", next(given, ""))
    return environment


def _put(environment: dict[str, str], name: str, value: str) -> None:
    if value:
        environment[name] = value
    else:
        environment.pop(name, None)


def tracer_variable(pid: int) -> dict[str, str]:
    """Returns the variable that lets the collector that `pid` starts read a job's stacks under Yama."""
    from nvtop_py.collectors.processes.proc_files import read_stat

    stat = read_stat(pid)
    return {"NVTOP_PY_TRACER": f"{pid}:{stat.start_ticks}"} if stat else {}
