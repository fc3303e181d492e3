"""All that is known of one process, as a page of text."""

import shlex

from nvtop_py.core.wording import DASH, clock, memory, number, ranges, volume
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.processes.history import ProcessUsage

FACT_CELLS = 12
EXITED = "has exited, and still holds GPU memory"
UNRESOLVED = "not visible here: the driver's pid is from outside this container"
HIDDEN = "another user's: /proc is mounted with hidepid"
_PROBE_STATES = {
    "ours": "set to load",
    "missing": "named, but its file is not there for this process",
    "other": "not set; another tool's library is",
    "absent": "not set at its start",
    None: "unknown",
}
_STATES = {
    "R": "running",
    "S": "sleeping",
    "D": "disk",
    "T": "stopped",
    "t": "traced",
    "Z": "zombie",
    "I": "idle",
}


def state_name(usage: ProcessUsage) -> str:
    return _STATES.get(usage.state, usage.state) if usage.state else DASH


def age(seconds: float | None) -> str:
    return (
        DASH
        if seconds is None
        else clock(seconds)
        if seconds < 100 * 3600
        else f"{seconds // 86400:.0f} days"
    )


def command_line(process: ProcessInfo) -> str:
    """Returns it quoted for a shell, on one line."""
    return shlex.join(process.command).replace("\n", "\\n")


def _fact_lines(facts: dict[str, str | None]) -> list[str]:
    return [f"{name:{FACT_CELLS}}{value}".replace("\n", "\\n") for name, value in facts.items() if value]


def process_details(usage: ProcessUsage, followed: bool) -> str:
    process = usage.process
    if process.exited:
        return (
            f"Process {process.pid} {EXITED}.\nEnd any child that keeps the GPU open (fuser -v /dev/nvidia*);"
            " if there is none, reset the GPU."
        )
    if process.hidden:
        return f"Process {process.pid} is {HIDDEN}.\nWatch as that user, or as root, to see it."
    if not process.resolved:
        return f"Process {process.pid} is {UNRESOLVED}.\nRun nvtop-py on the host to see it."
    rank = "" if process.rank is None else f", rank {process.rank} of {number(process.size)}"
    facts: dict[str, str | None] = {
        "command": command_line(process),
        "user": process.user,
        "state": state_name(usage),
        "parents": " < ".join(f"{name} {pid}" for pid, name in process.ancestors),
        "job": f"{process.job or DASH}{rank}" if followed else None,
        "threads": number(usage.threads),
        "CPU time": age(usage.cpu_s),
        "resident": f"{memory(usage.resident_bytes)}, at most {memory(usage.peak_resident_bytes)}",
    }
    if not followed:
        return "\n".join(_fact_lines(facts))
    facts |= {
        "container": process.container,
        "pid inside": str(process.inner_pid or ""),
        "cgroup": process.cgroup,
        "cores": ranges(process.cores),
        "read": volume(usage.read_bytes),
        "written": volume(usage.written_bytes),
        "libraries": "unknown" if process.libraries is None else ", ".join(process.libraries),
        "MPI probe": _PROBE_STATES[process.mpi_probe],
        "CUDA probe": _PROBE_STATES[process.cuda_probe]
        + (f" ({process.cuda_tool})" if process.cuda_tool else ""),
    }
    lines = _fact_lines(facts)
    if process.tuning is None:
        return "\n".join(
            [*lines, "", "Its environment cannot be read: it is another user's, or was overwritten."]
        )
    files = process.nccl_files | process.ucx_files
    source = "its environment at the start"
    if process.settings_from:
        source = f"the environment of its ancestor, pid {process.settings_from} (its title overwrote its own)"
    for place, settings in {source: process.tuning, **files}.items():
        lines += ["", f"Tuning variables in {place}:"]
        lines += [f"  {name}={value}".replace("\n", "\\n") for name, value in settings.items()] or ["  none"]
    return "\n".join(lines)
