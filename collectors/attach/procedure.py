"""One attach, from the checks to the probe's first report, as a generator that takes a step at each tick."""

import time
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

import psutil

from nvtop_py.collectors.attach import RESTART, Refusal
from nvtop_py.collectors.attach.checks import check_owner, check_process
from nvtop_py.collectors.attach.hazards import find_hazards
from nvtop_py.collectors.attach.inject import inject
from nvtop_py.collectors.kernels.file import (
    PAUSED,
    TAKEN,
    TRACING,
    is_starting,
    read_body,
    request_start,
    traces_on_request,
)
from nvtop_py.collectors.kernels.notes import probe_problem
from nvtop_py.collectors.probe_files import ProbeFile
from nvtop_py.collectors.probes.cupti_extra import extra_cupti
from nvtop_py.collectors.processes.proc_files import read_command, read_stat
from nvtop_py.collectors.source import Worker
from nvtop_py.model.kernels import AttachReply
from nvtop_py.model.programs import program_name
from nvtop_py.model.requests import Attach

LOAD_TIMEOUT_S = 10.0
SAY_WAITING_AFTER_S = 3.0
STEP_S = 0.2  # how long a tick waits for a step that blocks

WHAT_IT_DOES = (
    "Attaching is experimental. It borrows one thread of {who} for a moment to load the CUDA probe, which"
    " stays until the process ends. The process's launches are held up until its running kernels have ended."
    " A fault in this could crash or hang the job."
)
STARTS_CUPTI = (
    "This starts CUPTI in {who}, to time every kernel, also inside graphs. Its launches are held up until its"
    " running kernels have ended, and stay a little slower until it ends."
)
WAKES_CUPTI = "This wakes the paused CUDA probe in {who}."
WHY_IT_MAY_HANG = (
    "The process {hazards}. If a running kernel never ends, or waits for a launch that is held up, the job"
    " hangs for good."
)

Result = TypeVar("Result")
ProbeFiles = Callable[[], dict[int, ProbeFile]]  # those of live processes, by pid, as of this tick


def attach(request: Attach, files: ProbeFiles) -> Iterator[AttachReply]:
    """The last reply is the outcome."""
    command = read_command(request.pid)
    who = f"{program_name(command)} (pid {request.pid})" if command else f"pid {request.pid}"
    try:
        yield from _steps(request, who, files)
    except Refusal as refusal:
        yield AttachReply(request.id, "refused", f"{who} {refusal}")
    except (ProcessLookupError, FileNotFoundError, psutil.NoSuchProcess):
        yield AttachReply(request.id, "refused", f"{who} has ended")
    except (OSError, psutil.Error) as error:
        yield AttachReply(request.id, "refused", f"{who} cannot be traced ({error}); {RESTART}")


def _steps(request: Attach, who: str, files: ProbeFiles) -> Iterator[AttachReply]:
    pid, working = request.pid, AttachReply(request.id, "working")
    stat = read_stat(pid)
    if stat is None or request.start_ticks not in (0, stat.start_ticks):
        raise Refusal("is no running process on this node; check the pid and the node")
    check_owner(pid)
    file = files().get(pid)
    body = read_body(file) if file else None
    if file and body and not is_starting(file):
        if body.state == TRACING:
            yield AttachReply(request.id, "attached", f"{who} has the probe already")
            return
        if body.state == TAKEN or not traces_on_request(file):
            raise Refusal(probe_problem(body))
    for other in files().values():
        if other.pid != pid and traces_on_request(other) and is_starting(other):
            raise Refusal(
                f"must wait: the attach to pid {other.pid} is not over, and the two could hang each other"
            )

    probe = None if file else (yield from _in_thread(lambda: check_process(pid), working))
    # Only CUPTI's first start waits for kernels.
    has_run = body is not None and body.state == PAUSED and body.clock_ns > body.sampled_ns
    hazards = [] if has_run else (yield from _in_thread(lambda: find_hazards(pid), working))
    question = (WAKES_CUPTI if has_run else STARTS_CUPTI if file else WHAT_IT_DOES).format(who=who)
    if hazards:
        question += "\n\n" + WHY_IT_MAY_HANG.format(hazards=", and ".join(hazards))
    if hazards and not request.force:
        yield AttachReply(request.id, "needs-force", question)
        return
    if not request.confirmed:
        yield AttachReply(request.id, "ready", question)
        return

    if probe:
        yield from _in_thread(lambda: inject(pid, probe), working)
        file = yield from _await_file(pid, files, working)
    assert file
    yield from _start(file, request.id, who)


def _in_thread(
    function: Callable[[], Result], meanwhile: AttachReply
) -> Generator[AttachReply, None, Result]:
    worker: Worker[None, tuple[Result]] = Worker("attach", lambda _: (function(),))
    worker.ask(None)
    worker.close()
    while (answer := worker.answer(STEP_S)) is None:
        yield meanwhile
    return answer[0]


def _await_file(
    pid: int, files: ProbeFiles, meanwhile: AttachReply
) -> Generator[AttachReply, None, ProbeFile]:
    deadline_s = time.monotonic() + LOAD_TIMEOUT_S
    while True:
        yield meanwhile
        if file := files().get(pid):
            return file
        if read_stat(pid) is None:
            raise ProcessLookupError
        if time.monotonic() > deadline_s:
            raise Refusal(
                f"has not reported within {LOAD_TIMEOUT_S:g} s; check that /dev/shm has room, "
                "and that the probe's file system allows programs"
            )


def _start(file: ProbeFile, request_id: int, who: str) -> Iterator[AttachReply]:
    if not is_starting(file):
        request_start(file, extra_cupti() or "")
    began_s = time.monotonic()
    while file.alive and is_starting(file):
        if time.monotonic() - began_s < SAY_WAITING_AFTER_S:
            yield AttachReply(request_id, "working")
        else:
            yield AttachReply(
                request_id,
                "waiting",
                f"still waiting for the running kernels of {who} to end; "
                "its launches are held up until then, even if you quit",
            )
    body = read_body(file) if file.alive else None
    if body is None:
        raise ProcessLookupError
    if problem := probe_problem(body):
        raise Refusal(problem)
    yield AttachReply(request_id, "attached", f"attached to {who}")
