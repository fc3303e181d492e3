"""The scheduler's counts with every table, and stacks when they are asked for."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import msgspec
from msgspec.structs import replace

import nvtop_py
from nvtop_py.collectors.options import Options
from nvtop_py.collectors.processes import proc_files
from nvtop_py.collectors.source import Moment, Reading
from nvtop_py.collectors.stacks import refusals
from nvtop_py.collectors.stacks.scheduling import SchedulingReader, is_own
from nvtop_py.collectors.stacks.suspension import SuspensionReader
from nvtop_py.collectors.stacks.through_run import AskedOfRun, offer_stacks, other_run_of
from nvtop_py.model.requests import TakeStacks
from nvtop_py.model.stacks import ProcessStacks, StackLayout, StackSample

MAX_PIDS = 256
MAX_SECONDS = 10.0
MAX_HELPERS = 4
HELPER_TIMEOUT_S = 30.0  # and a second more for each process
KEEP_S = 600.0
YOUNG_S = 10.0
# Anything else could make the helper look like a rank, or send libdw to a debuginfod server.
_HELPER_VARIABLES = ("PATH", "PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH", "HOME", "NVTOP_PY_SYSTEM_ROOT")


class _Helper:
    """A running `helper.py`. If the collector is killed, it still ends by itself and in good order."""

    def __init__(self, request: TakeStacks, account: tuple[int, ...]) -> None:
        """`account` is the uid and gid that it is to run as, or empty."""
        self.request = request
        self._deadline_s = time.monotonic() + HELPER_TIMEOUT_S + len(request.pids)
        import tempfile  # a collector that takes no stacks is smaller without it

        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (`end` closes it)
        module = "nvtop_py.collectors.stacks.helper"
        self._process = subprocess.Popen(
            [sys.executable, "-m", module, msgspec.json.encode(request), *map(str, account)],
            stdin=subprocess.DEVNULL,
            stdout=self._output,
            stderr=subprocess.DEVNULL,
            cwd=os.path.dirname(nvtop_py.__path__[0]),
            env={name: os.environ[name] for name in _HELPER_VARIABLES if name in os.environ},
            start_new_session=True,
        )
        self.pid = self._process.pid

    @property
    def done(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self._deadline_s

    def end(self) -> bytes:
        """Its answer. Whatever it has left running is killed."""
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        with self._output:
            self._output.seek(0)
            return self._output.read()


def _answer_of(helper: _Helper | AskedOfRun) -> list[ProcessStacks]:
    try:
        return msgspec.json.decode(helper.end(), type=list[ProcessStacks])
    except msgspec.MsgspecError:
        return [ProcessStacks(pid, notes=(refusals.FAILED,)) for pid in helper.request.pids]


def _take_now(request: TakeStacks) -> bytes:
    """Waits for a helper. Another collector of our own user has made the request."""
    helper = _Helper(request, ())
    while not helper.done:
        time.sleep(0.05)
    return helper.end()


def _begin(request: TakeStacks, account: tuple[int, ...], run: str | None) -> _Helper | AskedOfRun:
    with suppress(OSError):  # that run has ended
        if run:
            return AskedOfRun(request, run)
    return _Helper(request, account)


class StackSource:
    def __init__(self, options: Options) -> None:
        self._enabled, self._all_users = options.stacks, options.all_users
        self._layout = StackLayout(note=None if options.stacks else refusals.SWITCHED_OFF)
        self._scheduling = SchedulingReader(name_files=options.stacks)
        self._suspensions = SuspensionReader(options.interval_s)
        self._helpers: list[_Helper | AskedOfRun] = []
        if options.stacks:
            offer_stacks(_take_now)

    def read(self, tick: Moment) -> Reading:
        answers: list[ProcessStacks] = []
        for helper in [helper for helper in self._helpers if helper.done]:
            self._helpers.remove(helper)
            answers += (replace(process, request=helper.request.id) for process in _answer_of(helper))
        for request in tick.requests:
            if isinstance(request, TakeStacks) and self._enabled:
                answers += self._start(request)
        described = tick.layout.processes.processes if tick.layout.processes else ()
        if answers or tick.tables:
            programs = {process.pid: process.program for process in described}
            self._keep([replace(a, program=programs.get(a.pid) or a.program) for a in answers], tick.wall_s)
        listed = [process for process in described if process.resolved]
        ranks = tick.layout.ranks.ranks if tick.layout.ranks else ()
        pids = {*(process.pid for process in listed), *(rank.pid for rank in ranks if rank.pid)}
        if (suspensions := self._suspensions.read(pids, time.monotonic())) != self._layout.suspensions:
            self._layout = replace(self._layout, suspensions=suspensions)
        changed = self._scheduling.note_idleness([process.pid for process in listed], tick.mono_s)
        if listed and (
            tick.tables or changed or any(tick.wall_s - (p.started_wall_s or 0) < YOUNG_S for p in listed)
        ):
            helpers = [helper.pid for helper in self._helpers if isinstance(helper, _Helper)]
            rows = self._scheduling.read([process.pid for process in listed], tick.mono_s, helpers)
            return Reading(self._layout, StackSample(rows))
        return Reading(self._layout)

    def _start(self, request: TakeStacks) -> list[ProcessStacks]:
        """Returns the answers for the processes that are refused."""
        reasons = {pid: self._refusal(pid, request) for pid in request.pids[:MAX_PIDS]}
        groups: dict[tuple[tuple[int, ...], str | None], list[int]] = {}
        for pid in (pid for pid, reason in reasons.items() if reason is None):
            # Nobody is there to judge what a helper reads unasked, so it gets only the job's own rights.
            status = None if is_own(pid) or request.by_user else proc_files.read_status(pid)
            if status or is_own(pid) or request.by_user:
                account: tuple[int, ...] = (status.uid, status.gid) if status else ()
                groups.setdefault((account, other_run_of(pid)), []).append(pid)
        seconds = min(max(request.seconds, 0.2), MAX_SECONDS)
        for (account, run), pids in groups.items():
            self._helpers.append(_begin(replace(request, pids=tuple(pids), seconds=seconds), account, run))
        return [ProcessStacks(pid, request=request.id, notes=(why,)) for pid, why in reasons.items() if why]

    def _refusal(self, pid: int, request: TakeStacks) -> str | None:
        if proc_files.read_stat(pid) is None:
            return refusals.GONE
        if not is_own(pid) and not (os.geteuid() == 0 and (request.by_user or self._all_users)):
            return refusals.OTHER_USER if os.geteuid() else refusals.NOT_ASKED
        return refusals.BUSY if len(self._helpers) >= MAX_HELPERS else None

    def _keep(self, answers: list[ProcessStacks], wall_s: float) -> None:
        kept = {p.pid: p for p in self._layout.processes if wall_s - p.wall_s < KEEP_S}
        for answer in answers:
            before = kept.get(answer.pid)
            if before and _stood_still(before, answer):
                answer = replace(answer, since=before.since, paused=answer.paused or before.paused)
            kept[answer.pid] = replace(answer, wall_s=answer.wall_s or round(wall_s, 3))
        if answers or len(kept) < len(self._layout.processes):
            newest = sorted(kept.values(), key=lambda process: process.wall_s)[-MAX_PIDS:]
            self._layout = replace(self._layout, processes=tuple(newest))

    def close(self) -> None:
        for helper in self._helpers:
            helper.end()


def _stood_still(before: ProcessStacks, after: ProcessStacks) -> bool:
    return (
        before.standing
        and after.standing
        and before.start_ticks == after.start_ticks
        and before.stacks[0].place == after.stacks[0].place
    )
