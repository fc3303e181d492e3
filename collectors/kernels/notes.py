"""Why a process on a GPU reports no kernels, and what to do about it."""

from collections.abc import Mapping

from nvtop_py.collectors.kernels.file import (
    NO_CUPTI,
    NO_TIMES,
    OLD_DRIVER,
    PAUSED,
    REFUSED,
    STARTING,
    TAKEN,
    TRACING,
    Body,
)
from nvtop_py.collectors.probes import other_folder_note, probe_path
from nvtop_py.collectors.processes.confinement import hides_processes
from nvtop_py.model.messages import Layout
from nvtop_py.model.processes import ProcessInfo
from nvtop_py.model.programs import program_name

RUN_ADVICE = "start the job as `nvtop-py run -- COMMAND`"
NOT_BUILT = "the CUDA probe was not built; install a C compiler, then install nvtop-py again"
NO_LIBRARY = "found no CUPTI library that suits its driver; pip install 'nvtop-py[cupti]', or set CUDA_HOME"


def kernel_note(layout: Layout, probed: Mapping[int, tuple[str, Body]]) -> str | None:
    """Returns the reason, or None if every process reports. `probed` holds the live pids with the probe."""
    for pid, (program, body) in probed.items():
        if problem := probe_problem(body):
            return f"{program} (pid {pid}) {problem}"
    gpus = layout.gpus.gpus if layout.gpus else ()
    if not gpus:
        if probed:
            return None
        broken = layout.gpus is not None and layout.gpus.broken
        return f"no kernels: {'the NVIDIA driver does not work' if broken else 'there is no NVIDIA GPU here'}"
    gpu_pids = sorted({user.pid for gpu in gpus for user in gpu.users if not user.graphics})
    processes = {process.pid: process for process in layout.processes.processes} if layout.processes else {}
    # The list of processes leaves out only those that have just ended.
    silent = [
        processes.get(pid) or ProcessInfo(pid, resolved=False, exited=layout.processes is not None)
        for pid in gpu_pids
        if pid not in probed
    ]
    # Seen from a container, the driver's pids are the host's, so they match no probe's.
    if len(gpu_pids) <= len(probed):
        silent = [process for process in silent if process.resolved]
    if not silent and probed:
        reporting = any(body.devices for _, body in probed.values())
        return None if reporting else "the CUDA probe is loaded, and no kernel has run yet"
    if probe_path("cuda") is None:
        return NOT_BUILT
    if not silent:
        return f"no process is using a GPU; to see its kernels, {RUN_ADVICE}"
    process = silent[0]
    others = f" and {len(silent) - 1} more" if len(silent) > 1 else ""
    who = f"{program_name(process.command) if process.command else 'a process'} (pid {process.pid}{others})"
    return f"{who} {_why_silent(process)}"


def probe_problem(body: Body) -> str | None:
    """Tells why a probe does less than it was asked to, as the rest of a sentence about its process."""
    if body.state == TRACING or (body.state == PAUSED and body.is_reporting):
        return None
    if body.state == PAUSED and body.hooks == OLD_DRIVER:
        return "runs on a driver that names no kernels (before 545); start it with `run --trace-kernels`"
    problem = {
        TAKEN: "is being traced by another tool, such as torch.profiler; the probe has stepped aside",
        NO_CUPTI: NO_LIBRARY,
        PAUSED: "has a probe that paused when nobody watched; attach again to wake it",
        STARTING: "is starting CUPTI, which holds up its launches until its running kernels end",
        REFUSED: f"could not start CUPTI (error {body.cupti_error}); `nvtop-py doctor` says more",
        NO_TIMES: "gets no more times from CUPTI, which has used up the GPU memory that it may take",
    }.get(body.state, "has a probe file that makes no sense")
    return f"{problem}; its launches are counted, and their times sampled" if body.is_reporting else problem


def _why_silent(process: ProcessInfo) -> str:
    if process.exited:
        return "has exited, and still holds GPU memory"
    if not process.resolved and hides_processes():
        return "is another user's, and /proc is mounted with hidepid; watch as that user or as root"
    if not process.resolved:
        return f"runs outside this container or PID namespace; watch from where it runs, and {RUN_ADVICE}"
    if process.cuda_probe is None:
        return f"cannot be read by this user; watch as {process.user or 'its owner'} or as root"
    if process.cuda_probe == "other":
        return f"has another tool in CUDA_INJECTION64_PATH ({process.cuda_tool}), and not the CUDA probe"
    if process.cuda_probe == "ours" and process.probe_folder:
        return f"has the CUDA probe, but that {other_folder_note(process.probe_folder)}"
    if process.cuda_probe == "ours":
        return (
            "has the CUDA probe, but no file from it; check that /dev/shm has room. If it has, the program"
            " reaches the driver in a way that only `run --trace-kernels` sees"
        )
    if process.container:
        return (
            "runs in a container that lacks the CUDA probe; `nvtop-py run -- docker run …` brings it inside"
        )
    if process.cuda_probe == "missing":
        return "cannot reach the CUDA probe's path; install nvtop-py on a file system that this node has"
    if process.run:
        return "was started with the CUDA probe switched off, or its environment was cleared"
    return f"was started without the CUDA probe; to see its kernels, {RUN_ADVICE}"
