"""Samples the Python stacks of a process's threads with py-spy, which only reads the process's memory."""

import functools
import math
import os
import random
import re
import resource
import shutil
import subprocess
import sysconfig
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence

import msgspec

from nvtop_py.collectors.processes.proc_files import list_threads, read_status, text_of
from nvtop_py.collectors.stacks.refusals import debugging_refusal
from nvtop_py.model.stacks import Frame, Stack

END_TIMEOUT_S = 10.0
MIN_GC_READINGS, MAX_GC_READINGS = 6, 24
# py-spy reads every thread for each sample, so a process of many threads gets fewer samples.
MAX_THREAD_READS_PER_S = 1000
# Its samples come at random moments, so with fewer planned there may be none.
MIN_SAMPLES = 12
# Even those cost too much beyond so many threads, and a single dump has to do.
MAX_THREADS_SAMPLED = 600
# To its author, a comprehension is part of the function that holds it.
_COMPREHENSION = re.compile(r"(\.(<locals>\.)?<(genexpr|listcomp|setcomp|dictcomp)>)+$")
MISSING = "Python frames need py-spy: pip install py-spy"
_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/python\d|^<frozen")


class _Frame(msgspec.Struct):
    name: str
    line: int
    file: str = ""  # a profile's key
    filename: str = ""  # a dump's

    def shown(self) -> Frame:
        file = self.file or self.filename
        return Frame(_COMPREHENSION.sub("", self.name), file, self.line or None, bool(_LIBRARY.search(file)))


class _Shared(msgspec.Struct):
    frames: list[_Frame]


class _Thread(msgspec.Struct):
    name: str  # such as: Thread 812 "MainThread"
    samples: list[tuple[int, ...]]  # indices of frames, the outermost first


class _Speedscope(msgspec.Struct):
    profiles: list[_Thread]
    shared: _Shared


class _DumpedThread(msgspec.Struct):
    os_thread_id: int | None
    thread_name: str | None
    frames: list[_Frame]  # the innermost first


def _threads_in(output: _Speedscope | list[_DumpedThread]) -> Iterator[tuple[str, str, list[Stack]]]:
    """Yields each thread's id as Python knows it, its name, and its stacks."""
    if isinstance(output, list):
        for dumped in output:
            stack = Stack(_shortened([frame.shown() for frame in dumped.frames]), 1.0)
            yield str(dumped.os_thread_id), dumped.thread_name or "", [stack]
        return
    frames = [frame.shown() for frame in output.shared.frames]
    for thread in output.profiles:
        number, _, name = thread.name.removeprefix("Thread ").partition(" ")
        stacks = [
            Stack(_shortened([frames[index] for index in reversed(indices)]), count / len(thread.samples))
            for indices, count in Counter(thread.samples).items()
        ]
        yield number, name.strip('"'), stacks


@functools.cache
def open_py_spy() -> int | None:
    return os.open(path, os.O_RDONLY) if (path := find_py_spy()) else None


def find_py_spy() -> str | None:
    """It is installed with us, and so need not be on the PATH."""
    folders = (
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        *os.get_exec_path(),
    )
    return shutil.which("py-spy", path=os.pathsep.join(folders))


class PythonSampler:
    """Starts at once. `program` is a descriptor of py-spy, whose path the job's owner may not reach."""

    def __init__(self, program: int, pid: int, seconds: float, rate_hz: int) -> None:
        self.note: str | None = None
        self._pid = pid
        self._deadline_s = time.monotonic() + seconds + END_TIMEOUT_S
        threads = max(len(list_threads(pid)), 1)
        affordable_hz = MAX_THREAD_READS_PER_S // threads
        rate_hz = min(rate_hz, max(affordable_hz, math.ceil(MIN_SAMPLES / math.ceil(seconds))))
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`threads` closes it)
        descriptor = self._output.fileno()
        record = (
            "record", "--idle", "--full-filenames", "--format=speedscope", f"--rate={rate_hz}",
            f"--duration={math.ceil(seconds)}", f"--output=/proc/self/fd/{descriptor}",
        )  # fmt: skip
        dumps = threads > MAX_THREADS_SAMPLED
        words = ("dump", "--json") if dumps else record
        self._process = subprocess.Popen(
            [f"/proc/self/fd/{program}", *words, "--nonblocking", f"--pid={pid}"],
            stdin=subprocess.DEVNULL,
            stdout=descriptor if dumps else subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[descriptor, program],
        )

    def threads(self) -> dict[int, tuple[str, list[Stack]]]:
        """Waits for py-spy, and gives each thread's name and stacks by its id. If none, `note` says why."""
        try:
            errors = self._process.communicate(timeout=max(self._deadline_s - time.monotonic(), 0.1))[1]
        except subprocess.TimeoutExpired:
            self._process.kill()
            errors = b"Error: it did not end"
        with self._output:
            self._output.seek(0)
            output = self._output.read()
        try:
            read = msgspec.json.decode(output, type=_Speedscope | list[_DumpedThread])
        except msgspec.MsgspecError:
            self.note = self._refusal(text_of(errors))
            return {}
        # Python knows a thread by its id inside the container.
        contained = (own := read_status(self._pid)) and own.inner_pid
        statuses = ((tid, read_status(tid)) for tid in (list_threads(self._pid) if contained else ()))
        tids = {str(status.inner_pid): tid for tid, status in statuses if status and status.inner_pid}
        found: dict[int, tuple[str, list[Stack]]] = {}
        for number, name, stacks in _threads_in(read):
            tid = tids.get(number) or (number.isdecimal() and int(number))
            # Without the threading module a thread has no name, and an old Python does not tell its id.
            found[self._pid if "MainThread" in name else tid or -1 - len(found)] = name, stacks
        if found and self._pid not in found:
            found[self._pid] = found.pop(max(found))
        return found

    def _refusal(self, errors: str) -> str:
        if re.search("permission|not permitted", errors, re.IGNORECASE):
            return debugging_refusal(self._pid)
        reason = errors.partition("Error: ")[2].partition("\n")[0][:200] or "it gave no reason"
        return f"py-spy cannot read this Python ({reason}): a newer one may, pip install -U py-spy"


def share_collecting_garbage(pid: int) -> float:
    """For an interpreter whose native frames have no names. pystack reads its flag, without a pause.

    Each reading takes some 20 ms, so there are only a few unless one of those finds it collecting.
    """
    from pystack.engine import get_process_threads

    readings: list[bool] = []
    while len(readings) < (MAX_GC_READINGS if any(readings) else MIN_GC_READINGS):
        # pystack may crash on a process that changes while it is read, and that must not cost the stacks.
        if not (reader := os.fork()):
            collecting = False
            try:
                resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
                collecting = any(
                    t.is_gc_collecting == 1 for t in get_process_threads(pid, stop_process=False)
                )
            finally:
                os._exit(collecting)
        readings.append(os.waitstatus_to_exitcode(os.waitpid(reader, 0)[1]) == 1)
        time.sleep(random.uniform(0, 0.04))
    return sum(readings) / len(readings)


def _shortened(frames: Sequence[Frame]) -> tuple[Frame, ...]:
    """Returns the program's own frames, those by which it enters a library, and the innermost."""
    if frames and frames[-1].file == "<string>" and any(frame.function == "spawn_main" for frame in frames):
        frames = frames[:-1]  # the line with which multiprocessing starts a process
    if all(frame.library for frame in frames if frame.function != "<module>"):
        return tuple(frames)  # the program is itself an installed package
    callers = [*frames[1:], None]
    return tuple(
        frame
        for depth, (frame, caller) in enumerate(zip(frames, callers, strict=True))
        if depth == 0 or not frame.library or (caller and not caller.library) or "dataloader" in frame.file
    )
