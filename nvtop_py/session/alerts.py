"""Tells when a warning starts or ends: with one line of text, and by running the user's command."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Literal, NamedTuple

import msgspec
from msgspec import Struct

from nvtop_py.core.finding import Finding, owner_text, severity_order
from nvtop_py.core.wording import duration, printable, time_of_day
from nvtop_py.session.timeline import subject

if TYPE_CHECKING:
    import subprocess

# A finding has ended once it has been gone for this long. Each time that it returns, the wait doubles.
FIRST_WAIT_S = 5.0
MAX_WAIT_S = 320.0
FORGET_AFTER_S = 1800.0

MAX_RUNNING = 8
MAX_QUEUED = 200
COMMAND_TIMEOUT_S = 60
CLOSE_TIMEOUT_S = 1.0

Say = Callable[[str], object]


class _Alert(Struct):
    finding: Finding  # its last wording at its worst severity
    seen_s: float
    wall_s: float  # the same moment as Unix time
    wait_s: float
    active: bool = True


class Alerts:
    """`say` takes a line for the user. `pid` is the nvtop-py that `command` is told of."""

    def __init__(self, say: Say, command: str | None = None, pid: int | None = None) -> None:
        self._say = say
        self._hook = _Hook(command, pid or os.getpid(), say) if command else None
        self._alerts: dict[tuple[object, ...], _Alert] = {}
        self._updated_s = 0.0

    @property
    def problem(self) -> str | None:
        """What is wrong with the command, for a screen, where `say` goes unseen."""
        problem = self._hook.problem if self._hook else None
        return problem and f"The --on-finding command {problem}."

    def update(self, findings: Iterable[Finding], now_s: float, wall_s: float | None) -> None:
        """With all that hold now, worst first. `now_s` is any steady clock, and `wall_s` its Unix time."""
        self._updated_s, wall_s = now_s, wall_s or time.time()
        holding: dict[tuple[object, ...], Finding] = {}
        for finding in findings:
            if finding.severity != "info":
                # A job may have the same trouble on each of a thousand nodes.
                holding.setdefault((finding.id, finding.job) if finding.job else subject(finding), finding)
        for key, finding in holding.items():
            self._holds(key, finding, now_s, wall_s)
        for key, alert in list(self._alerts.items()):
            if alert.active and now_s - alert.seen_s >= alert.wait_s:
                self._end(alert, wall_s)
            elif now_s - alert.seen_s >= FORGET_AFTER_S:
                del self._alerts[key]
        if self._hook:
            self._hook.poll()

    def close(self, job_ended: bool = False) -> None:
        """A finding that still holds has not ended just because we stop watching, unless its job has."""
        for alert in self._alerts.values():
            if alert.active and (alert.seen_s < self._updated_s or (job_ended and alert.finding.job)):
                self._end(alert, alert.wall_s + self._updated_s - alert.seen_s)
        if self._hook:
            self._hook.close()

    def _holds(self, key: tuple[object, ...], finding: Finding, now_s: float, wall_s: float) -> None:
        alert = self._alerts.get(key)
        if alert is None or not alert.active:
            wait_s = min(2 * alert.wait_s, MAX_WAIT_S) if alert else FIRST_WAIT_S
            self._alerts[key] = _Alert(finding, now_s, wall_s, wait_s)
            self._tell("start", finding, wall_s)
            return
        alert.seen_s, alert.wall_s = now_s, wall_s
        if severity_order(finding) < severity_order(alert.finding):
            self._tell("start", finding, wall_s)
        if severity_order(finding) <= severity_order(alert.finding):
            alert.finding = finding

    def _end(self, alert: _Alert, wall_s: float) -> None:
        alert.active = False
        self._tell("end", alert.finding, wall_s, until_s=alert.wall_s)

    def _tell(
        self, event: Literal["start", "end"], finding: Finding, wall_s: float, until_s: float | None = None
    ) -> None:
        since = f"since {time_of_day(finding.since_s, wall_s)}" if finding.since_s else ""
        if until_s:
            lasted = f" after {duration(max(until_s - finding.since_s, 0))}" if finding.since_s else ""
            what, since = f"ended at {time_of_day(until_s, wall_s)}{lasted}", ""
        else:
            what = f"started: {finding.summary}"
        facts = ", ".join(filter(None, (since, finding.host and f"on {finding.host}", owner_text(finding))))
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(wall_s))
        self._say(printable(f"{stamp} {finding.severity} {finding.id} {what}{facts and f' ({facts})'}"))
        if self._hook:
            fields = {"event": event, **msgspec.to_builtins(finding), "until_s": until_s}
            self._hook.run(msgspec.json.encode(fields) + b"\n")


class _Running(NamedTuple):
    process: "subprocess.Popen[bytes]"
    errors: int  # the descriptor of what it has written to standard error


class _Hook:
    """Runs a shell command with a line on its input. Nothing here waits for the command."""

    def __init__(self, command: str, pid: int, say: Say) -> None:
        # With `timeout`, a command that hangs is ended even after we have gone.
        self._words = ["timeout", "-s", "KILL", str(COMMAND_TIMEOUT_S), "/bin/sh", "-c", command]
        self._environment = os.environ | {"NVTOP_PY_PID": str(pid)}
        self._say = say
        self._queued: deque[bytes] = deque()
        self._running: list[_Running] = []
        self.problem: str | None = None

    def run(self, line: bytes) -> None:
        if len(self._queued) < MAX_QUEUED:
            self._queued.append(line)
        else:
            self._complain(f"is {MAX_QUEUED} findings behind, so further ones are passed over")

    def poll(self) -> None:
        for running in [running for running in self._running if running.process.poll() is not None]:
            self._running.remove(running)
            self._ended(running)
        while self._queued and len(self._running) < MAX_RUNNING:
            try:
                self._start(self._queued.popleft())
            except OSError as error:
                self._complain(f"could not be started: {error}")

    def close(self) -> None:
        """Commands that are still running are left to finish."""
        deadline_s = time.monotonic() + CLOSE_TIMEOUT_S
        while (self._queued or self._running) and time.monotonic() < deadline_s:
            self.poll()
            time.sleep(0.01)
        if self._queued:
            self._complain(f"was not run for the last {len(self._queued)} findings")

    def _start(self, line: bytes) -> None:
        import subprocess

        # Files, since a pipe could fill, and our own output must not be held open by a slow command.
        with open(os.memfd_create("finding"), "w+b") as given, contextlib.ExitStack() as on_error:
            on_error.callback(os.close, errors := os.memfd_create("errors"))
            given.write(line)
            given.seek(0)
            process = subprocess.Popen(
                self._words,
                stdin=given,
                stdout=subprocess.DEVNULL,
                stderr=errors,
                env=self._environment,
                start_new_session=True,
            )
            self._running.append(_Running(process, errors))
            on_error.pop_all()

    def _ended(self, running: _Running) -> None:
        status = running.process.returncode
        tail = os.pread(running.errors, 200, max(os.fstat(running.errors).st_size - 200, 0))
        os.close(running.errors)
        if status < 0:
            self._complain(f"was killed; it may take {COMMAND_TIMEOUT_S} s at most")
        elif status:
            last_line = tail.decode(errors="replace").strip().rpartition("\n")[2]
            self._complain(f"failed with status {status}", last_line)
        else:
            self.problem = None

    def _complain(self, problem: str, detail: str = "") -> None:
        """The same problem is told once, until the command has worked again."""
        if problem != self.problem:
            self._say(printable(f"the --on-finding command {problem}{detail and f': {detail}'}"))
        self.problem = problem
