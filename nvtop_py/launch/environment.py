"""The variables that load the probes into a job. `wrap` runs this in every rank, so it imports little."""

import os
from collections.abc import Callable, Mapping

from nvtop_py.collectors.probes import NCCL_VARIABLE, probe_file
from nvtop_py.collectors.probes.cupti_extra import CUPTI_VARIABLE, cupti_extra_path

PRELOAD = "LD_PRELOAD"
INJECTION = "CUDA_INJECTION64_PATH"
# The variables that name a probe. A job may have its own value for each.
PROBE_VARIABLES = (PRELOAD, INJECTION, NCCL_VARIABLE)
ASAN_OPTIONS = "ASAN_OPTIONS"
# AddressSanitizer refuses to start behind a preloaded library. The probe has this as its default too, but a
# program may bring its own defaults.
_ASAN_ALLOWS_PRELOAD = "verify_asan_link_order=0"

# `probe_environment` with the user's choice of probes.
Probed = Callable[[Mapping[str, str]], dict[str, str]]


def probe_environment(
    environment: Mapping[str, str], mpi: bool = True, cuda: bool = True, nccl: bool = True
) -> dict[str, str]:
    """A copy of `environment` that loads the chosen probes, as far as they are built, and no other of ours.

    Other tools keep their place. Ours is preloaded last: a sanitizer insists on coming first, and another
    MPI tool reaches ours through `PMPI_`. The driver takes only one injection library, and NCCL only one
    profiler plugin.
    """
    changed = dict(environment)
    if mpi_path := probe_file("mpi"):
        folder, name = os.path.split(mpi_path)
        given = environment.get(PRELOAD, "").replace(":", " ").split()
        preloads = [entry for entry in given if os.path.basename(entry) != name]
        if mpi and " " in folder and ":" not in folder:
            # Nothing escapes a space in LD_PRELOAD, but the library path takes one.
            preloads.append(name)
            searched = [entry for entry in environment.get("LD_LIBRARY_PATH", "").split(":") if entry]
            changed["LD_LIBRARY_PATH"] = ":".join(dict.fromkeys([*searched, folder]))
        elif mpi and ":" not in folder:
            preloads.append(mpi_path)
        if preloads != given:
            _put(changed, PRELOAD, ":".join(preloads))
    if (cuda_path := probe_file("cuda")) and _is_free(environment.get(INJECTION, ""), cuda_path):
        _put(changed, INJECTION, cuda_path if cuda else "")
        if cuda and CUPTI_VARIABLE not in environment:
            _put(changed, CUPTI_VARIABLE, cupti_extra_path() or "")
    asan_options = environment.get(ASAN_OPTIONS, "")
    if mpi and mpi_path and _ASAN_ALLOWS_PRELOAD not in asan_options:
        changed[ASAN_OPTIONS] = f"{asan_options}:{_ASAN_ALLOWS_PRELOAD}".removeprefix(":")
    if (nccl_path := probe_file("nccl")) and _is_free(environment.get(NCCL_VARIABLE, ""), nccl_path):
        _put(changed, NCCL_VARIABLE, nccl_path if nccl else "")
    return changed


def without_probes(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy of `environment` with all that `probe_environment` added taken out again."""
    changed = probe_environment(environment, mpi=False, cuda=False, nccl=False)
    if changed.get(PRELOAD) != environment.get(PRELOAD):
        _take_out(changed, ASAN_OPTIONS, _ASAN_ALLOWS_PRELOAD)
        _take_out(changed, "LD_LIBRARY_PATH", os.path.dirname(probe_file("mpi") or ""))
    if changed.get(CUPTI_VARIABLE) == cupti_extra_path():
        changed.pop(CUPTI_VARIABLE, None)
    return changed


def _take_out(environment: dict[str, str], name: str, entry: str) -> None:
    if entry in (entries := environment.get(name, "").split(":")):
        _put(environment, name, ":".join(each for each in entries if each != entry))


def _is_free(value: str, our_path: str) -> bool:
    """Whether a variable names no library, or only some installation's copy of ours."""
    return os.path.basename(value) in ("", os.path.basename(our_path))


def callers_environment() -> dict[str, str]:
    """Our environment without the LC_CTYPE that Python sets in the C locale, which the job would inherit."""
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
    """With it, a job's probe lets the collector that `pid` starts read stacks where Yama would refuse."""
    from nvtop_py.collectors.processes.proc_files import read_stat

    stat = read_stat(pid)
    return {"NVTOP_PY_TRACER": f"{pid}:{stat.start_ticks}"} if stat else {}
