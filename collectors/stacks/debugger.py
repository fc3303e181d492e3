"""A native stack from `eu-stack` or gdb. They pause the process, so they run only when the user asks."""

import re
import shutil
import subprocess

from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.stacks.native_frames import owner_of, plain_name, without_start_up
from nvtop_py.collectors.stacks.refusals import debugging_refusal
from nvtop_py.collectors.stacks.scheduling import is_stopped, list_threads, read_task, resume
from nvtop_py.model.stacks import Frame

TIMEOUT_S = 10.0
MISSING = "a paused stack needs eu-stack or gdb: install elfutils"
IN_THE_KERNEL = "a thread of it waits in the kernel (state D), where a debugger could leave it stopped"
TRACED = "another debugger holds it"

# Neither may print arguments, and gdb may not run scripts that come with a binary.
_ARGUMENTS = {
    "eu-stack": ("-1", "--inlines", "--module", "--source", "-n", "64", "-p"),
    "gdb": (
        "-nx", "-batch", "-iex", "set auto-load off", "-ex", "set print frame-arguments none",
        "-ex", "set width 0", "-ex", "backtrace 64", "-p",
    ),
}  # fmt: skip
_FRAME = {
    "eu-stack": re.compile(
        rb"^#\d+ +0x\w+ ?(?P<function>.*?) - (?P<binary>.*)(\n +(?P<file>.*?):(?P<line>\d+))?", re.MULTILINE
    ),
    "gdb": re.compile(
        rb"^#\d+ +(0x\w+ in )?(?P<function>.*?) \(.*\)"
        rb"( at (?P<file>.*):(?P<line>\d+)| from (?P<binary>.*))?$",
        re.MULTILINE,
    ),
}


def find_debugger() -> str | None:
    return next((name for name in _ARGUMENTS if shutil.which(name)), None)


def paused_stack(pid: int) -> tuple[tuple[Frame, ...], str | None]:
    """The main thread's frames, or the reason why there are none."""
    if (debugger := find_debugger()) is None:
        return (), MISSING
    states = {task.state for task in map(read_task, list_threads(pid)) if task}
    if "D" in states or "t" in states:
        return (), IN_THE_KERNEL if "D" in states else TRACED
    was_stopped = is_stopped(pid)
    try:
        command = [debugger, *_ARGUMENTS[debugger], str(pid)]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=TIMEOUT_S)
    except subprocess.TimeoutExpired:
        return (), f"{debugger} did not finish within {TIMEOUT_S:g} s"
    finally:
        if not was_stopped:
            resume(pid)
    if frames := [_frame(found) for found in _FRAME[debugger].finditer(done.stdout)]:
        return without_start_up(frames), None
    return (), debugging_refusal(pid) if b"not permitted" in done.stderr else f"{debugger} found no stack"


def _frame(found: "re.Match[bytes]") -> Frame:
    # gdb names no binary for a function that has a source file. The C library's are given as relative paths.
    binary, file = found["binary"] or b"", found["file"] or b""
    library = owner_of(binary) != "program" if binary else file.startswith((b"../", b"./"))
    line = int(found["line"]) if found["line"] else None
    return Frame(plain_name(found["function"].strip(b"?")), proc_files.text_of(file or binary), line, library)
