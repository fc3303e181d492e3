"""The reasons not to attach to a process at all. None of these checks disturbs it."""

import os
import platform
import re
from pathlib import Path

from nvtop_py.collectors.attach import RESTART, Refusal
from nvtop_py.collectors.attach.inject import NO_THREAD, sleeping_driver_threads
from nvtop_py.collectors.attach.target import read_threads
from nvtop_py.collectors.kernels.notes import NOT_BUILT
from nvtop_py.collectors.probes import FOLDER_PREFIX, FOLDER_VARIABLE, SHARED_MEMORY, probe_file
from nvtop_py.collectors.processes.live_process import account
from nvtop_py.collectors.processes.proc_files import parse_environment, read, read_mapped_paths, read_stat
from nvtop_py.collectors.processes.settings import unread_probe_folder

YAMA_SCOPE = Path("/proc/sys/kernel/yama/ptrace_scope")

# What Nsight Systems, Nsight Compute and compute-sanitizer load.
_PROFILER = re.compile(
    r"/(lib(?:ToolsInjection|cuda-injection|InterceptorInjection|sanitizer-collection)[^/\n]*)"
)


def check_process(pid: int) -> str:
    """Raises `Refusal`, or gives the path of the probe to load."""
    if platform.machine() != "x86_64":
        raise Refusal(f"runs on {platform.machine()}, and attach has been tested on x86-64 only; {RESTART}")
    probe = probe_file("cuda")
    if probe is None:
        raise Refusal(f"cannot get the probe: {NOT_BUILT}")
    _check_threads(pid)
    _check_permission(pid)
    environment = parse_environment(read(pid, "environ")) or {}
    _check_libraries(pid, environment.get("CUDA_INJECTION64_PATH"), os.path.basename(probe))
    _check_paths(pid, environment, probe)
    if not any(sleeping_driver_threads(pid)):
        raise Refusal(NO_THREAD)
    return probe


def check_owner(pid: int) -> None:
    """Not even root may: the probe would load what its file names, and that file is the owner's."""
    status = read_threads(pid).get(pid, {})
    if status.get("Tgid") != str(pid):
        raise Refusal("is a thread, not a process; give the pid that `ps` shows")
    owner = int(status["Uid"].split()[1])
    if owner != os.geteuid():
        name = account(owner)[0]
        raise Refusal(f"belongs to {'user ' * name.isdecimal()}{name}; attach as that user")


def _check_threads(pid: int) -> None:
    for status in read_threads(pid).values():
        if tracer := int(status["TracerPid"]):
            name = stat.name if (stat := read_stat(tracer)) else "a debugger"
            raise Refusal(f"is being traced by {name} (pid {tracer}); detach that first")
        if status["State"].startswith("T"):
            raise Refusal(f"is stopped; let it go on with `kill -CONT {pid}` first")
        if "shstk" in status.get("x86_Thread_features", ""):
            raise Refusal(
                f"has a shadow stack, which would end it when the borrowed thread returns; {RESTART}"
            )


def _check_permission(pid: int) -> None:
    """The kernel guards a process's memory by the same rules as ptrace."""
    try:
        open(f"/proc/{pid}/mem", "rb").close()
    except PermissionError:
        scope = YAMA_SCOPE.read_text().strip() if YAMA_SCOPE.exists() else "0"
        if scope == "0":
            raise Refusal(
                f"may not be traced: it is not dumpable, or a security module forbids it; {RESTART}"
            ) from None
        cure = "set it to 0 and reboot" if scope == "3" else "run `sysctl kernel.yama.ptrace_scope=0`"
        raise Refusal(
            f"is protected by Yama (ptrace_scope is {scope}); have root {cure}, or {RESTART}"
        ) from None


def _check_libraries(pid: int, injected: str | None, probe_name: str) -> None:
    paths = "\n".join(read_mapped_paths(pid))
    if "/libcuda.so" not in paths:
        raise Refusal("has no CUDA in it; give a pid from the Processes pane or from nvidia-smi")
    if f"/{probe_name}" in paths:
        raise Refusal(
            f"has the probe, but no file from it; check {FOLDER_VARIABLE}, and that {SHARED_MEMORY} has room"
        )
    tool = match[1] if (match := _PROFILER.search(paths)) else os.path.basename(injected or probe_name)
    if tool != probe_name:
        raise Refusal(f"already has a profiler ({tool}), and CUPTI serves one at a time; use that one")


def _check_paths(pid: int, environment: dict[str, str], probe: str) -> None:
    if unread := unread_probe_folder(environment, os.geteuid()):
        raise Refusal(f"would report to {unread}, which is not read here; set {FOLDER_VARIABLE}={unread}")
    root = f"/proc/{pid}/root"
    cure = "run nvtop-py inside its container, or start that with `nvtop-py run`"
    if not os.path.isfile(root + probe) or not os.path.samefile(root + probe, probe):
        raise Refusal(f"cannot see the probe at {probe}; {cure}")
    folder = os.path.abspath(
        environment.get(FOLDER_VARIABLE) or f"{SHARED_MEMORY}/{FOLDER_PREFIX}{os.geteuid()}"
    )
    exists = os.path.isdir(root + folder)
    if not os.access(root + (folder if exists else os.path.dirname(folder)), os.W_OK):
        raise Refusal(f"cannot write to {folder}, where the probe reports; {cure}")
    if exists and os.stat(root + folder).st_uid not in (0, os.geteuid()):
        raise Refusal(f"would report to {folder}, which is another user's; {RESTART}")
