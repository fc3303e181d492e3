"""Tells when a warning starts, gains its cause or ends: with a line of text, and the user's command."""

import contextlib
import os
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from nvtop_py.core.finding import Finding, owner_text, severity_order
from nvtop_py.core.wording import duration, plural, printable, time_of_day
from nvtop_py.session.timeline import JOINING_GAP_S, FindingInterval, FindingLog, subject

if TYPE_CHECKING:
    import subprocess

# Each time that a finding returns, its end is held back for twice as long, so that it floods nothing.
MAX_WAIT_S = 320.0
FORGET_AFTER_S = 1800.0

MAX_RUNNING = 8
MAX_QUEUED = 200
COMMAND_TIMEOUT_S = 60
CLOSE_TIMEOUT_S = 1.0

Say = Callable[[str], object]


class _Alert(Struct):
    finding: Finding  # its last wording at its worst severity
    seen_s: float  # when its trouble was last there
    wait_s: float
    explained: set[str]  # what it has been told with, as `_explanations` names it
    active: bool = True


def _explanations(finding: Finding) -> set[str]:
    return set(filter(None, (finding.cause, "a place in the code" if finding.where else None)))


def _trouble(finding: Finding) -> tuple[object, ...]:
    """A job may have the same trouble on each of a thousand nodes, and that is one alert."""
    return (finding.id, finding.job) if finding.job else subject(finding)


class Alerts:
    """`say` takes a line for the user. `pid` is the nvtop-py that `command` is told of.

    Only the findings that are `wanted` are told.
    """

    def __init__(
        self,
        say: Say,
        command: str | None = None,
        pid: int | None = None,
        wanted: Callable[[Finding], bool] = lambda finding: True,
    ) -> None:
        self.say, self._wanted = say, wanted
        self._hook = _Hook(command, pid or os.getpid(), say) if command else None
        self._alerts: dict[tuple[object, ...], _Alert] = {}
        self._now_s = self._wall_s = 0.0

    @property
    def problem(self) -> str | None:
        """Says what is wrong with the command, for a screen, where `say` goes unseen."""
        problem = self._hook.problem if self._hook else None
        return problem and f"The --on-finding command {problem}."

    def update(
        self,
        log: FindingLog,
        wall_s: float | None,
        may_last: Callable[[Finding], bool] = lambda finding: False,
    ) -> None:
        """Call it each time that the rules have run, with the Unix time.

        A finding that is gone has not ended for as long as its trouble `may_last` unseen.
        """
        self._now_s, self._wall_s = log.at_s, wall_s or time.time()
        troubles: dict[tuple[object, ...], list[FindingInterval]] = {}
        for interval in log.open.values():
            if self._wanted(interval.finding):
                troubles.setdefault(_trouble(interval.finding), []).append(interval)
        for key, intervals in troubles.items():
            worst = min(intervals, key=lambda each: (severity_order(each.finding), -each.end_s))
            self._holds(key, worst.finding, max(each.end_s for each in intervals))
        for key, alert in list(self._alerts.items()):
            gone_s = self._now_s - alert.seen_s
            if alert.active and gone_s and may_last(alert.finding):
                alert.seen_s = self._now_s
            elif alert.active and key not in troubles and gone_s > alert.wait_s:
                self._end(alert)
            elif gone_s >= FORGET_AFTER_S:
                del self._alerts[key]
        if self._hook:
            self._hook.poll()

    def tell_once(self, finding: Finding) -> None:
        """Tells of something that has happened, and has no end."""
        if self._wanted(finding):
            self._tell("start", finding)
            if self._hook:
                self._hook.poll()

    def close(self, job_ended: bool = False) -> None:
        """A finding that still holds has not ended just because we stop watching, unless its job has."""
        for alert in self._alerts.values():
            if alert.active and (alert.seen_s < self._now_s or (job_ended and alert.finding.job)):
                self._end(alert)
        if self._hook:
            self._hook.close()

    def _holds(self, key: tuple[object, ...], finding: Finding, seen_s: float) -> None:
        alert = self._alerts.get(key)
        if alert is None or not alert.active:
            if finding.severity != "info":
                wait_s = min(2 * alert.wait_s, MAX_WAIT_S) if alert else JOINING_GAP_S
                self._alerts[key] = _Alert(finding, seen_s, wait_s, _explanations(finding))
                self._tell("start", finding)
            return
        alert.seen_s = max(alert.seen_s, seen_s)
        if severity_order(finding) < severity_order(alert.finding):
            self._tell("start", finding)
        elif finding.severity != "info" and _explanations(finding) - alert.explained:
            self._tell("update", finding)
        alert.explained |= _explanations(finding)
        alert.finding = min(finding, alert.finding, key=severity_order)

    def _end(self, alert: _Alert) -> None:
        alert.active = False
        self._tell("end", alert.finding, until_s=round(self._wall_s - self._now_s + alert.seen_s, 3))

    def _tell(
        self, event: Literal["start", "update", "end"], finding: Finding, until_s: float | None = None
    ) -> None:
        since = f"since {time_of_day(finding.since_s, self._wall_s)}" if finding.since_s else ""
        if until_s:
            lasted = f" after {duration(max(until_s - finding.since_s, 0))}" if finding.since_s else ""
            what, since = f"ended at {time_of_day(until_s, self._wall_s)}{lasted}", ""
        else:
            what = f"{'started' if event == 'start' else 'updated'}: {finding.summary}"
        facts = ", ".join(filter(None, (since, finding.host and f"on {finding.host}", owner_text(finding))))
        stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(self._wall_s))
        self.say(printable(f"{stamp} {finding.severity} {finding.id} {what}{facts and f' ({facts})'}"))
        if self._hook:
            fields = {"event": event, **msgspec.to_builtins(finding), "until_s": until_s}
            self._hook.run(msgspec.json.encode(fields) + b"\n")


class _Running(Struct, frozen=True):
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
        self._passed_over = 0
        self.problem: str | None = None

    def run(self, line: bytes) -> None:
        if len(self._queued) < MAX_QUEUED:
            self._queued.append(line)
        else:
            self._passed_over += 1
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
        if missed := self._passed_over + len(self._queued):
            self._complain(f"was not run for {plural(missed, 'finding')}")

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
